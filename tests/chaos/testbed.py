"""The chaos run's own coordinator, nodes and devices, each of the latter behind a link that can be cut."""

import os
import random
import re
import shutil
import socket
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from covey.core import linux
from tests.chaos import census
from tests.chaos.disks import Disk
from tests.cluster import Cluster, Relay
from tests.conftest import Command
from tests.processes import living, wait_until

COORDINATOR = "coordinator"
PROGRAMS = Path(__file__).with_name("programs")
_USER = "user"  # in place of a host, for the run's own commands and all that they start
_START_SECONDS = 120
_PASS = f"--pass-env={census.HOST_VARIABLE}"
_QUIET_FLOWER = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def plant_informer(folder):
    """Return the variables under which a Python runs it, and the file in which it tells."""
    folder.mkdir()
    shutil.copy(PROGRAMS / "informer.py", folder / "sitecustomize.py")
    return {"PYTHONPATH": str(folder)}, folder / "sitecustomize.py.log"


class _Detached(Command):
    def start(self, *args, env=None, **options):
        """In a session of its own, as a service is, and so with a share of the processors of its own."""
        env = {census.HOST_VARIABLE: _USER} | (env or {})
        return super().start(*args, env=env, **options, start_new_session=True)


class Testbed(Cluster):
    """A host is the coordinator, a node or a device, by name."""

    def __init__(self, folder, nodes, devices):
        linux.adopt_orphans()  # so that whatever escapes from Covey is still our descendant
        super().__init__(_Detached(folder))
        self.names = [f"n{number}" for number in range(nodes)]
        self.devices = [f"d{number}" for number in range(devices)]
        self.folders = {COORDINATOR: self.home} | {name: folder / name for name in (*self.names, *self.devices)}
        self.relays, self.disks = {}, {}
        self.flips = []  # all that have been made in these folders
        self.filled_while_starting = set()  # the hosts whose disks were full before they were up, at their last start
        self.is_open, self.setups = threading.Event(), 0
        self._full, self._log_starts = set(), {}
        self._variables, self.informers_report = plant_informer(folder / "informer")
        os.environ.update(_QUIET_FLOWER)

    def mount_disks(self):
        for name, folder in self.folders.items():
            self.disks[name] = Disk(folder)

    def open(self):
        self.port = _lasting_port()
        self.relays = {name: Relay(self.port) for name in (*self.names, *self.devices)}
        self._set_up()
        wait_until(lambda: all(map(self.has_come_up, self.folders)), _START_SECONDS)

    def start_anew(self):
        """With empty folders, as after a loss that no backup covers. All jobs are lost."""
        self.is_open.clear()
        self.setups += 1
        for name, host in self.hosts.items():
            self.kill(host)
            self.free(name)
        wait_until(self._has_emptied_folders, _START_SECONDS)
        self._join_token, self.flips = None, []
        self._set_up()

    def start_host(self, name):
        """Without waiting for it."""
        env = self._variables | {census.HOST_VARIABLE: name}
        self._log_starts[name] = len(self.whole_log(name))
        self.filled_while_starting -= {name}
        self.filled_while_starting |= {name} & self._full
        if name == COORDINATOR:
            self.server = self._start(name, "server", "--dir", self.home, "--port", self.port, _PASS, env=env)
        else:
            flags = ["--device"] if name in self.devices else ["--accept=custom", "--accept=elastic", "--cpu=4"]
            self.start_node(name, *flags, _PASS, url=f"http://127.0.0.1:{self.relays[name].port}", env=env)

    def fill(self, name, room):
        self.disks[name].fill(room)
        self._full.add(name)
        if not self.has_come_up(name):
            self.filled_while_starting.add(name)

    def free(self, name):
        if name in self._full:
            self.disks[name].free()
            self._full.remove(name)

    def is_full(self, name):
        return name in self._full

    def has_come_up(self, name):
        """Since it was last started. A device says nothing until it has made a pass."""
        signs = "" if name in self.devices else "listening on|is connected to"
        return any(re.search(signs, line) for line in self.log_of_last_start(name).splitlines(keepends=True))

    def whole_log(self, name):
        path = self.covey.folder / f"{name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def log_of_last_start(self, name):
        return self.whole_log(name)[self._log_starts[name] :]

    @property
    def hosts(self):
        return {COORDINATOR: self.server, **self.nodes}

    def _set_up(self):
        self.start_host(COORDINATOR)
        wait_until(lambda: self.has_come_up(COORDINATOR) or self.server.poll() is not None, _START_SECONDS)
        assert self.server.poll() is None, self.whole_log(COORDINATOR)
        self.url, self.admin = ((self.home / name).read_text().strip() for name in ("address", "admin.token"))
        for name in self.relays:
            self.start_host(name)
        self.is_open.set()

    def _has_emptied_folders(self):
        """The hosts' children may still be writing."""
        for folder in self.folders.values():
            shutil.rmtree(folder, ignore_errors=True)  # which leaves a mount point itself
        return not any(path for folder in self.folders.values() for path in folder.glob("*"))

    def residents(self):
        """The cluster's processes, without the commands by which the run itself submits and simulates."""
        return [resident for resident in census.take() if resident.host != _USER]

    def listed_jobs(self):
        listed, page = {}, self.api("GET", "/v1/jobs")
        while page:
            listed |= {job["id"]: job["state"] for job in page}
            page = self.api("GET", f"/v1/jobs?before={page[-1]['id']}")
        return listed

    def bury_orphans(self):
        ours = {process.pid for process in self.covey.started if process.returncode is None}
        for child in psutil.Process().children():
            with suppress(ChildProcessError):
                if child.pid not in ours:
                    os.waitpid(child.pid, os.WNOHANG)

    def close(self, keep):
        """With `keep`, the hosts' folders keep their files."""

        def kill_all():
            for process in (left := living(psutil.Process().children(recursive=True))):
                with suppress(psutil.Error):
                    process.kill()
            return not left

        wait_until(kill_all)
        self.covey.close()
        self.bury_orphans()
        for relay in self.relays.values():
            relay.close()
        for disk in self.disks.values():
            disk.unmount(keep)


def _lasting_port():
    """Below those of replicas and of outgoing connections, so that it is still free after each kill."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", random.randrange(10_000, 20_000))) as free:
            return free.getsockname()[1]
