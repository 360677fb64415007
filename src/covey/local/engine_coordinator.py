"""The coordinator that a job on Slurm or Kubernetes gets when it names none. Its pilots call it over the network."""

import logging
import os
import sys
import threading
import time
from pathlib import Path

from covey.coordinator.server import ServerOptions, owner_of, serve
from covey.coordinator.tls import CertificateAuthority
from covey.core.errors import CoveyError
from covey.core.process.supervisor import outlive_user_signals
from covey.engines.settings import EngineSettings
from covey.jobs.connection import StartReport
from covey.protocol.client.link import is_loopback
from covey.protocol.states import EngineName
from covey.runtimes import ledger

_MAX_UPLOAD = 1 << 40
_PATIENCE_SECONDS = 300.0  # should this machine go down with nobody left to cancel them


def main() -> None:
    """Serve until stopped. The arguments are the engine, the folder, and the descriptor for the `StartReport`."""
    engine, folder, report_fd = EngineName(sys.argv[-3]), Path(sys.argv[-2]), int(sys.argv[-1])
    outlive_user_signals()
    logging.getLogger("covey").setLevel(logging.ERROR)
    given = (
        os.environ.get(f"COVEY_{name}") or None for name in ("ADVERTISE", "KUBERNETES_IMAGE", "KUBERNETES_NAMESPACE")
    )
    advertise, image, namespace = given
    settings = EngineSettings((engine,), advertise, image, namespace, _PATIENCE_SECONDS)
    (folder / "runtimes").symlink_to(ledger.own_folder().absolute())
    try:
        owner = owner_of(CertificateAuthority(folder / "tls").fingerprint)
        settings.open(engine, owner).look()  # a wrong address is an error, not something to wait out
        (folder / "owner").write_text(owner)
        threading.Thread(target=_announce, args=(folder / "address", report_fd), daemon=True).start()
        host = advertise if advertise and is_loopback(advertise) else "0.0.0.0"
        serve(ServerOptions(folder, host, 0, None, False, None, None, _MAX_UPLOAD, engines=settings))
    except CoveyError as error:
        StartReport(refusal=" ".join(str(error).split())).send(report_fd)


def _announce(address: Path, report_fd: int) -> None:
    while not address.exists():
        time.sleep(0.005)
    StartReport(url=address.read_text().strip().replace("0.0.0.0", "127.0.0.1")).send(report_fd)
