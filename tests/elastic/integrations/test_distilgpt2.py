"""The example that fine-tunes the real DistilGPT2, as briefly as still shows that it learns."""

import filecmp
import json
import random
from pathlib import Path

import pytest

from tests.elastic import mortal

pytestmark = pytest.mark.services

EXAMPLE = Path(__file__).parents[3] / "examples/distilgpt2/train.py"
TEXT = "A covey of quail flushed over Tumbledown ridge, and " * 6
STEPS = 6
# Its own draws are seeded, so the moment comes from the test. A timer kills the worker at any point of a step.
KILLER = """
import os, threading, mortal
from torch.optim.optimizer import register_optimizer_step_post_hook

torch.set_num_threads(1)
steps = []

def note_step(*_):
    steps.append(1)
    if len(steps) == {step} and not Path("deaths/once").exists():
        threading.Timer({delay}, mortal.die_once, ["once"]).start()

register_optimizer_step_post_hook(note_step)
"""


def test_killed_at_random_it_ends_with_the_bytes_of_an_unbroken_run(covey):
    killer = KILLER.format(step=random.randint(3, 4), delay=random.uniform(0, 0.2))
    covey.write("mortal.py", mortal.SOURCE)
    covey.write("text", TEXT)
    script = covey.write("train.py", EXAMPLE.read_text().replace("\nif __name__", f"{killer}\nif __name__"))
    flags = ("--text=text", "--length=12", "--batch-size=1", "--blocks=1", "--lr=1e-3")
    covey("launch", "--out=unbroken", script, *flags, "--save-every=99")
    (covey.folder / "deaths").mkdir()
    said = covey("launch", "--out=killed", "--max-restarts=1", script, *flags, "--save-every=2").stderr
    assert f"{STEPS} steps, 1 restart" in said, killer

    ours, theirs = (covey.folder / out / "model/model.safetensors" for out in ("killed", "unbroken"))
    assert filecmp.cmp(ours, theirs, shallow=False), killer
    rows = map(json.loads, (covey.folder / "killed/metrics.jsonl").read_text().splitlines())
    before, after = (row["eval_loss"] for row in rows if "eval_loss" in row)
    assert after < before / 2
