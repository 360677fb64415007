"""Deciding what to start and cancel, from the pilots that jobs need, the enrolled ones, and the engine's claims."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.coordinator.timeouts import DEFAULT_TIMEOUTS, Timeouts
from covey.engines.engine import ClaimState, ClaimStatus
from covey.protocol.pilots import PilotBinding, ReplicaResources
from covey.protocol.states import EngineName

FIRST_CALL_SECONDS = 120.0  # from the start of a claim. Python can be slow to load from a shared disk


class PilotDemand(NamedTuple):
    """The pilots that one job needs."""

    resources: Sequence[ReplicaResources]
    unfit: Collection[str] = ()  # pilots
    is_ending: bool = False  # it keeps what it has, and gets no more


class Pilot(NamedTuple):
    """What the coordinator knows of an enrolled pilot."""

    name: str
    pledge: PilotBinding
    is_busy: bool
    silence: float | None  # None if it has not been heard
    refusal: str | None = None  # why the coordinator refuses its requests


@dataclass
class ReconcileActions:
    """What the provisioner is to do."""

    lost: dict[str, ClaimStatus] = field(default_factory=dict)  # pilots, and why
    dismissed: list[str] = field(default_factory=list)  # pilots that no job needs
    cancelled: list[str] = field(default_factory=list)  # claims that have no pilots left
    lacking: dict[str, Counter[ReplicaResources]] = field(default_factory=dict)  # by job


def reconcile(
    demands: Mapping[str, PilotDemand],
    pilots: Sequence[Pilot],
    claim_statuses: Mapping[str, ClaimStatus],
    running_for: Mapping[str, float],
    timeouts: Timeouts = DEFAULT_TIMEOUTS,
) -> ReconcileActions:
    """Decide what to do. `claim_statuses` must have every pilot's claim, if only to say that it is gone."""
    steps, needed = ReconcileActions(), {job: Counter(demand.resources) for job, demand in demands.items()}
    for pilot in sorted(pilots, key=lambda pilot: (not pilot.is_busy, pilot.pledge.claim not in running_for)):
        job, claim, need = pilot.pledge.job, pilot.pledge.claim, pilot.pledge.berth
        loss = _loss(pilot, claim_statuses[claim], running_for.get(claim, 0), timeouts) if job in demands else None
        if job not in demands:
            steps.dismissed.append(pilot.name)
        elif loss:
            steps.lost[pilot.name] = loss
        elif pilot.is_busy or (needed[job][need] > 0 and pilot.name not in demands[job].unfit):
            needed[job][need] -= 1
        else:
            steps.dismissed.append(pilot.name)
    gone = {*steps.lost, *steps.dismissed}
    kept = {pilot.pledge.claim for pilot in pilots if pilot.name not in gone}
    steps.cancelled = [
        claim for claim, claim_status in claim_statuses.items() if claim_status.remains and claim not in kept
    ]
    steps.lacking = {job: +needed[job] for job, demand in demands.items() if +needed[job] and not demand.is_ending}
    return steps


def _loss(pilot: Pilot, claim_status: ClaimStatus, running_for: float, timeouts: Timeouts) -> ClaimStatus | None:
    """Why a pilot counts as lost, if it does.

    One that was requeued waits again, and its silence so far does not count.
    """
    if pilot.refusal:
        is_pod = pilot.pledge.engine is EngineName.KUBERNETES
        advice = "; build the pilots' image again, which COVEY_KUBERNETES_IMAGE names" if is_pod else ""
        return ClaimStatus(ClaimState.CRASHED, f"{pilot.name} is refused; {pilot.refusal}{advice}")
    if not claim_status.is_alive:
        return claim_status
    if pilot.silence is not None and timeouts.come_back < pilot.silence < running_for:
        return ClaimStatus(ClaimState.LOST, f"{pilot.name} has fallen silent")
    if running_for > FIRST_CALL_SECONDS and (pilot.silence is None or pilot.silence >= running_for):
        return ClaimStatus(ClaimState.CRASHED, f"{pilot.name} has been started, and has never called the coordinator")
    return None
