"""Carrying out what `reconcile` decides, for one engine.

A pilot is enrolled before its claim is made, and names that claim. So after any crash or lost answer, the store and the
engine together say what there is: a claim with no pilots is cancelled, and a pilot with no claim is replaced.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from covey.coordinator.presence import Presence
from covey.coordinator.provisioning.reconcile import Pilot, PilotDemand, reconcile
from covey.coordinator.scheduler import Scheduler
from covey.coordinator.scheduling.gang import Gang
from covey.coordinator.scheduling.progress import ReplicaPhase
from covey.coordinator.store import access
from covey.coordinator.store.database import Database
from covey.coordinator.timeouts import Timeouts
from covey.core.console.terminal import clipped
from covey.core.errors import CoveyError
from covey.engines.engine import Claim, ClaimState, ClaimStatus, Engine, EngineRefusal
from covey.protocol import tokens
from covey.protocol.messages import Node
from covey.protocol.pilots import PilotBinding, ReplicaResources, Ticket
from covey.protocol.replicas import ReplicaExit
from covey.protocol.specs import ContainerProgram, CustomSpec, ElasticSpec, ReplicatedSpec
from covey.protocol.states import OUT_OF_MEMORY, EngineName, ExitCause, JobState

logger = logging.getLogger("covey")

MAX_WAITING = 100  # jobs in an engine's queue. The rest wait in ours
MAX_CRASHES = 3  # of a job's pilots in a row, before any was heard
_TICK_SECONDS, _SLOWEST_SECONDS = 0.2, 10.0
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5.0, 600.0
_CANCEL_DELAY_SECONDS = 3.0  # for a dismissed pilot to end by itself, which Slurm's accounts show as a success
_VERDICTS = {
    ClaimState.TIMED_OUT: JobState.TIMED_OUT,
    ClaimState.CANCELLED: JobState.CANCELLED,
    ClaimState.IMPOSSIBLE: JobState.FAILED,
}
_NEVER_MADE = ClaimStatus(ClaimState.LOST, "")


class CoordinatorAddress(NamedTuple):
    """How pilots reach this coordinator."""

    url: str
    fingerprint: str
    patience: float | None


@dataclass
class Provisioner:
    """Starts, watches and cancels the pilots of the jobs on one engine."""

    name: EngineName
    engine: Engine
    callback: CoordinatorAddress
    scheduler: Scheduler
    presence: Presence
    db: Database
    reload: Callable[[Sequence[str]], Awaitable[None]]  # these nodes
    timeouts: Timeouts

    def __post_init__(self) -> None:
        self._seen: dict[str, ClaimStatus] = {}
        self._since: dict[str, float] = {}  # when each claim was first seen running
        self._broken: set[str] = set()  # running claims that hold room for a pilot that is gone
        self._cancel_at: dict[str, float] = {}
        self._crashes: Counter[str] = Counter()
        self._misses: Counter[str] = Counter()  # by job: tries to grow that have come to nothing
        self._setbacks: dict[str, tuple[float, str]] = {}  # by job: when to ask again, and why
        self._complaint = ""

    async def run(self) -> None:
        """Reconcile until cancelled. The engine is asked less and less often while nothing changes on our side."""
        state, changed, looked = None, 0.0, -_SLOWEST_SECONDS
        while True:
            now, pilots = self._now(), self._pilots()
            before, state = state, (self._demands(), [(pilot.name, pilot.online) for pilot in pilots])
            if state != before:
                changed = now
            slowest = _SLOWEST_SECONDS if any(state) or self._cancel_at or self._complaint else 30 * _SLOWEST_SECONDS
            if now - looked >= min((now - changed) / 8 + 0.5 * (now != changed), slowest):
                looked = now
                try:
                    await self._step()
                    self._complaint = ""
                except (CoveyError, OSError) as error:
                    self._complain(f"{error}; trying again")
            await asyncio.sleep(_TICK_SECONDS)

    async def _step(self) -> None:
        claim_statuses = await asyncio.to_thread(self.engine.look)
        now, nodes = self._now(), {node.name: node for node in self._pilots()}
        pilots = [self._pilot(node, node.pledge) for node in nodes.values() if node.pledge]
        for claim in {pilot.pledge.claim for pilot in pilots} - claim_statuses.keys():
            last = self._seen.get(claim)
            detail = last and (
                last.detail if last.state is ClaimState.RUNNING else f"{claim} was removed before it started"
            )
            claim_statuses[claim] = _NEVER_MADE._replace(detail=detail or "")
        running = [claim for claim, claim_status in claim_statuses.items() if claim_status.state is ClaimState.RUNNING]
        self._seen, self._since = claim_statuses, {claim: self._since.get(claim, now) for claim in running}
        demands = self._demands()
        running_for = {claim: now - at for claim, at in self._since.items()}
        steps = reconcile(demands, pilots, claim_statuses, running_for, self.timeouts)
        self._explain(demands, pilots)
        gone = [*steps.lost, *steps.dismissed]
        self.presence.mark_as_gone(gone)  # before any plan can use them again
        self._broken = (self._broken | {pilot.pledge.claim for pilot in pilots if pilot.name in gone}) & {*running}
        self._handle_losses([(pilot, steps.lost[pilot.name]) for pilot in pilots if pilot.name in steps.lost])
        for pilot in pilots:  # the engine may well choose the same machine again
            demand = demands.get(pilot.pledge.job)
            if pilot.name in steps.dismissed and demand and pilot.name in demand.unfit:
                self._hold_off(pilot.pledge.job, f"{pilot.name} was left out")
        await self.scheduler.save()
        await self._cancel(steps.cancelled)
        if gone:
            await self.db.run(access.remove_pilots, [nodes[name] for name in gone])
            await self.reload(gone)
        for job, resources in steps.lacking.items():
            await self._claim(job, resources)

    def _demands(self) -> dict[str, PilotDemand]:
        schedule, demands = self.scheduler.schedule, {}
        gangs = [gang for gang in schedule.gangs.values() if gang.rules.engine is self.name and schedule.is_due(gang)]
        # These go as soon as they are idle, since the room in their claim may be all that there is for a replacement.
        stranded = {node.name for node in self._pilots() if node.pledge and node.pledge.claim in self._broken}
        for gang in [
            *(one for one in gangs if one.has_started),
            *[one for one in gangs if not one.has_started][:MAX_WAITING],
        ]:
            assert gang.demand
            resources = [room.as_replica_resources() for room in gang.rooms()]
            demands[gang.id] = PilotDemand(resources, gang.demand.avoid | stranded, _is_ending(gang))
        return demands

    def _explain(self, demands: Mapping[str, PilotDemand], pilots: Sequence[Pilot]) -> None:
        notes = self.scheduler.schedule.engine_notes
        self._crashes = Counter({job: count for job, count in self._crashes.items() if job in demands})
        self._misses = Counter({job: count for job, count in self._misses.items() if job in demands})
        self._setbacks = {job: setback for job, setback in self._setbacks.items() if job in demands}
        for job in demands:
            notes.pop(job, None)
        for pilot in pilots:
            job, claim_status = pilot.pledge.job, self._seen[pilot.pledge.claim]
            if job in demands and claim_status.state is ClaimState.WAITING:
                notes[job] = claim_status.detail
            elif job in demands and claim_status.state is ClaimState.RUNNING and pilot.silence is None:
                notes.setdefault(job, f"{self.name} has found room; waiting for it to call {self.callback.url}")
        notes |= {job: why for job, (_, why) in self._setbacks.items()}

    def _handle_losses(self, losses: Sequence[tuple[Pilot, ClaimStatus]]) -> None:
        schedule, told = self.scheduler.schedule, set()
        for pilot, (state, detail, _) in losses:
            job, detail = pilot.pledge.job, clipped(detail, 1500)
            gang = schedule.gangs.get(job)
            if not gang:
                continue
            if detail and (job, detail) not in told:
                told.add((job, detail))
                gang.note(self.name, detail)
                self._crashes[job] = self._crashes[job] + (state is not ClaimState.LOST) if pilot.silence is None else 0
            never_started = state in (ClaimState.CRASHED, ClaimState.IMPOSSIBLE) and pilot.silence is None
            if never_started and self._has_enough(gang):
                self._crashes[job] = 0
                self._hold_off(job, detail)
            elif state is ClaimState.TIMED_OUT and not gang.has_started:
                pass  # it has spent its time waiting for the job's other pilots, which is no part of a timeout
            elif state in _VERDICTS or self._crashes[job] >= MAX_CRASHES:
                gang.conclude(_VERDICTS.get(state, JobState.FAILED), detail)
            cause, how = (
                (ExitCause.MEMORY, OUT_OF_MEMORY) if state is ClaimState.OUT_OF_MEMORY else (ExitCause.LOST, "was lost")
            )
            for assignment in list(self.scheduler.assignments.of_node(pilot.name).values()):
                schedule.ended(
                    assignment,
                    ReplicaExit(cause=cause, detail=f"{how}: {detail or 'it is gone'}"),
                    self.scheduler.now(),
                )

    def _has_enough(self, gang: Gang) -> bool:
        """Whether it is an elastic job that trains with at least its minimum."""
        spec, running = gang.job.spec, [replica for replica in gang.replicas if replica.phase is ReplicaPhase.RUNNING]
        return isinstance(spec, ElasticSpec) and gang.state is JobState.RUNNING and len(running) >= spec.min_nodes

    def _hold_off(self, job: str, why: str) -> None:
        """A job that trains is not ended for a node that it could not get. It asks again, less and less often."""
        seconds = min(_RETRY_SECONDS * 2 ** min(self._misses[job], 10), _LONGEST_RETRY_SECONDS)
        self._misses[job] += 1
        self._setbacks[job] = self._now() + seconds, why

    async def _cancel(self, claims: Sequence[str]) -> None:
        now = self._now()
        self._cancel_at = {
            one: self._cancel_at.get(one, now + _CANCEL_DELAY_SECONDS * (one in self._since)) for one in claims
        }
        for claim in claims:
            if now >= self._cancel_at[claim]:
                await asyncio.to_thread(self.engine.cancel, claim)
                self._cancel_at[claim] = now + 6 * _SLOWEST_SECONDS

    async def _claim(self, job: str, resources: Counter[ReplicaResources]) -> None:
        gang = self.scheduler.schedule.gangs.get(job)
        if gang and not self._has_enough(gang) and self._misses.pop(job, None):
            self._setbacks.pop(job, None)  # it can wait to grow, but not to go on
        if self._now() < self._setbacks.get(job, (0,))[0]:
            return None
        self._setbacks.pop(job, None)
        for need, count in resources.items():
            for size in self._sizes(job, count):
                gang = self.scheduler.schedule.gangs.get(job)
                if not gang or _is_ending(gang):
                    return None
                claim = self._new_claim(gang, need, size)
                hashes = {name: tokens.hashed(credential) for name, credential in claim.ticket.credentials.items()}
                await self.db.run(access.add_pilots, hashes, claim.ticket.pledge)
                await self.reload(list(hashes))
                try:
                    await asyncio.to_thread(self.engine.start, claim)
                except EngineRefusal as refusal:
                    why = clipped(str(refusal), 1500)
                    if self._has_enough(gang):
                        gang.note(self.name, why)
                        self._hold_off(job, why)
                    else:
                        gang.conclude(JobState.FAILED, why)
                    return await self.scheduler.save()
                except CoveyError as error:
                    self._setbacks[job] = self._now() + _RETRY_SECONDS, f"{error}; trying again"
                    return None
        return None

    def _sizes(self, job: str, count: int) -> list[int]:
        """What a job cannot start without comes in one piece, or it would hold room that it cannot use.

        An elastic job takes the rest one by one, as they come free.
        """
        gang = self.scheduler.schedule.gangs.get(job)
        if not (self.engine.shares_claims and gang):
            return [1] * count
        spare = len(gang.rooms()) - gang.job.spec.min_nodes if isinstance(gang.job.spec, ElasticSpec) else 0
        return [count - spare] + [1] * spare if count > spare else [1] * count

    def _new_claim(self, gang: Gang, need: ReplicaResources, size: int) -> Claim:
        spec, name = gang.job.spec, f"{gang.id}-{secrets.token_hex(3)}"
        assert isinstance(spec, ReplicatedSpec)
        program = spec.program if isinstance(spec, CustomSpec) else None
        image = program.image if isinstance(program, ContainerProgram) else spec.runtime.image if spec.runtime else None
        names = [f"{name}-{number}" for number in range(size)] if size > 1 else [name]
        ticket = Ticket(
            server=self.callback.url,
            kind=spec.kind,
            pledge=PilotBinding(job=gang.id, engine=self.name, claim=name, berth=need),
            credentials={name: tokens.new(self.callback.fingerprint) for name in names},
            has_image=bool(image),
            patience=self.callback.patience,
        )
        seconds = gang.rules.timeout - gang.progress.ran if gang.rules.timeout else None
        return Claim(ticket, gang.rules, seconds, image, is_runtime=bool(spec.runtime))

    def _pilots(self) -> list[Node]:
        return [node for node in self.presence.nodes() if node.pledge and node.pledge.engine is self.name]

    def _pilot(self, node: Node, binding: PilotBinding) -> Pilot:
        silence = self.presence.silence(node.name) if self.presence.has_been_heard(node.name) else None
        is_busy = bool(self.scheduler.assignments.of_node(node.name))
        return Pilot(node.name, binding, is_busy, silence, self.presence.refusal(node.name))

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            logger.warning("%s", complaint)
        self._complaint = complaint
        self.scheduler.schedule.engine_notes |= dict.fromkeys(self._demands(), complaint)

    def _now(self) -> float:
        return self.scheduler.now().uptime


def _is_ending(gang: Gang) -> bool:
    return bool(gang.progress.verdict and gang.progress.verdict.state is not JobState.QUEUED)
