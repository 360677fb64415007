"""A network with nothing but loopback, for the tests and for the clusters that they start."""

import ctypes
import hashlib
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from covey.core.process.supervisor import ProcessTree
from tests.processes import wait_until

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None)


def needs(*programs):
    if os.geteuid() or not all(map(shutil.which, programs)):
        pytest.skip(f"needs root, and {', '.join(programs)}")


def eventually(condition, seconds=60):
    """Each look at a cluster costs a process or a handshake, and takes the cores that it waits for."""
    return wait_until(lambda: condition() or time.sleep(0.2), seconds)


@contextmanager
def island():
    """This thread moves there, and all that it starts meanwhile stays there."""
    needs("ip")
    with Path("/proc/thread-self/ns/net").open() as mainland:
        assert not _libc.unshare(_CLONE_NEWNET)
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert not _libc.setns(mainland.fileno(), _CLONE_NEWNET)


class Daemons:
    """A shell script, as the first process of its own namespaces. When it is killed, so is all in them."""

    def __init__(self, folder, script, *namespaces):
        self._log = (folder / "daemons.log").open("w")
        command = ["unshare", "--pid", "--mount", "--uts", *namespaces, "--fork", "--kill-child", "--mount-proc"]
        self._tree = ProcessTree([*command, "sh", "-ec", script], cwd=folder, output=self._log.fileno(), grace=0)

    def named(self, name):
        return [one for one in psutil.Process(self._tree.pid).children(recursive=True) if _name(one) == name]

    def close(self):
        self._tree.close()
        self._log.close()
        print(Path(self._log.name).read_text()[-3000:])


def _name(process):
    try:
        return process.name()
    except psutil.Error:
        return None


def push(folder, image, layers, **config):
    """Make an image of tar files, with no builder."""
    blobs = folder / "oci/blobs/sha256"
    blobs.mkdir(parents=True, exist_ok=True)

    def blob(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        (blobs / digest).write_bytes(data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    layers = [blob("layer.v1.tar", layer.read_bytes()) for layer in layers]
    machine = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    rootfs = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
    config = json.dumps({"architecture": machine, "os": "linux", "config": config, "rootfs": rootfs}).encode()
    manifest = json.dumps({"schemaVersion": 2, "config": blob("config.v1+json", config), "layers": layers}).encode()
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", manifest)]}
    (folder / "oci/index.json").write_text(json.dumps(index))
    (folder / "oci/oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    options = ["--quiet", "--preserve-digests", "--dest-tls-verify=false"]
    subprocess.run(["skopeo", "copy", *options, f"oci:{folder}/oci", f"docker://{image}"], check=True)
    return image
