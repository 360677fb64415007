"""Trying a template as a user does: `covey new`, then `covey run`, simulated or on nodes."""

import json
import runpy
from typing import NamedTuple

from tests.cluster import outputs


class Trained(NamedTuple):
    model: bytes
    rounds: list[dict]  # the lines of metrics.jsonl
    stderr: str


def new(covey, template):
    """Write a template into the test's folder, and return where it is."""
    covey("new", template, "--template", template)
    return covey.folder / template


def train(covey, app, *flags, cluster=None, clients=2, **settings):
    """Simulate with one worker, unless `flags` say otherwise, or run on the nodes of `cluster`."""
    out = covey.folder / f"out-{len(covey.started)}"
    flags = [*flags, *(part for name, value in settings.items() for part in ("--set", f"{name}={value}"))]
    if "--sites" not in flags:
        flags += ["--clients", clients]
    if not cluster and "--workers" not in flags:
        flags += ["--workers", 1]
    stderr = covey("run", app, *flags, "--out", out, env=cluster and cluster.env).stderr
    model = outputs(out)[0] if (out / "model.safetensors").exists() else b""
    return Trained(model, [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()], stderr)


def simulate_here(app, out, clients=2, resume=False, **settings):
    """Simulate in the test's own process, which imports a framework only once. Returns each round's metrics."""
    app = runpy.run_path(str(app / "app.py"))["app"]
    return app.run(clients=clients, workers=0, out=out, resume=resume, settings=settings).metrics


def accuracies(out):
    return [json.loads(line)["accuracy"] for line in (out / "metrics.jsonl").read_text().splitlines()]
