"""Elastic and custom jobs: how each is submitted, and what it must leave."""

import hashlib
import json
import math
import re
from contextlib import suppress

import numpy as np
from safetensors.numpy import load, save_file

from covey.protocol.client.link import Rejected
from tests.chaos.damage import says_full
from tests.chaos.job import Job
from tests.chaos.testbed import PROGRAMS

_LOST_PARENTS = "5 times in a row"


class Elastic(Job):
    kind, batch_size, rate, momentum = "elastic", 8, 0.005, 0.5
    slopes = np.array([[1.0, -2.0, 3.0, 0.5]])  # a row for each output

    def __init__(self, *args):
        super().__init__(*args)
        self.epochs = math.ceil(4 * self.length)
        self.x = np.random.default_rng(self.rng.randrange(1000)).normal(size=(161, 4))  # the last batch has one sample
        self.y = self.x @ self.slopes.T
        save_file({"x": self.x, "y": self.y}, self.folder / "data.safetensors")

    def command(self):
        nodes, workers = self.rng.choice([("1", 2), ("1:2", 1), ("1:2", 2), ("2", 1), ("2:3", 1)])
        flags = (f"--nnodes={nodes}", f"--nproc-per-node={workers}", "--max-restarts=1000", f"--name={self.name}")
        numbers = (self.epochs, self.batch_size, self.rate, self.momentum)
        return ["launch", *flags, PROGRAMS / "elastic.py", self.folder, *numbers, self.kind]

    def saved(self):
        steps = re.findall(r"checkpoints/step-(\d+)-", " ".join(self.outputs()))
        return {"rank 0": max(map(int, steps), default=0)}

    def is_past_a_limit(self, reason):
        return _LOST_PARENTS in reason and max(self.hits.values(), default=0) >= 5

    def judge(self):
        if result := self.output("model/result.safetensors"):
            self.judge_result(load(result))

    def judge_result(self, result):
        self.findings.checked(1, "samples, each trained on once an epoch", result["counts"].size)
        if wrong := np.count_nonzero(result["counts"] != 1):
            self.violate(1, f"{wrong} times, a sample was missed in an epoch or trained on again")
        elif not np.allclose(result["weight"], self.replay(result["steps"]), rtol=0, atol=1e-6):
            self.violate(1, "its weights differ from those of unbroken training on the same batches")

    def replay(self, steps):
        """`steps` says when each sample was trained on, by epoch."""
        weight, velocity = np.zeros((2, *self.slopes.shape))
        for step in range(steps.max() + 1):
            batch = np.nonzero(steps == step)[1]
            errors = self.x[batch] @ weight.T - self.y[batch]
            gradient = 2 * errors.T @ self.x[batch] / max(errors.size, 1)
            velocity = self.momentum * velocity + gradient
            weight = weight - self.rate * velocity
        return weight


class Sharded(Elastic):
    """Under FSDP2. The five rows of its weight do not divide evenly among its ranks."""

    kind, rate = "sharded", 0.025
    slopes = np.arange(-10.0, 10.0).reshape(5, 4) / 4


class Custom(Job):
    kind = "custom"

    @property
    def steps(self):
        return math.ceil(30 * self.length)

    def command(self):
        flags = self.rng.choice([[], ["--replicas=2"], ["--replicas=3", "--restart-job-on-worker-restart"]])
        flags += ["--retries=1000", "--grace=2", f"--name={self.name}"]
        return ["submit", PROGRAMS / "custom.py", *flags, "--", self.folder, self.steps]

    def saved(self):
        while digest := self.outputs().get("checkpoints/primary"):
            with suppress(Rejected):  # it has just been replaced
                return {"primary": json.loads(self.fetch("checkpoints/primary", digest))[0]}
        return {}

    def judge(self):
        if digest := self.output("model/digest"):
            self.judge_outputs(digest.decode(), self.ask("GET", "/log")["text"])

    def judge_outputs(self, digest, log):
        expected = self.name
        for _ in range(self.steps):
            expected = hashlib.sha256(expected.encode()).hexdigest()
        self.findings.checked(1, "custom jobs' outputs and last lines")
        if digest != expected:
            self.violate(1, f"its output is {digest}, not {expected}")
        if f"the digest is {expected}" not in log and not (self.starved and says_full(log)):
            self.violate(1, "its log lacks its last line")
