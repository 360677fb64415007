"""The device's main loop: wait for the retry window, see to the owner's conditions, and make a pass."""

import logging
import random
import sqlite3
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from covey.core.errors import CoveyError
from covey.core.storage import files, logfile, sqlite
from covey.node import home, identity
from covey.node.attestation.proof import DeviceKey, Prover
from covey.node.device.conditions import Conditions
from covey.node.device.device_pass import DeviceParts, PassRunner
from covey.node.device.diary import Diary
from covey.node.device.executor import DeviceExecutor
from covey.node.device.monitor import PassMonitor
from covey.node.device.trace import PassTrace, file_unfinished
from covey.node.owner import OwnerSettings
from covey.node.tasks.service import open_task_service
from covey.protocol.client.link import Rejected, persist
from covey.protocol.devices.messages import Retry
from covey.protocol.phases import PassPhase, PhaseOutcome

logger = logging.getLogger("covey")

_LOOK_SECONDS = 1.0  # at conditions that are not met
_LONGEST_BACK_OFF_SECONDS = 10.0  # in a small fleet
_STAY_SECONDS = 60.0  # for a secure round, with no word from the coordinator
_WARM_SECONDS = 30.0  # that a worker waits for its next task


class CheckInSchedule:
    """When to check in. It outlasts the process, so that neither a restart nor an outage brings a fleet in at once."""

    def __init__(self, diary: Diary) -> None:
        self._diary = diary
        due, after, spread = diary.noted("window") or (0, 0, 0)
        self._spread: float = spread
        left = min(due - time.time(), after)  # the clock may have been set back
        self.wait: float = left if left > 0 else self.scatter()
        self._back_off, self._stay_until = 0.0, 0.0

    @property
    def is_staying(self) -> bool:
        """Whether the coordinator has asked the device to stay for the rest of a secure round."""
        return time.monotonic() < self._stay_until

    def scatter(self) -> float:
        """A random wait for a device that is due. Many may be due at once, as at the start of their hours."""
        return random.uniform(0, self._spread)

    def follow(self, retry: Retry | None) -> None:
        """Set the next wait from the coordinator's retry window, or back off if it has given none."""
        if retry:
            self.wait, self._spread, self._back_off = retry.after, retry.spread, 0
            self._stay_until = time.monotonic() + retry.after + _STAY_SECONDS if retry.stay else 0
        else:
            self._back_off = min(max(2 * self._back_off, 0.5), _LONGEST_BACK_OFF_SECONDS)
            self.wait = max(self._back_off, 0 if self.is_staying else self._spread) * random.uniform(0.5, 1.5)
        self._diary.note("window", (time.time() + self.wait, self.wait, self._spread))


class Device:
    """A node that works only when its owner's conditions hold, and checks in for each task."""

    def __init__(self, folder: Path, owner: OwnerSettings, conditions: Conditions, once: bool) -> None:
        self._folder, self._owner, self._conditions, self._once = folder, owner, conditions, once
        self._parts: DeviceParts | None = None
        self._worked = 0.0
        self._last_said = ""

    def run(self, server: str | None, token: str | None, name: str | None, task_socket: Path | None) -> None:
        """Make passes until interrupted or revoked. With `once`, one, and those that a secure round adds to it."""
        logfile.guard_output()
        try:
            with files.using(self._folder), ExitStack() as stack:
                stack.enter_context(home.occupied(self._folder, "another node", task_socket))
                self._me = identity.establish(self._folder, server, token, name, self._persist, as_device=True)
                self._credentials = identity.Credentials(self._folder, self._me)
                self._diary = stack.enter_context(closing(Diary(self._folder / "device.db")))
                self._slots = open_task_service(stack, self._folder, self._owner, self._me.name, task_socket)
                file_unfinished(self._diary)
                self._serve(CheckInSchedule(self._diary))
        except Rejected as error:
            raise identity.turned_away(self._folder, error) from None
        except sqlite3.Error as error:
            cause = "it is damaged; the next start sets it aside" if sqlite.is_damage(error) else error
            raise CoveyError(f"cannot use {self._folder / 'device.db'}: {cause}") from None

    def _serve(self, schedule: CheckInSchedule) -> None:
        while True:
            if self._parts and self._worked and time.monotonic() + schedule.wait - self._worked > _WARM_SECONDS:
                self._parts.executor.rest()
            if schedule.wait > _WARM_SECONDS and self._once:
                logger.info("waiting %.0f s for the retry window", schedule.wait)
            time.sleep(schedule.wait)
            pass_runner = self._pass()
            if pass_runner:
                schedule.follow(pass_runner.retry)
            if self._once and not (pass_runner and schedule.is_staying):
                return
            if not pass_runner:
                while self._conditions.unmet():
                    time.sleep(_LOOK_SECONDS)
                schedule.wait = 0 if schedule.is_staying else schedule.scatter()

    def _pass(self) -> PassRunner | None:
        """Make one pass. Return None if the conditions are not met."""
        with closing(PassMonitor(self._credentials.connect, self._conditions.unmet)) as monitor:
            trace = PassTrace(self._diary, monitor)
            try:
                parts = self._initialise(trace)
                if not parts:
                    return None
                monitor.watch_conditions()
                pass_runner = PassRunner(parts, trace, monitor)
                pass_runner.run()
                if pass_runner.retry:
                    self._credentials.settle()
                self._worked = time.monotonic() if pass_runner.has_worked else self._worked
                return pass_runner
            finally:
                if trace.current.events:
                    self._diary.file(trace.current)
                    self._say(trace)

    def _initialise(self, trace: PassTrace) -> DeviceParts | None:
        trace.add(PassPhase.INITIALISATION, PhaseOutcome.STARTED)
        if not self._parts:
            try:
                executor = DeviceExecutor(self._folder, self._slots)
            except OSError as error:
                trace.add(
                    PassPhase.INITIALISATION, PhaseOutcome.FAILED_HALTED, f"its folder cannot be used: {error.strerror}"
                )
                raise
            self._parts = DeviceParts(self._owner, self._diary, executor, Prover(DeviceKey(self._me.key or "")))
            if self._diary.damage:
                logger.warning("%s", self._diary.damage)
                trace.add(PassPhase.INITIALISATION, PhaseOutcome.FAILED_GOING_ON, "its history was damaged")
            for problem in self._owner.collections.problems()[:10] if self._owner.collections else ():
                logger.warning("%s", problem)
                trace.add(PassPhase.INITIALISATION, PhaseOutcome.FAILED_GOING_ON, "a collection cannot be read")
        condition = self._conditions.unmet()
        if condition:
            trace.add(PassPhase.INITIALISATION, PhaseOutcome.CONDITIONS_NOT_MET, condition)
            self._parts.executor.rest()
            return None
        trace.add(PassPhase.INITIALISATION, PhaseOutcome.SUCCEEDED)
        return self._parts

    def _say(self, trace: PassTrace) -> None:
        done = trace.current
        place = f"job {done.job}, round {done.round}: " if done.job else ""
        line = f"{place}{done.ending()}" + (f": {trace.cause}" if trace.cause else "")
        if line != self._last_said and not (done.is_idle() and self._last_said):
            logger.info("%s", line)
            self._last_said = line

    def _persist(self, attempt: Any) -> Any:
        if self._once:
            return attempt()

        def complain(error: CoveyError) -> None:
            if str(error) != self._last_said:
                logger.warning("%s; trying again", error)
            self._last_said = str(error)

        return persist(attempt, threading.Event(), complain)
