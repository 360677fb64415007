"""Which loop and round a run is in, what it has not committed yet, and when that commits.

A resumed run calls the server function from the top again. Each loop that has commits puts the
state back to what its last commit held, so the code between loops sees what it saw the first time.
"""

import json
import logging
import math
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from covey.core.errors import CoveyError, UsageError
from covey.core.values import nested
from covey.federated.aggregate.spool import Spool
from covey.federated.fleet import Fleet
from covey.federated.journal.database import LoopCheckpoint, ParticipationCount, PendingChanges, name_of_last
from covey.federated.journal.hidden_state.guard import HiddenStateGuard
from covey.federated.journal.run_folder import ResumeRefused, RunFolder, writing
from covey.federated.journal.state import RunState, RunStates
from covey.protocol.states import EPSILON, NO_EPSILON

RESERVED = ("round", "loop")  # the keys of a line of metrics that we write ourselves
_TIME = "virtual_seconds"

logger = logging.getLogger("covey")


class RoundListener(Protocol):
    """Is told of a run's progress, to show it."""

    def begin(self, done: int, total: int) -> None:
        """A loop starts, or goes on after `done` committed rounds."""

    def commit(self, line: Mapping[str, Any]) -> None:
        """A round is on disk."""


class _LeftRound(NamedTuple):
    """A round whose loop was left. That was a `break` only if the function goes on."""

    staged: LoopCheckpoint | CoveyError
    changes: PendingChanges


class CommitTracker:
    """Drives a run's loops: it skips the committed rounds, collects each new one's changes, and commits them."""

    def __init__(
        self,
        folder: RunFolder,
        fleet: Fleet,
        progress: RoundListener | None,
        round_ended: Callable[[], None],
    ) -> None:
        self.loop = 0
        self.round = 0
        self._total = 0
        self.metrics: dict[str, Any] = {}
        self._folder = folder
        self._journal = folder.journal
        self._fleet = fleet
        self._progress = progress
        self.round_ended = round_ended
        self._checkpoints = self._journal.checkpoints()
        self._states = RunStates()
        self._site: str | None = None
        self._changes = PendingChanges()
        self._left: _LeftRound | None = None
        self._callers_exception = sys.exception()
        self._failure: CoveyError | None = None
        self.guard: HiddenStateGuard | None = None  # of the loop under way
        self.privacy_spent: Callable[[], dict[str, Any]] = dict  # the ledger's metrics, which the app cannot replace
        self.interrupted = False  # by Ctrl-C, which the app may have caught. Nothing commits after that

    @property
    def commit_id(self) -> str:
        """The name of the last commit."""
        return name_of_last(self._checkpoints)

    @property
    def turn(self) -> int:
        """The round, counted over all loops. Outside one, the last that there was."""
        before = self.loop if self.round else self.loop + 1
        return self.round + sum(point.round for point in self._checkpoints.values() if point.loop < before)

    @property
    def rounds_left(self) -> int:
        """The rounds that this loop has left, with the one under way. What happens outside a loop counts as one."""
        return self._total - self.round + 1 if self.round else 1

    def state(self, initial: dict[str, nested.Value]) -> RunState:
        """Add a `RunState`, with the committed values if there are any, or else with `initial`."""
        self._refuse_inside_round("run.state()")
        latest = self._journal.states(self._checkpoints[max(self._checkpoints)]) if self._checkpoints else None
        return self._states.add(initial, latest)

    def rounds(self, total: int, site: str, may_play: Callable[[int, int], bool]) -> Generator[int, None, None]:
        """Yield the rounds of a loop that are not committed, and commit each as it ends.

        `site` is where the app has called for the loop. The loop ends before a round for which `may_play(loop, round)`
        is false.
        """
        self._refuse_inside_round("run.rounds()")
        try:
            if not self.interrupted:
                yield from self._rounds(total, site, may_play)
        except CoveyError as error:
            self.fail(error)
            raise
        finally:
            if self.interrupted and self.round:
                self._roll_back()

    def interrupt(self) -> None:
        """Note that Ctrl-C has come, perhaps in the middle of a round."""
        self.interrupted = True

    def fail(self, error: CoveyError) -> None:
        """Note that the run cannot go on, even if the app catches this error."""
        self._failure = self._failure or error

    def _rounds(self, total: int, site: str, may_play: Callable[[int, int], bool]) -> Generator[int, None, None]:
        self._commit_left()
        self._end_line()
        self.loop += 1
        self._site, self._total = site, total
        checkpoint = self._fast_forward(total)
        committed = checkpoint.round if checkpoint else 0
        self.guard = guard = HiddenStateGuard(self._folder, self._states, self.loop, committed)
        if checkpoint:
            yield from self._replay(guard, checkpoint)
        if self.interrupted:
            return
        done = self._rounds_to_skip(checkpoint, may_play) if checkpoint else 0
        if self._progress and done < total:
            self._progress.begin(done, total)
        for round in range(done + 1, total + 1):
            if not may_play(self.loop, round):
                return
            guard.begin_round(round)
            loop, self.round = self.loop, round
            try:
                yield self.round
            except GeneratorExit:
                if self.round and self.loop == loop and not self.interrupted:
                    self._leave()
                raise
            if self.interrupted:  # and the app has caught that inside the round
                return
            self._end_line()
            changes, self._changes = self._changes, PendingChanges()
            try:
                guard.end_round(round, changes)
                self._commit(self._stage(left_early=False), changes)
            finally:
                self.round = 0

    def settle(self) -> None:
        """Commit a round that the app has left with `break`. The function goes on, so that was on purpose."""
        # Unless this is a `finally` or `except` block, which the exception may yet escape.
        if sys.exception() is self._callers_exception:
            self._commit_left()

    def finish(self) -> None:
        """Wrap up once the function has returned.

        What it did after its last round is not committed: a resume redoes it.
        """
        if self.interrupted and self.round:
            self._roll_back()
        if self.round and self.guard and self.guard.is_replaying:
            self._end_replay(self.guard, self._checkpoints[self.loop], left_early=True)
        if self.round:  # something still holds the loop's iterator
            self._leave()
        self._commit_left()
        self._log_last_epsilon()
        self._end_line()
        with writing(self._folder.path):
            self._journal.record_last_turnouts(self._changes.turnouts)
        self._folder.append_metrics(self._changes.lines)

    def abandon(self) -> None:
        """Mark the run as over, so that an iterator that is closed late does not write."""
        self.round = 0

    def versions(self, cohort: Sequence[int] | None) -> dict[int, bytes]:
        """The states that these clients start from, or all that there are."""
        versions = self._journal.versions(cohort, self.loop)
        for changes in (self._left.changes, self._changes) if self._left else (self._changes,):
            if changes.versions:
                wanted = changes.versions.keys() if cohort is None else changes.versions.keys() & cohort
                versions |= {index: changes.versions[index] for index in wanted}
        return versions

    def accept(self, versions: Mapping[int, bytes]) -> None:
        """Make these the clients' current states. They commit with the round."""
        pending = self._changes.versions
        # Not forgotten yet: a sealed result may name them, if this round is played again.
        self._changes.superseded += (pending[index] for index in versions if index in pending)
        pending.update(versions)

    def remember(self, key: str, spool: Spool | None) -> None:
        """Commit an exchange's files under this key with the round, or with None drop them."""
        self._changes.exchanges[key] = spool

    def add_turnout(self, name: str, task: str, turnout: ParticipationCount) -> None:
        """Count how a client has fared in an exchange."""
        turnouts = self._changes.turnouts
        turnouts[name, task] = turnouts.get((name, task), ParticipationCount()) + turnout

    def record(self, lines: Sequence[str], after: int) -> None:
        """For an app with rounds of its own, as Flower's: put lines of metrics, and the turnouts, in the journal."""
        self._folder.prepare_metrics()
        with writing(self._folder.path):
            self._journal.add_progress(lines, after, self._changes.turnouts)
        self._changes.turnouts.clear()

    def note(self, key: str, value: Any) -> None:
        """Keep something of Covey's own, in JSON, as `run.state` keeps the app's."""
        self._changes.notes[key] = value

    def held(self) -> nested.Value:
        """The values in all of the run's states, as they are."""
        return self._states.values()

    def noted(self, key: str) -> Any:
        """The latest value that `note` was given for this key, committed or not. None if there is none."""
        for changes in (self._changes, self._left.changes) if self._left else (self._changes,):
            if key in changes.notes:
                return changes.notes[key]
        return self._journal.noted(key, self.loop)

    def _fast_forward(self, total: int) -> LoopCheckpoint | None:
        """If this loop has a commit, put everything back as that left it, and return it."""
        checkpoint = self._checkpoints.get(self.loop)
        if checkpoint is None:
            self._states.begin_loop(None)
            if total == 0:  # a later resume may raise it, and will need the state as it is now
                changes, self._changes = self._changes, PendingChanges()
                self._commit(self._stage(left_early=False), changes)
            return None
        if checkpoint.site not in (None, self._site):
            raise ResumeRefused(
                f"loop {self.loop} of the resumed run is not the one that was committed. The server function "
                "must reach its run.rounds() loops in the same order each time; finished ones are skipped for it"
            )
        if checkpoint.round > total:
            raise ResumeRefused(
                f"{self._folder.path} holds {checkpoint.round} rounds, and a run cannot go back to round {total}, "
                "whose state is gone. Ask for at least as many, or start a new run with another --out"
            )
        self._fleet.forget(self._changes.versions.values())
        self._changes = PendingChanges()
        self._states.begin_loop(self._journal.states(checkpoint))
        if self._fleet.now is not None:
            self._fleet.now = self.noted(_TIME) or 0.0
        return checkpoint

    def _replay(self, guard: HiddenStateGuard, checkpoint: LoopCheckpoint) -> Generator[int, None, None]:
        """Play a committed round again, if the app has kept variables outside the state. Nothing commits."""
        replay = guard.begin_replay(checkpoint, self._total)
        if replay is None:
            return
        self.round, state_before = replay
        self._states.begin_loop(state_before)
        try:
            yield self.round
        except GeneratorExit:
            if self.round and not self.interrupted:
                try:
                    self._end_replay(guard, checkpoint, left_early=True)
                except CoveyError as error:  # a closing generator has nobody to raise it to
                    self.fail(error)
            raise
        if not self.interrupted:
            self._end_replay(guard, checkpoint, left_early=False)

    def _end_replay(self, guard: HiddenStateGuard, checkpoint: LoopCheckpoint, left_early: bool) -> None:
        self._fleet.forget(self._changes.versions.values())
        self._changes, self.metrics, self.round = PendingChanges(), {}, 0
        has_same_state = self._journal.is_staged_as(checkpoint, self._states.snapshot())
        if not has_same_state:
            self._states.begin_loop(self._journal.states(checkpoint))
        guard.end_replay(has_same_state and left_early == checkpoint.left_early)

    def _rounds_to_skip(self, checkpoint: LoopCheckpoint, may_play: Callable[[int, int], bool]) -> int:
        """If this loop has more rounds now, the loops after it are undone."""
        total = self._total
        if checkpoint.left_early and checkpoint.round < total:
            logger.warning("loop %d was left in round %d, and stays finished", self.loop, checkpoint.round)
        if checkpoint.left_early or checkpoint.round >= total:
            return total
        if max(self._checkpoints) > self.loop:
            if not may_play(self.loop, checkpoint.round + 1):  # it was not extended, but ended early
                return total
            logger.warning("loop %d has been extended, so the loops after it will run again", self.loop)
            with writing(self._folder.path):
                self._journal.rewind(self.loop)
            self._checkpoints = self._journal.checkpoints()
            self._folder.rewrite_metrics()
        return checkpoint.round

    def _roll_back(self) -> None:
        """Give up the round under way, and put the state back as the last whole round left it."""
        self._changes, self.metrics, self.round = PendingChanges(), {}, 0
        checkpoint = self._checkpoints.get(self.loop)
        if checkpoint:
            self._states.roll_back(self._journal.states(checkpoint))
        elif self.guard:
            before = self.guard.state_before_round()
            if before:
                self._states.roll_back(before)

    def _leave(self) -> None:
        # Staged now, before the code after the loop can change the state: a resume runs that code again.
        self._end_line()
        try:
            assert self.guard
            self.guard.end_round(self.round, self._changes)
            self._left = _LeftRound(self._stage(left_early=True), self._changes)
        except CoveyError as error:  # a closing generator has nobody to raise it to
            self._left = _LeftRound(error, self._changes)
        self._changes = PendingChanges()
        self.round = 0

    def _commit_left(self) -> None:
        if self._failure:
            raise self._failure
        if self._left:
            staged, changes = self._left
            if isinstance(staged, CoveyError):
                raise staged
            self._left = None
            self._commit(staged, changes)

    def _stage(self, left_early: bool) -> LoopCheckpoint:
        with writing(self._folder.path):
            checksum = self._journal.stage(self.loop, self.round, self._states.snapshot())
        return LoopCheckpoint(self.loop, self.round, left_early, self._site, checksum)

    def _commit(self, checkpoint: LoopCheckpoint, changes: PendingChanges) -> None:
        if self._failure:
            raise self._failure
        self._folder.prepare_metrics()
        with writing(self._folder.path):
            self._folder.before_commit()
            self._fleet.forget(self._journal.commit(checkpoint, changes))
        self._checkpoints[checkpoint.loop] = checkpoint
        self._folder.append_metrics(changes.lines)
        if self._progress and checkpoint.round:
            self._progress.commit(json.loads(changes.lines[-1]))
        self.round_ended()

    def _end_line(self) -> None:
        """Metrics logged outside a round get a line of their own: round 0 before any loop, null after one."""
        if self.round and self._fleet.now is not None:
            self.metrics[_TIME] = self._changes.notes[_TIME] = self._fleet.now
        if self.round or self.metrics:
            spent = self.privacy_spent()
            if EPSILON in self.metrics or NO_EPSILON in spent:
                self.metrics |= spent
            line: dict[str, Any] = {"round": self.round or (None if self.loop else 0)}
            if self.round and self.loop > 1:
                line["loop"] = self.loop
            line |= nested.map_leaves(_finite_or_null, self.metrics)
            self._changes.lines.append(json.dumps(line, allow_nan=False))
            self.metrics = {}

    def _log_last_epsilon(self) -> None:
        """If more has been spent than the last line with an epsilon says, as after a crash, add a line."""
        spent = self.privacy_spent()
        if spent:
            lines = map(json.loads, reversed([*self._journal.lines(), *self._changes.lines]))
            last: dict[str, Any] = next((line for line in lines if EPSILON in line), {})
            if last.get(EPSILON, 0) != _finite_or_null(spent[EPSILON]):
                self.metrics |= spent

    def _refuse_inside_round(self, call: str) -> None:
        if self.round:
            raise UsageError(f"{call} was called inside round {self.round}; call it before or after the loop")


def _finite_or_null(leaf: nested.Value) -> nested.Value:
    return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf
