"""A federated app whose second round fails at every site, and then at the server."""

import os

import numpy as np
from careless import at_a_site, log, long_error, note

from covey.federated import App, Result

app = App()


@app.task
def work(client, notes, job):
    if job == "simulated":
        note(notes, f"{job}-{client.name}", client.config)
        return Result(np.ones(2))
    error = at_a_site(notes, job, client.name, client.config)
    client.state["ward"] = client.config["ward"]
    (client.out / "kept.txt").write_text(client.config["ward"])
    if client.round == 2:
        raise error
    return Result(np.ones(2))


@app.server
def main(run, notes="", job="", title="", api_key="", source=""):
    note(notes, f"{job}-server", [api_key, source])
    if job != "simulated":
        log([api_key, source])
    try:
        for _ in run.rounds(2):
            run.log(total=run.gather(work.bind(notes, job)).value.sum())
    finally:
        raise long_error(api_key, source, os.environ.get("https_proxy", ""))
