"""Apps that keep something outside `run.state`: a resume gives the unbroken run's result, or refuses."""

import itertools
import logging
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from covey.core.errors import UsageError
from covey.federated import Collect, FedAvg, FedBuff, Result, RoundFailed
from covey.federated.journal.hidden_state import bytecode
from covey.federated.journal.hidden_state.fingerprints import fingerprint, is_users
from covey.federated.journal.hidden_state.guard import HiddenStateGuard
from covey.federated.journal.hidden_state.syntax import Mention
from covey.federated.journal.hidden_state.variables import Variable
from covey.federated.journal.hidden_state.watch import VariableWatch
from covey.federated.lifecycle import ending
from tests.federated import stored_finished_app
from tests.federated.apps import run_server

ROUNDS = 6


class Crash(BaseException):
    pass


def train(client, model):
    client.state["calls"] = client.state.get("calls", 0) + 1
    return Result({name: 0.5 * array + client.index + client.state["calls"] for name, array in model.items()})


def crash_point(run, round):
    """Crashes in the round that a file names, which no variable of the app's has to remember."""
    if (run.out.parent / f"crash-in-{round}").exists():
        (run.out.parent / f"crash-in-{round}").unlink()
        raise Crash


def crashed(server, folder, round=4):
    (folder / f"crash-in-{round}").touch()
    with pytest.raises(Crash):
        run_server(server, train, out=folder / "out")
    return folder / "out"


def resumed(server, out, **options):
    return run_server(server, train, out=out, resume=True, **options)


def zeros():
    return {"w": np.zeros(3)}


def model_outside(run, train):
    model = zeros()
    for round in run.rounds(ROUNDS):
        model = run.gather(train.bind(model)).value
        crash_point(run, round)
    return model


def head_outside(run, train):
    state, head = run.state(body=np.zeros(2)), np.zeros(3)
    for round in run.rounds(ROUNDS):
        results = run.gather(train.bind({"body": state.body, "head": head}), aggregate=Collect()).value
        state.body, head = results[0].value["body"], results[1].value["head"]
        crash_point(run, round)
    return {"body": state.body, "head": head}


def streamed_model_outside(run, train):
    model = zeros()
    for round in run.rounds(ROUNDS):
        model = run.stream(train.bind(model), concurrency=3, clients=2, like=model).value
        crash_point(run, round)
    return model


def model_outside_a_loop_that_is_left(run, train):
    model = zeros()
    for round in run.rounds(ROUNDS):
        model = run.gather(train.bind(model)).value
        if round == 2:
            break
    state = run.state(tuned=model)
    for round in run.rounds(ROUNDS):
        state.tuned = run.gather(train.bind({"w": state.tuned["w"] + model["w"]})).value
        crash_point(run, round)
    return state.tuned


def model_outside_and_a_failure(run, train):
    model = zeros()
    for round in run.rounds(ROUNDS):
        try:
            run.gather(train.bind(model), like=np.zeros(1))
        except RoundFailed as error:
            model = run.gather(train.bind(model), clients=list(error.failures)[:2]).value
        crash_point(run, round)
    return model


def harmless_variables(run, train):
    state, history, began, seen = run.state(model=zeros()), [], time.time(), 0
    alias = state.model
    for round in run.rounds(ROUNDS):
        gathered = run.gather(train.bind(alias))
        alias["w"] += gathered.value["w"]
        history.append({"round": round, "seconds": time.time() - began})
        began, seen = time.time(), seen + len(gathered.clients)
        crash_point(run, round)
    return alias


def momentum_outside(run, train):
    state, momentum = run.state(model=zeros()), np.zeros(3)
    for round in run.rounds(ROUNDS):
        momentum *= 0.9
        momentum += run.gather(train.bind(state.model)).value["w"] - state.model["w"]
        state.model = {"w": state.model["w"] + momentum}
        crash_point(run, round)
    return state.model


class Momentum:
    __slots__ = ("itself", "velocity")

    def __init__(self):
        self.velocity = 0.0

    def step(self, model, target):
        self.velocity = 0.9 * self.velocity + target["w"] - model["w"]
        return {"w": model["w"] + self.velocity}


def optimizer_outside(run, train):
    state, optimizer = run.state(model=zeros()), Momentum()
    for round in run.rounds(ROUNDS):
        state.model = optimizer.step(state.model, run.gather(train.bind(state.model)).value)
        crash_point(run, round)
    return state.model


def schedule_outside(run, train):
    def decaying(rate):
        while True:
            yield rate
            rate *= 0.9

    state, schedule = run.state(model=zeros()), decaying(1.0)
    for round in run.rounds(ROUNDS):
        state.model = {"w": next(schedule) * run.gather(train.bind(state.model)).value["w"]}
        crash_point(run, round)
    return state.model


def rates_outside(run, train):
    state, rates = run.state(model=zeros()), iter(np.linspace(1, 0.5, 2 * ROUNDS).tolist())
    for round in run.rounds(ROUNDS):
        state.model = {"w": next(rates) * run.gather(train.bind(state.model)).value["w"]}
        crash_point(run, round)
    return state.model


def class_attribute_outside(run, train):
    class Memory:
        total = 0.0

    state = run.state(model=zeros())
    for round in run.rounds(ROUNDS):
        Memory.total = Memory.total + run.gather(train.bind(state.model)).value["w"]
        state.model = {"w": Memory.total / round}
        crash_point(run, round)
    return state.model


def rate_outside(run, train):
    state, rate = run.state(model=zeros()), 1.0
    for round in run.rounds(ROUNDS):
        state.model = {"w": rate * run.gather(train.bind(state.model)).value["w"]}
        rate *= 0.9
        crash_point(run, round)
    return state.model


def patience_outside(run, train):
    state, patience = run.state(model=zeros()), 0
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        crash_point(run, round)
        patience += 1  # noqa: SIM113
        if patience >= 5:
            break
    return state.model


def rng_outside(run, train):
    state, rng = run.state(model=zeros()), np.random.default_rng(0)
    for round in run.rounds(ROUNDS):
        state.model = {"w": run.gather(train.bind(state.model)).value["w"] + rng.normal()}
        crash_point(run, round)
    return state.model


def average_in_a_callback(run, train):
    average = np.zeros(3)

    def on_round(round, model, metrics):
        nonlocal average
        average = 0.5 * average + 0.5 * model["w"]
        crash_point(run, round)

    FedBuff(concurrency=3).fit(run, train, zeros(), rounds=ROUNDS, clients=2, on_round=on_round)
    return {"w": average}


def first_of_the_state(run, train):
    state = run.state(model=zeros())
    first = state.model
    for round in run.rounds(ROUNDS):
        state.model = {"w": run.gather(train.bind(state.model)).value["w"] - first["w"]}
        crash_point(run, round)
    return state.model


def snapshots_outside(run, train):
    snapshots = []

    def keep(round, model, metrics):
        snapshots.append(model["w"])
        crash_point(run, round)

    FedAvg().fit(run, train, zeros(), rounds=ROUNDS, on_round=keep)
    return {"w": np.mean(snapshots, axis=0)}


def not_deterministic(run, train):
    state, rng, history, began = run.state(model=zeros()), np.random.default_rng(), [], time.time()
    for round in run.rounds(ROUNDS):
        jittered = {"w": state.model["w"] + random.random() * 1e-3}
        noisy = run.gather(train.bind(jittered)).value["w"] + rng.normal(scale=1e-3)
        state.model = {"w": noisy}
        history.append(time.time() - began)
        began = time.time()
        crash_point(run, round)
    return {"w": noisy}


def results_in_comprehensions(run, train):
    state = run.state(model=zeros())
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        if round % 3 == 0:
            scores = run.gather(train.bind(state.model)).value
            run.log(**{name: scores[name].sum() for name in state.model}, top=max(scores[name][0] for name in scores))
        crash_point(run, round)
    return state.model


def momentum_after_a_warm_up(run, train):
    state, momentum = run.state(model=zeros()), np.zeros(3)
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        if round >= 3:
            momentum = 0.9 * momentum + state.model["w"]
            state.model = {"w": momentum / 2}
        crash_point(run, round)
    return state.model


def momentum_in_a_comprehension(run, train):
    state, momentum = run.state(model=zeros()), zeros()
    for round in run.rounds(ROUNDS):
        mean = run.gather(train.bind(state.model)).value
        momentum = {name: 0.9 * momentum[name] + mean[name] for name in mean}
        state.model = {name: momentum[name] / 2 for name in mean}
        crash_point(run, round)
    return state.model


class EarlyStopping:
    def __init__(self, patience):
        self.patience, self.best, self.waited = patience, np.inf, 0

    def step(self, loss):
        self.waited = 0 if loss < self.best - 1e-4 else self.waited + 1
        self.best = min(self.best, loss)
        return self.waited >= self.patience


def stopper_outside(run, train):
    stopper = EarlyStopping(patience=4)

    def on_round(round, model, metrics):
        crash_point(run, round)
        return stopper.step(float(model["w"][0]))

    return FedAvg().fit(run, train, zeros(), rounds=ROUNDS, on_round=on_round)


def losses_that_stop_the_run(run, train):
    state, losses = run.state(model=zeros()), []
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        crash_point(run, round)
        losses.append(float(state.model["w"][0]))
        if len(losses) > 4 and losses[-1] > min(losses[:-4]):
            break
    return state.model


def best_in_a_dict(run, train):
    state, best = run.state(model=zeros()), {"distance": np.inf}
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        if (distance := abs(round - 2)) < best["distance"]:
            best["distance"] = distance
            np.save(run.out / "best.npy", state.model["w"])
        crash_point(run, round)
    return state.model


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, number):
        self.total, self.count = self.total + number, self.count + 1

    def mean(self):
        return self.total / self.count if self.count > 0 else 0.0


def scores_that_are_only_printed(run, train):
    state, meter, scores, printed = run.state(model=zeros()), Meter(), [], 0.0
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        scores.append(float(state.model["w"][0]))
        meter.add(scores[-1])
        if len(scores) > 1 and time.time() - printed > 10:
            print(scores[-1] - scores[-2], meter.mean())
            printed = time.time()
        crash_point(run, round)
    return state.model


def report_progress(*numbers):
    print(*numbers)


def totals_for_a_report(run, train):
    state, seconds, calls, rows = run.state(model=zeros()), 0.0, 0, []
    for round in run.rounds(ROUNDS):
        began = time.monotonic()
        state.model = run.gather(train.bind(state.model)).value
        took = time.monotonic() - began
        seconds += took
        calls += 2
        report_progress(round, calls)
        row = {"round": round}
        row["calls"] = calls
        rows.append(row)
        crash_point(run, round)
    (run.out / "seconds").write_text(str(seconds))
    return state.model


def seeded_global_generators(run, train):
    random.seed(1)
    np.random.seed(2)
    state = run.state(model=zeros())
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model), clients=random.sample(range(4), 2)).value
        if round % 3 == 0:
            state.model = {"w": state.model["w"] + np.random.normal(size=3)}
        crash_point(run, round)
    model = {"w": state.model["w"] + random.gauss()}
    for _ in run.rounds(2):
        model = run.gather(train.bind({"w": model["w"] + np.random.normal()})).value
    return model


def flag_for_a_message(run, train):
    state, printed, step, began = run.state(model=zeros()), False, 0, None
    for round in run.rounds(ROUNDS):
        if began is None:
            began = time.time()
        state.model = run.gather(train.bind(state.model)).value
        if not printed:
            print("the shape is", state.model["w"].shape)
            printed = True
        step += 1  # noqa: SIM113
        if step % 2 == 0:
            print(f"step {step} after {time.time() - began} s")
        crash_point(run, round)
    return state.model


def flag_for_a_first_step(run, train):
    state, is_first, done = run.state(model=zeros()), True, {"scaling": False}
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        if is_first:
            state.model, is_first = {"w": state.model["w"] * 2}, False
        if not done["scaling"]:
            run.log(scale=state.model["w"].max())
            done["scaling"] = True
        crash_point(run, round)
    return state.model


def numbers_that_settle(run, train):
    state, accepted, scale = run.state(model=zeros()), 0, 1.0
    for round in run.rounds(ROUNDS):
        gathered = run.gather(train.bind(state.model))
        state.model = {"w": gathered.value["w"] / scale + accepted}
        accepted = len(gathered.clients)
        if round == 1:
            scale = float(state.model["w"].max())
        crash_point(run, round)
    return state.model


def number_that_settles_beside_a_file(run, train):
    state, scale = run.state(model=zeros()), 1.0
    for round in run.rounds(ROUNDS):
        state.model = {"w": run.gather(train.bind(state.model)).value["w"] / scale}
        if round == 1:
            scale = 2.0
        np.save(run.out / "latest.npy", state.model["w"])
        crash_point(run, round)
    return state.model


class Scorer:
    def __init__(self):
        self.rows = None

    def score(self, model):
        if self.rows is None:
            self.rows = np.arange(3.0)
        return self.rows @ model["w"]


def data_built_on_demand(run, train):
    state, rows, labels, scorer = run.state(model=zeros()), None, None, Scorer()
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        if labels is None:
            labels = ["a", "b", "c"]
        if round % 3 == 0:
            if rows is None:
                rows = np.arange(3.0) + 1
            run.log(**{labels[0]: rows @ state.model["w"], labels[1]: scorer.score(state.model)})
        crash_point(run, round)
    return state.model


def counter_with_a_period(run, train):
    state, step = run.state(model=zeros()), 0
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        crash_point(run, round)
        step += 1  # noqa: SIM113
        if step % 5 == 0:
            state.model = {"w": state.model["w"] / 2}
    return state.model


def counter_for_a_helper(run, train):
    def rate_at(count):
        return 1 if count < 5 else 0.1

    state, step = run.state(model=zeros()), 0
    for round in run.rounds(ROUNDS):
        step = step + 1
        rate = rate_at(step)
        state.model = {"w": rate * run.gather(train.bind(state.model)).value["w"]}
        crash_point(run, round)
    return state.model


def counter_under_a_librarys_decorator(run, train):
    state, step = run.state(model=zeros()), 0

    @np.errstate(all="ignore")
    def rate():
        nonlocal step
        step += 1
        return 1 if step < 5 else 0.1

    for round in run.rounds(ROUNDS):
        state.model = {"w": rate() * run.gather(train.bind(state.model)).value["w"]}
        crash_point(run, round)
    return state.model


class Halver:
    def __init__(self):
        self.calls = 0

    def step(self, model):
        self.calls += 1
        return model if self.calls % 5 else {"w": model["w"] / 2}


def counter_in_an_object(run, train):
    state, halver = run.state(model=zeros()), Halver()
    for round in run.rounds(ROUNDS):
        state.model = halver.step(run.gather(train.bind(state.model)).value)
        crash_point(run, round)
    return state.model


def rng_now_and_then(run, train):
    state, rng = run.state(model=zeros()), np.random.default_rng(0)
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        if round % 2 == 0:
            state.model = {"w": state.model["w"] + rng.normal()}
        crash_point(run, round)
    return state.model


def copy_now_and_then(run, train):
    state, best = run.state(model=zeros()), np.zeros(3)
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        if round == 2:
            best[:] = state.model["w"]
        crash_point(run, round)
    return {"w": best}


def flag_for_a_file(run, train):
    state, is_kept = run.state(model=zeros()), False
    for round in run.rounds(ROUNDS):
        state.model = run.gather(train.bind(state.model)).value
        if not is_kept:
            np.save(run.out / "first.npy", state.model["w"])
            is_kept = True
        crash_point(run, round)
    return state.model


RESTORED = [
    numbers_that_settle,
    totals_for_a_report,
    seeded_global_generators,
    flag_for_a_message,
    flag_for_a_first_step,
    data_built_on_demand,
    results_in_comprehensions,
    scores_that_are_only_printed,
    model_outside,
    head_outside,
    streamed_model_outside,
    model_outside_a_loop_that_is_left,
    model_outside_and_a_failure,
    harmless_variables,
]
REFUSED = {
    number_that_settles_beside_a_file: "scale",
    counter_with_a_period: "step",
    counter_for_a_helper: "step",
    counter_under_a_librarys_decorator: "step",
    counter_in_an_object: "halver",
    rng_now_and_then: "rng",
    copy_now_and_then: "best",
    flag_for_a_file: "is_kept",
    momentum_after_a_warm_up: "momentum",
    momentum_in_a_comprehension: "momentum",
    stopper_outside: "stopper",
    losses_that_stop_the_run: "losses",
    best_in_a_dict: "best",
    momentum_outside: "momentum",
    optimizer_outside: "optimizer",
    rate_outside: "rate",
    schedule_outside: "schedule",
    rates_outside: "rates",
    class_attribute_outside: "Memory",
    patience_outside: "patience",
    rng_outside: "rng",
    average_in_a_callback: "average",
    first_of_the_state: "first",
    snapshots_outside: "snapshots",
}


@pytest.mark.parametrize("server", RESTORED)
@pytest.mark.parametrize("round", [2, 5])
def test_what_each_round_overwrites_comes_back(tmp_path, server, round):
    found, expected = (
        resumed(server, crashed(server, tmp_path, round)),
        run_server(server, train, out=tmp_path / "whole"),
    )
    assert (repr(found.model), found.metrics) == (repr(expected.model), expected.metrics)


@pytest.fixture
def advice(monkeypatch):
    """What Ctrl-C would say of the last run's resume."""
    folders, running = [], ending.running
    monkeypatch.setattr(ending, "running", lambda folder, report: folders.append(folder) or running(folder, report))
    return lambda: folders[-1].resume_advice()


def test_a_run_that_keeps_only_logs_is_promised_its_resume(tmp_path, advice):
    crashed(flag_for_a_message, tmp_path)
    assert "the same command with --resume goes on" in advice()


@pytest.mark.parametrize("server", REFUSED)
def test_what_cannot_come_back_is_refused_by_name_until_forced(tmp_path, server, advice):
    out = crashed(server, tmp_path)
    assert f"change {REFUSED[server]} outside run.state, so --resume may be refused" in advice()
    metrics = (out / "metrics.jsonl").read_text()
    with pytest.raises(UsageError, match=rf"have changed {REFUSED[server]}, and only run\.state comes back"):
        resumed(server, out)
    assert (out / "metrics.jsonl").read_text() == metrics
    assert resumed(server, out, force=True).metrics[-1]["round"] == ROUNDS


@pytest.mark.parametrize("server", [model_outside, momentum_outside, average_in_a_callback, not_deterministic])
def test_a_finished_run_stays_as_it_is(tmp_path, server):
    first = run_server(server, train, out=tmp_path / "out")
    saved = (tmp_path / "out/model.safetensors").read_bytes()
    again = resumed(server, tmp_path / "out")
    assert (again.model["w"].tolist(), again.metrics) == (first.model["w"].tolist(), first.metrics)
    assert (tmp_path / "out/model.safetensors").read_bytes() == saved


def test_an_app_that_is_only_not_deterministic_resumes(tmp_path):
    found = resumed(not_deterministic, crashed(not_deterministic, tmp_path))
    np.testing.assert_allclose(found.model["w"], run_server(model_outside, train).model["w"], atol=0.02)


table, tables, printer, anchor = None, {}, None, None


def load_table():
    global table
    if table is None:
        table = np.arange(3.0)
    return table


def load_by_name(name="test"):
    if name not in tables:
        tables[name] = np.arange(3.0)
    return tables[name]


def load_with_a_librarys_object():
    global printer
    if not printer:
        printer = logging.Formatter()
    return np.arange(3.0)


def forget_globals():
    """As a new process does."""
    globals().update(table=None, tables={}, printer=None, anchor=None)


@pytest.mark.parametrize("load", [load_table, load_by_name, load_with_a_librarys_object])
@pytest.mark.parametrize("every", [1, 3])
def test_data_that_is_loaded_on_demand_is_no_hidden_state(tmp_path, load, every):
    def server(run, train):
        def score(round, model, metrics):
            if round % every == 0:
                run.log(score=load() @ model["w"])
            crash_point(run, round)

        forget_globals()
        return FedAvg().fit(run, train, zeros(), rounds=ROUNDS, on_round=score)

    found = resumed(server, crashed(server, tmp_path, 5))
    assert found.metrics == run_server(server, train, out=tmp_path / "whole").metrics


@pytest.mark.parametrize("every", [1, 3])
def test_a_global_that_is_filled_with_something_else_after_a_resume_is_refused(tmp_path, every):
    def pulled_back(model):
        global anchor
        if anchor is None:
            anchor = model["w"] / 2
        return {"w": model["w"] - anchor}

    def server(run, train):
        forget_globals()
        state = run.state(model=zeros())
        for round in run.rounds(ROUNDS):
            state.model = run.gather(train.bind(state.model)).value
            state.model = state.model if round % every else pulled_back(state.model)
            crash_point(run, round)
        return state.model

    out = crashed(server, tmp_path, 5)
    for _ in range(2):
        with pytest.raises(UsageError, match="have changed anchor"):
            resumed(server, out)
    whole = run_server(server, train, out=tmp_path / "whole")
    assert (tmp_path / "whole/metrics.jsonl").read_text().startswith((out / "metrics.jsonl").read_text())
    assert len(resumed(server, out, force=True).metrics) == len(whole.metrics)


def test_a_refusal_that_the_app_catches_still_ends_the_run(tmp_path):
    def server(run, train):
        try:
            return momentum_outside(run, train)
        except Exception:
            return zeros()

    out = crashed(server, tmp_path)
    with pytest.raises(UsageError, match="momentum"):
        resumed(server, out)


def test_an_app_that_keeps_all_in_its_state_plays_no_round_twice(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("covey"), "propagate", True)

    def server(run, train):
        state = run.state(model=zeros())
        for round in run.rounds(ROUNDS):
            gathered = run.gather(train.bind(state.model))
            state.model = gathered.value
            crash_point(run, round)
        return state.model

    out = crashed(server, tmp_path)
    assert not list((out / "journal/spools").iterdir())
    with caplog.at_level(logging.INFO, "covey"):
        resumed(server, out)
    assert "again" not in caplog.text


@pytest.mark.parametrize(("server", "name"), [(momentum_outside, "momentum"), (rate_outside, "rate")])
def test_a_run_says_early_that_it_may_not_be_resumable(tmp_path, caplog, monkeypatch, server, name):
    monkeypatch.setattr(logging.getLogger("covey"), "propagate", True)
    with caplog.at_level(logging.INFO, "covey"):
        crashed(server, tmp_path, round=3)
    assert caplog.text.count(f"the rounds change {name} outside run.state, so a resume may be refused") == 1


def test_only_the_last_round_is_on_record(tmp_path):
    run_server(model_outside, train, out=tmp_path / "out")
    assert len(list((tmp_path / "out/journal/spools").iterdir())) == 2  # the state before it, and its one result


@pytest.mark.services
@pytest.mark.parametrize("with_momentum", [False, True])
def test_a_torch_model_for_scoring_is_no_hidden_state_but_an_optimizer_is(tmp_path, with_momentum):
    import torch

    from covey.federated import get_weights, set_weights

    def server(run, train):
        net = torch.nn.Linear(3, 2)
        state = run.state(model={name: np.zeros_like(array) for name, array in get_weights(net).items()})
        optimizer = torch.optim.SGD(net.parameters(), lr=1, momentum=0.9) if with_momentum else None
        for round in run.rounds(ROUNDS):
            mean = run.gather(train.bind(state.model)).value
            if optimizer:
                set_weights(net, state.model)
                for name, weight in net.named_parameters():
                    weight.grad = weight.detach() - torch.from_numpy(mean[name])
                optimizer.step()
            state.model = get_weights(net) if optimizer else mean
            if round % 2 == 0:
                set_weights(net, state.model)
                run.log(score=net(torch.ones(3)).sum().item())
            crash_point(run, round)
        return state.model

    out = crashed(server, tmp_path)
    if with_momentum:
        with pytest.raises(UsageError, match="optimizer"):
            resumed(server, out)
    else:
        assert resumed(server, out).metrics == run_server(server, train, out=tmp_path / "whole").metrics


@pytest.mark.services
@pytest.mark.parametrize("scores_first", [False, True])
@pytest.mark.parametrize("looks_every", [1, 4])
def test_a_torch_model_that_scores_now_and_then_never_stands_in_the_way(
    tmp_path, monkeypatch, scores_first, looks_every
):
    import torch

    from covey.federated import get_weights, set_weights

    def server(run, train):
        net = torch.nn.Linear(3, 2)
        state = run.state(model={name: np.zeros_like(array) for name, array in get_weights(net).items()})
        for round in run.rounds(9):
            before, state.model = state.model, run.gather(train.bind(state.model)).value
            if round % 3 == 0:
                set_weights(net, before if scores_first else state.model)
                run.log(score=net(torch.ones(3)).sum().item())
            crash_point(run, round)
        return state.model

    def end_round(self, is_recorded, real=VariableWatch.end_round):
        self._due = np.inf if (self._rounds + 1) % looks_every else 0  # as the clock has it in a quick loop
        real(self, is_recorded)

    monkeypatch.setattr(VariableWatch, "end_round", end_round)
    out = crashed(server, tmp_path, 5)
    for round in (7, 8):
        (tmp_path / f"crash-in-{round}").touch()
        with pytest.raises(Crash):
            resumed(server, out)
    assert resumed(server, out).metrics == run_server(server, train, out=tmp_path / "whole").metrics


@pytest.mark.services
@pytest.mark.parametrize("use", ["best", "best in a callback", "lookahead"])
def test_a_second_torch_model_that_copies_the_state_now_and_then_is_hidden_state(tmp_path, use):
    import torch

    from covey.federated import get_weights, set_weights

    def start():
        torch.manual_seed(0)
        return torch.nn.Linear(3, 2)

    def best(run, train):
        second = start()
        state = run.state(model=get_weights(second))
        for round in run.rounds(ROUNDS):
            state.model = run.gather(train.bind(state.model)).value
            if round == 2:
                second.load_state_dict({name: torch.from_numpy(array) for name, array in state.model.items()})
            crash_point(run, round)
        return get_weights(second)

    def best_in_a_callback(run, train):
        def keep(round, model, metrics):
            if round == 2:
                set_weights(second, model)
            crash_point(run, round)

        second = start()
        FedAvg().fit(run, train, get_weights(second), rounds=ROUNDS, on_round=keep)
        return get_weights(second)

    def lookahead(run, train):
        second = start()
        state = run.state(model=get_weights(second))
        for round in run.rounds(ROUNDS):
            state.model = run.gather(train.bind(state.model)).value
            if round % 2 == 0:
                set_weights(second, {name: (old + state.model[name]) / 2 for name, old in get_weights(second).items()})
                state.model = get_weights(second)
            crash_point(run, round)
        return state.model

    server = {"best": best, "best in a callback": best_in_a_callback, "lookahead": lookahead}[use]
    with pytest.raises(UsageError, match="have changed second"):
        resumed(server, crashed(server, tmp_path))


@pytest.mark.services
def test_torchs_global_generator_and_a_loader_that_is_built_on_demand_come_back(tmp_path):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    from covey.federated import get_weights, set_weights

    def score(net, weights, loader):
        net.eval()
        net.load_state_dict({name: torch.tensor(weights[name]) for name in net.state_dict()})
        return [net(rows).sum().item() for (rows,) in loader]

    def server(run, train):
        torch.manual_seed(0)
        net, loader = torch.nn.Linear(3, 2), None
        state = run.state(model=get_weights(net))
        for round in run.rounds(ROUNDS):
            mean = run.gather(train.bind(state.model)).value
            state.model = {name: array + torch.randn(array.shape).numpy() for name, array in mean.items()}
            if round % 2 == 0:
                if loader is None:
                    loader = DataLoader(TensorDataset(torch.arange(12.0).reshape(4, 3)), shuffle=True)
                run.log(scores=score(net, state.model, loader))
            crash_point(run, round)
        set_weights(net, state.model)
        return get_weights(net)

    found, expected = resumed(server, crashed(server, tmp_path)), run_server(server, train, out=tmp_path / "whole")
    assert (repr(found.model), found.metrics) == (repr(expected.model), expected.metrics)


@pytest.mark.services
def test_a_torch_schedule_is_hidden_state(tmp_path):
    import torch

    def server(run, train):
        state = run.state(model=zeros())
        schedule = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.zeros(1)], lr=1), 0.9)
        for round in run.rounds(ROUNDS):
            state.model = {"w": schedule.get_last_lr()[0] * run.gather(train.bind(state.model)).value["w"]}
            schedule.optimizer.step()
            schedule.step()
            crash_point(run, round)
        return state.model

    with pytest.raises(UsageError, match="have changed schedule"):
        resumed(server, crashed(server, tmp_path))


def test_liveness_tells_a_carried_variable_from_an_overwritten_one():
    def loop(rounds, carried, overwritten, sometimes, afterwards, handled):
        for round in rounds:
            overwritten = carried + round
            if round % 2:
                sometimes = overwritten
            try:
                afterwards = round / sometimes
            except ZeroDivisionError:
                print(handled)
        return afterwards

    head = next(step.offset for step in bytecode.dis.get_instructions(loop) if step.opname == "FOR_ITER")
    live = bytecode.liveness(loop.__code__, head)
    assert live.in_round == {"carried", "sometimes", "handled"}
    assert live.anywhere - live.in_round == {"afterwards"}


def test_a_library_is_not_taken_for_the_app_wherever_it_is_installed():
    assert is_users("/home/ada/project/app.py")
    assert not is_users("/home/ada/.local/lib/python3.11/site-packages/tqdm/std.py")
    assert not is_users("/usr/lib/python3/dist-packages/tqdm/std.py")


def test_a_fingerprint_follows_the_content_of_any_nesting():
    def build(rng, leaves, depth=0):
        match rng.randrange(5) if depth < 4 else 4:
            case 0:
                return [build(rng, leaves, depth + 1) for _ in range(rng.randrange(1, 4))]
            case 1:
                return {str(at): build(rng, leaves, depth + 1) for at in range(rng.randrange(1, 4))}
            case 2:
                holder = Momentum()
                holder.velocity, holder.itself = build(rng, leaves, depth + 1), holder
                return holder
        leaves.append(np.full(rng.randrange(1, 9), rng.random()))
        return leaves[-1]

    for seed in range(200):
        leaves = []
        one, twin = build(random.Random(seed), leaves), build(random.Random(seed), [])
        assert fingerprint(one) == fingerprint(twin)
        random.Random(seed).choice(leaves)[-1] += 1
        assert fingerprint(one).digest != fingerprint(twin).digest


def test_a_fingerprint_is_taken_of_anything_and_uses_nothing_up():
    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError

    numbers = iter(range(3))
    fingerprint([Hostile(), numbers, itertools.count(), np.array(["a"]), 10**5000, np.full(2, 1e300), [[]] * 10**6])
    assert list(numbers) == [0, 1, 2]


def crashed_unwatched(server, folder, monkeypatch):
    """Leaves a journal with no note of the app's variables, as format 2 does."""
    with monkeypatch.context() as patch:
        patch.setattr(HiddenStateGuard, "end_round", lambda self, round, changes: None)
        return crashed(server, folder)


@pytest.mark.parametrize(
    "server", [model_outside, model_outside_a_loop_that_is_left, momentum_outside, rate_outside, optimizer_outside]
)
def test_a_run_that_was_not_watched_is_refused_before_it_commits(tmp_path, monkeypatch, server):
    out = crashed_unwatched(server, tmp_path, monkeypatch)
    metrics = (out / "metrics.jsonl").read_text()
    for _ in range(2):
        with pytest.raises(UsageError, match=f"have changed {REFUSED.get(server, 'model')}, and"):
            resumed(server, out)
    assert (out / "metrics.jsonl").read_text() == metrics
    assert resumed(server, out, force=True).metrics[-1]["round"] == ROUNDS


@pytest.mark.parametrize("server", [harmless_variables, flag_for_a_message, data_built_on_demand])
def test_a_run_that_was_not_watched_resumes_if_it_has_lost_nothing(tmp_path, monkeypatch, server):
    found = resumed(server, crashed_unwatched(server, tmp_path, monkeypatch))
    assert repr(found.model) == repr(run_server(server, train, out=tmp_path / "whole").model)


def test_a_finished_run_of_format_2_keeps_its_model_though_it_has_no_record(tmp_path):
    out = shutil.copytree(Path(__file__).parents[2] / "stored/run-2-finished", tmp_path / "stored")
    (out / "model.safetensors").touch()  # git keeps no times
    assert stored_finished_app.app.run(clients=2, workers=0, out=out, resume=True).model["w"].tolist() == [5, 5]


@pytest.mark.services
def test_loading_is_looked_for_in_an_overriding_method_and_not_in_its_base():
    """This decides the resume of a run of format 2, which has no round to play again."""
    import torch

    class Evaluator:
        def prepare(self, model):
            raise NotImplementedError

    class LinearEvaluator(Evaluator):
        def __init__(self):
            self.net = torch.nn.Linear(30, 20)

        def prepare(self, model):
            self.net.load_state_dict({name: torch.tensor(array) for name, array in model.items()})

        def score(self):
            return self.net(torch.ones(30)).sum().item()

    evaluator = LinearEvaluator()

    def loads_first(model):
        evaluator.prepare(model)
        return evaluator.score()

    def scores_first(model):
        score = evaluator.score()
        evaluator.prepare(model)
        return score

    for function, expected in ((loads_first, False), (scores_first, True)):
        variable = Variable(evaluator, True, (Mention(function.__code__, "evaluator"),))
        assert variable.is_read_before_loading([]) is expected
