"""A real registry, and a stand-in for OSV that real pip-audit talks to. Both listen on loopback."""

import json
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from covey.core.process.supervisor import ProcessTree
from tests.processes import wait_until


class Registry:
    def __init__(self, folder, host):
        self.folder, self.host = folder, host

    def tags(self, repository):
        """From its own files."""
        links = (self.folder / "docker/registry/v2/repositories" / repository).glob("_manifests/tags/*/current/link")
        return {link.parents[1].name: link.read_text() for link in links}

    def copy(self, source, target):
        images = (f"docker://{self.host}/{image}" for image in (source, target))
        subprocess.run(
            ["skopeo", "copy", "-q", "--src-tls-verify=false", "--dest-tls-verify=false", *images], check=True
        )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def registry(folder, *, locked=False, prefix=()):
    if not all(map(shutil.which, ("docker-registry", "skopeo"))):
        pytest.skip("needs Debian's docker-registry and skopeo")
    folder.mkdir(exist_ok=True)
    settings = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder)}}}
    host = f"127.0.0.1:{free_port()}"
    settings["http"] = {"addr": host}
    if locked:
        (folder / "users").touch()
        settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "users")}}
    (folder / "settings.yml").write_text(json.dumps(settings))
    command = [*prefix, shutil.which("docker-registry"), "serve", str(folder / "settings.yml")]
    with (folder / "log").open("w") as log, ProcessTree(command, output=log.fileno()):
        wait_until(lambda: "listening on" in (folder / "log").read_text())
        yield Registry(folder, host)


@contextmanager
def advisories():
    """`flawed` names the packages that have the advisory GHSA-test, which is also CVE-2026-1."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            package = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["package"]
            ranges = [{"type": "ECOSYSTEM", "events": [{"introduced": "0"}, {"fixed": "99"}]}]
            advisory = {
                "id": "GHSA-test",
                "aliases": ["CVE-2026-1"],
                "affected": [{"package": package, "ranges": ranges}],
            }
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"vulns": [advisory]} if package["name"] in server.flawed else {}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.flawed, server.url = {"six"}, f"http://127.0.0.1:{server.server_port}/v1/query"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
