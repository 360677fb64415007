"""Keeping work from Covey's own device of the first release, which seeds its tasks' noise publicly.

It sends no version, and neither does a client that somebody has written from docs/device-protocol.md, which must keep
working. They differ in this: to a client a URI is any path, while that device cannot read a task whose URIs hold a dot.
So every plan's URI ends in `PLAN_SUFFIX`, and the device never gets as far as running one, even from its cache. Its
next check-in tells of the answer that it could not read, and is then refused with the reason.
"""

from collections.abc import Sequence

from covey.protocol.devices.messages import PassRecord
from covey.protocol.phases import PassPhase, PhaseOutcome

PLAN_SUFFIX = ".zip"
OUTDATED = "upgrade Covey on the device: it has an earlier release, which seeds its tasks' noise publicly"
REFUSAL_SECONDS = 3600.0  # not for good, since another client may have had one garbled answer


def could_not_read_task(passes: Sequence[PassRecord]) -> bool:
    """Whether a device's latest pass ended at an answer that it found invalid, and none has got a task's URIs."""
    if not passes:
        return False
    ending = passes[-1].ending()
    return (
        ending.outcome is PhaseOutcome.INVALID_PAYLOAD
        and ending.phase in (PassPhase.ELIGIBILITY_CHECK_IN, PassPhase.TASK_CHECK_IN)
        and all(event.outcome is not PhaseOutcome.URIS_RECEIVED for one in passes for event in one.events)
    )
