"""Running this node's launcher in the generations that a rendezvous forms."""

import asyncio
import signal
import time

from covey.core.console.reporting import BAD_USAGE, FAILED
from covey.core.console.terminal import say
from covey.elastic.launcher.launcher import Launcher
from covey.elastic.launcher.rendezvous.client import POLL_SECONDS, RendezvousClient, error_of
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.messages.node import GenerationFormed, LauncherStatus, LaunchOutcome
from covey.elastic.messages.rendezvous import ExitOrder, NodeEnding
from covey.protocol.states import ExitCause

_QUIET_SECONDS = 2.0  # without a generation, before the user is told


async def run_with_peers(
    settings: LauncherSettings, timeout: float, rendezvous: RendezvousClient, certificate: str
) -> tuple[Launcher, LaunchOutcome]:
    """Run this node's part of a job, and return how the job has ended, or that this node was stopped.

    The launcher is stopped as if by SIGALRM once `timeout` has passed, unless that is 0. The launchers show each
    other `certificate`.
    """

    def hear(status: LauncherStatus) -> None:
        rendezvous.update(
            host=settings.host,
            port=status.port,
            done_with=status.done_with,
            attempts=status.record.attempts,
            unfit=dict(status.unfit),
        )

    launcher = Launcher(settings, hear)
    if timeout:
        asyncio.get_running_loop().call_later(timeout, launcher.stop, signal.SIGALRM)
    following = asyncio.create_task(_follow(rendezvous, launcher, certificate))
    try:
        outcome = await launcher.run(has_peers=True)
    finally:
        following.cancel()
    if outcome.cause is ExitCause.STOPPED and not (following.done() and rendezvous.exit_order):
        return launcher, outcome
    order = rendezvous.exit_order or await _await_verdict(rendezvous, launcher, outcome)
    if order.status == BAD_USAGE:
        raise error_of(order)
    if not order.status:
        return launcher, LaunchOutcome(ExitCause.FINISHED, "has finished", True)
    return launcher, outcome if outcome.detail == order.detail else LaunchOutcome(ExitCause.SETUP, order.detail, True)


async def _follow(rendezvous: RendezvousClient, launcher: Launcher, certificate: str) -> None:
    """Offer each generation to the launcher. Stop it when the job is over, or too few nodes have come back."""
    offered, active_at = 0, time.monotonic()
    has_said = stands_by = False
    while not rendezvous.exit_order:
        generation, report, status = rendezvous.generation, rendezvous.report, rendezvous.status
        if generation.number > offered:
            offered = generation.number
            launcher.offer(GenerationFormed(offered, generation.members, certificate))
            launcher.restored(offered)
        is_full = status and status.is_running and status.present > report.terms.max_nodes
        if is_full and not stands_by and all(member.id != report.id for member in generation.members):
            say("covey: the job has all its nodes; this one stands by")
            stands_by = True
        if launcher.record.attempts > report.attempts:
            rendezvous.update(attempts=launcher.record.attempts)
        waited = time.monotonic() - active_at
        if offered > report.done_with or (status and status.present >= report.terms.min_nodes):
            active_at, has_said = time.monotonic(), False
        elif waited > rendezvous.settings.join_timeout:
            launcher.buffers.writes = True  # ours may be the last copy
            rendezvous.give_up(rendezvous.settings.join_timeout)
        elif waited > _QUIET_SECONDS and not has_said:
            say(f"covey: waiting {rendezvous.awaited()}")
            has_said = True
        await asyncio.sleep(POLL_SECONDS)
    launcher.stop(signal.SIGTERM)


async def _await_verdict(rendezvous: RendezvousClient, launcher: Launcher, outcome: LaunchOutcome) -> ExitOrder:
    """Report this node's end, and wait for the job's. That has finished once its leader has written the last save."""
    status = 0 if outcome.cause is ExitCause.FINISHED else FAILED
    rendezvous.update(ending=NodeEnding(status, outcome.detail, outcome.is_final))
    while rendezvous.status and not (rendezvous.exit_order or (launcher.stopped_by and not outcome.is_final)):
        await asyncio.sleep(POLL_SECONDS)
    if rendezvous.exit_order:
        return rendezvous.exit_order
    if outcome.is_final or launcher.stopped_by:
        return ExitOrder(status, outcome.detail)
    return ExitOrder(FAILED, "the workers have finished, but the first node was lost before it had confirmed its files")
