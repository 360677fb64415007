"""`covey up`: a coordinator and its nodes as supervised children, started again if they are killed."""

import logging
import select
import shlex
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from covey.core.errors import CoveyError, UsageError
from covey.core.process import variables
from covey.core.process.hardware import accelerators
from covey.core.process.supervisor import GRACE_SECONDS, ProcessTree, describe_exit
from covey.core.storage import files, private_files
from covey.protocol.client.following import patiently
from covey.protocol.client.link import Link
from covey.protocol.states import JobKind

logger = logging.getLogger("covey")


class _Service:
    """One `covey server` or `covey node`, as a child process."""

    def __init__(self, name: str, arguments: list[str], own: Mapping[str, str]) -> None:
        self.name = name
        self.arguments = arguments
        self._environment = variables.inherited() | dict(own)
        self._start()

    def _start(self) -> None:
        argv = [sys.executable, "-P", "-m", "covey", *self.arguments]
        self.tree = ProcessTree(argv, env=self._environment, grace=GRACE_SECONDS + 2)

    def restart_if_killed(self) -> int | None:
        """Start it again if it was stopped. If it has failed by itself, which it would do again, return its status."""
        if self.tree.poll() is None:
            return None
        status = self.tree.close()
        if status > 0:
            return status
        logger.warning("%s %s; starting it again", self.name, describe_exit(status))
        self._start()
        return None


def run_cluster(folder: Path, count: int, port: int, passed_on: list[str], public_seeding: bool) -> None:
    """Start a coordinator and `count` nodes, print how to reach them, and keep them running until interrupted.

    `passed_on` are the names of the variables that jobs inherit.
    """
    passing = [f"--pass-env={name}" for name in variables.checked_names(passed_on)]
    services: list[_Service] = []

    def supervise(seconds: float | None) -> None:
        select.select([service.tree for service in services], [], [], seconds)
        for service in list(services):
            status = service.restart_if_killed()
            if status:
                if service is services[0]:
                    raise (UsageError if status == 2 else CoveyError)(f"the coordinator {describe_exit(status)}")
                logger.warning("%s %s; going on without it", service.name, describe_exit(status))
                services.remove(service)

    def stop_all() -> None:
        for service in services:
            service.tree.stop()
        for service in services:
            service.tree.close()

    with ExitStack() as stack:
        with files.using(folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            private_files.private_folder(folder / "nodes")
            stack.enter_context(files.locked(folder / "nodes", "another `covey up`"))
            (folder / "address").unlink(missing_ok=True)
        stack.callback(stop_all)
        services.append(_Service("the coordinator", ["server", *passing, f"--dir={folder}", "--port", str(port)], {}))
        while not (folder / "address").exists():
            supervise(0.05)
        address = (folder / "address").read_text().strip()
        services[0].arguments[-1] = address.rpartition(":")[2]  # the same port after a restart

        link = stack.enter_context(Link(address, (folder / "admin.token").read_text().strip()))
        join = patiently(lambda: link.call("POST", "/v1/tokens", {"role": "node", "name": "covey up"}))
        names = [f"node-{number:0{len(str(count - 1))}}" for number in range(count)]
        gpus = accelerators()[1]  # dealt out, since each is to be handed to one replica at a time
        for number, name in enumerate(names):
            arguments = ["node", "--dir", str(folder / "nodes" / name), "--name", name, "--share-logs", *passing]
            arguments += [*(f"--accept={kind}" for kind in JobKind), f"--gpus={','.join(gpus[number::count])}"]
            arguments += ["--public-seeding"] if public_seeding else []
            services.append(_Service(name, arguments, {"COVEY_SERVER": address, "COVEY_TOKEN": join["token"]}))
        while {service.name for service in services[1:]} - {
            node["name"] for node in patiently(lambda: link.call("GET", "/v1/nodes")) if node["online"]
        }:
            supervise(0.1)
        patiently(lambda: link.call("DELETE", f"/v1/tokens/{join['id']}"))

        logger.info("the dashboard is at %s/; sign in with the token in %s", address, folder / "admin.token")
        logger.info("ready. In another terminal:")
        print(
            f"export COVEY_SERVER={address} COVEY_TOKEN=$(cat {shlex.quote(str(folder / 'admin.token'))})", flush=True
        )
        while True:
            supervise(None)
            time.sleep(0.5)
