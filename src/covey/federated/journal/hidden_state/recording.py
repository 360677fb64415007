"""One round's exchanges, kept so that the round can be played again without its clients."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from covey.core.errors import UsageError
from covey.core.values.nested import Value
from covey.federated.aggregate import spool
from covey.federated.aggregate.gathered import Gathered, RoundFailed
from covey.federated.aggregate.spool import Spool
from covey.federated.journal import replay
from covey.federated.journal.database import Journal
from covey.federated.journal.hidden_state.fingerprints import fingerprint
from covey.federated.task import Call

_STATE = "state"


class RecordedCall(NamedTuple):
    """The record of one `gather` or `stream`. If it gave a result, that is in a spool of its own."""

    task: str
    digest: int
    failure: tuple[str, list[tuple[int, str]]] | None


def digest_of(call: Call, clients: object) -> int:
    """Return a digest of a call's arguments and of the cohort that the app has asked for, to tell calls apart."""
    cohort = list(clients) if isinstance(clients, range | set) else clients
    return fingerprint((call.args, call.kwargs, cohort)).digest


def keys_of(loop: int, round: int, calls: int) -> list[str]:
    """The journal's keys of a round's spools: the state before it, and then each call's result."""
    return [f"round/{loop}/{round}/{part}" for part in (_STATE, *range(calls))]


class RoundRecording:
    """Writes down a round as it is played. Its spools are deleted with it, unless they are committed."""

    def __init__(self, journal: Journal, state_before: Value) -> None:
        self._journal = journal
        self.calls: list[RecordedCall] = []
        first = Spool(journal.spools)
        self.spools: list[Spool | None] = [first]
        spool.put(first.path, _STATE, state_before)

    def state_before(self) -> Value:
        """The snapshot of the state that the round began with."""
        assert self.spools[0]
        return self.spools[0].load(_STATE)

    def add_result(self, task: str, digest: int, gathered: Gathered) -> None:
        """Record a call that has succeeded."""
        kept = None
        with suppress(UsageError):  # the app's own aggregate may give any object, and is then asked again
            kept = replay.save(gathered, Spool(self._journal.spools))
        self.calls.append(RecordedCall(task, digest, None))
        self.spools.append(kept)

    def add_failure(self, task: str, digest: int, error: RoundFailed) -> None:
        """Record a call that has failed."""
        self.calls.append(RecordedCall(task, digest, (str(error), list(error.failures.items()))))
        self.spools.append(None)


class RoundReplay:
    """Answers the calls of a round that is played again, and compares them with the recorded ones."""

    def __init__(self, journal: Journal, loop: int, round: int, calls: Iterable[Any]) -> None:
        self._journal = journal
        self._calls = [RecordedCall(*call) for call in calls]
        self._state_key, *self._keys = keys_of(loop, round, len(self._calls))
        self._unused = list(range(len(self._calls)))
        self._digests: list[int] = []

    @property
    def has_same_first_call(self) -> bool:
        """Whether the replayed round began with the same call as the recorded one."""
        return self._digests[:1] == [call.digest for call in self._calls[:1]]

    @property
    def has_same_calls(self) -> bool:
        """Whether the replayed round has made exactly the recorded calls, in their order."""
        return self._digests == [call.digest for call in self._calls]

    def state_before(self) -> Value:
        """The snapshot of the state that the round began with."""
        kept = self._journal.exchange(self._state_key)
        assert kept
        return kept.load(_STATE)

    def answer(self, task: str, digest: int, otherwise: Callable[[], Gathered]) -> Gathered:
        """Return the next recorded outcome of this task, or call `otherwise` if there is none.

        A round that is not deterministic may make a call that was not recorded.
        """
        self._digests.append(digest)
        at = next((at for at in self._unused if self._calls[at].task == task), None)
        if at is None:
            return otherwise()
        self._unused.remove(at)
        failure = self._calls[at].failure
        if failure:
            raise RoundFailed(failure[0], dict(failure[1]))
        kept = self._journal.exchange(self._keys[at])
        return replay.load(kept) if kept else otherwise()
