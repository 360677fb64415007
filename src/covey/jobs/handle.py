"""`Job`, the handle on a job that has been submitted."""

import threading
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Self

from covey.core.console.terminal import say
from covey.core.errors import CoveyError, UsageError, sample
from covey.core.storage import places
from covey.jobs import connection
from covey.jobs.options import Place
from covey.jobs.submitting import follow_job
from covey.protocol.client import following, pulling
from covey.protocol.client.link import Link
from covey.protocol.states import UNFINISHED, EngineName, ExitCause, JobState, ReplicaRole, checked_id


class JobFailed(CoveyError):
    """Raised by `Job.wait` when a job has ended and has not succeeded. It has the job's `id`, `state` and `reason`."""

    def __init__(self, id: str, state: str, reason: str | None) -> None:
        super().__init__(id, state, reason)
        self.id, self.state, self.reason = id, state, reason

    def __str__(self) -> str:
        return f"job {self.id} {following.state_and_reason(vars(self))}"


class Job:
    """A submitted job, to wait for, cancel or fetch from.

    `submit()` returns one. `Job(id)` finds one that was submitted to a coordinator earlier.
    """

    _watcher: threading.Thread | None = None  # watches the data that a job on this machine may write to
    _log_offset = 0  # what a job had logged before it was resumed is not shown again

    def __init__(self, id: str, *, server: str | None = None) -> None:
        self.id = checked_id(id)
        self.out: Path | str | None = None  # the folder or URL that has, or will have, the outputs
        self._server = connection.named(server)
        self._engine: EngineName | None = None
        if not self._server:
            raise UsageError("name the job's coordinator with COVEY_SERVER or `server`")

    @classmethod
    def _submitted(cls, id: str, server: str | None, engine: EngineName | None, out: Path | str | None) -> Self:
        job = cls.__new__(cls)
        job.id, job._server, job.out = id, server, out.absolute() if isinstance(out, Path) else out
        job._engine = engine
        return job

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    @property
    def state(self) -> str:
        """The job's state at this moment, such as "queued", "running" or "succeeded"."""
        return str(self._current()["state"])

    @property
    def reason(self) -> str | None:
        """Why the job waits, or has not succeeded."""
        reason: str | None = self._current()["reason"]
        return reason

    def wait(self, timeout: float | None = None, *, quiet: bool = False) -> None:
        """Show the log until the job ends. Raises `JobFailed` unless it succeeds, and TimeoutError if it goes on."""
        give_up = float("inf") if timeout is None else time.monotonic() + timeout
        with self._connected() as link, following.patient_until(give_up):
            job = follow_job(link, self.id, quiet=quiet, give_up=give_up, offset=self._log_offset)
            self._await_watcher()
            self._fetch_outputs()
        if job["state"] != JobState.SUCCEEDED:
            raise JobFailed(self.id, job["state"], job["reason"])
        workers = [one for one in job["replicas"] if one["name"].startswith(ReplicaRole.WORKER)]
        clean = (ExitCause.FINISHED, ExitCause.STOPPED)
        stopped = [one["name"] for one in workers if one["cause"] == ExitCause.STOPPED]
        failed = [one["name"] for one in workers if one["cause"] not in clean]
        if stopped and not quiet:
            say(f"the job stopped {sample(stopped)} after its primary had finished, so their outputs may be incomplete")
        if failed and not quiet:
            say(f"the primary has finished, but {sample(failed)} failed, so their outputs may be incomplete")

    def cancel(self) -> None:
        """End the job, and return once its processes are gone. A job that has ended stays as it is."""
        with self._connected() as link:
            following.patiently(lambda: link.call("POST", f"/v1/jobs/{self.id}/cancel"))
            following.end(link, self.id)
        self._await_watcher()

    def logs(self, replica: str | None = None) -> str:
        """The log so far: of all the replicas, or of one, such as "primary" or "worker-0"."""
        with self._connected() as link:
            return "".join(following.log(link, self.id, False, replica))

    def pull(self, out: Place) -> list[Path]:
        """Copy the outputs, as far as they have got, into a folder."""
        with self._connected() as link:
            return pulling.pull(link, self.id, places.expanded(out))

    def _signal(self, name: str) -> None:
        """Pass SIGUSR1 or SIGUSR2 on to the job's programs. A second try might deliver it twice."""
        try:
            with self._connected() as link:
                link.call("POST", f"/v1/jobs/{self.id}/signals/{name}")
        except CoveyError as error:
            say(f"could not pass {name} on to job {self.id}: {error}")

    def _has_ended(self, seconds: float) -> bool:
        """Wait up to so long, and return whether the job has ended. It also has if its private coordinator has."""
        give_up = time.monotonic() + seconds
        with suppress(CoveyError), connection.reconnected(self._engine) as link:
            while link.call("GET", f"/v1/jobs/{self.id}?wait={min(seconds, 5):.3f}")["state"] in UNFINISHED:
                if time.monotonic() >= give_up:
                    return False
        return True

    def _await_watcher(self) -> None:
        if self._watcher:
            self._watcher.join()

    def _fetch_outputs(self) -> None:
        """Copy the outputs into `out`, unless the job has written them there itself."""
        if isinstance(self.out, Path) and not connection.shares_files(self._server, self._engine):
            self.pull(self.out)

    def _connected(self) -> AbstractContextManager[Link]:
        return connection.connected(self._server, self._engine)

    def _current(self) -> Any:
        with self._connected() as link:
            return following.current(link, self.id)
