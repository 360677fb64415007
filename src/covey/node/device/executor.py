"""A device's side of the task API: fetch a task's inputs, have a worker do it, and say how it went."""

import logging
import re
from pathlib import Path

from covey.core.storage.blobs import DamagedBlob
from covey.node.device.monitor import PassMonitor
from covey.node.device.trace import PhaseFailed
from covey.node.storage import DAMAGED_STATE, DAMAGED_VAULT, LOST_STATE, BlobCache, NodeJobFolder
from covey.node.tasks.worker_slots import WorkerSlots
from covey.protocol.devices.messages import DeviceTask, Offer
from covey.protocol.devices.participation import TOO_FEW_EXAMPLES
from covey.protocol.messages import Assignment, Payload, SharedCall, TaskReport
from covey.protocol.phases import OUTCOMES, PassPhase, PhaseOutcome
from covey.protocol.states import JobKind

logger = logging.getLogger("covey")


class TaskFailed(PhaseFailed):
    """A task has failed. `report` is the worker's whole report, and `detail` what may leave the device."""

    def __init__(self, report: TaskReport) -> None:
        faults = OUTCOMES[PassPhase.COMPUTATION] - _NO_FAULTS
        outcome = report.fault if report.fault in faults else PhaseOutcome.FRAMEWORK_ERROR
        in_general = _HALTED if outcome is PhaseOutcome.FAILED_HALTED else None
        super().__init__(outcome, report.failure if _may_leave(report.failure or "") else in_general)
        self.report = report


def _may_leave(failure: str) -> bool:
    """Whether a failure's words hold nothing of the owner's: they are fixed, or name only an error's type.

    Even a refusal's message may quote a key of the user's data. So the words themselves are checked, whatever kind of
    failure the worker says that it is.
    """
    return failure in _OUR_FAILURES or bool(re.fullmatch(r"(could not load the app: it )?raised \w+", failure))


_HALTED = "cannot go on with this run, as when its table has changed; its own log says why"
_OUR_FAILURES = (LOST_STATE, DAMAGED_STATE, DAMAGED_VAULT, TOO_FEW_EXAMPLES)
_NO_FAULTS = {PhaseOutcome.STARTED, PhaseOutcome.SUCCEEDED, PhaseOutcome.INTERRUPTED}


class DeviceExecutor:
    """Runs a device's tasks in the same worker slots that a node uses."""

    def __init__(self, folder: Path, slots: WorkerSlots) -> None:
        self._jobs = folder / "jobs"
        self._jobs.mkdir(0o700, exist_ok=True)
        self._cache, self._slots = BlobCache(folder / "cache"), slots

    def jobs(self) -> list[str]:
        """The jobs for which the device holds a folder."""
        return sorted(path.name for path in self._jobs.iterdir())

    def folder(self, job: str) -> NodeJobFolder:
        """The folder with a job's client state and latest result."""
        return NodeJobFolder(self._jobs / job)

    def fetch(self, offer: Offer, work: DeviceTask, monitor: PassMonitor) -> tuple[Path, Path]:
        """Fetch a task's plan and checkpoint.

        The plan is the bundle that the owner's rules have passed, and no other.
        """
        self.folder(offer.job).create()
        plan = self._cache.bundle(monitor.link, work.plan.uri, offer.bundle.digest, monitor.stop)
        checkpoint = self._cache.arguments(
            monitor.link, offer.job, work.checkpoint.uri, work.checkpoint.digest, monitor.stop
        )
        self._cache.sweep()
        monitor.link.close()
        return plan, checkpoint

    def compute(self, offer: Offer, work: DeviceTask, inputs: tuple[Path, Path], monitor: PassMonitor) -> TaskReport:
        """Have a worker do the task, and return its report. Raises `TaskFailed`."""
        call = SharedCall(
            **work.model_dump(include={"task", "moment", "epoch", "keeps"}),
            arguments=Payload(blob=work.checkpoint.digest),
            parcels={work.index: work.parcel} if work.parcel else {},
        )
        place = work.model_dump(include={"id", "threads", "index", "count", "state"})
        task, folder = (
            Assignment(job=offer.job, kind=JobKind.FEDERATED, bundle=offer.bundle, call=call, **place),
            self.folder(offer.job),
        )
        if folder.has_lost(task.state):
            raise TaskFailed(TaskReport(failure=LOST_STATE, fault=PhaseOutcome.IO_ERROR))
        folder.prune(task)
        monitor.wake = lambda: self._slots.wake(offer.job)
        try:
            report = self._slots.run(task, *inputs, folder, monitor.stop)
        except DamagedBlob:
            report = self._slots.run(task, *self.fetch(offer, work, monitor), folder, monitor.stop)
        if report.failure:
            logger.warning("job %s: this client %s", offer.job, report.failure)
            raise TaskFailed(report)
        return report

    def rest(self) -> None:
        """End the workers, which give their memory back to the owner."""
        for job in self.jobs():
            self._slots.close(job)

    def forget(self, job: str) -> None:
        """End the worker of a job that is over, and delete its files."""
        self._slots.close(job)
        self.folder(job).delete()
        self._cache.sweep(ended_job=job)
