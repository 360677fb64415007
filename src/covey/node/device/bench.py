"""A device's side of the task API: fetch a task's inputs, have a worker do it, and say how it went."""

import logging
import re
from pathlib import Path

from covey.core.blobs import DamagedBlob
from covey.node.desk import Desks
from covey.node.device.trace import Setback
from covey.node.device.watch import Watch
from covey.node.storage import DAMAGED_STATE, DAMAGED_VAULT, LOST_STATE, Cache, JobFolder
from covey.protocol.devices import Offer, Work
from covey.protocol.messages import Assignment, Call, Payload, Report
from covey.protocol.participation import TOO_FEW_EXAMPLES
from covey.protocol.phases import OUTCOMES, Outcome, Phase
from covey.protocol.states import Kind

logger = logging.getLogger("covey")


class Failed(Setback):
    def __init__(self, report: Report) -> None:
        """Even a refusal's message may quote a key of the user's data, so nothing but an error's type is passed on."""
        outcome = report.fault if report.fault in OUTCOMES[Phase.COMPUTATION] - _NO_FAULTS else Outcome.FRAMEWORK_ERROR
        said = report.failure or ""
        is_ours = said in _OUR_FAILURES or re.fullmatch(r"(could not load the app: it )?raised \w+", said)
        super().__init__(outcome, said if is_ours else _HALTED if outcome is Outcome.FAILED_HALTED else None)
        self.report = report


_HALTED = "cannot go on with this run, as when its table has changed; its own log says why"
_OUR_FAILURES = (LOST_STATE, DAMAGED_STATE, DAMAGED_VAULT, TOO_FEW_EXAMPLES)
_NO_FAULTS = {Outcome.STARTED, Outcome.SUCCEEDED, Outcome.INTERRUPTED}


class Bench:
    def __init__(self, folder: Path, desks: Desks) -> None:
        self._jobs = folder / "jobs"
        self._jobs.mkdir(exist_ok=True)
        (folder / "cache").mkdir(exist_ok=True)
        self._cache, self._desks = Cache(folder / "cache"), desks

    def jobs(self) -> list[str]:
        return sorted(path.name for path in self._jobs.iterdir())

    def folder(self, job: str) -> JobFolder:
        return JobFolder(self._jobs / job)

    def fetch(self, offer: Offer, work: Work, watch: Watch) -> tuple[Path, Path]:
        """The plan and the checkpoint. The plan is the bundle that the owner's rules have passed, or nothing."""
        self.folder(offer.job).create()
        plan = self._cache.bundle(watch.link, work.plan.uri, offer.bundle.digest, watch.stop)
        checkpoint = self._cache.arguments(
            watch.link, offer.job, work.checkpoint.uri, work.checkpoint.digest, watch.stop
        )
        self._cache.sweep()
        watch.link.close()
        return plan, checkpoint

    def compute(self, offer: Offer, work: Work, inputs: tuple[Path, Path], watch: Watch) -> Report:
        """Raises `Failed`."""
        call = Call(
            **work.model_dump(include={"task", "moment", "epoch", "keeps"}),
            arguments=Payload(blob=work.checkpoint.digest),
            parcels={work.index: work.parcel} if work.parcel else {},
        )
        place = work.model_dump(include={"id", "threads", "index", "count", "state"})
        task, folder = (
            Assignment(job=offer.job, kind=Kind.FEDERATED, bundle=offer.bundle, call=call, **place),
            self.folder(offer.job),
        )
        if folder.has_lost(task.state):
            raise Failed(Report(failure=LOST_STATE, fault=Outcome.IO_ERROR))
        folder.prune(task)
        watch.wake = lambda: self._desks.wake(offer.job)
        try:
            report = self._desks.run(task, *inputs, folder, watch.stop)
        except DamagedBlob:
            report = self._desks.run(task, *self.fetch(offer, work, watch), folder, watch.stop)
        if report.failure:
            logger.warning("job %s: this client %s", offer.job, report.failure)
            raise Failed(report)
        return report

    def rest(self) -> None:
        """End the workers, which give their memory back to the owner."""
        for job in self.jobs():
            self._desks.close(job)

    def forget(self, job: str) -> None:
        self._desks.close(job)
        self.folder(job).delete()
        self._cache.sweep(ended_job=job)
