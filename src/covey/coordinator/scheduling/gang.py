"""One job's replicas: starting them together, and deciding what follows when one ends."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from covey.coordinator.scheduling.packing import Demand, Room
from covey.coordinator.scheduling.plan import Holding, Request, Seat, Standing
from covey.coordinator.scheduling.progress import LIVE, Change, Phase, Progress, Replica, Verdict
from covey.core.errors import sample
from covey.core.units import show_seconds
from covey.protocol.messages import ClientLeftOut, Job
from covey.protocol.replicas import Address, Exit
from covey.protocol.specs import CustomSpec, ReplicatedSpec
from covey.protocol.states import MAX_LEFT_OUT, UNFINISHED, Cause, Notice, Part, State

MAX_BACK_OFF_SECONDS = 60.0
REPLACEMENT_SECONDS = 60.0  # how long the others hold their places for a lost replica that fits nowhere
_SETTLE_SECONDS = 1.0  # a primary that is about to succeed breaks its peers' connections first
# How long workers that are busy may outlast the primary. SageMaker waits for all hosts, by default for a day.
_WORKER_SECONDS, _SAGEMAKER_SECONDS = 600.0, 86400.0
_SAVE_SECONDS = 5.0
_SLOW_START_SECONDS = 3.0
_BLAMELESS = (Cause.FINISHED, Cause.STOPPED, Cause.LOST)


class Gang:
    """A federated job is a gang of none. Times are seconds since the epoch."""

    def __init__(self, job: Job, progress: Progress, arrival: int, on_change: Callable[["Gang"], None]) -> None:
        self.job, self.id, self.rules = job, job.id, job.scheduling
        self.state, self.reason, self.attempts, self.progress = job.state, job.reason, job.attempts, progress
        self.standing = Standing(-self.rules.priority, self.rules.strategy == "spot", arrival)
        self._pledged = job.id if self.rules.engine else None
        self.demand = Demand.of(job.spec, self._pledged) if isinstance(job.spec, CustomSpec) else None
        self._on_change = on_change
        self._by: str | None = None
        self._events: list[tuple[str, str]] = []
        self._saved_at = progress.ran
        self._counted_to: float | None = None
        self._placed_at: float | None = None
        self.preparing_for = 0.0
        self.is_held = False  # a federated job takes its final state only once its last files are written

    @property
    def replicas(self) -> list[Replica]:
        return self.progress.replicas

    def holdings(self) -> Iterator[Holding]:
        leaving = self.progress.verdict is not None
        for replica, need in zip(self.replicas, self.demand.needs if self.demand else (), strict=False):
            if replica.node and replica.phase in (*LIVE, Phase.FAILED):
                yield Holding(self.standing, self.id, replica.node, need, replica.gpus, leaving)

    def rooms(self) -> Sequence[Room]:
        """To ask an engine for."""
        return self.demand.needs if self.demand else ()

    def request(self) -> Request | None:
        """For all of its replicas while it is queued, and later for those that were lost."""
        if not self.demand or self.progress.verdict:
            return None
        if self.state is State.QUEUED:
            return Request(self.standing, self.id, self.demand)
        needs = tuple(self.demand.needs[rank] for rank in self._ranks(Phase.UNPLACED))
        return Request(self.standing, self.id, self.demand._replace(needs=needs)) if needs else None

    def place(self, seats: Sequence[Seat]) -> None:
        is_whole = self.state is State.QUEUED
        self.progress.replicas = self.replicas or [Replica() for _ in seats]
        ranks = range(len(seats)) if is_whole else self._ranks(Phase.UNPLACED)
        for rank, seat in zip(ranks, seats, strict=True):
            replica = self.replicas[rank]
            replica.node, replica.gpus, replica.findable = seat.node, seat.gpus, False
            self._relaunch(replica, delay=0)
        nodes = sample(sorted({seat.node for seat in seats}))
        if is_whole:
            self.state, self.reason, self.attempts = State.STARTING, None, self.attempts + 1
            self.note(State.STARTING, f"on {nodes}")
        else:
            self.note("restarted", f"{sample([self._name(rank) for rank in ranks])} on {nodes}")

    def ready(self, rank: int, address: Address) -> None:
        if (replica := self.replicas[rank]).phase is Phase.PLACED:
            replica.phase, replica.host, replica.port, replica.findable = Phase.READY, address.host, address.port, True
            self._release()
            self._on_change(self)

    def ended(self, rank: int, exit: Exit, now: float) -> None:
        replica = self.replicas[rank]
        self._note_end(rank, exit, now)
        if exit.cause is Cause.FINISHED and rank == 0:
            was_halting = self.progress.verdict is not None
            self._succeed()
            if not was_halting:
                self._await_workers(now)
        elif self.progress.verdict or exit.cause is Cause.FINISHED:
            self._finish()
        elif exit.is_final:
            self.conclude(State.FAILED, self._tell(rank))
        elif exit.cause in _BLAMELESS:
            self._lose(rank)
        else:
            replica.phase = Phase.FAILED
            replica.findable &= self.state is State.RUNNING

    def notify(self, notice: Notice, ranks: Iterable[int]) -> None:
        """Have it told to those of these replicas that are running."""
        for rank in set(ranks) & set(self._ranks(Phase.RUNNING)):
            self.replicas[rank].notices.append(notice)
        self._on_change(self)

    def preempt(self, by: str) -> None:
        self.note("preempted", f"by job {by}")
        self._interrupt(f"pre-empted by job {by}")

    def conclude(self, state: State, reason: str | None, by: str | None = None, blames_first: bool = False) -> None:
        """Halt the replicas, and then take `state`. The first final state that is decided stands."""
        if self.progress.verdict and self.progress.verdict.halts_at and self._needs_workers() and self._working_peers():
            self.progress.verdict = None  # it has not succeeded until they have finished
        self._halt_now()
        verdict = self.progress.verdict
        if self.state in UNFINISHED and (verdict is None or (verdict.state is State.QUEUED and state != verdict.state)):
            self.progress.verdict = Verdict(state=state, reason=reason, by=by, blames_first=blames_first)
            self._on_change(self)
        self._finish()

    def let_go(self) -> None:
        """Nothing is left to do for a federated job that has its verdict."""
        self.is_held = False
        self._finish()

    def name_left_out(self, clients: Sequence[ClientLeftOut]) -> None:
        """Keep the clients that a federated job has left out so far."""
        if (first := list(clients[:MAX_LEFT_OUT])) != self.progress.left_out:
            self.progress.left_out = first
            self._on_change(self)

    def count_time(self, uptime: float) -> None:
        """Call after anything that may start or stop a replica."""
        if self._counted_to is not None:
            self.progress.ran += uptime - self._counted_to
        self._counted_to = uptime if not self.demand or self._ranks(Phase.RUNNING) else None
        self._placed_at = (self._placed_at or uptime) if self._ranks(Phase.PLACED) else None
        self.preparing_for = uptime - (self._placed_at or uptime)

    def waiting_for(self, note: str | None) -> str | None:
        """Once it has started. `note` is the plan's."""
        return note or (self.unprepared() if self.preparing_for > _SLOW_START_SECONDS else None)

    def unprepared(self) -> str:
        names = [f"{self._name(rank)} on {self.replicas[rank].node}" for rank in self._ranks(Phase.PLACED)]
        return f"preparing {sample(names, 4)}"

    def advance(self, now: float, silence: Callable[[str], float]) -> None:
        """`silence` says how long ago a node last said what it holds."""
        if timeout := self.rules.timeout:
            if self.progress.ran >= timeout:
                self.conclude(State.TIMED_OUT, f"it has run for its timeout of {show_seconds(timeout)}")
            elif self.progress.ran - self._saved_at > _SAVE_SECONDS:
                self._on_change(self)
        halts_at = self.progress.verdict and self.progress.verdict.halts_at
        if halts_at and (not self._working_peers() or (now >= halts_at and not self._needs_workers())):
            self._halt_now()
        elif halts_at and now >= halts_at:
            names, waited = sample(list(map(self._name, self._working_peers()))), show_seconds(self._patience())
            self.conclude(State.FAILED, f"{names} had not finished {waited} after the primary; raise --grace to wait")
        if self.progress.verdict or self.state not in (State.STARTING, State.RUNNING):
            return
        if failed := self._ranks(Phase.FAILED):
            # A failure may only be the echo of a lost node, so every node of the job has to be heard first.
            since = now - max(self.replicas[rank].reported for rank in failed)
            heard = all(silence(r.node) <= since for r in self.replicas if r.node and r.phase in LIVE)
            if heard and (since >= _SETTLE_SECONDS or self.replicas[0].phase is not Phase.RUNNING):
                self._judge(failed, now)
        for rank in self._ranks(Phase.UNPLACED):
            if now - self.replicas[rank].reported > REPLACEMENT_SECONDS:
                self.conclude(State.QUEUED, f"{self._tell(rank)}, and found no other place")

    def change(self) -> Change:
        events, self._events, self._saved_at = self._events, [], self.progress.ran
        progress = self.progress.model_copy(deep=True)
        return Change(self.id, self.state, self.reason, self._by, self.attempts, progress, events)

    def _note_end(self, rank: int, exit: Exit, now: float) -> None:
        replica = self.replicas[rank]
        replica.phase, replica.cause, replica.detail = Phase.ENDED, exit.cause, exit.detail
        replica.exited, replica.reported, replica.is_unsaved = now - exit.age, now, exit.is_unsaved
        replica.peak_memory = max(replica.peak_memory, exit.peak_memory)
        self.note("replica_ended", self._tell(rank))

    def _succeed(self) -> None:
        """It was done before any order to stop reached it, whatever became of the others since."""
        if self.progress.verdict and self.progress.verdict.state is not State.CANCELLED:
            self.progress.verdict = None
        self.conclude(State.SUCCEEDED, None)

    def _await_workers(self, now: float) -> None:
        """Put off the order to stop, so that a worker that is a little behind the primary can write its outputs."""
        if self.progress.verdict and self._working_peers():
            self.progress.verdict.halts_at = now + self._patience()
            self.notify(Notice.PRIMARY_FINISHED, self._working_peers())  # their nodes stop those that are idle

    def _patience(self) -> float:
        """An idle worker is stopped after the grace period, so a busy one has to get longer than that."""
        return self.rules.grace + (_SAGEMAKER_SECONDS if self._needs_workers() else _WORKER_SECONDS)

    def _needs_workers(self) -> bool:
        return isinstance(self.job.spec, CustomSpec) and self.job.spec.awaits_workers

    def _workers(self) -> list[int]:
        """Those that may have outputs to write. The workers of a parameter server never end by themselves."""
        parts = self.job.spec.parts() if isinstance(self.job.spec, CustomSpec) else []
        workers = [rank for rank, part in enumerate(parts) if part is Part.WORKER]
        return [] if Part.PARAMETER_SERVER in parts else workers

    def _working_peers(self) -> list[int]:
        return [rank for rank in self._workers() if self.replicas[rank].phase is Phase.RUNNING]

    def _halt_now(self) -> None:
        if self.progress.verdict and self.progress.verdict.halts_at:
            self.progress.verdict.halts_at = None
            self._on_change(self)

    def _release(self) -> None:
        if self.progress.verdict or not all(replica.findable for replica in self.replicas):
            return
        for rank in self._ranks(Phase.READY):
            self.replicas[rank].phase = Phase.RUNNING
        if self.state is State.STARTING:
            self.state = State.RUNNING
            self.note(State.RUNNING, "")

    def _lose(self, rank: int) -> None:
        for replica in self.replicas:
            replica.shaken |= replica.phase in (Phase.RUNNING, Phase.FAILED)
        if self.rules.disable_retries or self._restarts_whole() or not self._ranks(*LIVE):
            self._interrupt(self._tell(rank))
        else:
            self.replicas[rank].phase, self.replicas[rank].findable = Phase.UNPLACED, False

    def _interrupt(self, cause: str) -> None:
        if self.rules.disable_retries and self.state is State.RUNNING:  # or else there is nothing to try again
            self.conclude(State.FAILED, f"{cause}, and disable_retries is set")
        else:
            self.conclude(State.QUEUED, cause)

    def _judge(self, failed: list[int], now: float) -> None:
        blamed = [self.replicas[rank] for rank in failed if not self.replicas[rank].shaken]
        if any(replica.failures >= self.rules.retries for replica in blamed):
            return self.conclude(State.FAILED, self._tell(self._first_to_fail()), blames_first=True)
        for replica in self.replicas if blamed and self._restarts_all() else blamed:
            replica.failures += 1
        delay = min(2.0 ** min(max((replica.failures for replica in blamed), default=0) - 1, 10), MAX_BACK_OFF_SECONDS)
        if self._restarts_whole():
            self.progress.not_before = now + delay
            return self.conclude(State.QUEUED, self._tell(self._first_to_fail()), blames_first=True)
        for rank in failed:
            self._relaunch(self.replicas[rank], delay)
            self.note("restarted", f"{self._name(rank)}, after {show_seconds(delay)}")
        return None

    def _relaunch(self, replica: Replica, delay: float) -> None:
        replica.phase, replica.attempt, replica.delay, replica.shaken = Phase.PLACED, replica.attempt + 1, delay, False
        replica.notices = []

    def _finish(self) -> None:
        if not (verdict := self.progress.verdict) or self._ranks(*LIVE) or self.is_held:
            return
        unsaved = [rank for rank, replica in enumerate(self.replicas) if replica.is_unsaved]
        if unsaved and verdict.state is State.SUCCEEDED:
            verdict = Verdict(state=State.FAILED, reason=self._tell(unsaved[0]))
        needed = self._workers() if verdict.state is State.SUCCEEDED and self._needs_workers() else []
        if short := [rank for rank in needed if self.replicas[rank].cause is not Cause.FINISHED]:
            verdict = Verdict(state=State.FAILED, reason=f"the primary has finished, but {self._tell(short[0])}")
        self.state, self._by, self.progress.verdict = verdict.state, verdict.by, None
        self.reason = self._tell(self._first_to_fail()) if verdict.blames_first else verdict.reason
        for replica in self.replicas:
            replica.phase = Phase.ENDED
        if self.state is State.QUEUED:
            self.reason = (self.reason or "").partition("\n")[0].removesuffix(":")
            self.note("requeued", self.reason)
        self._on_change(self)

    def _first_to_fail(self) -> int:
        ranks = [rank for rank in self._ranks(Phase.FAILED, Phase.ENDED) if self.replicas[rank].cause not in _BLAMELESS]
        return min(ranks, key=lambda rank: self.replicas[rank].exited)

    def _restarts_all(self) -> bool:
        return self.rules.restart_job_on_worker_restart and not self.rules.disable_retries

    def _restarts_whole(self) -> bool:
        return self._restarts_all() or len(self.replicas) == 1 or self.state is State.STARTING

    def _ranks(self, *phases: Phase) -> list[int]:
        return [rank for rank, replica in enumerate(self.replicas) if replica.phase in phases]

    def _name(self, rank: int) -> str:
        assert isinstance(self.job.spec, ReplicatedSpec)
        return self.job.spec.replica_names()[rank]

    def _tell(self, rank: int) -> str:
        return f"{self._name(rank)} {self.replicas[rank].detail}"

    def note(self, type: str, message: str) -> None:
        self._events.append((type, message))
        self._on_change(self)
