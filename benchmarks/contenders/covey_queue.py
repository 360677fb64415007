"""Time custom jobs on real coordinators and nodes, and print the seconds as JSON."""

import json
import os
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.harness.services import Services
from covey.jobs import Job, ScriptJob
from covey.protocol.client.link import Link

COVEY = Path(sys.executable).with_name("covey")
SHORT, LONG = 100, 10_000
STARTS, CALLS = 15, 50


def deploy(services: Services, folder: Path) -> Link:
    services.start(COVEY, "up", "--dir", folder, "--nodes", "1", "--port", "0")
    services.wait_until((folder / "nodes/node-0/node.json").exists, "a node")
    link = Link((folder / "address").read_text().strip(), (folder / "admin.token").read_text().strip())
    services.wait_until(lambda: any(node["online"] for node in link.call("GET", "/v1/nodes")), "a node")
    return link


def own_requirement(folder: Path) -> str:
    """One that Covey's environment lacks, so that the job gets another, and that needs no network."""
    with zipfile.ZipFile(path := folder / "extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "")
        wheel.writestr("extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    return f"extra @ {path.as_uri()}"


def first_lines(folder: Path, link: Link) -> dict[str, float]:
    (script := folder / "first.py").write_text("import time; print(time.monotonic()); import extra")
    need = own_requirement(folder)
    command = [COVEY, "submit", script, "--requirement", need]

    def from_python() -> str:
        (job := ScriptJob(script, requirements=[need]).submit()).wait(quiet=True)
        return job.logs()

    def from_the_command() -> str:
        (job := Job(subprocess.check_output([*command, "--detach"], text=True))).wait(quiet=True)
        return job.logs()

    def with_no_coordinator() -> str:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr

    def seconds(submit: Callable[[], str]) -> float:
        delays = []
        for _ in range(1 + STARTS):  # the first builds the environment
            began = time.monotonic()
            delays.append(float(submit()) - began)
        return median(delays[1:])

    alone = seconds(with_no_coordinator)
    os.environ.update(COVEY_SERVER=link.url, COVEY_TOKEN=link.token)
    return {"python": seconds(from_python), "command": seconds(from_the_command), "alone": alone}


def queue_costs(folder: Path, links: dict[int, Link]) -> dict[str, float]:
    """The node is kept full, so the jobs stay queued. They come in 50 sizes and 7 priorities."""
    (folder / "hog.py").write_text("import time; time.sleep(3600)")

    def submit(link: Link, number: int, cpu: float = 1) -> None:
        program = {"type": "script", "code": folder.as_uri(), "entry": "hog.py"}
        pools = {"primary": {"cpu": cpu, "memory": f"{100 + number % 50}M"}}
        spec = {"kind": "custom", "program": program, "pools": pools}
        link.call("POST", "/v1/jobs", {"name": "queued", "spec": spec, "scheduling": {"priority": -(number % 7)}})

    for length, link in links.items():
        submit(link, 0, cpu=len(os.sched_getaffinity(0)))
        for number in range(length):
            submit(link, number)
    times: dict[str, list[float]] = {}
    for number in range(CALLS):  # in turn, so that both meet the same noise
        for length, link in links.items():
            began = time.monotonic()
            submit(link, number)
            between = time.monotonic()
            assert link.call("GET", "/v1/jobs")[0]["state"] == "queued"
            times.setdefault(f"submit {length}", []).append(between - began)
            times.setdefault(f"list {length}", []).append(time.monotonic() - between)
    return {name: median(seconds) for name, seconds in times.items()}


def main() -> None:
    folder = Path(sys.argv[1])
    with Services() as services:
        links = {length: deploy(services, folder / str(length)) for length in (SHORT, LONG)}
        print(json.dumps(first_lines(folder, links[SHORT]) | queue_costs(folder, links)), flush=True)


if __name__ == "__main__":
    main()
