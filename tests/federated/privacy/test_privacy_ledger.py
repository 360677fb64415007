"""The ledger of a whole run: exchanges without privacy, budgets, and what a resume costs."""

import json
import math
import os
import shutil
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

from covey.core.errors import UsageError
from covey.federated import CentralDP, Collect, LocalDP, Mean, Result
from covey.federated.journal.summary import final_summary
from covey.federated.privacy import accounting
from covey.federated.privacy.accounting import Cost
from covey.jobs.tracking.points import MetricsTail
from tests.federated.apps import run_server
from tests.federated.lifecycle.test_report import contents

CENTRAL = CentralDP(clip=1, noise_multiplier=1)
LOCAL = LocalDP(clip=1, noise_multiplier=2)  # which costs the same


class Crash(Exception):
    pass


def epsilon(times, noise=1):
    return accounting.epsilon([Cost(noise, 1, None)] * times, 1e-5)


def half(client):
    return Result(0.5)


def tracked(out):
    class File:
        def read(self, offset):
            return (out / "metrics.jsonl").read_bytes()[offset:]

    points, _ = MetricsTail(File()).read()
    return [value for (name, _), value in sorted(points.items()) if name == "epsilon"]


@pytest.mark.parametrize("when", ["before", "inside", "after", "streamed"])
@pytest.mark.parametrize(
    ("plain", "private", "is_covered"),
    [(None, None, False), ([3], None, False), (2, [0], False), ([1, 2], [0, 1], False), ([2, 3], [0, 1], True)],
)
def test_an_exchange_without_privacy_on_the_same_clients_leaves_no_epsilon(tmp_path, when, plain, private, is_covered):
    def server(run, half):
        if when == "before":
            run.gather(half.bind(), clients=plain)
        for _ in run.rounds(2):
            gathered = run.gather(half.bind(), like=0.0, clients=private, privacy=CENTRAL)
            if when == "inside":
                run.gather(half.bind(), clients=plain)
            if when == "streamed":
                run.stream(half.bind(), like=0.0, concurrency=2, clients=plain)
            run.log(**gathered.metrics)
        if when == "after":
            run.gather(half.bind(), clients=plain)
            run.log(accuracy=1)

    lines = run_server(server, half, out=tmp_path).metrics
    spent = contents(tmp_path)["spent"]
    if is_covered:
        assert spent["epsilon"] == lines[1]["epsilon"] == tracked(tmp_path)[-1] == epsilon(2)
    else:
        assert (spent["epsilon"], lines[-1]["epsilon"], tracked(tmp_path)[-1]) == (None, None, math.inf)
        assert "also answered half without privacy=" in spent["why"]
        assert spent["why"] in final_summary(lines)


def test_a_resume_that_skips_the_warm_up_still_has_no_epsilon_and_keeps_to_its_budget(tmp_path):
    crashes = [Crash]

    def server(run, half):
        for _ in run.rounds(1):
            run.gather(half.bind())
        if crashes:
            raise crashes.pop()
        for _ in run.rounds(9):
            run.gather(half.bind(), like=0.0, privacy=CentralDP(clip=1, noise_multiplier=1, epsilon=7))

    with pytest.raises(Crash):
        run_server(server, half, out=tmp_path)
    lines = run_server(server, half, out=tmp_path, resume=True).metrics
    assert [line["epsilon"] for line in lines[1:]] == [None, None]
    assert epsilon(2) < 7 < epsilon(3)


@pytest.mark.parametrize("later", ["central", "local", "streamed", "outside", "forced"])
def test_a_budget_binds_later_exchanges_that_state_none(tmp_path, later):
    first = [CentralDP(clip=1, noise_multiplier=1, epsilon=9)]

    def server(run, half):
        for _ in run.rounds(1 if first else 9):
            run.gather(half.bind(), like=0.0, privacy=first[0] if first else CENTRAL)
        for _ in range(9) if later == "outside" else () if later == "forced" else run.rounds(9):
            if later == "streamed":
                run.stream(half.bind(), like=0.0, concurrency=2, privacy=LOCAL)
            else:
                run.gather(half.bind(), like=0.0, privacy=LOCAL if later == "local" else CENTRAL)

    with pytest.raises(UsageError, match="the budget is 9") if later == "outside" else nullcontext():
        run_server(server, half, out=tmp_path)
    if later == "forced":
        first.clear()
        run_server(server, half, out=tmp_path, resume=True, force=True, seed=1)
    assert contents(tmp_path)["spent"]["epsilon"] == epsilon(3) < 9 < epsilon(4)


def test_the_cap_follows_clients_that_a_forced_resume_has_numbered_anew(tmp_path):
    asked, rounds = Counter(), [1]

    def task(client):
        asked[client.name] += 1
        return Result(0.5)

    def server(run, task):
        for _ in run.rounds(rounds[0]):
            privacy = CentralDP(clip=1, noise_multiplier=1, max_participations=1)
            run.gather(task.bind(), like=0.0, clients=2, privacy=privacy)

    run_server(server, task, out=tmp_path, clients=["c", "d"])
    rounds[0] = 5
    run_server(server, task, out=tmp_path, clients=["a", "b", "c", "d"], resume=True, force=True)
    assert asked == dict.fromkeys("abcd", 1)


@pytest.mark.parametrize("budget", [None, 9])
@pytest.mark.parametrize("how", ["mean", "collect", "stream"])
def test_local_privacy_charges_for_each_update_that_a_resume_has_made_again(tmp_path, how, budget):
    made, crashes = defaultdict(int), [Crash] * 3
    privacy = LocalDP(clip=1, noise_multiplier=2, epsilon=budget)

    def task(client):
        made[client.index] += 1
        return Result(os.urandom(1)[0] / 256)

    def server(run, task):
        for round in run.rounds(3):
            if how == "stream":
                run.stream(task.bind(), like=0.0, concurrency=4, clients=3, privacy=privacy)
            else:
                run.gather(task.bind(), like=0.0, privacy=privacy, aggregate=Mean() if how == "mean" else Collect())
            if round == 2 and crashes:
                raise crashes.pop()

    for _ in range(4):
        with suppress(Crash):
            lines = run_server(server, task, out=tmp_path, resume=True).metrics
    times = 3 if budget or how == "mean" else 6  # a mean comes back from the journal, and nobody is asked again
    assert contents(tmp_path)["spent"]["epsilon"] == lines[-1]["epsilon"] == epsilon(times)
    assert max(made.values()) <= times


def test_a_stored_ledger_that_paid_too_little_for_adaptive_clipping_tells_the_truth(tmp_path):
    """The folder is what `stored_private_app` left in format 2. Never make it anew."""
    from tests.federated import stored_private_app

    out = shutil.copytree(Path(__file__).parents[2] / "stored/run-2-adaptive", tmp_path / "stored")
    stored = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    model = (out / "model.safetensors").read_bytes()
    *kept, added = stored_private_app.app.run(clients=4, workers=0, out=out, resume=True, force=True).metrics
    # In each adaptive round, one client could move the sum by the clip, and a count of deviation 1.6 by 1.
    precision = 2 + 10 * ((1 - 3.2**-2) + 1.6**-2)
    assert added["epsilon"] == contents(out)["spent"]["epsilon"] == pytest.approx(epsilon(1, precision**-0.5))
    assert (kept, (out / "model.safetensors").read_bytes()) == (stored, model)
    assert stored[-1]["epsilon"] == pytest.approx(epsilon(12))
