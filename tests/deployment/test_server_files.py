"""A file that goes to the server function alone."""

import json
from urllib.parse import quote

import pytest

from covey.protocol.client.link import Link, Rejected
from tests.processes import wait_until

APP = """
import time
from pathlib import Path
from covey.federated import App, Result
app = App()

@app.task
def wait(client, gate):
    Path(gate).with_suffix(".met").touch()
    while not Path(gate).exists():
        time.sleep(0.02)
    return Result(metrics={"done": 1})

@app.server
def main(run, start: Path, gate: str, rounds=1):
    for _ in run.rounds(rounds):
        run.gather(wait.bind(gate=gate))
        run.log(size=len(start.read_text()))
"""
MARKER = "a model that no site may have"


@pytest.mark.services
def test_a_settings_file_reaches_only_the_server_function_through_a_restart_and_a_resume(covey, cluster):
    cluster.start_server().start_node("north")
    app, start = covey.write("app/app.py", APP).parent, covey.write("app/start.pt", MARKER)
    gate, size = covey.folder / "gate", len(start.read_text())
    flags = (app, "--clients=1", f"--set=gate={gate}", "--server-file=start=app/start.pt", "--include=*.pt")
    id = cluster.submit(*flags)
    wait_until(gate.with_suffix(".met").exists, 90)

    digest = json.loads(cluster("show", id, "--json").stdout)["spec"]["server_files"]["start"]
    assert MARKER.encode() in (cluster.home / "jobs" / id / "blobs" / digest).read_bytes()
    on_the_node = [path for path in (covey.folder / "north").rglob("*") if path.is_file()]
    assert not any(MARKER.encode() in path.read_bytes() for path in on_the_node)
    with Link(cluster.url, cluster.token("viewer")) as link:
        for name in ("../app/.server-files/start/start.pt", f"../blobs/{digest}"):
            with pytest.raises(Rejected):
                link.call("GET", f"/v1/jobs/{id}/outputs/{quote(name, safe='')}")

    cluster.kill(cluster.server)
    cluster.start_server()
    gate.touch()
    cluster("wait", id)
    cluster("run", *flags, "--set=rounds=2", "--resume", "--out=out")
    assert [json.loads(line)["size"] for line in (covey.folder / "out/metrics.jsonl").open()] == [size, size]
    assert not any(MARKER.encode() in path.read_bytes() for path in (covey.folder / "out").iterdir())
    start.write_text(MARKER.upper())
    assert "the data has changed" in cluster("run", *flags, "--set=rounds=3", "--resume", status=2).stderr
