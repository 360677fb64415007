"""Federated jobs, plain, secure, private, on devices and of Flower: how each is submitted, and what it must leave."""

import itertools
import json
import math
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from tests.chaos.damage import APPS_OWN_OUTPUT, says_full
from tests.chaos.job import Job
from tests.chaos.programs import arithmetic
from tests.chaos.programs.privacy import DELTA, NOISE
from tests.chaos.testbed import COORDINATOR, PROGRAMS

REFUSALS = {
    "nan": "sent NaN in 'w'",
    "shape": "sent 'w' with shape (3,), expected",
    "dtype": "sent 'w' with dtype float64, expected float32",
    "name": "sent 'extra', which was not expected",
    "weight": "sent the weight -1",
}
_SILENT, _LOST_WORKERS, _LOST_LEADERS = "fell silent", "lost its worker 3 times", "5 times with no round committed"
_STARTED_OVER = "cut short 5 times"
_SIZES = (10, 30_000)  # in the message, or as a blob


class Federated(Job):
    kind, usual_rounds, share_of_flawed_rounds = "federated", 20, 0.25

    def __init__(self, *args):
        super().__init__(*args)
        rng = self.rng
        self.rounds = math.ceil(self.usual_rounds * self.length)
        self._seed, self._size = rng.randrange(1000), rng.choice(_SIZES)
        self.needs_all = rng.random() < 0.5
        self.flaws = {
            str(round): {str(rng.randrange(len(self.hosts))): rng.choice(list(REFUSALS))}
            for round in rng.sample(range(1, self.rounds + 1), math.ceil(self.rounds * self.share_of_flawed_rounds))
        }

    @property
    def hosts(self):
        """Of its clients, by index."""
        return self.testbed.names

    @property
    def protection(self):
        """The settings that both the job and its simulation have."""
        return {}

    def command(self):
        place = "--on=nodes" if self.hosts == self.testbed.names else "--on=devices"
        return [*self._run(folder=self.folder, flaws=json.dumps(self.flaws), needs_all=self.needs_all), place]

    def saved(self):
        return {}

    def is_past_a_limit(self, reason):
        if _LOST_LEADERS in reason:
            return self.hits[COORDINATOR] >= 5
        is_past_attempts = _LOST_WORKERS in reason and max(self.hits[name] for name in self.hosts) >= 3
        return is_past_attempts or self.lacks_lost_nodes(reason)

    def lacks_lost_nodes(self, reason):
        """Whether it has failed for nodes that had no part in any round, each of which was really out."""
        missing = re.findall(r"(\w+) \((?:in the task \w+, )?left out \d+ times?: it ", reason)
        silent = re.findall(rf"(\w+) \((?:in the task \w+, )?left out \d+ times?: it {_SILENT}", reason)
        return bool(missing) and missing == silent and set(silent) <= self.troubled

    def judge_trail(self, trail):
        """A round begins only once the one before has committed.

        A resumed run may go through its last committed round again, but only with the results that it had.
        """
        committed, results = 0, {}
        for note in (note for note in trail if note.who == "server"):
            if note.event == "step":
                self.findings.checked(1, "rounds begun, none before the last commit")
            is_new = note.event == "result" and results.get(note.step) != note.detail
            if note.step < committed or (note.step == committed and is_new):
                self.go_back(f"round {note.step} was played again, though it had committed")
            if note.event == "result":
                results[note.step] = note.detail
            else:
                committed = max(committed, note.step - (note.event == "step"))

    def judge(self):
        model, metrics = self.output("model.safetensors"), self.output("metrics.jsonl")
        if model and metrics:
            self.judge_run(model, [json.loads(line) for line in metrics.splitlines()])

    def judge_run(self, model, lines):
        if (rounds := [line["round"] for line in lines]) != list(range(1, self.rounds + 1)):
            return self.violate(1, f"its metrics have the rounds {rounds}")
        clients_by_round = self.judge_lines(lines)
        self.findings.checked(2, f"{self.kind} models, against a simulation's bytes")
        if model != self.simulate(clients_by_round):
            self.violate(2, "its model differs from that of a simulation with the same clients in each round")
        return None

    def judge_lines(self, lines):
        """Return the clients of each round."""
        for line, client in itertools.product(lines, range(len(self.hosts))):
            self._judge_client(line, client)
        return [line["clients"] for line in lines]

    def simulate(self, clients_by_round):
        """With no fault and no malformed update."""
        out = tempfile.mkdtemp(prefix="simulated-", dir=self.folder)
        self.testbed.covey(*self._run(replay=json.dumps(clients_by_round)), "--workers", 0, "--out", out)
        return Path(out, "model.safetensors").read_bytes()

    def is_lost_client(self, client, why):
        """Whether the reason for which it was left out of a round is one that the faults account for."""
        host = self.hosts[client]
        if self.names_damage(why, host) or self.names_damage(why, COORDINATOR):
            self.findings.checked(6, "clients that were left out, and named the damage")
            return True
        return why.startswith(_SILENT) or (why.startswith(_LOST_WORKERS) and self.hits[host] >= 3)

    def _judge_client(self, line, client):
        flaw = self.flaws.get(str(line["round"]), {}).get(str(client))
        is_in, why = client in line["clients"], line["failures"].get(str(client), "")
        where = f"client {client} in round {line['round']}"
        if flaw and is_in:
            self.violate(4, f"the update of {where} was accepted, though its {flaw} was wrong")
        elif flaw and self._is_refusal(flaw, why):
            self.findings.checked(4, "malformed updates, refused by name")
        elif not is_in and self.is_lost_client(client, why):
            self.findings.checked(2, "clients that were lost for a round, and are replayed so")
        elif not is_in:
            self.violate(4 if flaw else 1, f"{where} was left out because it {why or 'was not named at all'}")

    def _is_refusal(self, flaw, why):
        return why.startswith(REFUSALS[flaw])

    def _run(self, **settings):
        settings |= {"rounds": self.rounds, "size": self._size, **self.protection}
        flags = [f"--set={name}={value}" for name, value in settings.items()]
        return ["run", PROGRAMS / "federated.py", "--clients", len(self.hosts), "--seed", self._seed, *flags]


class Secure(Federated):
    kind, usual_rounds = "secure", 12

    @property
    def protection(self):
        return {"secure": True}


class Private(Federated):
    """Under central privacy nothing shows who took part, so each round needs every client."""

    kind, usual_rounds, share_of_flawed_rounds = "private", 12, 0
    is_judged_in_any_state = True

    def __init__(self, *args):
        super().__init__(*args)
        self.needs_all, self._is_secure = True, self.rng.random() < 0.5

    @property
    def protection(self):
        return {"private": True, "secure": self._is_secure}

    def judge(self):
        if self.state == "succeeded":
            super().judge()
        self.judge_report(self.output("report.html"), self.trail())

    def judge_lines(self, lines):
        for line in lines:
            self._judge_epsilon(line["epsilon"], line["round"], f"the line of round {line['round']}")
        return [list(range(len(self.hosts)))] * len(lines)

    def judge_report(self, report, trail):
        """Each round in which a client was asked is spent, and so is each further noisy sum that the app was given."""
        sums = defaultdict(set)
        for note in trail:
            if note.event in ("task", "result"):
                sums[note.step] |= {note.detail} - {None}
        if not (exchanges := sum(max(len(found), 1) for found in sums.values())):
            return
        data = report and re.search(rb'<script type="application/json" id="run">(.*?)</script>', report)
        if spent := data and json.loads(data[1])["spent"]:
            self._judge_epsilon(spent["epsilon"], exchanges, "its report")
        elif not (self.flips and ((self.state == "succeeded" and not report) or self.names_damage(self.reason or ""))):
            self.violate(6, f"it has spent {exchanges} private exchanges, and no report gives its epsilon")

    def _judge_epsilon(self, epsilon, exchanges, where):
        self.findings.checked(6, "epsilons, no less than what was spent")
        if delta_of(epsilon, exchanges) > DELTA * (1 + 1e-6):
            self.violate(6, f"{where} gives an epsilon of {epsilon:.4g}, less than {exchanges} exchanges have spent")


def delta_of(epsilon, exchanges):
    """The least delta that goes with `epsilon`, after so many sums with Gaussian noise. It uses nothing of Covey's."""
    distance = math.sqrt(exchanges) / NOISE

    def tail(x):
        return math.erfc(x / math.sqrt(2)) / 2

    return tail(epsilon / distance - distance / 2) - math.exp(epsilon) * tail(epsilon / distance + distance / 2)


class Device(Federated):
    kind, usual_rounds = "device", 10

    @property
    def hosts(self):
        return self.testbed.devices

    def is_lost_client(self, client, why):
        """A round does not wait for ever for a device to come, and cannot name one that has not."""
        has_excuse = self.troubled & {self.hosts[client], COORDINATOR}
        if (has_excuse and not why) or (says_full(why) and self.hosts[client] in self.starved):
            return True
        return super().is_lost_client(client, why)

    def _is_refusal(self, flaw, why):
        """Of what it finds itself, a device sends only the kind of failure."""
        return why == "failed in computation: invalid argument" or super()._is_refusal(flaw, why)


class Flower(Federated):
    """Its model is in integers, so that it can be computed here, without Flower or Covey."""

    kind, usual_rounds, share_of_flawed_rounds = "flower", 10, 0

    def command(self):
        app = shutil.copytree(PROGRAMS / "flower", self.folder / "app", ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("trail.py", "arithmetic.py"):
            shutil.copy(PROGRAMS / name, app)
        settings = {"folder": self.folder, "rounds": self.rounds, "size": self._size}
        flags = [f"--set={name}={value}" for name, value in settings.items()]
        return ["run", app, "--clients", len(self.hosts), "--on=nodes", *flags]

    def is_past_a_limit(self, reason):
        return (_STARTED_OVER in reason and self._interruptions >= 5) or self.lacks_lost_nodes(reason)

    def judge_trail(self, trail):
        """It cannot resume, so it starts over, but only after a fault."""
        self.findings.checked(1, "starts of Flower apps, each but the first after a fault")
        if (starts := sum(note.event == "start" for note in trail)) > self._interruptions + 1:
            self.violate(1, f"it was started {starts} times, and cut short only {self._interruptions} times")

    def judge(self):
        if result := self.output(APPS_OWN_OUTPUT):
            self.judge_result(**json.loads(result))

    def judge_result(self, model, lines):
        self.findings.checked(6, "Flower models, against those of an unbroken run")
        if len(lines) != self.rounds or not np.array_equal(model, self.replay(self.judge_lines(lines))):
            self.violate(6, "its model differs from that of an unbroken run with the same clients in each round")

    def replay(self, clients_by_round):
        model, states = np.zeros(self._size, np.int64), {}
        for clients in clients_by_round:
            updates = []
            for client in clients:
                update, states[client] = arithmetic.train(client, model, states.get(client))
                updates.append(update)
            model = arithmetic.combine(model, updates)
        return model

    def is_lost_client(self, client, why):
        return super().is_lost_client(client, why.removeprefix(f"{self.hosts[client]} "))

    @property
    def _interruptions(self):
        return self.hits[COORDINATOR] + self.restarts
