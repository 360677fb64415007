"""One job's replicas: starting them together, and deciding what follows when one ends."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from covey.coordinator.scheduling.packing import Demand, Resources
from covey.coordinator.scheduling.plan import Allocation, QueuedJob, QueuePosition, ReplicaPlacement
from covey.coordinator.scheduling.progress import (
    LIVE,
    FinalState,
    JobChange,
    JobProgress,
    ReplicaPhase,
    ReplicaProgress,
)
from covey.core.errors import sample
from covey.core.text.units import show_seconds
from covey.protocol.messages import ClientLeftOut, JobInfo
from covey.protocol.replicas import Address, ReplicaExit
from covey.protocol.specs import CustomSpec, ReplicatedSpec
from covey.protocol.states import MAX_LEFT_OUT, UNFINISHED, ExitCause, JobState, Notice, ReplicaRole

MAX_BACK_OFF_SECONDS = 60.0
REPLACEMENT_SECONDS = 60.0  # how long the others hold their places for a lost replica that fits nowhere
_SETTLE_SECONDS = 1.0  # a primary that is about to succeed breaks its peers' connections first
# How long workers that are busy may outlast the primary. SageMaker waits for all hosts, by default for a day.
_WORKER_SECONDS, _SAGEMAKER_SECONDS = 600.0, 86400.0
_SAVE_SECONDS = 5.0
_SLOW_START_SECONDS = 3.0
_BLAMELESS = (ExitCause.FINISHED, ExitCause.STOPPED, ExitCause.LOST)


class Gang:
    """One unfinished job and its replicas, of which a federated job has none. Times are seconds since the epoch.

    A job ends or is queued again in two steps: `conclude` gives it a verdict, and it takes that state once its replicas
    are gone.
    """

    def __init__(self, job: JobInfo, progress: JobProgress, arrival: int, on_change: Callable[["Gang"], None]) -> None:
        self.job, self.id, self.rules = job, job.id, job.scheduling
        self.state, self.reason, self.attempts, self.progress = job.state, job.reason, job.attempts, progress
        self.own_position = QueuePosition(-self.rules.priority, self.rules.strategy == "spot", arrival)
        self.position = self.own_position  # which may be better while it holds up its group
        self._engine_job = job.id if self.rules.engine else None
        self.demand = Demand.of(job.spec, self._engine_job) if isinstance(job.spec, CustomSpec) else None
        self._on_change = on_change
        self._by: str | None = None
        self._events: list[tuple[str, str]] = []
        self._saved_at = progress.ran
        self._counted_to: float | None = None
        self._placed_at: float | None = None
        self.preparing_for = 0.0
        self.is_held = False  # a federated job takes its final state only once its last files are written

    @property
    def replicas(self) -> list[ReplicaProgress]:
        """The state of each replica, by rank."""
        return self.progress.replicas

    @property
    def has_started(self) -> bool:
        """Whether it has had a start since it was submitted, or last resumed."""
        return self.attempts > (self.progress.reopenings[-1].attempts if self.progress.reopenings else 0)

    def allocations(self) -> Iterator[Allocation]:
        """The room that its replicas take up on nodes."""
        leaving = self.progress.verdict is not None
        for replica, need in zip(self.replicas, self.demand.needs if self.demand else (), strict=False):
            if replica.node and replica.phase in (*LIVE, ReplicaPhase.FAILED):
                yield Allocation(self.position, self.id, replica.node, need, replica.gpus, leaving)

    def rooms(self) -> Sequence[Resources]:
        """The resources to ask an engine for, one for each replica."""
        return self.demand.needs if self.demand else ()

    def request(self) -> QueuedJob | None:
        """The room to ask the plan for: for all replicas while the job is queued, and later for lost ones."""
        if not self.demand or self.progress.verdict:
            return None
        if self.state is JobState.QUEUED:
            return QueuedJob(self.position, self.id, self.demand)
        needs = tuple(self.demand.needs[rank] for rank in self._ranks(ReplicaPhase.UNPLACED))
        return QueuedJob(self.position, self.id, self.demand._replace(needs=needs)) if needs else None

    def place(self, placements: Sequence[ReplicaPlacement]) -> None:
        """Give the replicas of `request` their nodes, which are then told to prepare them."""
        is_whole = self.state is JobState.QUEUED
        self.progress.replicas = self.replicas or [ReplicaProgress() for _ in placements]
        ranks = range(len(placements)) if is_whole else self._ranks(ReplicaPhase.UNPLACED)
        for rank, placement in zip(ranks, placements, strict=True):
            replica = self.replicas[rank]
            replica.node, replica.gpus, replica.findable = placement.node, placement.gpus, False
            self._relaunch(replica, delay=0)
        nodes = sample(sorted({placement.node for placement in placements}))
        if is_whole:
            self.state, self.reason, self.attempts = JobState.STARTING, None, self.attempts + 1
            self.note(JobState.STARTING, f"on {nodes}")
        else:
            self.note("restarted", f"{sample([self._name(rank) for rank in ranks])} on {nodes}")

    def ready(self, rank: int, address: Address) -> None:
        """Note that a replica is prepared. They all start once each has an address."""
        replica = self.replicas[rank]
        if replica.phase is ReplicaPhase.PLACED:
            replica.phase, replica.host, replica.port, replica.findable = (
                ReplicaPhase.READY,
                address.host,
                address.port,
                True,
            )
            self._release()
            self._on_change(self)

    def ended(self, rank: int, exit: ReplicaExit, now: float) -> None:
        """Note a replica's exit, and decide what follows for the job."""
        replica = self.replicas[rank]
        self._note_end(rank, exit, now)
        if exit.cause is ExitCause.FINISHED and rank == 0:
            was_halting = self.progress.verdict is not None
            self._succeed()
            if not was_halting:
                self._await_workers(now)
        elif self.progress.verdict or exit.cause is ExitCause.FINISHED:
            self._finish()
        elif exit.is_final:
            self.conclude(JobState.FAILED, self._describe_exit(rank))
        elif exit.cause in _BLAMELESS:
            self._lose(rank)
        else:
            replica.phase = ReplicaPhase.FAILED
            replica.findable &= self.state is JobState.RUNNING

    def notify(self, notice: Notice, ranks: Iterable[int]) -> None:
        """Send a notice to those of these replicas that are running."""
        for rank in set(ranks) & set(self._ranks(ReplicaPhase.RUNNING)):
            self.replicas[rank].notices.append(notice)
        self._on_change(self)

    def preempt(self, by: str) -> None:
        """Stop the job to make room for the job `by`."""
        self.note("preempted", f"by job {by}")
        self._interrupt(f"pre-empted by job {by}")

    def conclude(self, state: JobState, reason: str | None, by: str | None = None, blames_first: bool = False) -> None:
        """Halt the replicas, and then take `state`. The first final state that is decided stands."""
        if self.progress.verdict and self.progress.verdict.halts_at and self._needs_workers() and self._working_peers():
            self.progress.verdict = None  # it has not succeeded until they have finished
        self._halt_now()
        verdict = self.progress.verdict
        if self.state in UNFINISHED and (
            verdict is None or (verdict.state is JobState.QUEUED and state != verdict.state)
        ):
            self.progress.verdict = FinalState(state=state, reason=reason, by=by, blames_first=blames_first)
            self._on_change(self)
        self._finish()

    def release_hold(self) -> None:
        """Let a federated job take its final state, as its last files have been written."""
        self.is_held = False
        self._finish()

    def name_left_out(self, clients: Sequence[ClientLeftOut]) -> None:
        """Keep the clients that a federated job has left out so far."""
        first = list(clients[:MAX_LEFT_OUT])
        if first != self.progress.left_out:
            self.progress.left_out = first
            self._on_change(self)

    def count_time(self, uptime: float) -> None:
        """Bring the job's running time up to date. Call it after anything that may start or stop a replica."""
        if self._counted_to is not None:
            self.progress.ran += uptime - self._counted_to
        self._counted_to = uptime if not self.demand or self._ranks(ReplicaPhase.RUNNING) else None
        self._placed_at = (self._placed_at or uptime) if self._ranks(ReplicaPhase.PLACED) else None
        self.preparing_for = uptime - (self._placed_at or uptime)

    def waiting_for(self, note: str | None) -> str | None:
        """What a job that has started is waiting for, if anything. `note` is what the plan says of it."""
        return note or (self.unprepared() if self.preparing_for > _SLOW_START_SECONDS else None)

    def unprepared(self) -> str:
        """Name the replicas that their nodes are still preparing."""
        names = [f"{self._name(rank)} on {self.replicas[rank].node}" for rank in self._ranks(ReplicaPhase.PLACED)]
        return f"preparing {sample(names, 4)}"

    def advance(self, now: float, silence: Callable[[str], float]) -> None:
        """Apply timeouts, and retry or give up on failed replicas.

        `silence` gives the time since a node's last poll.
        """
        timeout = self.rules.timeout
        if timeout:
            if self.progress.ran >= timeout:
                self.conclude(JobState.TIMED_OUT, f"it has run for its timeout of {show_seconds(timeout)}")
            elif self.progress.ran - self._saved_at > _SAVE_SECONDS:
                self._on_change(self)
        halts_at = self.progress.verdict and self.progress.verdict.halts_at
        if halts_at and (not self._working_peers() or (now >= halts_at and not self._needs_workers())):
            self._halt_now()
        elif halts_at and now >= halts_at:
            names, waited = sample(list(map(self._name, self._working_peers()))), show_seconds(self._patience())
            self.conclude(
                JobState.FAILED, f"{names} had not finished {waited} after the primary; raise --grace to wait"
            )
        if self.progress.verdict or self.state not in (JobState.STARTING, JobState.RUNNING):
            return
        failed = self._ranks(ReplicaPhase.FAILED)
        if failed:
            # A failure may only be the echo of a lost node, so every node of the job has to be heard first.
            since = now - max(self.replicas[rank].reported for rank in failed)
            heard = all(silence(r.node) <= since for r in self.replicas if r.node and r.phase in LIVE)
            if heard and (since >= _SETTLE_SECONDS or self.replicas[0].phase is not ReplicaPhase.RUNNING):
                self._judge(failed, now)
        for rank in self._ranks(ReplicaPhase.UNPLACED):
            if now - self.replicas[rank].reported > REPLACEMENT_SECONDS:
                self.conclude(JobState.QUEUED, f"{self._describe_exit(rank)}, and found no other place")

    def change(self) -> JobChange:
        """Take what has to be stored: the job's state, and the events since the last call."""
        events, self._events, self._saved_at = self._events, [], self.progress.ran
        progress = self.progress.model_copy(deep=True)
        return JobChange(self.id, self.state, self.reason, self._by, self.attempts, progress, events)

    def _note_end(self, rank: int, exit: ReplicaExit, now: float) -> None:
        replica = self.replicas[rank]
        replica.phase, replica.cause, replica.detail = ReplicaPhase.ENDED, exit.cause, exit.detail
        replica.exited, replica.reported, replica.is_unsaved = now - exit.age, now, exit.is_unsaved
        replica.peak_memory = max(replica.peak_memory, exit.peak_memory)
        self.note("replica_ended", self._describe_exit(rank))

    def _succeed(self) -> None:
        """Let the job succeed: it was done before any order to stop reached it, whatever became of the others since."""
        if self.progress.verdict and self.progress.verdict.state is not JobState.CANCELLED:
            self.progress.verdict = None
        self.conclude(JobState.SUCCEEDED, None)

    def _await_workers(self, now: float) -> None:
        """Put off the order to stop, so that a worker that is a little behind the primary can write its outputs."""
        if self.progress.verdict and self._working_peers():
            self.progress.verdict.halts_at = now + self._patience()
            self.notify(Notice.PRIMARY_FINISHED, self._working_peers())  # their nodes stop those that are idle

    def _patience(self) -> float:
        """How long workers may outlast the primary. An idle one gets the grace period, so a busy one needs more."""
        return self.rules.grace + (_SAGEMAKER_SECONDS if self._needs_workers() else _WORKER_SECONDS)

    def _needs_workers(self) -> bool:
        return isinstance(self.job.spec, CustomSpec) and self.job.spec.awaits_workers

    def _workers(self) -> list[int]:
        """The ranks of the workers that may have outputs to write. With a parameter server, none ends by itself."""
        parts = self.job.spec.parts() if isinstance(self.job.spec, CustomSpec) else []
        workers = [rank for rank, part in enumerate(parts) if part is ReplicaRole.WORKER]
        return [] if ReplicaRole.PARAMETER_SERVER in parts else workers

    def _working_peers(self) -> list[int]:
        return [rank for rank in self._workers() if self.replicas[rank].phase is ReplicaPhase.RUNNING]

    def _halt_now(self) -> None:
        if self.progress.verdict and self.progress.verdict.halts_at:
            self.progress.verdict.halts_at = None
            self._on_change(self)

    def _release(self) -> None:
        if self.progress.verdict or not all(replica.findable for replica in self.replicas):
            return
        for rank in self._ranks(ReplicaPhase.READY):
            self.replicas[rank].phase = ReplicaPhase.RUNNING
        if self.state is JobState.STARTING:
            self.state = JobState.RUNNING
            self.note(JobState.RUNNING, "")

    def _lose(self, rank: int) -> None:
        for replica in self.replicas:
            replica.shaken |= replica.phase in (ReplicaPhase.RUNNING, ReplicaPhase.FAILED)
        if self.rules.disable_retries or self._restarts_whole() or not self._ranks(*LIVE):
            self._interrupt(self._describe_exit(rank))
        else:
            self.replicas[rank].phase, self.replicas[rank].findable = ReplicaPhase.UNPLACED, False

    def _interrupt(self, cause: str) -> None:
        if self.rules.disable_retries and self.state is JobState.RUNNING:  # or else there is nothing to try again
            self.conclude(JobState.FAILED, f"{cause}, and disable_retries is set")
        else:
            self.conclude(JobState.QUEUED, cause)

    def _judge(self, failed: list[int], now: float) -> None:
        blamed = [self.replicas[rank] for rank in failed if not self.replicas[rank].shaken]
        if any(replica.failures >= self.rules.retries for replica in blamed):
            return self.conclude(JobState.FAILED, self._describe_exit(self._first_to_fail()), blames_first=True)
        for replica in self.replicas if blamed and self._restarts_all() else blamed:
            replica.failures += 1
        delay = min(2.0 ** min(max((replica.failures for replica in blamed), default=0) - 1, 10), MAX_BACK_OFF_SECONDS)
        if self._restarts_whole():
            self.progress.not_before = now + delay
            return self.conclude(JobState.QUEUED, self._describe_exit(self._first_to_fail()), blames_first=True)
        for rank in failed:
            self._relaunch(self.replicas[rank], delay)
            self.note("restarted", f"{self._name(rank)}, after {show_seconds(delay)}")
        return None

    def _relaunch(self, replica: ReplicaProgress, delay: float) -> None:
        replica.phase, replica.attempt, replica.delay, replica.shaken = (
            ReplicaPhase.PLACED,
            replica.attempt + 1,
            delay,
            False,
        )
        replica.notices = []

    def _finish(self) -> None:
        verdict = self.progress.verdict
        if not verdict or self._ranks(*LIVE) or self.is_held:
            return
        unsaved = [rank for rank, replica in enumerate(self.replicas) if replica.is_unsaved]
        if unsaved and verdict.state is JobState.SUCCEEDED:
            verdict = FinalState(state=JobState.FAILED, reason=self._describe_exit(unsaved[0]))
        needed = self._workers() if verdict.state is JobState.SUCCEEDED and self._needs_workers() else []
        short = [rank for rank in needed if self.replicas[rank].cause is not ExitCause.FINISHED]
        if short:
            verdict = FinalState(
                state=JobState.FAILED, reason=f"the primary has finished, but {self._describe_exit(short[0])}"
            )
        self.state, self._by, self.progress.verdict = verdict.state, verdict.by, None
        self.reason = self._describe_exit(self._first_to_fail()) if verdict.blames_first else verdict.reason
        for replica in self.replicas:
            replica.phase = ReplicaPhase.ENDED
        if self.state is JobState.QUEUED:
            self.reason = (self.reason or "").partition("\n")[0].removesuffix(":")
            self.note("requeued", self.reason)
        self._on_change(self)

    def _first_to_fail(self) -> int:
        ranks = [
            rank
            for rank in self._ranks(ReplicaPhase.FAILED, ReplicaPhase.ENDED)
            if self.replicas[rank].cause not in _BLAMELESS
        ]
        return min(ranks, key=lambda rank: self.replicas[rank].exited)

    def _restarts_all(self) -> bool:
        return self.rules.restart_job_on_worker_restart and not self.rules.disable_retries

    def _restarts_whole(self) -> bool:
        return self._restarts_all() or len(self.replicas) == 1 or self.state is JobState.STARTING

    def _ranks(self, *phases: ReplicaPhase) -> list[int]:
        return [rank for rank, replica in enumerate(self.replicas) if replica.phase in phases]

    def _name(self, rank: int) -> str:
        assert isinstance(self.job.spec, ReplicatedSpec)
        return self.job.spec.replica_names()[rank]

    def _describe_exit(self, rank: int) -> str:
        return f"{self._name(rank)} {self.replicas[rank].detail}"

    def note(self, type: str, message: str) -> None:
        """Add an event to the job's history."""
        self._events.append((type, message))
        self._on_change(self)
