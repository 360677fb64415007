"""A real coordinator and real nodes, as processes of the `covey` command."""

import json
import socket
import subprocess
import threading
from contextlib import suppress

import psutil

from covey.coordinator.timeouts import TIMEOUTS_VARIABLE
from covey.protocol.client.link import Link
from tests.processes import wait_until, with_words

# For a test that waits until the coordinator gives up on a node or a device. See `Timeouts`.
SHORT_TIMEOUTS = {"poll": 0.5, "offline": 3, "come_back": 5}


class Cluster:
    def __init__(self, covey):
        self.covey = covey
        self.home = covey.folder / "coordinator"
        self.port = 0
        self.server = None
        self.nodes = {}
        self._join_token = None

    def _start(self, name, *args, **options):
        with (self.covey.folder / f"{name}.log").open("a") as log:
            return self.covey.start(*args, stdout=log, stderr=subprocess.STDOUT, **options)

    def log(self, name):
        return (self.covey.folder / f"{name}.log").read_text()

    def start_server(self, *flags, timeouts=None, **options):
        """Start the coordinator. `timeouts` changes fields of its `Timeouts`, until the next start."""
        if timeouts:
            options["env"] = {**options.get("env", {}), TIMEOUTS_VARIABLE: json.dumps(timeouts)}
        (self.home / "address").unlink(missing_ok=True)
        self.server = self._start("server", "server", "--dir", self.home, "--port", self.port, *flags, **options)
        wait_until(lambda: (self.home / "address").exists() or self.server.poll() is not None)
        assert (self.home / "address").exists(), self.log("server")
        self.url = (self.home / "address").read_text().strip()
        self.port = int(self.url.rpartition(":")[2])
        self.admin = (self.home / "admin.token").read_text().strip()
        return self

    def start_node(self, name, *flags, url=None, env=None, **options):
        env = {"COVEY_SERVER": url or self.url, **(env or {})}
        if "COVEY_TOKEN" not in env:
            env["COVEY_TOKEN"] = self._join_token = self._join_token or self.token("node")
        self.nodes[name] = self._start(name, "node", "--dir", name, "--name", name, *flags, env=env, **options)

    def start_nodes(self, count, *flags):
        for number in range(count):
            self.start_node(f"n{number}", *flags)
        return self.await_nodes()

    def await_nodes(self):
        wait_until(lambda: self.online() >= self.nodes.keys(), 60)
        return self

    def online(self):
        return {node["name"] for node in self.api("GET", "/v1/nodes") if node["online"]}

    def api(self, method, path, message=None, token=None):
        with Link(self.url, token or self.admin) as link:
            return link.call(method, path, message)

    def token(self, role):
        return self.api("POST", "/v1/tokens", {"role": role})["token"]

    @property
    def env(self):
        return {"COVEY_SERVER": self.url, "COVEY_TOKEN": self.admin}

    def __call__(self, *args, **options):
        return self.covey(*args, **{"env": self.env, **options})

    def json(self, *args):
        return json.loads(self(*args, "--json").stdout)

    def submit(self, app, *flags):
        return self("run", app, *flags, "--detach").stdout.strip()

    def job(self, id):
        return self.api("GET", f"/v1/jobs/{id}")

    def job_log(self, id):
        return self.api("GET", f"/v1/jobs/{id}/log")["text"]

    def finish(self, id):
        """Wait for success, and return the model's and the metrics' bytes."""
        self("wait", id)
        self("pull", id, "--out", id)
        return outputs(self.covey.folder / id)

    def kill(self, process):
        process.kill()
        process.wait()


def outputs(folder):
    return [(folder / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]


def running(parent, module):
    """The descendants of a process that run one of our modules."""
    return with_words(f"remote.{module} import", psutil.Process(parent.pid).children(recursive=True))


class Relay:
    """A link to a port on this machine that counts bytes and can be cut. It can also act as an HTTP proxy."""

    def __init__(self, port, as_proxy=False, records=False):
        self.moved = {"up": 0, "down": 0}
        self.cut_at = {"up": [], "down": []}  # totals at which to cut the connection under way
        self.is_down = False
        self.flowing = threading.Event()  # while it is clear, connections stay open and carry nothing
        self.flowing.set()
        self.requests = []
        self.recorded = {"up": [], "down": []} if records else None  # the bytes of each connection
        self._target, self._as_proxy = port, as_proxy
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                with suppress(OSError):
                    if self._as_proxy:
                        with near.makefile("rb", buffering=0) as stream:
                            self.requests.append(b"".join(iter(stream.readline, b"\r\n")).decode())
                        near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                    far = socket.create_connection(("127.0.0.1", self._target))
                    for args in ((near, far, "up"), (far, near, "down")):
                        threading.Thread(target=self._pump, args=args, daemon=True).start()
                    continue
                near.close()

    def _pump(self, source, sink, way):
        if self.recorded:
            record = bytearray()
            self.recorded[way].append(record)
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self.flowing.wait() and not self.is_down:
                self.moved[way] += len(data)
                if self.recorded:
                    record += data
                if self.cut_at[way] and self.moved[way] > self.cut_at[way][0]:
                    del self.cut_at[way][0]
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def in_small_mount(folder, megabytes):
    """A prefix for a command, which then sees a small file system at `folder`."""
    return ("unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={megabytes}m none {folder} && exec "$@"', "-")
