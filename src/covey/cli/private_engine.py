"""The coordinator that a job on Slurm or Kubernetes gets when it names none. Its pilots call it over the network."""

import logging
import os
import sys
import threading
import time
from pathlib import Path

from covey.coordinator.server import Options, owner_of, serve
from covey.coordinator.tls import Authority
from covey.core.errors import CoveyError
from covey.core.supervisor import outlive_user_signals
from covey.engines.settings import EngineSettings
from covey.protocol.link import is_loopback
from covey.protocol.states import EngineName
from covey.runtimes import ledger

_MAX_UPLOAD = 1 << 40
_PATIENCE_SECONDS = 300.0  # should this machine go down with nobody left to cancel them


def main() -> None:
    engine, folder, news = EngineName(sys.argv[-3]), Path(sys.argv[-2]), int(sys.argv[-1])
    outlive_user_signals()
    logging.getLogger("covey").setLevel(logging.ERROR)
    given = (
        os.environ.get(f"COVEY_{name}") or None for name in ("ADVERTISE", "KUBERNETES_IMAGE", "KUBERNETES_NAMESPACE")
    )
    advertise, image, namespace = given
    settings = EngineSettings((engine,), advertise, image, namespace, _PATIENCE_SECONDS)
    (folder / "runtimes").symlink_to(ledger.own_folder().absolute())
    try:
        owner = owner_of(Authority(folder / "tls").fingerprint)
        settings.open(engine, owner).look()  # a wrong address is an error, not something to wait out
        (folder / "owner").write_text(owner)
        threading.Thread(target=_announce, args=(folder / "address", news), daemon=True).start()
        host = advertise if advertise and is_loopback(advertise) else "0.0.0.0"
        serve(Options(folder, host, 0, None, False, None, None, _MAX_UPLOAD, engines=settings))
    except CoveyError as error:
        os.write(news, f"error: {' '.join(str(error).split())}\n".encode())


def _announce(address: Path, news: int) -> None:
    while not address.exists():
        time.sleep(0.005)
    os.write(news, address.read_bytes().replace(b"0.0.0.0", b"127.0.0.1"))
