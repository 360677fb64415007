"""The server process: it runs a job's server function, on the coordinator's machine and under its lease.

It keeps the same journal as a local run, so whichever server process comes next simply resumes.
"""

import atexit
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from covey.core import clock, linux
from covey.core.console import terminal
from covey.core.console.masked_output import masked_output
from covey.core.console.repeated_errors import RepeatFilter
from covey.core.console.tracebacks import explain
from covey.core.errors import CoveyError
from covey.core.process.variables import advice_on_missing, inherited_secrets, learn_withheld
from covey.core.secrets.secret_finder import secrets_in
from covey.core.storage import files, logfile
from covey.core.storage.blobs import BlobStore, digest_of
from covey.federated import settings
from covey.federated.definition import AppDefinition
from covey.federated.fleets.remote.devices import DeviceFleet
from covey.federated.fleets.remote.nodes import NodeFleet
from covey.federated.journal.run_folder import ResumeRefused, writing
from covey.federated.journal.timeline import is_timeline
from covey.federated.lifecycle.ending import has_ended
from covey.federated.lifecycle.identity import RunIdentity, identify, secrets_of_run
from covey.federated.lifecycle.report import ReportWriter, is_report
from covey.federated.lifecycle.runner import open_run, run_server_function
from covey.federated.lifecycle.source import AppFile
from covey.federated.sites import Sites
from covey.protocol.bundles import server_files
from covey.protocol.client.link import Link, Rejected, persist
from covey.protocol.states import BESIDE_THE_APPS, LAST_SENT, MAX_LEFT_OUT, METRICS, MODEL, REPORT, TIMELINE, JobState

logger = logging.getLogger("covey")

_HEARTBEAT_SECONDS = 5.0
_TAKEN_OVER = "resumed"  # an empty file beside the run's folder: this job has been let go on with the run


class _NotResumed(Exception):
    """The job was to go on with an earlier job's run, and has been refused before it changed anything."""


class _Lease:
    """The link to the coordinator. It renews the lease on the job, and ends this process once that is lost."""

    def __init__(self, url: str, token: str) -> None:
        self._link = Link(url, token)
        self._never = threading.Event()
        self._complain = RepeatFilter(lambda why: logger.warning("%s; trying again", why))
        threading.Thread(target=self._renew, args=(Link(url, token),), daemon=True).start()

    def call(self, method: str, path: str, message: Any = None) -> Any:
        try:
            return persist(lambda: self._link.call(method, path, message, timeout=None), self._never, self._complain)
        except Rejected as error:
            if error.status in (401, 409):  # another server process has the job, or it has ended: the app must stop
                os._exit(1)
            raise

    @staticmethod
    def _renew(link: Link) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with suppress(CoveyError):
                link.call("POST", "/v1/leader/heartbeat")


def main() -> None:
    """Run the job that the environment names, and tell the coordinator how it has ended."""
    url, token, run, blobs = (os.environ.pop(f"COVEY_LEADER_{name}") for name in ("URL", "TOKEN", "RUN", "BLOBS"))
    entry = Path(sys.argv[-1])
    del sys.argv[1:]
    linux.keep_freed_memory()
    linux.offer_to_oom_killer()
    logfile.guard_output()
    learn_withheld()
    terminal.show_log()
    lease = _Lease(url, token)
    state, reason, is_refused = JobState.SUCCEEDED, None, False
    digests: dict[str, str] = {}
    try:
        digests = _run_job(lease, entry, Path(run), BlobStore(Path(blobs)))
    except _NotResumed as refusal:
        state, reason, is_refused = JobState.FAILED, terminal.clipped(str(refusal), 2000), True
    except Exception as error:
        passing = isinstance(error, files.DiskError | files.InUse) or files.is_disk_full(error)
        state = JobState.RUNNING if passing else JobState.FAILED
        ours = isinstance(error, CoveyError)
        reason = terminal.clipped(
            f"{error}" if ours else f"the server function raised {type(error).__name__}: {error}", 2000
        )
        reason = f"{reason}; trying again" if passing else reason.partition("\n")[0]
        logger.error("%s", reason if passing else explain(error) + advice_on_missing(explain(error)))
    outcome = {"state": state, "reason": reason, "refused": is_refused, "digests": digests}
    lease.call("POST", "/v1/leader/outcome", outcome)
    # A thread that the app has left running would hold the job open.
    clock.after(2, lambda: os._exit(0))


def _run_job(lease: _Lease, entry: Path, out: Path, blobs: BlobStore) -> dict[str, str]:
    """Load the app and run it.

    Return the digests of the run's last files, or none if the coordinator has yet to have the report written.
    """
    job = lease.call("POST", "/v1/leader/begin")
    resumption, taken_over = job["resumption"], out.with_name(_TAKEN_OVER)
    is_compared = bool(resumption) and not taken_over.exists()
    server_files.unpack(job["spec"]["server_files"], blobs, entry.parent)
    spec = job["spec"]
    given = lease.call("GET", "/v1/leader/settings") if spec["masked"] else spec["settings"]
    secrets = secrets_in(given) | set(inherited_secrets())
    _mask(lease, secrets)  # an app may print, or fail, as it is imported
    app = AppFile.find(entry).load()
    values = settings.resolve(app._server_function(), given)
    defaults = secrets_of_run(app, values) - secrets
    if defaults:
        _mask(lease, secrets | defaults)
    count = spec["clients"] if isinstance(spec["clients"], int) else len(set(spec["clients"]))
    identity, force = _identity(app, spec, count, values, out), bool(resumption and resumption["force"])
    try:
        with open_run(out, identity, resume=True, force=force, restart=not is_compared) as folder:
            if is_compared:
                with writing(out):
                    taken_over.touch()
            nodes = Sites({name: {} for name in job["nodes"]}, in_name_order=False)
            is_named = not isinstance(spec["clients"], int)
            fleet = NodeFleet(lease.call, nodes, blobs) if nodes else DeviceFleet(lease.call, count, is_named, blobs)
            report = ReportWriter(
                folder, job["name"], list if nodes else lambda: _funnels(lease), partial(_tell, lease)
            )
            run_server_function(app, fleet, folder, spec["seed"], values, terminal.RoundLines(), report)
            return _digests(out) if has_ended(folder) else {}
    except ResumeRefused as refusal:
        if not is_compared:
            raise
        said = str(refusal).replace(str(out), f"job {resumption['jobs'][-1]}")
        raise _NotResumed(said.replace("choose another --out", "leave out --resume to start anew")) from None


def _mask(lease: _Lease, secrets: set[str]) -> None:
    """Keep the secrets out of the job's log, whether this process writes them there or a client reports them."""
    if secrets:
        lease.call("PUT", "/v1/leader/secrets", sorted(secrets))
        stack = ExitStack()
        stack.enter_context(masked_output(secrets))
        atexit.register(stack.close)


def _identity(
    app: AppDefinition, spec: Mapping[str, Any], count: int, values: Mapping[str, Any], out: Path
) -> RunIdentity:
    runtime = spec["bundle"]["runtime"]
    options = {
        "clients": str(count),
        "seed": spec["seed"],
        "threads": spec["threads"],
        "runtime": runtime and f"{runtime['name']}@{runtime['digest']}",
    }
    identity = identify(app, options, values)
    # A default may point into the app's folder, of which each job has its own. From `out`, all have the same name.
    own = json.dumps(str(out.resolve().with_name("app"))).strip('"')
    identity["settings"] = json.loads(json.dumps(identity["settings"]).replace(own, "../app"))
    return identity


def _digests(out: Path) -> dict[str, str]:
    """Of the files that we have just written. The coordinator may come to record the job's outputs much later."""
    plain = dict.fromkeys((MODEL, BESIDE_THE_APPS, LAST_SENT, METRICS), Path.is_file)
    ours = {**plain, REPORT: is_report, TIMELINE: is_timeline}
    return {name: digest_of(out / name)[0] for name, is_ours in ours.items() if is_ours(out / name)}


def _tell(lease: _Lease, left_out: list[dict[str, Any]]) -> None:
    if left_out:
        lease.call("PUT", "/v1/leader/left-out", left_out[:MAX_LEFT_OUT])


def _funnels(lease: _Lease) -> list[Any]:
    funnels: list[Any] = []
    while True:
        page = lease.call("GET", f"/v1/leader/funnels?offset={len(funnels)}")
        if not page:
            return funnels
        funnels += page
