import json
import socket
import sys
import time
from unittest import mock

import pytest

from covey.diagnostics import coordinator
from covey.protocol import tokens
from tests.cluster import in_small_mount

pytestmark = pytest.mark.xdist_group("cli-doctor")  # so that the coordinator is started once


@pytest.fixture
def doctor(covey):
    """The real command, with a PATH on which it finds none of this machine's container engines."""

    def run(*flags, env=None, prefix=(), **options):
        prefix = (*prefix, "env", f"PATH={covey.folder / 'bin'}")
        return covey("doctor", *flags, env={"CUDA_VISIBLE_DEVICES": ""} | (env or {}), prefix=prefix, **options).stdout

    return run


def test_a_machine_that_lacks_only_what_is_optional_passes(doctor, lasting_cluster):
    found = json.loads(doctor("--json", env=lasting_cluster.env))
    status = {one["check"]: one["status"] for one in found}
    assert status.items() >= dict.fromkeys(("python", "supervisor", "uv", "token", "version", "clock"), "ok").items()
    assert status.items() >= dict.fromkeys(("containers", "gpus", "nodes"), "absent").items()
    assert all(bool(one["advice"]) == (one["status"] != "ok") for one in found)


@pytest.mark.services
def test_what_is_wrong_with_a_machine_is_named(doctor, covey):
    covey.write("runs", "")
    engine = covey.write("bin/docker", f"#!{sys.executable} -S\nraise SystemExit('the daemon is \\x1b[31mdown')")
    engine.chmod(0o755)
    (full := covey.folder / "full").mkdir()
    prefix = (*in_small_mount(full, 1), "prlimit", "--nofile=256")
    said = " ".join(doctor(env={"TMPDIR": str(full), "CUDA_VISIBLE_DEVICES": "3,5"}, prefix=prefix, status=1).split())
    for finding in (
        f"broken temporary 1M free for {full} -> make room there, or name another folder with TMPDIR",
        f"warning runs this user cannot write in {covey.folder / 'runs'} ->",
        "warning files a process may open 256 ->",
        "warning docker docker cannot run containers here: the daemon is",
        "ok gpus 2 x nvidia: 3, 5",
        "absent coordinator none is named",
    ):
        assert finding in said
    assert "\x1b" not in said


@pytest.fixture
def link(monkeypatch):
    def check(server, token):
        monkeypatch.setenv("COVEY_TOKEN", token)
        return [f"{one.status} {one.check}: {one.detail}" for one in coordinator.findings(server)]

    return check


def test_the_first_broken_step_of_the_link_is_the_last_finding(link, lasting_cluster):
    url, admin = lasting_cluster.url, lasting_cluster.admin
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for server, token, last in (
            ("a b", admin, "broken coordinator: 'a b' is not a coordinator's address"),
            (f"127.0.0.1:{deaf.getsockname()[1]}", admin, "broken coordinator: cannot reach"),
            (url.replace("http", "https"), admin, "broken coordinator: cannot reach"),
            (f"{url}/elsewhere", admin, f"broken coordinator: {url}/elsewhere is not a Covey coordinator"),
            (url, "", "broken token: there is none"),
            (url, "two\nlines", "broken token: that is not a token"),
            (url, tokens.new(), "broken token: "),
        ):
            assert link(server, token)[-1].startswith(last)


def test_a_nodes_token_is_checked_as_far_as_it_may_see(link, lasting_cluster):
    token = lasting_cluster.api("POST", "/v1/tokens", {"role": "node", "name": "north"})["token"]
    found = link(lasting_cluster.url, token)
    assert (found[2], found[-1][:8]) == ("ok token: 'north' has the role node", "ok clock")


@pytest.mark.parametrize(("offset", "words"), [(7230, "ahead of"), (-7230, "behind")])
def test_another_clock_and_version_are_warned_of(offset, words, link, lasting_cluster, monkeypatch):
    monkeypatch.setattr(coordinator, "time", mock.Mock(wraps=time, time=lambda: time.time() + offset))
    monkeypatch.setattr("covey.__version__", "0.0")
    version, clock = link(lasting_cluster.url, lasting_cluster.admin)[3:5]
    assert version.startswith("warning version: 0.0 here")
    assert clock.startswith("warning clock: ours is 2h")
    assert words in clock


@pytest.mark.services
def test_tls_and_nodes(link, cluster):
    cluster.start_server("--tls").start_nodes(1)
    found = link(cluster.url, cluster.admin)
    assert found[1] == "ok tls: its certificate is from the CA that the token pins"
    assert found[-1] == "ok nodes: 1 of 1 online"
    assert link(cluster.url, cluster.admin.partition(".")[0])[-1].startswith("broken tls: ")
    cluster.api("POST", "/v1/nodes", {"name": "south", "credential_hash": "0" * 64}, cluster.token("node"))
    assert link(cluster.url, cluster.admin)[-1] == "warning nodes: 1 of 2 online; not south"
