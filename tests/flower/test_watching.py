"""The parts that look at what a Flower app does: its replies, its rounds, its waits and its model."""

import io
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of
from safetensors.numpy import load_file

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # before Flower is imported

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from covey.core.errors import CoveyError
from covey.federated.transforms.validation import Refused
from covey.flower.grid import become
from covey.flower.messages import arrays
from covey.flower.messages.numbering import RoundNumbering
from covey.flower.messages.screening import screen
from covey.flower.watching import waiting
from covey.flower.watching.model import GlobalModel
from covey.flower.watching.undefined import WeightedMetrics, fill_in


def encoded(array):
    np.save(saved := io.BytesIO(), array)
    return saved.getvalue()


@given(arrays_of.arrays(arrays_of.floating_dtypes() | arrays_of.complex_number_dtypes(), arrays_of.array_shapes()))
def test_an_array_is_refused_if_and_only_if_it_is_not_finite(array):
    reply = RecordDict({"arrays": ArrayRecord([np.ones(2), array.T])})
    with nullcontext() if np.isfinite(array).all() else pytest.raises(Refused, match="in the array '1'"):
        screen(reply, "train", [])


def test_infinity_may_come_back_only_where_it_was_sent():
    mask = [encoded(np.array([0, -np.inf]))]
    screen(RecordDict({"arrays": ArrayRecord([np.array([5, -np.inf])])}), "train", mask)
    with pytest.raises(Refused, match="infinity"):
        screen(RecordDict({"arrays": ArrayRecord([np.array([-np.inf, -np.inf])])}), "train", mask)


@pytest.mark.parametrize(
    ("kind", "metrics", "is_refused"),
    [
        ("train", {"num-examples": np.nan}, True),
        ("train", {"num-examples": -1}, True),
        ("train", {"fairness": np.inf}, True),
        ("train", {"val_loss": np.nan, "num-examples": 0}, False),
        ("evaluate", {"eval_loss": np.nan}, True),
        ("evaluate", {"auc": np.nan, "loss": 1.0}, False),
        ("query.sums", {"sums": [1.0, np.nan]}, True),
        ("query", {"least": np.inf}, False),
    ],
)
def test_a_metric_is_refused_where_it_is_a_weight_or_the_result(kind, metrics, is_refused):
    model = {"arrays": ArrayRecord([np.ones(1)])} if kind == "train" else {}
    with pytest.raises(Refused, match=next(iter(metrics))) if is_refused else nullcontext():
        screen(RecordDict({"metrics": MetricRecord(metrics), **model}), kind, [], {"fairness"})


@given(st.lists(st.tuples(st.floats(0, 1) | st.just(np.nan), st.integers(1, 99)), min_size=1, max_size=6))
def test_filling_in_a_metric_gives_the_mean_of_those_who_have_it(sites):
    reports = [WeightedMetrics(MetricRecord({"auc": x, "by_class": [0.5, x]}), weight) for x, weight in sites]
    fill_in(reports)
    known = [(x, weight) for x, weight in sites if x == x]
    expected = sum(x * weight for x, weight in known) / sum(weight for _, weight in known) if known else np.nan
    rows = [[report.metrics["auc"], *report.metrics["by_class"]] for report in reports]
    means = np.average(rows, axis=0, weights=[weight for _, weight in sites])
    np.testing.assert_allclose(means, [expected, 0.5, expected], atol=1e-12)


@given(st.integers(0, 151), st.binary(max_size=4), st.integers(0, 4))
def test_any_bytes_are_an_array_or_are_passed_over(at, new, dropped):
    data = encoded(np.arange(3.0))
    data = data[:at] + new + data[at + dropped :]
    found = arrays.view(data)
    assert found is None or found.tobytes() == np.load(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize(
    ("sends", "expected"),
    [
        ("train:ab evaluate:ab train:cd evaluate:ab", "1 1 2 2"),
        ("train:a train:b train:a train:b", "1 1 2 2"),
        ("train:a train:b:+ train:c:+", "1 2 3"),
        ("train:ab:0 train:ab:1 train:ab:0", "0 1 2.0"),
        ("get_parameters:a train:ab:1", "0 1"),
        ("query:ab train:ab:1 evaluate:ab train:ab:2 evaluate:ab evaluate:ab", "0 1 1 2 2 None"),
    ],
)
def test_rounds_are_read_or_counted(sends, expected):
    """A send is a type, its nodes, and a round or else + for a changed model. "2.0" is round 0 of loop 2."""
    become(1, 1)
    numbering, rounds = RoundNumbering(), []
    for at, send in enumerate(sends.split()):
        kind, nodes, mark, *_ = *send.split(":"), ""
        content = RecordDict({"arrays": ArrayRecord([np.full(1, at if mark == "+" else 0)])})
        messages = [Message(content, ord(node), kind, group_id=mark.strip("+")) for node in nodes]
        (round,) = set(numbering.place(messages, is_idle=True))
        rounds.append(round)
    assert [f"{one.loop}.{one.number}".removeprefix("1.") for one in rounds] == expected.split()


class Waits:
    """Two nodes, and a clock that only `sleep` moves."""

    def __init__(self):
        self.now, self.watch = 0.0, waiting.WaitWatch(2)

    def get_node_ids(self):
        if error := self.watch.asked(sys._getframe()):
            raise error
        return [2, 3]

    def sleep(self, seconds):
        self.now += seconds

    def monotonic(self):
        return self.now


def in_the_condition(grid):
    config = {"least": 3}
    while len(grid.get_node_ids()) < config["least"]:
        grid.sleep(1)


def through_a_helper_with_a_count_for_the_log(grid):
    def connected():
        return len(grid.get_node_ids())

    tries = 0
    while True:
        if connected() >= 3:
            break
        tries += 1
        grid.sleep(0.01)


def until_a_deadline(grid, seconds=60):
    while len(grid.get_node_ids()) < 3 and grid.monotonic() < seconds:
        grid.sleep(1)


def so_many_times(grid):
    for _ in range(60):
        grid.get_node_ids()
        grid.sleep(1)


def counting_down(grid):
    state = SimpleNamespace(left=60)
    while len(grid.get_node_ids()) < 3:
        state.left -= 1
        if not state.left:
            return
        grid.sleep(1)


def until_a_flag(grid):
    done = False
    while not done:
        done = len(grid.get_node_ids()) >= 3 or grid.monotonic() > 60
        grid.sleep(1)


def for_a_day(grid):
    until_a_deadline(grid, 86_400)


@pytest.fixture
def grid(monkeypatch):
    monkeypatch.setattr(waiting, "time", waits := Waits())
    return waits


@pytest.mark.parametrize(
    ("wait", "seconds"), [(in_the_condition, 4), (through_a_helper_with_a_count_for_the_log, 4), (for_a_day, 602)]
)
def test_a_wait_for_nodes_that_cannot_come_is_ended(grid, wait, seconds):
    with pytest.raises(CoveyError, match=r"test_watching\.py, line \d+.* the run has 2 clients"):
        wait(grid)
    assert grid.now <= seconds


@pytest.mark.parametrize("wait", [until_a_deadline, so_many_times, counting_down, until_a_flag])
def test_a_wait_that_gives_up_by_itself_is_left_to(grid, wait):
    wait(grid)
    assert grid.now >= 59


@pytest.fixture
def kept(tmp_path):
    model = GlobalModel(tmp_path)
    model.trained()
    return model


def test_a_model_file_of_the_apps_own_is_left_alone(tmp_path, kept):
    kept.aggregated({"w": encoded(np.ones(2))})
    (tmp_path / "model.safetensors").write_text("the app's")
    kept.aggregated({"w": encoded(np.arange(6).reshape(2, 3).T), "trees": b"{}"})
    kept.write()
    ours = load_file(tmp_path / "global_model.safetensors")
    assert (ours["w"].tolist(), ours["trees"].tobytes()) == ([[0, 3], [1, 4], [2, 5]], b"{}")
    assert (tmp_path / "model.safetensors").read_text() == "the app's"


def test_a_model_that_the_server_has_spoilt_replaces_no_good_one_and_is_no_success(tmp_path, kept):
    for value in (1, np.nan):
        kept.aggregated({"w": encoded(np.full(1, value))})
        kept.write()
    with pytest.raises(CoveyError, match="global model has NaN"):
        kept.conclude()
    assert load_file(tmp_path / "model.safetensors")["w"] == 1
