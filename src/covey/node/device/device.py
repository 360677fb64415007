"""The device's main loop: wait for the retry window, see to the owner's conditions, and make a pass."""

import logging
import random
import sqlite3
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from covey.core import files, logfile, sqlite
from covey.core.errors import CoveyError
from covey.node import identity
from covey.node.device.bench import Bench
from covey.node.device.conditions import Conditions
from covey.node.device.diary import Diary
from covey.node.device.proof import DeviceKey, Prover
from covey.node.device.trace import Trace, file_unfinished
from covey.node.device.visit import Kit, Visit
from covey.node.device.watch import Watch
from covey.node.owner import Owner
from covey.node.workshop import open_workshop
from covey.protocol.devices import Retry
from covey.protocol.link import Rejected, persist
from covey.protocol.phases import Outcome, Phase

logger = logging.getLogger("covey")

_LOOK_SECONDS = 1.0  # at conditions that are not met
_LONGEST_BACK_OFF_SECONDS = 10.0  # in a small fleet
_STAY_SECONDS = 60.0  # for a secure round, with no word from the coordinator
_WARM_SECONDS = 30.0  # that a worker waits for its next task


class Schedule:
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
        return time.monotonic() < self._stay_until

    def scatter(self) -> float:
        """For a device that is due: many may be so at the same moment, as at the start of their hours."""
        return random.uniform(0, self._spread)

    def follow(self, retry: Retry | None) -> None:
        if retry:
            self.wait, self._spread, self._back_off = retry.after, retry.spread, 0
            self._stay_until = time.monotonic() + retry.after + _STAY_SECONDS if retry.stay else 0
        else:
            self._back_off = min(max(2 * self._back_off, 0.5), _LONGEST_BACK_OFF_SECONDS)
            self.wait = max(self._back_off, 0 if self.is_staying else self._spread) * random.uniform(0.5, 1.5)
        self._diary.note("window", (time.time() + self.wait, self.wait, self._spread))


class Device:
    def __init__(self, folder: Path, owner: Owner, conditions: Conditions, once: bool) -> None:
        self._folder, self._owner, self._conditions, self._once = folder, owner, conditions, once
        self._kit: Kit | None = None
        self._worked = 0.0
        self._last_said = ""

    def run(self, server: str | None, token: str | None, name: str | None, task_socket: Path | None) -> None:
        """Make passes until interrupted or revoked. With `once`, one, and those that a secure round adds to it."""
        logfile.guard_output()
        try:
            with files.using(self._folder), ExitStack() as stack:
                stack.enter_context(files.occupied(self._folder, "another node"))
                self._me = identity.establish(self._folder, server, token, name, self._persist, as_device=True)
                self._credentials = identity.Credentials(self._folder, self._me)
                self._diary = stack.enter_context(closing(Diary(self._folder / "device.db")))
                self._desks = open_workshop(stack, self._folder, self._owner, self._me.name, task_socket)
                file_unfinished(self._diary)
                self._serve(Schedule(self._diary))
        except Rejected as error:
            raise identity.turned_away(self._folder, error) from None
        except sqlite3.Error as error:
            cause = "it is damaged; the next start sets it aside" if sqlite.is_damage(error) else error
            raise CoveyError(f"cannot use {self._folder / 'device.db'}: {cause}") from None

    def _serve(self, schedule: Schedule) -> None:
        while True:
            if self._kit and self._worked and time.monotonic() + schedule.wait - self._worked > _WARM_SECONDS:
                self._kit.bench.rest()
            if schedule.wait > _WARM_SECONDS and self._once:
                logger.info("waiting %.0f s for the retry window", schedule.wait)
            time.sleep(schedule.wait)
            if visit := self._pass():
                schedule.follow(visit.retry)
            if self._once and not (visit and schedule.is_staying):
                return
            if not visit:
                while self._conditions.unmet():
                    time.sleep(_LOOK_SECONDS)
                schedule.wait = 0 if schedule.is_staying else schedule.scatter()

    def _pass(self) -> Visit | None:
        """None if the conditions are not met."""
        with closing(Watch(self._credentials.connect, self._conditions.unmet)) as watch:
            trace = Trace(self._diary, watch)
            try:
                if not (kit := self._initialise(trace)):
                    return None
                watch.watch_conditions()
                visit = Visit(kit, trace, watch)
                visit.run()
                if visit.retry:
                    self._credentials.settle()
                self._worked = time.monotonic() if visit.has_worked else self._worked
                return visit
            finally:
                if trace.current.events:
                    self._diary.file(trace.current)
                    self._say(trace)

    def _initialise(self, trace: Trace) -> Kit | None:
        trace.add(Phase.INITIALISATION, Outcome.STARTED)
        if not self._kit:
            try:
                bench = Bench(self._folder, self._desks)
            except OSError as error:
                trace.add(Phase.INITIALISATION, Outcome.FAILED_HALTED, f"its folder cannot be used: {error.strerror}")
                raise
            self._kit = Kit(self._owner, self._diary, bench, Prover(DeviceKey(self._me.key or "")))
            if self._diary.damage:
                logger.warning("%s", self._diary.damage)
                trace.add(Phase.INITIALISATION, Outcome.FAILED_GOING_ON, "its history was damaged")
            for problem in self._owner.collections.problems()[:10] if self._owner.collections else ():
                logger.warning("%s", problem)
                trace.add(Phase.INITIALISATION, Outcome.FAILED_GOING_ON, "a collection cannot be read")
        if condition := self._conditions.unmet():
            trace.add(Phase.INITIALISATION, Outcome.CONDITIONS_NOT_MET, condition)
            self._kit.bench.rest()
            return None
        trace.add(Phase.INITIALISATION, Outcome.SUCCEEDED)
        return self._kit

    def _say(self, trace: Trace) -> None:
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
