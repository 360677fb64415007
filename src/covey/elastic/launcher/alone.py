"""Running a job on this machine alone, with one launcher and no coordinator."""

import asyncio
import signal

from covey.elastic.launcher.launcher import Launcher
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.messages.node import GenerationFormed, LauncherStatus, LaunchOutcome
from covey.elastic.messages.peers import MemberAddress
from covey.protocol.states import ExitCause


async def run_alone(settings: LauncherSettings, timeout: float) -> tuple[Launcher, LaunchOutcome]:
    """Run a job to its end. The launcher is stopped as if by SIGALRM once `timeout` has passed, unless that is 0."""
    faults: list[str] = []

    def hear(status: LauncherStatus) -> None:
        if status.done_with:  # only a failed node check ends the one generation without ending the job
            faults.extend(status.unfit.values())
            launcher.stop(signal.SIGTERM)

    launcher = Launcher(settings, hear)
    launcher.offer(GenerationFormed(1, [MemberAddress(settings.id, node="", host=settings.host, port=0)]))
    launcher.restored(1)
    if timeout:
        asyncio.get_running_loop().call_later(timeout, launcher.stop, signal.SIGALRM)
    outcome = await launcher.run(has_peers=False)
    return launcher, LaunchOutcome(ExitCause.SETUP, f"this machine {faults[0]}", True) if faults else outcome
