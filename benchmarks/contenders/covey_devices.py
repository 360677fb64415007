"""Run a job on a crowd of devices, check every contribution against its sums, and print the costs as JSON."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import psutil
import uvloop

from benchmarks.contenders.device_crowd import Crowd
from benchmarks.harness.environments import covey_program
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pss import TreeMemory
from benchmarks.harness.services import ADDRESS, PORT, Services, listening
from covey.protocol.client.link import Link

DEVICES, GOAL, ROUNDS, RATE = 10_000, 100, 20, 1250
_FLAT_OUT_PASSES = 20_000


async def measure(services: Services, folder: Path) -> dict[str, float]:
    flags = ("--dir", folder / "coordinator", "--port", str(PORT), "--check-in-rate", str(RATE))
    server = psutil.Process(services.start(covey_program(), "server", *flags).pid)
    services.wait_until(lambda: (folder / "coordinator/address").exists() and listening(), "the coordinator")
    os.environ.update(
        COVEY_SERVER=f"http://{ADDRESS}", COVEY_TOKEN=(folder / "coordinator/admin.token").read_text().strip()
    )
    with Link(os.environ["COVEY_SERVER"], os.environ["COVEY_TOKEN"]) as link:
        token = link.call("POST", "/v1/tokens", {"role": "node"})["token"]
    memory, crowd = TreeMemory(server.pid), Crowd(DEVICES)
    found = {"idle bytes": float(memory.pss())}

    def spent() -> float:
        return sum(server.cpu_times()[:2])

    began = time.monotonic()
    await asyncio.gather(*(device.enrol(token) for device in crowd.devices))
    found["enrolments"] = DEVICES / (time.monotonic() - began)

    began, before = time.monotonic(), spent()
    for _ in range(_FLAT_OUT_PASSES // DEVICES):
        await asyncio.gather(*(device.make_pass() for device in crowd.devices))
    found["flat out"] = _FLAT_OUT_PASSES / (time.monotonic() - began)
    found["check-in seconds"] = (spent() - before) / _FLAT_OUT_PASSES

    app, settings = Path(__file__).with_name("device_app.py"), (f"--set=rounds={ROUNDS}", f"--set=goal={GOAL}")
    job = services.start(covey_program(), "run", app, f"--clients={DEVICES}", *settings, "--out", folder / "out")
    async with asyncio.TaskGroup() as group:
        lives = [group.create_task(device.live(DEVICES / RATE)) for device in crowd.devices]
        while not crowd.counts["seats"] and job.poll() is None:
            await asyncio.sleep(0.01)
        began, before, earlier = time.monotonic(), spent(), crowd.counts["check-ins"]
        while len(crowd.accepted.get(ROUNDS, ())) < GOAL and job.poll() is None:
            found["peak bytes"] = max(found.get("peak bytes", 0), memory.pss())
            await asyncio.sleep(0.25)
        seconds, check_ins = time.monotonic() - began, crowd.counts["check-ins"] - earlier
        found["seat seconds"] = (spent() - before - check_ins * found["check-in seconds"]) / crowd.counts["seats"]
        for life in lives:
            life.cancel()
    services.wait_for(job)
    lines = [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]
    if [len(line["clients"]) for line in lines] != [GOAL] * ROUNDS:
        raise BenchmarkError("some round has not met its goal exactly")
    wrong = sum(
        line["clients"] != sorted(index for index, _ in told) or line["total"] != sum(value for _, value in told)
        for line in lines
        for told in [crowd.accepted[line["round"]]]
    )
    dropped = crowd.counts["drop-outs"] / crowd.counts["seats"]
    return found | {"check-ins": check_ins / seconds, "round": seconds / ROUNDS, "wrong": wrong, "dropped": dropped}


if __name__ == "__main__":
    with Services() as services:
        print(json.dumps(uvloop.run(measure(services, Path(sys.argv[1])))))
