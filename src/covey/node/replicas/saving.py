"""Restoring a replica's files before it starts, and saving them while it runs and when it has ended."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from covey.core.console.repeated_errors import RepeatFilter
from covey.core.errors import CoveyError, sample
from covey.core.storage import places, remote
from covey.elastic.launcher.files.index import RECORD
from covey.elastic.messages.files import FileSharingSetup
from covey.node.replicas.full_disk import when_there_is_room
from covey.node.replicas.job_files import leftovers
from covey.node.replicas.job_files.mirror import Mirror
from covey.node.replicas.job_files.remote_storage import CoordinatorStorage, RemoteStorage, UrlCaller, UrlStorage
from covey.node.replicas.job_files.working import SkipReason, WorkingLimits, WorkingMirror, is_log_or_lock
from covey.node.replicas.job_files.workspace import Workspace
from covey.node.replicas.log import LogStream
from covey.node.replicas.programs import Machine
from covey.node.replicas.requests import ReplicaRequests
from covey.protocol.client.link import Rejected
from covey.protocol.job_files import url_outputs
from covey.protocol.replicas import LaunchOrder
from covey.protocol.specs import ContainerProgram, CustomSpec
from covey.protocol.states import CHECKPOINTS, OUTPUT_FOLDERS, PULLED_MARK, TENSORBOARD, WORK, ExitCause
from covey.protocol.stored_files import Writer
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.conventions import collect_output
from covey.runtimes.execution.execution_environment import variables_for_jobs
from covey.runtimes.execution.replica_context import ReplicaContext

_SAVE_SECONDS, _LOG_SECONDS = 0.5, 30.0
_WORKING_REST_FACTOR = 20  # a working folder may hold a data set, which is slow to look through
_RETRY_SECONDS = (1, 4, 10)


class OutInUse(CoveyError):
    """The job's `out` URL holds another job's files."""


class ReplicaFiles:
    """The files of one start of a replica: the job's output folders and working folder on this node.

    `requests` gives a connection to the coordinator that stops trying once the event is set.
    """

    def __init__(
        self,
        order: LaunchOrder,
        machine: Machine,
        workspace: Workspace,
        scratch: Path,
        log: LogStream,
        requests: Callable[[threading.Event], ReplicaRequests],
    ) -> None:
        self._order, self._machine, self._workspace = order, machine, workspace
        self._scratch, self._log, self._requests = scratch, log, requests
        self._name = order.spec.replica_names()[order.rank]
        self._in_place = remote.local_path(order.spec.out or "")
        self._working: WorkingMirror | None = None
        self._own: Mirror | None = None
        # A container's working directory is its own, and is copied to and from a folder here.
        self._is_container = isinstance(order.spec, CustomSpec) and isinstance(order.spec.program, ContainerProgram)
        self.working_folder = scratch / "start" / WORK if self._is_container else workspace.working_folder
        self.own_folders: dict[str, Path] = {}  # in place of those that the node's replicas share
        if workspace.own_folders:
            self._own = Mirror(scratch / "outputs", scratch / "staging", workspace.own_folders)
            self.own_folders = {name: self._own.folder / name for name in workspace.own_folders}

    def caller(self, runner: CommandRunner) -> UrlCaller:
        """A `UrlCaller` that opens URLs with the job's variables and secrets."""
        return UrlCaller(variables_for_jobs() | self._order.spec.env | self._order.secrets, self._scratch, runner)

    def claim_out(self, runner: CommandRunner) -> None:
        """Refuse an `out` URL that holds another job's files."""
        order, spec = self._order, self._order.spec
        is_unmarked = self._in_place and not (self._in_place / PULLED_MARK).exists()
        if not spec.out or (spec.resume and is_unmarked and not spec.parameters):
            return
        terms = (spec.resume, order.has_run, spec.parameters and vars(spec.parameters), spec.force)
        refusal = self.caller(runner)(url_outputs.claim, spec.out, order.job, *terms)
        if refusal:
            raise OutInUse(refusal)

    def lay_out(self) -> None:
        """Make the folders. Call it once the job's code is in place."""
        for folder in (*self.own_folders.values(), *(self._workspace.out / name for name in OUTPUT_FOLDERS)):
            folder.mkdir(parents=True, exist_ok=True)
        if not self._is_container:
            self._working = self._workspace.working_mirror(self._limits())
        elif not self._working:
            self._working = WorkingMirror(self.working_folder.parent, self._scratch / "working-staging", self._limits())
        self._workspace.ranks.add(self._order.rank)

    def restore(self, requests: ReplicaRequests, runner: CommandRunner) -> int:
        """Fetch what earlier attempts and other nodes have saved. Return the number of files."""
        count, is_custom = 0, isinstance(self._order.spec, CustomSpec)
        for mirror in self._mirrors():
            if self._in_place and not any(any((self._in_place / name).glob("*")) for name in mirror.folders):
                continue
            storage, writer = self._storage(mirror, requests, runner), self._writer(mirror)
            # A launcher's name says nothing of the ranks that it runs, so its earlier files are not its own.
            restored, skipped = mirror.restore(storage, self._order.job, writer, prefers_own=is_custom)
            count += len(restored)
            if skipped:
                self._log.say(f"a saved file is damaged, so the job goes on without {sample(skipped)}")
        return count

    def share_with_peers(self, scratch: Path) -> FileSharingSetup:
        """Name the folders that an elastic job's launchers are to keep the same: those of which each has a copy."""
        outputs = self._workspace.mirror
        folders = {name: outputs.folder / name for name in outputs.folders} if outputs else {}
        sent = {}
        if self._working:
            top = folders[WORK] = self._working.top
            sent = {f"{WORK}/{path.relative_to(top)}": stamp for path, stamp in self._working.sent().items()}
        for mirror in self._mirrors():
            mirror.peers.follow(scratch / RECORD)
        return FileSharingSetup(folders, dict(sent), scratch)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Send checkpoints and working files as they are written, so that they outlive this node."""
        workspace, done = self._workspace, threading.Event()
        shared = [mirror for mirror in self._mirrors() if not self._is_own(mirror)]
        copiers = {mirror: CommandRunner() for mirror in shared}
        threads = [threading.Thread(target=self._save_until, args=(done, *one), daemon=True) for one in copiers.items()]
        workspace.running.add(self._order.id)
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            workspace.running.remove(self._order.id)
            done.set()
            for copier in copiers.values():
                copier.stop()
            for thread in threads:
                thread.join()

    def is_writing(self) -> bool:
        """Whether a file that is to be saved, other than a log, is open for writing."""
        in_place = [] if self._workspace.mirror else [Mirror(self._workspace.out, self._scratch / "staging")]
        return any(not is_log_or_lock(name) for one in (*self._mirrors(), *in_place) for name in one.being_written())

    def deliver(
        self, context: ReplicaContext, cause: ExitCause, runner: CommandRunner, disowned: threading.Event
    ) -> str | None:
        """Save all that the replica has left. Return what went wrong, if anything."""
        try:
            when_there_is_room(partial(collect_output, context), disowned, self._log.say)
        except OSError as error:
            self._log.say(f"could not keep {error.filename}: {error.strerror}")
        self._keep_versions()
        odd = [name for mirror in (self._workspace.mirror, self._own) if mirror for name in mirror.left_out()]
        if odd:
            self._log.say(
                f"only files, and links to files among the outputs, are kept; not {sample(list(map(ascii, odd)))}"
            )
        with self._requests(disowned) as requests:
            trouble = self._save_at_end(cause, requests, runner, disowned)
        if self._workspace.shared:
            self._workspace.shared.leave(self._name)
        if self._working and self._is_at_rest(self._working) and not disowned.is_set():
            self._settle(self._working)
        written = {} if self._workspace.running else self._workspace.written_to_inputs(context.inputs)
        if written:
            self._log.say(leftovers.settle_inputs(written, self._kept(), self._machine.name))
        if trouble:
            self._log.say(trouble)
        return trouble

    def _keep_versions(self) -> None:
        """The last replica to end here makes outputs of the files that one replica would have written over."""
        shared = self._workspace.shared
        if not shared or self._workspace.running:
            return
        chosen = cache(self._working.survey) if self._working else None
        names = list(shared.settle(self._first(), lambda name: not chosen or name in chosen().chosen))
        if names:
            self._log.say(f"replicas have written files of the same name; the other versions are {sample(names)}")

    def _save_until(self, done: threading.Event, mirror: Mirror, copier: CommandRunner) -> None:
        is_working = mirror is self._working
        rest, logs_at = _SAVE_SECONDS, time.monotonic()
        what = "the working folder's files" if is_working else "checkpoints"
        complain = RepeatFilter(lambda why: self._log.say(f"could not save {what}, and will try again: {why}"))
        with self._requests(done) as requests:
            while not done.wait(rest):
                began, cpu_before = time.monotonic(), time.thread_time()
                with_logs = began - logs_at > _LOG_SECONDS
                logs_at = began if with_logs else logs_at
                folders = [WORK] if is_working else [CHECKPOINTS, *[TENSORBOARD] * with_logs]
                try:
                    mirror.save(self._storage(mirror, requests, copier), self._writer(mirror), folders, logs=with_logs)
                except (CoveyError, OSError) as error:
                    if not done.is_set():
                        complain(error)
                rest = max(_SAVE_SECONDS, time.monotonic() - began)
                if is_working:
                    rest = max(rest, min((time.thread_time() - cpu_before) * _WORKING_REST_FACTOR, _LOG_SECONDS))

    def _save_at_end(
        self, cause: ExitCause, requests: ReplicaRequests, runner: CommandRunner, disowned: threading.Event
    ) -> str | None:
        for wait in (*_RETRY_SECONDS, 0):
            try:
                for mirror in self._mirrors_at_end():
                    save = partial(self._save_whole, mirror, self._storage(mirror, requests, runner), cause)
                    when_there_is_room(save, disowned, self._log.say)
                return None
            except (CoveyError, OSError) as error:
                trouble = f"its outputs could not be saved: {error}"
                disowned.wait(wait)
        if self._order.spec.out:
            with suppress(CoveyError, OSError):
                for mirror in self._mirrors_at_end():
                    mirror.forget()
                    self._save_whole(mirror, CoordinatorStorage(requests), cause)
                trouble += ". The coordinator has them, for `covey pull`"
        return trouble

    def _save_whole(self, mirror: Mirror, storage: RemoteStorage, cause: ExitCause) -> None:
        # A worker that was stopped may have a shard to add, but half a model must not replace a whole one.
        writer = self._writer(mirror)
        is_trusted = cause is ExitCause.FINISHED or writer.replica == self._order.spec.replica_names()[0]
        try:
            mirror.save(
                storage, writer._replace(yields=not is_trusted), mirror.folders, at_rest=self._is_at_rest(mirror)
            )
        except Rejected as error:
            if not (mirror is self._working and error.status == 413):  # or it is past a limit, and stays on the node
                raise

    def _settle(self, working: WorkingMirror) -> None:
        survey = working.survey()
        survey.left_out[SkipReason.LIMIT] += [
            name for name, stamp in survey.chosen.items() if working.lacks(name, stamp)
        ]
        for line in leftovers.settle(working, survey, self._kept(), self._machine.name):
            self._log.say(line)

    def _kept(self) -> Path:
        parent = places.state() if self._machine.is_pilot else self._machine.folder  # a pilot's folder goes with it
        return parent / "kept" / self._order.job

    def _limits(self) -> WorkingLimits:
        largest = math.inf if self._order.spec.out else self._order.max_upload
        # These have no lasting folder in which to keep what passes a limit.
        return (
            WorkingLimits(largest, math.inf, math.inf)
            if self._machine.is_pilot or self._in_place
            else WorkingLimits(largest)
        )

    def _mirrors(self) -> list[Mirror]:
        return [mirror for mirror in (self._workspace.mirror, self._own, self._working) if mirror]

    def _mirrors_at_end(self) -> list[Mirror]:
        versions = self._workspace.shared and self._workspace.shared.mirror
        return [*self._mirrors(), *([versions] if versions else [])]

    def _first(self) -> str:
        return self._order.spec.replica_names()[min(self._workspace.ranks)]

    def _is_own(self, mirror: Mirror) -> bool:
        """Whether no other replica shares the mirror's folder."""
        return mirror is self._own or (mirror is self._working and self._is_container)

    def _is_at_rest(self, mirror: Mirror) -> bool:
        """Whether nothing writes there once this replica has ended.

        What a replica that still runs here has open is left for the last one to save.
        """
        return self._is_own(mirror) or not self._workspace.running

    def _writer(self, mirror: Mirror) -> Writer:
        """A folder that replicas share is saved in the name of the first of them."""
        return Writer(self._name if self._is_own(mirror) else self._first())

    def _storage(self, mirror: Mirror, requests: ReplicaRequests, runner: CommandRunner) -> RemoteStorage:
        order = self._order
        if not order.spec.out:
            return CoordinatorStorage(requests)
        has_peers = len(order.spec.needs()) > 1
        record = f"{order.id}-{mirror.folders[0]}"
        return UrlStorage(order.spec.out, order.job, record, self.caller(runner), requests if has_peers else None)
