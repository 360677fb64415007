"""The coordinator and node that a custom job gets when it names none: one process, in a folder that goes with it."""

import gc
import logging
import os
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import covey
from covey.core.console.terminal import say
from covey.core.process.supervisor import outlive_user_signals
from covey.core.storage import places
from covey.jobs.connection import StartReport
from covey.protocol.client.link import Link
from covey.protocol.states import JobKind
from covey.runtimes import ledger
from covey.runtimes.execution.containers import engine as containers

_MAX_UPLOAD = 1 << 40


def main() -> None:
    """Serve until stopped. The arguments are the folder, and the descriptor for the `StartReport`."""
    folder, report_fd = Path(sys.argv[-2]), int(sys.argv[-1])
    outlive_user_signals()
    logging.getLogger("covey").setLevel(logging.ERROR)
    gc.disable()  # the imports make no garbage, and `serve` enables it again
    engine = ThreadPoolExecutor(1).submit(containers.find)  # while the rest is imported
    from covey.coordinator.server import ServerOptions, serve

    (folder / "runtimes").symlink_to(ledger.own_folder().absolute())
    threading.Thread(target=_run_node, args=(folder, report_fd, engine), daemon=True).start()
    serve(ServerOptions(folder, "127.0.0.1", 0, None, False, None, None, _MAX_UPLOAD))


def _run_node(folder: Path, report_fd: int, engine: Future[containers.ContainerEngine | None]) -> None:
    from covey.node import capacity
    from covey.node.agent import Agent
    from covey.node.owner import OwnerSettings
    from covey.protocol.messages import NodeTerms

    def announce() -> None:
        while not any(node["online"] for node in link.call("GET", "/v1/nodes")):
            time.sleep(0.005)
        StartReport(url=link.url).send(report_fd)

    try:
        while not (folder / "address").exists():
            time.sleep(0.005)
        link = Link((folder / "address").read_text().strip(), (folder / "admin.token").read_text().strip())
        token, found = link.call("POST", "/v1/tokens", {"role": "node"})["token"], engine.result()
        offer = capacity.measure(None, None, found)
        terms = NodeTerms(accept=list(JobKind), version=covey.__version__, capacity=offer)
        threading.Thread(target=announce, daemon=True).start()
        Agent(
            folder / "node", OwnerSettings(terms, {}, True, "127.0.0.1", found, places.environments(), offer.gpus)
        ).run(link.url, token, "this machine", None)
    except Exception as error:
        say(f"error: {error}")
    os._exit(1)
