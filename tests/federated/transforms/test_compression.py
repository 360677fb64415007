from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import federated as fed
from covey.core.values import codec
from covey.federated import Quantize, Result, TopK
from covey.federated.transforms import compression
from tests.federated.apps import gather_once, run_server
from tests.federated.strategies.test_strategies import fit


def change(seed, size, scale=1.0):
    return np.random.default_rng(seed).normal(0, scale, size)


@settings(max_examples=30)
@given(st.integers(0, 700), st.floats(1e-6, 1e6))
def test_quantizing_is_off_by_less_than_a_step_of_the_update(size, scale):
    def train(client, model):
        return Result({"w": model["w"] + change(0, size, scale), "n": model["n"] + 3, "frozen": model["frozen"]})

    model = {"w": np.full(size, 100.0), "n": np.array(2**60), "frozen": np.full(2, 0.3, ml_dtypes.bfloat16)}
    found = gather_once(train, model, count=1, like=model, compress=Quantize(), aggregate=lambda got: got[0]).value
    update = change(0, size, scale)
    assert np.all(np.abs(found.value["w"] - 100 - update) <= np.abs(update).max(initial=0) / 126)
    assert found.value["n"] == 2**60 + 3
    assert found.value["frozen"].tobytes() == model["frozen"].tobytes()


def test_the_errors_of_quantizing_cancel():
    def train(client):
        return Result(np.array([1, 0.3 / 127, -0.3 / 127]))

    mean = gather_once(train, count=2000, like=np.zeros(3), compress=Quantize()).value
    np.testing.assert_allclose(mean * 127, [127, 0.3, -0.3], atol=0.04)


@settings(max_examples=20)
@given(st.integers(1, 300), st.floats(0.01, 1))
def test_top_k_sends_the_largest_and_owes_the_rest(size, fraction):
    def train(client, model):
        assert client.state == {}
        return Result({"w": model["w"] + change(client.round, size)})

    def server(run, train):
        return fed.FedAvg().fit(run, train, {"w": np.ones(size)}, rounds=4, compress=TopK(fraction))

    x, owed = np.ones(size), np.zeros(size)
    for round in range(1, 5):
        owed += change(round, size)
        largest = np.argsort(-np.abs(owed))[: int(np.ceil(fraction * size))]
        x[largest] += owed[largest]
        owed[largest] = 0
    np.testing.assert_allclose(run_server(server, train, clients=1).model["w"], x, atol=1e-5)


def test_gradients_are_compressed_as_they_are_when_not_relative():
    def gradient(client, model):
        return Result({"w": np.array([0, 5.0, 1, 0])})

    model = {"w": np.full(4, 9.0)}
    assert gather_once(gradient, model, like=model, compress=TopK(0.25), relative=False).value["w"].tolist() == [
        0,
        5,
        0,
        0,
    ]


@pytest.mark.parametrize(("compress", "share"), [(Quantize(), 0.26), (TopK(0.01), 0.021)])
def test_what_travels_is_smaller(compress, share, monkeypatch):
    sizes, receive = [], compression.Compression.receive

    def measure(self, result, basis):
        sizes.append(sum(map(len, codec.encode(result.value))))
        return receive(self, result, basis)

    monkeypatch.setattr(compression.Compression, "receive", measure)
    model = {"w": np.zeros(100_000, np.float32)}
    gather_once(lambda client, model: Result({"w": model["w"] + 1}), model, count=1, like=model, compress=compress)
    assert sizes[0] < share * model["w"].nbytes


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda packed: packed | {"places": packed["places"] + 200}, "a place beyond the model"),
        (lambda packed: packed | {"values": packed["values"] * np.nan}, "sent NaN"),
        (lambda packed: {"places": packed["places"]}, "did not send 'packed'['values']"),
    ],
)
def test_a_malformed_compressed_update_is_refused_by_name(spoil, words, monkeypatch):
    perform = compression.Compression.perform

    def spoiling(self, inner, client, basis):
        result = perform(self, inner, client, basis)
        return (
            result if client.index else replace(result, value=result.value | {"packed": spoil(result.value["packed"])})
        )

    monkeypatch.setattr(compression.Compression, "perform", spoiling)
    gathered = gather_once(lambda client: Result(np.ones(4)), like=np.ones(4), compress=TopK(1))
    assert words in gathered.failures[0]
    assert (gathered.clients, gathered.value.tolist()) == ([1, 2, 3], [1] * 4)


@pytest.mark.parametrize("compress", [Quantize(), TopK(0.5)], ids=repr)
@pytest.mark.parametrize("strategy", [fed.FedAvg(), fed.Scaffold(), fed.FedMedian(), fed.FedBuff()], ids=repr)
def test_strategies_end_near_where_they_do_uncompressed(strategy, compress):
    found, expected = (fit(strategy, rounds=60, compress=how).model["w"] for how in (compress, None))
    np.testing.assert_allclose(found, expected, atol=0.25)
