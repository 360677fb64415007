"""Joining the job that one `covey launch` on each node forms."""

import hashlib
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from covey.core.console.terminal import say
from covey.core.process.hardware import interface_with
from covey.core.process.supervisor import heeded_stop_signals
from covey.elastic.launcher.files.journal import SETUP_FILE
from covey.elastic.launcher.launcher import Launcher
from covey.elastic.launcher.rendezvous.client import RendezvousClient
from covey.elastic.launcher.rendezvous.keys import certificate_from, fingerprint, home_key, take_key
from covey.elastic.launcher.rendezvous.launching import run_with_peers
from covey.elastic.launcher.rendezvous.settings import RendezvousSettings
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.messages.codec import encode
from covey.elastic.messages.files import FileSharingSetup, JournalSetup
from covey.elastic.messages.node import LaunchOutcome
from covey.elastic.messages.rendezvous import JobIdentity
from covey.local.shared_folder import SharedFolder
from covey.protocol.states import OUTPUT_FOLDERS, WORK


@dataclass(frozen=True)
class JoinedNode:
    """This node's place in a job of several."""

    out: Path
    is_first_in_folder: bool  # so it falls to this node to keep the folder's records
    job: JobIdentity
    address: str
    begins_job: bool
    met_in: float  # seconds
    rendezvous: RendezvousClient
    key: str | None = field(repr=False)

    async def run(self, settings: LauncherSettings, timeout: float) -> tuple[Launcher, LaunchOutcome]:
        """Run this node's part of the job that `settings` would run alone."""
        settings = replace(
            settings,
            job=self.job.id,
            id=self.rendezvous.report.id,
            host=self.address,
            options=replace(settings.options, master_port=0),  # the rendezvous has that port
            serves_state=self.key is not None,
            checks_arguments=self.begins_job,
        )
        left = timeout and max(timeout - self.met_in, 1e-3)
        with ExitStack() as stack:
            if self.rendezvous.settings.checks_checkpoints and settings.options.run_as == "program":
                settings = replace(settings, checks_files_since=self.job.began_at)
            elif self.rendezvous.settings.checks_checkpoints:
                settings = replace(settings, sharing=stack.enter_context(self._sharing()))
            return await run_with_peers(settings, left, self.rendezvous, certificate_from(self.key))

    @contextmanager
    def _sharing(self) -> Iterator[FileSharingSetup]:
        """Have the workers keep a journal of their files. It stays while this command could rejoin the job."""
        out = self.out.resolve()
        folders = {name: out / name for name in OUTPUT_FOLDERS} | {WORK: Path.cwd()}
        place = hashlib.sha256(os.fsencode(f"{socket.gethostname()} {Path.cwd()}")).hexdigest()[:16]
        journal = JournalSetup(folders, out / f".covey-written-{self.job.id}-{place}", out)
        with tempfile.TemporaryDirectory(prefix="covey-") as scratch:
            Path(scratch, SETUP_FILE).write_bytes(encode(journal))
            yield FileSharingSetup(folders, {}, Path(scratch), journal)
        if self.rendezvous.exit_order:
            journal.path.unlink(missing_ok=True)


@contextmanager
def joined(settings: RendezvousSettings, folder: SharedFolder, timeout: float) -> Iterator[JoinedNode]:
    """Wait for the other nodes, and stay in their job for the block."""
    for number in heeded_stop_signals():  # which the first process of a container would otherwise ignore
        signal.signal(number, _leave)
    began = time.monotonic()
    given_key = take_key()
    own_key = None if given_key else home_key()
    with RendezvousClient(settings, given_key, folder.look(), fingerprint(own_key)) as rendezvous:
        admission = rendezvous.meet(timeout)
        if not admission:
            say("covey: the job has finished without this node")
            sys.exit(0)
        job = admission.job or replace(
            folder.begin_job(admission.folders), home_key=admission.home_key, began_at=time.time()
        )
        key = own_key if job.home_key else given_key
        with folder.claimed(job) as out:
            rendezvous.update(job=job)
            address = settings.local_address or admission.address
            # gloo goes by the machine's name, which often stands for loopback.
            interface = interface_with(address) or interface_with(admission.address)
            if interface:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            met_in = time.monotonic() - began
            yield JoinedNode(out, folder.is_first, job, address, not admission.job, met_in, rendezvous, key)
        if rendezvous.exit_order and not rendezvous.exit_order.status:
            folder.tidy(out)


def _leave(number: int, _: object) -> NoReturn:
    say("interrupted")
    sys.exit(128 + number)
