"""Answering devices' requests: finding each one's job, and asking that job's `Population` what to do."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from covey.coordinator.devices import pacing
from covey.coordinator.devices.members import Participant
from covey.coordinator.devices.opening import Opening, Seat
from covey.coordinator.devices.outdated import OUTDATED, PLAN_SUFFIX, REFUSAL_SECONDS, could_not_read_task
from covey.coordinator.devices.population import NO_ROUND, OVER, Population
from covey.coordinator.devices.registry import DeviceRegistry, EnrolledDevice
from covey.coordinator.notifier import Notifier
from covey.coordinator.store import devices
from covey.coordinator.store.batch_writer import BatchWriter
from covey.coordinator.store.database import Database
from covey.coordinator.timeouts import Timeouts
from covey.core.clock import Clock
from covey.protocol.devices.messages import (
    CheckIn,
    DeviceStatus,
    DeviceTask,
    EligibilityAnswer,
    Offer,
    Resource,
    Retry,
    SeatAnswer,
)
from covey.protocol.messages import JobInfo
from covey.protocol.specs import FederatedSpec


@dataclass
class DeviceJob:
    """A job that runs on devices."""

    id: str
    spec: FederatedSpec
    population: Population
    news: Notifier = field(default_factory=Notifier)
    outdated: set[str] = field(default_factory=set)  # the names of its devices that are refused for their release

    def member(self, name: str) -> Participant | None:
        """The device's entry in this job. Unless the job names its sites, any device gets one on first asking."""
        members = self.population.members
        return members.admit(name) if isinstance(self.spec.clients, int) else members.by_name.get(name)


class SeatedDevice(NamedTuple):
    """A device's seat, with the opening and the job that it belongs to."""

    device_job: DeviceJob
    opening: Opening
    seat: Seat


class DeviceDispatcher:
    """Holds the enrolled devices and the jobs that run on them, and matches the two."""

    def __init__(self, db: Database, clock: Clock, rate: float, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self.batch_writer = BatchWriter(db)
        self.registry = DeviceRegistry(self.batch_writer)
        self.device_jobs: dict[str, DeviceJob] = {}
        self.counters: Counter[str] = Counter()
        self._db, self._clock, self._rate = db, clock, rate
        for row in db.run_now(devices.enrolled):
            self.registry.add(row)

    def take_up(self, job: JobInfo) -> None:
        """Start or resume a job, with whatever the database has of it. New devices are numbered in name order."""
        assert isinstance(job.spec, FederatedSpec)
        stored = self._db.run_now(devices.of_job, job.id)
        population = Population(job.id, self.batch_writer, stored, self._clock.now(), self._timeouts)
        for name in sorted(self.registry.by_name if isinstance(job.spec.clients, int) else job.spec.clients):
            population.members.admit(name)
        self.device_jobs[job.id] = DeviceJob(job.id, job.spec, population)

    def dismiss(self, job: str) -> None:
        """Forget a job that has ended, and drop its openings."""
        device_job = self.device_jobs.pop(job, None)
        if device_job:
            for opening in list(device_job.population.openings.values()):
                device_job.population.drop(opening)

    def check_in(self, device: EnrolledDevice, check_in: CheckIn) -> EligibilityAnswer:
        """Answer a check-in with an offer or a reason. The device is at work on nothing, so its seats are freed."""
        self.counters["check_ins"] += 1
        willing, device.seen, device.answer = [], time.time(), NO_ROUND
        for device_job in self.device_jobs.values():
            member = device_job.member(device.name)
            if member:
                device_job.population.release(member)
                device_job.population.hear(member, check_in.passes)
                objection = device_job.population.objection(member, check_in.declined)
                if objection:
                    device.answer = objection
                elif device_job.population.awaits(member):
                    willing = [(device_job, member)]
                    break
                else:
                    willing.append((device_job, member))
        said = self._offer(*random.choice(willing)) if willing else device.answer
        offer, device.answer = (said, None) if isinstance(said, Offer) else (None, said)
        device.was_offered = offer is not None
        ended = [job for job in check_in.jobs if job not in self.device_jobs]
        return EligibilityAnswer(offer=offer, reason=device.answer, retry=self.retry(device), ended_jobs=ended)

    def is_outdated(self, device: EnrolledDevice, check_in: CheckIn, sends_version: bool) -> bool:
        """Whether a check-in is from Covey's own device of the first release. That is then the device's trouble."""
        now = self._clock.now()
        if not sends_version and device.was_offered and could_not_read_task(check_in.passes):
            device.refused_until = now + REFUSAL_SECONDS
            device.was_offered = False  # or a client that sends the same record again would be refused for ever
        if not sends_version and now < device.refused_until:
            device.trouble = OUTDATED
            return True
        if device.refused_until:
            device.refused_until, device.trouble = 0, None
            for device_job in self.device_jobs.values():
                device_job.outdated.discard(device.name)
        return False

    def refuse_outdated(self, device: EnrolledDevice) -> list[DeviceJob]:
        """Free an outdated device's seats. Return the jobs of its own that had not known it to be outdated."""
        found = []
        for device_job in self.device_jobs.values():
            member = device_job.member(device.name)
            if member:
                device_job.population.release(member, "outdated")
                if device.name not in device_job.outdated:
                    device_job.outdated.add(device.name)
                    found.append(device_job)
        return found

    def assign(self, device: EnrolledDevice, id: str) -> SeatAnswer:
        """Give a device a seat in the opening `id` with its task, or say why not."""
        found = self.find_opening(device, id)
        seat = found[0].population.seat(found[1], found[2], self._clock.now()) if found else OVER
        if isinstance(seat, str) or not found:
            return SeatAnswer(reason=str(seat), retry=self.retry(device))
        device_job, opening, member = found
        call = opening.terms.call
        work = _work(
            device_job, opening, member, f"{id}-{seat.ticket}", call.task, str(call.arguments.blob), seat.state
        )
        work.parcel, work.has_sequel = call.parcels.get(member.index), opening.terms.has_sequel
        work.is_secret = call.is_secret
        return SeatAnswer(work=work, retry=self.retry(device))

    def find_opening(self, device: EnrolledDevice, id: str) -> tuple[DeviceJob, Opening, Participant] | None:
        """The opening `id`, with its job and the device's entry there, if the device is in that job."""
        for device_job in self.device_jobs.values():
            opening = device_job.population.openings.get(id)
            member = device_job.member(device.name) if opening else None
            if opening and member:
                return device_job, opening, member
        return None

    def find_seat(self, device: EnrolledDevice, task: str) -> SeatedDevice | None:
        """The seat that a task's id stands for, if it is this device's."""
        id, _, ticket = task.partition("-")
        found = self.find_opening(device, id)
        if not found:
            return None
        device_job, opening, member = found
        seat = opening.seats.get(member.index)
        return SeatedDevice(device_job, opening, seat) if seat and seat.ticket == ticket else None

    def has_seat(self, name: str) -> bool:
        """Whether a device has a seat from which it can still report."""
        return any(not seat.report for _, _, seat in self._open_seats(name))

    def secret_jobs_of(self, name: str) -> set[str]:
        """The jobs in which this device is at work on a secret exchange."""
        return {device_job.id for device_job, opening, _ in self._open_seats(name) if opening.terms.call.is_secret}

    def retry(self, device: EnrolledDevice) -> Retry:
        """When a device should check in again."""
        populations = (device_job.population for device_job in self.device_jobs.values())
        staying = (one.awaits(member) for one in populations if (member := one.members.by_name.get(device.name)))
        return pacing.retry(len(self.registry.by_name), self._rate, bool(self.device_jobs), max(staying, default=0))

    def longest_window(self) -> float:
        """The most seconds that the size of the fleet can make a device wait between check-ins."""
        return pacing.window(len(self.registry.by_name), self._rate, 0) * (1 + pacing.JITTER)

    def explain(self, job: str) -> str | None:
        """Say what a job is waiting for, if no device has been heard in its opening for a while."""
        device_job = self.device_jobs.get(job)
        opening = device_job.population.current if device_job else None
        if (
            opening
            and opening.closed is None
            and self._clock.now() - opening.last_active > self._timeouts.come_back / 3
        ):
            outdated = len(device_job.outdated) if device_job else 0
            refused = (
                f"; {outdated:,} refused until Covey is upgraded there, as `covey nodes` shows" if outdated else ""
            )
            if opening.terms.call.is_secret:
                return f"waiting for devices: {opening} needs {opening.terms.goal} results{refused}"
            lost = len(opening.done) - opening.good if not opening.terms.flow else 0
            why = f"; {lost:,} failed or not eligible, as `covey events` shows" if lost > 0 else ""
            return f"waiting for devices: {opening} has {opening.good} of {opening.terms.goal} results{why}{refused}"
        return None

    def status(self, device: EnrolledDevice) -> DeviceStatus:
        """Describe a device for the API."""
        is_due = device.seen is not None and time.time() - device.seen < self.longest_window() + self._timeouts.offline
        return DeviceStatus(
            name=device.name,
            joined=device.joined,
            token=device.token,
            seen=datetime.fromtimestamp(device.seen, UTC) if device.seen else None,
            online=is_due,
            trouble=device.trouble,
        )

    def _open_seats(self, name: str) -> Iterator[SeatedDevice]:
        """A device's seats in the openings that still take reports."""
        for device_job in self.device_jobs.values():
            member = device_job.population.members.by_name.get(name)
            for opening in device_job.population.openings.values():
                if member and member.index in opening.seats and opening.takes_reports():
                    yield SeatedDevice(device_job, opening, opening.seats[member.index])

    def _offer(self, device_job: DeviceJob, member: Participant) -> Offer | str:
        opening = device_job.population.offer(member, self._clock.now())
        if isinstance(opening, str):
            return opening
        asked, state = opening.terms.screening, device_job.population.versions.get(member.index)
        return Offer(
            opening=opening.id,
            job=device_job.id,
            round=opening.round,
            bundle=device_job.spec.bundle,
            eligibility=opening.terms.eligibility,
            screening=_work(device_job, opening, member, opening.id, asked.task, asked.arguments, state)
            if asked
            else None,
        )


def _work(
    device_job: DeviceJob, opening: Opening, member: Participant, id: str, task: str, arguments: str, state: str | None
) -> DeviceTask:
    plan, checkpoint = (
        Resource(uri=f"/v1/device/downloads/{id}/{digest}{suffix}", digest=digest)
        for digest, suffix in ((device_job.spec.bundle.digest, PLAN_SUFFIX), (arguments, ""))
    )
    call = opening.terms.call
    return DeviceTask(
        id=id,
        task=task,
        moment=call.moment,
        epoch=call.epoch,
        keeps=call.keeps,
        index=member.index,
        count=len(device_job.population.members.listed),
        threads=device_job.spec.threads,
        state=state,
        plan=plan,
        checkpoint=checkpoint,
    )
