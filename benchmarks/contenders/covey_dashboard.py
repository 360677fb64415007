"""Time pages in Chromium, from a new tab to the figure that shows that all is drawn, and print the seconds as JSON."""

import json
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright

from benchmarks.contenders.covey_queue import COVEY, LONG, SHORT, deploy
from benchmarks.harness.repeats import interleave
from benchmarks.harness.services import Services
from covey.federated import App, Client, Result, Run
from covey.protocol.client.link import Link

REPEATS = 7

app = App()


@app.task
def train(client: Client) -> Result:
    return Result(client.rng.random())


@app.server
def main(run: Run, rounds: int = 1) -> None:
    for round in run.rounds(rounds):
        run.log(noise=run.gather(train.bind()).value, loss=1 / round, accuracy=1 - 1 / round)


def fill(services: Services, folder: Path, link: Link, length: int) -> str:
    """Queue so many jobs, and return one that holds the files of a simulation of so many rounds."""
    app.run(clients=10, workers=0, out=folder / "simulated", settings={"rounds": length})
    (script := folder / "app" / "app.py").parent.mkdir()
    script.write_text("from covey.federated import App\napp = App()\n@app.server\ndef main(run): pass")
    env = {"COVEY_SERVER": link.url, "COVEY_TOKEN": link.token or ""}
    services.wait_for(services.start(COVEY, "run", script, "--clients=1", env=env))
    id: str = link.call("GET", "/v1/jobs")[0]["id"]
    for name in ("metrics.jsonl", "timeline.jsonl"):
        shutil.copy(folder / "simulated" / name, folder / "jobs" / id / "run")
    program = {"type": "script", "code": folder.as_uri(), "entry": "never.py"}
    spec = {"kind": "custom", "program": program, "pools": {"primary": {"cpu": 1000}}}
    for number in range(length):
        link.call("POST", "/v1/jobs", {"name": f"queued-{number}", "spec": spec})
    return id


def load(browser: Browser, token: str, url: str, text: str) -> float:
    with browser.new_context() as context:
        context.add_init_script(f"sessionStorage.setItem('covey-token', {json.dumps(token)})")
        page, began = context.new_page(), time.monotonic()
        page.goto(url)
        page.wait_for_function("text => document.body.innerText.includes(text)", arg=text)
        return time.monotonic() - began


def measure(root: Path) -> None:
    with Services() as services, sync_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser, timers = driver.chromium.launch(executable_path=shutil.which("chromium"), args=[offline]), {}
        for length in (SHORT, LONG):
            link = deploy(services, folder := root / str(length))
            id, last = fill(services, folder, link, length), f"Round {length}, train"
            pages = {
                f"The list, of {length:,} jobs": (f"{link.url}/#/jobs", f"queued-{length - 1}"),
                f"A search through {length:,} jobs": (f"{link.url}/#/jobs?search=app", id),
                f"A run of {length:,} rounds": (f"{link.url}/#/jobs/{id}", last),
                f"A report of {length:,} rounds": ((folder / "simulated/report.html").as_uri(), last),
            }
            timers |= {name: partial(load, browser, link.token or "", *page) for name, page in pages.items()}
        print(json.dumps({name: median(seconds) for name, seconds in interleave(timers, REPEATS).items()}), flush=True)


if __name__ == "__main__":
    measure(Path(sys.argv[1]))
