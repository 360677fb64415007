"""Damaged files, copied folders, links that keep breaking and full disks, on a real coordinator and real nodes."""

import hashlib
import json
import random
import shutil
import signal
import socket
import struct
import threading
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

from covey.core.storage.blobs import DamagedBlob
from covey.protocol.client import transfers
from covey.protocol.client.link import Garbled, Link, persist
from tests.cluster import SHORT_TIMEOUTS, Relay, in_small_mount, running
from tests.deployment.test_faults import APP, failures, simulated
from tests.processes import wait_until

pytestmark = pytest.mark.services


def flip(path, at=-20):
    with path.open("r+b") as file:
        file.seek(at, 2)
        (byte,) = file.read(1)
        file.seek(at, 2)
        file.write(bytes([byte ^ 16]))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def blobs(folder):
    """The smaller first: the app's bundle, and then its arguments."""
    return sorted((path for path in folder.iterdir() if not path.suffix), key=lambda path: path.stat().st_size)


def test_a_coordinator_with_a_damaged_database_touches_nothing_and_goes_on_once_it_is_restored(covey, cluster, gates):
    cluster.start_server().start_nodes(1)
    home, older = cluster.home, covey.folder / "older"
    older.mkdir()
    for path in home.glob("covey.db*"):
        shutil.copy(path, older)
    gates.hold(2, 0)
    id = cluster.submit(APP, "--clients", 1, *gates.flags)
    gates.reached(2, 0)
    cluster.kill(cluster.server)
    whole = contents(home)

    def refusal():
        before = contents(home)
        said = covey("server", "--dir", home, "--port", 0, status=1).stderr
        changed = {path.name for path, data in before.items() if not path.exists() or path.read_bytes() != data}
        for path, data in whole.items():
            path.write_bytes(data)
        assert "damaged" in said
        return said, changed

    log = home / "covey.db-wal"
    for spoil in (lambda: (home / "covey.db").write_bytes(b""), lambda: flip(log), log.unlink):
        spoil()
        said, changed = refusal()
        assert ("covey.db" in said, "restore" in said, changed) == (True, True, set())
    shutil.copytree(older, home, dirs_exist_ok=True)
    said, changed = refusal()
    assert f"lacks the jobs {id}" in said
    assert all(name.startswith("covey.db") for name in changed)
    flip(home / "admin.token")
    assert "admin.token is damaged" in refusal()[0]

    cluster.start_server()
    gates.open()
    assert cluster.finish(id) == simulated(covey, "--clients", 1)


def test_damaged_blobs_are_replaced_from_a_good_copy_and_a_damaged_state_is_named(covey, cluster, gates):
    cluster.start_server().start_nodes(2)
    gates.hold(2, 0, 1)
    id = cluster.submit(APP, "--clients", 2, "--set", "minimum=2", *gates.flags)
    for client in (0, 1):
        gates.reached(2, client)
    cluster.kill(cluster.nodes["n1"])
    for path in [*covey.folder.glob("n1/cache/*/*"), *blobs(cluster.home / "jobs" / id / "blobs")[1:]]:
        flip(path)
    cluster.start_node("n1")
    gates.reached(2, 1, times=2)
    gates.open()
    assert cluster.finish(id) == simulated(covey, "--clients", 2)
    assert cluster.log("n1").count("fetching it again") == 2
    assert "was damaged; the server function resumes" in cluster.job_log(id)

    gates.hold(2, 0)
    for path in gates.folder.glob("began-*"):
        path.unlink()
    id = cluster.submit(APP, "--clients", 2, *gates.flags)
    wait_until(lambda: len(list(covey.folder.glob(f"n1/jobs/{id}/states/1-*"))) == 1 and gates.tries(2, 0))
    (state,) = covey.folder.glob(f"n1/jobs/{id}/states/1-*")
    wait_until(lambda: state.stat().st_size > 30)
    state.write_bytes(state.read_bytes().replace(b",2]", b",6]"))
    gates.open()
    assert failures(cluster, id) == [{}, {}, {"1": "has a damaged client.state in the node's folder"}]
    assert f"{state} is damaged" in cluster.log("n1")


@pytest.mark.parametrize("how", ["for a node", "for a server process", "deleted"])
def test_a_job_whose_only_copy_of_the_app_is_damaged_fails_by_name_and_can_be_sent_again(covey, cluster, gates, how):
    cluster.start_server().start_nodes(1)
    gates.hold(1, 0)
    id = cluster.submit(APP, "--clients", 1, *gates.flags)
    gates.reached(1, 0)
    cluster.kill(cluster.nodes["n0"])
    bundle = blobs(cluster.home / "jobs" / id / "blobs")[0]
    for path in (bundle, covey.folder / "n0/cache/bundles" / bundle.name):
        flip(path)
    if how == "deleted":
        bundle.unlink()
    if how == "for a server process":
        running(cluster.server, "server_process")[0].kill()
        wait_until(lambda: cluster.job(id)["state"] == "failed")
    cluster.start_node("n0")
    assert f"{bundle} is {'missing' if how == 'deleted' else 'damaged'}" in cluster("wait", id, status=1).stdout
    assert cluster.finish(cluster.submit(APP, "--clients", 1)) == simulated(covey, "--clients", 1)


def test_arguments_that_were_deleted_are_made_again_even_if_they_then_differ(covey, cluster, gates):
    cluster.start_server().start_nodes(1)
    covey.write(
        "app.py",
        f"""
        import pathlib, time
        import numpy as np
        from covey.federated import App, Mean, Result
        app, gates = App(), pathlib.Path({str(gates.folder)!r})

        @app.task
        def total(client, noise):
            return Result(float(len(noise)))

        @app.server
        def main(run):
            (gates / "began-1-0").write_text(".")
            while (gates / "hold-1-0").exists():
                time.sleep(0.01)
            for _ in run.rounds(1):
                noise = np.random.default_rng().random(20_000)
                run.log(total=float(run.gather(total.bind(noise), aggregate=Mean()).value))
        """,
    )
    gates.hold(1, 0)
    id = cluster.submit("app.py", "--clients", 1)
    gates.reached(1, 0)
    cluster.nodes["n0"].send_signal(signal.SIGSTOP)
    gates.open()
    wait_until(lambda: len(blobs(cluster.home / "jobs" / id / "blobs")) == 2)
    blobs(cluster.home / "jobs" / id / "blobs")[1].unlink()
    cluster.nodes["n0"].send_signal(signal.SIGCONT)
    wait_until(lambda: cluster.job(id)["state"] == "succeeded", 60)
    assert "total=2e+04" in cluster.job_log(id)
    assert cluster.job_log(id).count("was missing; the server function resumes") == 1


@pytest.mark.parametrize(
    ("aggregate", "length"), [("Mean()", 2_000_000), ("Median()", 20_000), ("Collect()", 2_000_000)]
)
def test_a_result_that_is_damaged_while_it_waits_for_another_is_never_used(lasting_cluster, gates, aggregate, length):
    cluster = lasting_cluster if lasting_cluster.nodes else lasting_cluster.start_nodes(2)
    cluster.covey.write(
        "app.py",
        f"""
        import pathlib, time
        import numpy as np
        from covey.federated import App, Collect, Mean, Median, Result
        app = App()

        @app.task
        def ones(client):
            while pathlib.Path({str(gates.folder)!r}, f"hold-1-{{client.index}}").exists():
                time.sleep(0.01)
            return Result(np.full({length}, 1.0 + client.index))

        @app.server
        def main(run):
            for _ in run.rounds(1):
                run.gather(ones.bind(), aggregate={aggregate})
        """,
    )
    gates.hold(1, 0)
    id = cluster.submit("app.py", "--clients", 2)
    wait_until(lambda: list(cluster.home.glob(f"jobs/{id}/run/journal/spools/*/1")), 60)
    flip(*cluster.home.glob(f"jobs/{id}/run/journal/spools/*/1"))
    gates.open()
    assert "/1 is damaged" in cluster("wait", id, status=1).stdout


def test_a_copy_of_a_running_node_is_refused_and_a_moved_one_gets_in(covey, cluster):
    flags = ("--accept", "custom")
    cluster.start_server(timeouts=SHORT_TIMEOUTS).start_nodes(1, *flags)
    for name in ("copy", "moved"):
        shutil.copytree(covey.folder / "n0", covey.folder / name)
    copy = cluster._start("copy", "node", "--dir", "copy", *flags)
    covey.write("job.py", f"open({str(covey.folder / 'times')!r}, 'a').write('.')")
    cluster("submit", "job.py")
    assert copy.wait(30) == 1
    assert "the node 'n0' is already running from another copy of this folder" in cluster.log("copy")
    assert (covey.folder / "times").read_text() == "."

    cluster.kill(cluster.nodes["n0"])
    moved = cluster._start("moved", "node", "--dir", "moved", *flags)
    wait_until(lambda: "is connected" in cluster.log("moved"), 30)
    moved.terminate()
    moved.wait()
    cluster._start("back", "node", "--dir", "n0", *flags)
    wait_until(lambda: "is connected" in cluster.log("back"))
    assert "checking" not in cluster.log("back")


def test_the_copy_that_a_device_has_left_behind_is_refused(covey, cluster):
    cluster.start_server(timeouts=SHORT_TIMEOUTS)
    env = {"COVEY_SERVER": cluster.url, "COVEY_TOKEN": cluster.token("node")}
    covey("node", "--dir=a", "--name=a", "--device", "--once", env=env)
    shutil.copytree(covey.folder / "a", covey.folder / "b")
    moved = cluster._start("b", "node", "--dir=b", "--device")
    wait_until(lambda: json.loads((covey.folder / "b/node.json").read_text())["generation"] == 4, 60)
    cluster.kill(moved)
    said = covey("node", "--dir=a", "--device", "--once", status=1).stderr
    assert "the device 'a' has gone on in another copy of this folder" in said
    covey("node", "--dir=b", "--device", "--once")


class Breaking(Relay):
    """Carries so many bytes each way on a connection, and then closes or resets it."""

    def __init__(self, port, most, resets):
        self._most, self._resets = most, resets
        super().__init__(port)

    def _pump(self, source, sink, way):
        left = self._most
        with suppress(OSError):
            while left and (data := source.recv(min(left, 1 << 16))):
                sink.sendall(data)
                left -= len(data)
                self.moved[way] += len(data)
        with suppress(OSError):
            if self._resets:
                threading.Event().wait(0.02)  # a reset drops what has not been sent yet
                sink.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sink.shutdown(socket.SHUT_RD if self._resets else socket.SHUT_RDWR)
        source.close()


@pytest.mark.parametrize(("flags", "resets"), [((), False), ((), True), (("--tls",), False)])
def test_transfers_go_on_though_the_link_breaks_every_400_kb(covey, cluster, flags, resets):
    cluster.start_server(*flags)
    relay = Breaking(cluster.port, 400_000, resets)
    cluster.start_node("n0", url=cluster.url.replace(str(cluster.port), str(relay.port)))
    flags = ("--clients", 1, "--set", "rounds=1", "--set", "size=2500000")
    assert cluster.finish(cluster.submit(APP, *flags)) == simulated(covey, *flags)
    assert 10e6 < min(relay.moved.values()) <= max(relay.moved.values()) < 10.6e6
    relay.close()


def test_an_upload_tells_a_damaged_source_from_a_damaged_part_at_the_coordinator(cluster, tmp_path):
    cluster.start_server()
    source = tmp_path / "source"
    data = random.Random(0).randbytes(1000)
    source.write_bytes(data)
    digest = hashlib.sha256(data).hexdigest()
    with Link(cluster.url, cluster.admin) as link:
        transfers.upload(link, source, digest)
        (stored,) = cluster.home.glob(f"inbox/*/{digest}")
        for part in (bytes(500), bytes(2000)):
            stored.unlink()
            stored.with_suffix(".partial").write_bytes(part)
            persist(lambda: transfers.upload(link, source, digest), threading.Event(), print)
            assert stored.read_bytes() == data
        for path in (stored, source):
            flip(path)
        with pytest.raises(DamagedBlob, match=f"{source} is damaged"):
            transfers.upload(link, source, digest)


def test_a_bit_that_flips_on_the_disk_during_a_slow_download_is_noticed(tmp_path):
    class SlowLink:
        def request(self, *_, **__):
            return nullcontext()

        def pieces(self, _):
            draft = tmp_path / f"{digest}.partial"
            if draft.exists():  # and not when it is asked to verify
                yield data
                flip(draft)
                time.sleep(0.01)

    data = bytes(1000)
    digest = hashlib.sha256(data).hexdigest()
    with pytest.raises(Garbled):
        transfers.download(SlowLink(), "/blob", digest, tmp_path / digest)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", [(), ("--device",)], ids=["node", "device"])
def test_a_task_that_prints_on_a_full_disk_goes_on_and_its_log_is_marked(covey, cluster, gates, kind):
    small = covey.folder / "n0"
    small.mkdir()
    cluster.start_server().start_node("n0", *kind, prefix=in_small_mount(small, 16))
    covey.write(
        "app.py",
        f"""
        import pathlib, time
        from covey.federated import App, Result
        app, gates = App(), pathlib.Path({str(gates.folder)!r})

        @app.task
        def chatter(client):
            (gates / "began-1-0").write_text(".")
            while (gates / "hold-1-0").exists():
                time.sleep(0.01)
            print("line\\n" * 5000, end="")
            client.state["calls"] = 1
            (gates / "began-2-0").write_text(".")
            return Result(1.0)

        @app.server
        def main(run):
            for _ in run.rounds(1):
                run.log(value=run.gather(chatter.bind()).value)
        """,
    )
    gates.hold(1, 0)
    id = cluster.submit("app.py", "--clients", 1)
    gates.reached(1, 0)
    inside = Path(f"/proc/{cluster.nodes['n0'].pid}/root{small}")
    with pytest.raises(OSError, match="No space"):
        (inside / "filler").write_bytes(bytes(17 << 20))
    gates.open()
    gates.reached(2, 0)
    wait_until(lambda: "No space left on device" in cluster.log("n0"))
    (inside / "filler").unlink()
    cluster("wait", id)
    wait_until(lambda: "lost here, since the disk was full]" in (inside / f"logs/{id}.log").read_text())
    assert cluster.nodes["n0"].poll() is None
