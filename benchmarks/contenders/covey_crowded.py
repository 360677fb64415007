"""Join ever more idle nodes, each a thread that polls as a node does, and print what they cost as JSON."""

import json
import resource
import sys
import threading
import time
from pathlib import Path

import psutil

from benchmarks.harness.environments import covey_program
from benchmarks.harness.services import ADDRESS, PORT, Services, listening
from covey.protocol import tokens
from covey.protocol.client.link import Link, persist

COUNTS = (250, 500, 1000)
_URL = f"http://{ADDRESS}"


def join(joiner: Link, name: str) -> None:
    credential, never = tokens.new(), threading.Event()
    joiner.call("POST", "/v1/nodes", {"name": name, "credential_hash": tokens.hashed(credential)})
    link = Link(_URL, credential)
    link.call("PUT", "/v1/agent/terms", {"accept": ["custom"], "capacity": {"cpu": 8, "memory": 1 << 34}})

    def poll() -> None:
        while True:
            persist(lambda: link.call("POST", "/v1/agent/poll", {"tasks": [], "jobs": []}), never, lambda _: None)

    threading.Thread(target=poll, daemon=True).start()


def measure(services: Services, folder: Path) -> dict[int, dict[str, float]]:
    server = psutil.Process(services.start(covey_program(), "server", "--dir", folder, "--port", str(PORT)).pid)
    services.wait_until(lambda: (folder / "address").exists() and listening(), "the coordinator")
    admin, found = Link(_URL, (folder / "admin.token").read_text().strip()), {}
    joiner = Link(_URL, admin.call("POST", "/v1/tokens", {"role": "node"})["token"])
    for before, count in zip((0, *COUNTS), COUNTS, strict=False):
        joins, answers = [], []
        for number in range(before, count):
            began = time.monotonic()
            join(joiner, f"n{number}")
            joins.append(time.monotonic() - began)
        time.sleep(5)
        server.cpu_percent()
        for _ in range(50):
            began = time.monotonic()
            admin.call("GET", "/v1/jobs")
            answers.append(time.monotonic() - began)
            time.sleep(0.2)
        found[count] = {"load": server.cpu_percent() / 100, "answer": max(answers), "join": sum(joins[-50:]) / 50}
        found[count]["bytes"] = server.memory_info().rss
        found[count]["offline"] = sum(not node["online"] for node in admin.call("GET", "/v1/nodes"))
    return found


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Services() as services:
        print(json.dumps(measure(services, Path(sys.argv[1]))))
