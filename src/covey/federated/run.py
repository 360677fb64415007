"""`Run`, which the server function is given: state, rounds, and exchanges with clients."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.console.tracebacks import call_site
from covey.core.errors import Damaged, UsageError
from covey.core.secrets.masking import masked_within
from covey.core.storage.files import DiskError
from covey.core.text import checks
from covey.core.values.nested import UnsupportedValue, Value, jsonable, plain
from covey.federated.aggregate.gathered import Gathered
from covey.federated.aggregate.sums import Mean
from covey.federated.eligibility import Eligibility
from covey.federated.exchange.privacy_options import Privacy
from covey.federated.exchange.request import GatherRequest
from covey.federated.exchange.secure_options import SecureAggregation
from covey.federated.exchange.sending import CallSender
from covey.federated.exchange.stream import StreamOptions
from covey.federated.exchange.tally import Aggregate
from covey.federated.fleet import Fleet
from covey.federated.gathering import Gatherer
from covey.federated.journal.commits import CommitTracker
from covey.federated.journal.run_folder import RunFolder
from covey.federated.journal.state import RunState
from covey.federated.position import RunPosition
from covey.federated.task import Call
from covey.federated.transforms.called_client import StateLost
from covey.federated.transforms.compression import Compression
from covey.federated.weights import roles


@dataclass(frozen=True)
class Rounds:
    """What `run.rounds()` returns: the round numbers, with a length.

    It is not itself an iterator, so a progress bar that holds it still lets us see a `break` at once.
    """

    _begin: Callable[[], Iterator[int]]
    _total: int

    def __iter__(self) -> Iterator[int]:
        return self._begin()

    def __len__(self) -> int:
        return self._total


class Run:
    """The server function's handle on its run: it holds state, counts rounds and calls clients.

    Covey makes it and passes it to the `@app.server` function.
    """

    def __init__(
        self, fleet: Fleet, folder: RunFolder, commits: CommitTracker, seed: int, grouping: Sequence[int]
    ) -> None:
        self._fleet = fleet
        self._commits = commits
        self._sender = CallSender(fleet, folder, commits, grouping)
        self._gatherer = Gatherer(self._sender, seed)
        self._position = RunPosition(seed, 0, 0, 0)
        self._rng = np.random.default_rng(self._position.server_entropy())
        self._protection: Mapping[str, Any] = {}  # the options that every exchange must have, inside a strategy's hook

    @property
    def clients(self) -> Sequence[str]:
        """The clients' names, by index. On devices it grows, as more of them enrol."""
        return self._fleet.names

    @property
    def out(self) -> Path:
        """The run's folder. Files that are left in it stay beside the model, and `covey pull` fetches them."""
        return self._sender.folder.path

    @property
    def rng(self) -> np.random.Generator:
        """The server's generator. It is seeded anew for each round, so a resumed run draws the same."""
        return self._rng

    def state(self, /, **initial: Value) -> RunState:
        """Declare what outlives a round. On resume, the last committed values come back instead."""
        self._commits.settle()
        return self._commits.state(initial)

    def rounds(self, n: int) -> Rounds:
        """Yield 1 to `n`, skipping the rounds that are committed and committing each one as it ends.

        The loop also ends when the privacy budget does not cover another round.
        """
        total, site = checks.whole_number("the number of rounds", n, least=0), call_site()
        self._commits.settle()

        def begin() -> Iterator[int]:
            rounds = self._commits.rounds(total, site, self._gatherer.may_play)
            try:
                for round in rounds:
                    self._update_position()
                    yield round
            finally:
                rounds.close()
                self._gatherer.end_loop()
                self._update_position()

        return Rounds(begin, total)

    def log(self, /, **metrics: Any) -> None:
        """Add to this round's line of `metrics.jsonl`. NaN and infinity are written as null."""
        self._commits.settle()
        try:
            checked = jsonable(plain(metrics))
        except UnsupportedValue as error:
            raise UsageError(f"run.log() was given {error}") from None
        if checked.pop("round", self._position.round) != self._position.round or "loop" in checked:
            raise UsageError("Covey writes the metrics 'round' and 'loop' itself; log yours under other names")
        self._commits.metrics |= masked_within(checked)

    def gather(
        self,
        call: Call,
        *,
        clients: int | Iterable[str | int] | None = None,
        fraction: float | None = None,
        min_clients: int | None = None,
        deadline: float | None = None,
        like: Value = None,
        aggregate: Aggregate = Mean(),  # noqa: B008
        secure: bool | SecureAggregation = False,
        privacy: Privacy | None = None,
        compress: Compression | None = None,
        max_weight: float | None = None,
        relative: bool = True,
        eligible: Eligibility | None = None,
        over_selection: float = 1.3,
    ) -> Gathered:
        """Run a task on a cohort of clients and combine their results.

        Args:
            call: `task.bind(...)`.
            clients: How many to draw, or a list of names or indices. All, if this and `fraction` are left out.
            fraction: The share of the clients to draw.
            min_clients: With fewer good results, raise `RoundFailed`. Half the cohort, or all of a list.
            deadline: Seconds that a client has for its task.
            like: A value with the names, shapes and dtypes that results must have. Without it, the
                majority decides.
            aggregate: `Mean()`, `Sum()`, `Median()`, `Collect()` and so on, or your own function of the results.
            secure: Let the server see only the sum.
            privacy: `CentralDP(...)` or `LocalDP(...)`.
            compress: `Quantize()` or `TopK(...)`.
            max_weight: No client's weight counts for more.
            relative: Clip, compress and discount what the task changed in the argument that has the results'
                layout. Pass False if it returns something else in that layout, such as gradients.
            eligible: `Eligibility(...)`, which says who may take part.
            over_selection: On devices, so many times the cohort are given the task, and the first to answer count.
        """
        self._commits.settle()
        options = (secure, privacy, compress, max_weight, relative, eligible, over_selection)
        request = GatherRequest(call, clients, fraction, min_clients, deadline, like, aggregate, *options)
        return self._exchange(self._gatherer.gather, request)

    def stream(
        self, call: Call, *, concurrency: int, max_staleness: int = 20, discount: float = 0.5, **options: Any
    ) -> Gathered:
        """As `gather`, with the first results to come back. The other clients work on, for a later round.

        A result from an earlier round counts as its change to that round's model, made to this round's.

        Args:
            call: What clients start on from now.
            concurrency: How many clients are kept at work.
            max_staleness: A task that is more rounds behind is given up.
            discount: A change that is `s` rounds old is divided by `(1 + s) ** discount`.
            options: Those of `gather`. A count or a fraction says how many results make a round, 10 by
                default, and a list who may take part. `like` is needed.
        """
        self._commits.settle()
        stream_options = StreamOptions(concurrency, max_staleness, discount)
        defaults = dict(Run.gather.__kwdefaults__ or {})
        unknown = sorted(options.keys() - defaults.keys())
        if unknown:
            raise UsageError(f"stream() has no option {unknown[0]!r}")
        return self._exchange(
            partial(self._gatherer.stream, options=stream_options), GatherRequest(call, **defaults | options)
        )

    @contextmanager
    def _requiring(self, protection: Mapping[str, Any]) -> Iterator[None]:
        """Refuse any exchange that lacks this `privacy=` and `secure=`, whoever asks for it."""
        before = self._protection
        self._protection = {**protection, **before}
        try:
            yield
        finally:
            self._protection = before

    def _exchange(
        self, carry_out: Callable[[GatherRequest, RunPosition], Gathered], request: GatherRequest
    ) -> Gathered:
        """Carry out a request. What cuts it short from outside must not pass for a `break`, if the app catches it."""
        for name, required in self._protection.items():
            if getattr(request, name) != required:
                raise UsageError(
                    f"a strategy's hook calls {request.call.task}() without the {name}= that fit() was given. Use "
                    "round.gather(args={...}), or for another task run.gather(..., **round.protection)"
                )
        guard, exchange = self._commits.guard, partial(carry_out, request, self._next_position())
        try:
            return (
                guard.exchange(request.call, request.clients, exchange) if guard and self._commits.round else exchange()
            )
        except KeyboardInterrupt:
            self._commits.interrupt()
            raise
        except (DiskError, Damaged, StateLost) as error:
            self._commits.fail(error)
            raise

    def _next_position(self) -> RunPosition:
        position, self._position = self._position, self._position._replace(call=self._position.call + 1)
        return position

    def _update_position(self) -> None:
        """Move the position and the generator to the round that has just begun, or out of the loop."""
        roles.in_round.set(bool(self._commits.round))
        self._position = RunPosition(self._position.seed, self._commits.loop, self._commits.round, 0)
        # In place, since the app may have kept `run.rng` in a variable.
        self._rng.bit_generator.state = np.random.PCG64(self._position.server_entropy()).state
