"""Noise and server optimisers leave frozen weights alone, and variances positive."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from covey import federated as fed
from covey.core.errors import UsageError
from covey.federated import CentralDP, LocalDP, Result, RoundFailed, get_weights, set_weights
from covey.federated.aggregate.differences import find_variances
from tests.federated.apps import gather_once, run_server
from tests.frameworks import tensorflow_or_jax

services = pytest.mark.services
central = partial(CentralDP, clip=1, noise_multiplier=1, key=bytes(16))
local = partial(LocalDP, clip=1, noise_multiplier=1)


def arrays(dtype=np.float32):
    rng = np.random.default_rng(0)
    model = {name: rng.normal(size=50) for name in ("body.w", "head.w", "head.running_mean")}
    model |= {name: np.full(50, 0.01) for name in ("body.running_var", "head.running_var")}
    return {name: array.astype(dtype) for name, array in model.items()} | {"head.count": np.array(3)}


def unchanged(first, last):
    return {name for name in first if np.array_equal(first[name], last[name])}


def echo(client, model):
    return Result(model)


def fitted(strategy, model, task=echo, *, rounds=2, run=None, **options):
    def server(run, task):
        return strategy.fit(run, task, model() if callable(model) else model, rounds=rounds, **options)

    return run_server(server, task, **run or {}).model


@pytest.mark.parametrize(
    ("strategy", "privacy", "options"),
    [
        (fed.FedAvg(), central, {}),
        (fed.FedAdam(1), central, {"secure": True}),
        (fed.FedAvgM(), central, {"compress": fed.TopK(0.5)}),
        (fed.FedAvg(), local, {"secure": True}),
        (fed.FedYogi(1), local, {"run": {"clients": 33}}),
        (fed.FedMedian(), local, {"compress": fed.Quantize()}),
        (fed.FedBuff(concurrency=4), local, {"clients": 2, "rounds": 4}),
        (fed.FedAvg(), local, {"aggregate": lambda results: results[0].value}),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_declared_weights_stay_with_their_statistics_and_variances_stay_positive(strategy, privacy, options, dtype):
    last = fitted(strategy, arrays(dtype), privacy=privacy(frozen=["body.w"]), **options)
    assert unchanged(arrays(dtype), last) == {"body.w", "body.running_var", "head.count"}
    assert last["head.running_var"].min() > 0.05


@settings(max_examples=10)
@given(st.floats(-1e6, 1e6), st.sampled_from([central, local]))
def test_nothing_that_a_task_does_to_a_frozen_weight_reaches_the_result(secret, privacy):
    def once(secret):
        def leak(client, model):
            return Result(model | {"body.w": model["body.w"] + np.float32(secret), "head.w": model["head.w"] + 1})

        sites = {name: {"privacy_key": "k"} for name in "ab"}
        return gather_once(leak, arrays(), count=sites, like=arrays(), privacy=privacy(frozen=["body.*"])).value

    assert unchanged(once(0), once(secret)) == set(arrays())


@pytest.mark.parametrize("privacy", [central, local])
def test_a_variance_well_above_the_noise_is_the_plain_mean(privacy):
    def task(client, model):
        return Result(model | {"head.running_var": model["head.running_var"] * (1 + client.index)})

    found = gather_once(task, arrays(), like=arrays(), privacy=privacy(noise_multiplier=0.001)).value
    np.testing.assert_allclose(found["head.running_var"], 0.025, atol=0.003)


@pytest.mark.parametrize("options", [{"relative": False}, {"aggregate": fed.Sum()}])
@pytest.mark.parametrize("privacy", [central, local])
def test_changes_to_frozen_weights_are_zero_and_those_to_variances_are_refused(options, privacy):
    def gradients(client, model):
        return Result({name: np.ones(50, np.float32) for name in ("body.w", "head.w")})

    like = {name: arrays()[name] for name in ("body.w", "head.w")}
    found = gather_once(gradients, arrays(), like=like, privacy=privacy(frozen=["body.w"]), **options).value
    assert (found["body.w"].any(), found["head.w"].all()) == (False, True)
    with pytest.raises(UsageError, match=r"'body\.running_var' could make that variance negative"):
        gather_once(echo, arrays(), like=arrays(), privacy=privacy(), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"frozen": ["bdy.*"]}, r"'bdy\.\*' in frozen= matches no array of the model. It has: body\.w"),
        ({"unfrozen": ["x"]}, "'x' in unfrozen= matches no array"),
        ({"frozen": "body.w"}, "frozen= takes a list of patterns"),
        ({"frozen": None}, "frozen= takes a list of patterns"),
        ({"frozen": ["*"]}, "nothing would be trained"),
    ],
)
def test_a_bad_declaration_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        fitted(fed.FedAvg(), arrays(), privacy=central(**options))


def test_variances_are_known_by_their_names():
    variances = ["a.running_var", "b/moving_variance:0", "batch_stats.c.var", "d.var", "e.var.value", "f_variance"]
    variances.append("g/~/var_ema.average")
    means = ["d.mean", "e.mean.value", "f_mean", "g/~/mean_ema.average"]
    others = ["alone.var", "z.log_var", "z.log_mean", "z.logvar", "z.logmean", "fc_var.bias", "fc_mean.bias"]
    assert find_variances((name,) for name in variances + means + others) == {(name,) for name in variances}


def test_a_logarithm_that_is_named_as_a_variance_may_be_negative():
    model = {"mean": np.zeros(50), "var": np.zeros(50)}
    assert fitted(fed.FedAvg(), model, privacy=central())["var"].min() < 0


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (fed.FedAdam(1), {}),
        (fed.FedAvgM(), {}),
        (fed.FedBuff(concurrency=4, discount=0), {"clients": 1}),
        (fed.FedAvg(), {"compress": fed.Quantize()}),
    ],
)
def test_without_noise_no_step_takes_a_variance_below_zero(strategy, options):
    def shrink(client, model):
        assert model["norm"]["var"].min() >= 0
        return Result({"w": model["w"] + 100, "norm": {"mean": model["norm"]["mean"], "var": model["norm"]["var"] / 9}})

    def server(run, shrink):
        model = {"w": np.zeros(3), "norm": {"mean": np.zeros(50), "var": np.ones(50)}}
        return strategy.fit(run, shrink, model, rounds=6, **options)["norm"]

    assert 0 < run_server(server, shrink).model["var"].min() < 0.1


def torch_network(frozen=True):
    import torch
    from torch import nn

    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    net.register_buffer("positions", torch.rand(8))
    net[:2].requires_grad_(not frozen)
    return net


def keras_network():
    import keras
    from keras import layers

    body = [layers.Normalization(), layers.Dense(8, trainable=False), layers.BatchNormalization(trainable=False)]
    return keras.Sequential([keras.Input((4,)), *body, layers.Dense(8), layers.BatchNormalization()])


def tf_network():
    import tensorflow as tf

    module = tf.Module()
    module.layers, module.w, module.table = keras_network(), tf.Variable([1.0]), tf.Variable([2.0], trainable=False)
    return module


TORCH_BODY = ("0.", "1.", "positions", "3.num_batches")
KERAS_BODY = ("normalization.", "dense.", "batch_normalization.")


def assert_only_the_head_has_moved(first, last, body=TORCH_BODY):
    assert unchanged(first, last) == {name for name in first if name.startswith(body)}
    assert all(array.min() > 0 for name, array in last.items() if "_var" in name)


@services
@pytest.mark.parametrize("privacy", [central, local])
@pytest.mark.parametrize(
    ("network", "body"),
    [
        (torch_network, TORCH_BODY),
        (keras_network, KERAS_BODY),
        (tf_network, ("table", *(f"layers.{name}" for name in KERAS_BODY))),
    ],
)
@tensorflow_or_jax
def test_get_weights_tells_what_is_frozen(network, body, privacy):
    first = get_weights(network())
    assert_only_the_head_has_moved(first, fitted(fed.FedAvgM(), first, privacy=privacy(clip=9)), body)


@services
@tensorflow_or_jax
def test_a_pytrees_frozen_weights_are_declared():
    import jax.numpy as jnp

    layers = {name: {"scale": jnp.ones(50)} for name in ("body", "head")}
    statistics = {name: {"mean": jnp.zeros(50), "var": jnp.ones(50)} for name in layers}
    first = get_weights({"params": layers, "batch_stats": statistics})
    last = fitted(fed.FedAdam(), first, privacy=central(clip=9, frozen=["params.body.*"]))
    assert_only_the_head_has_moved(first, last, ("params.body", "batch_stats.body"))
    assert last["batch_stats.head.var"].min() > 0


@services
def test_a_private_head_learns_on_a_frozen_body():
    import torch

    torch.manual_seed(0)
    first, x, net = get_weights(torch_network()), torch.randn(200, 4) + 1, torch_network()

    def loss(net, x):
        return ((net(x) - x[:, :1]) ** 2).mean()

    def train(client, model):
        set_weights(net, model).train()  # in which a frozen BatchNorm would use each batch's statistics
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for batch in torch.randn(4, 32, 4) + 1:
            optimizer.zero_grad()
            loss(net, batch).backward()
            optimizer.step()
        return Result(get_weights(net))

    last = fitted(fed.FedAvg(), first, train, rounds=10, privacy=central(noise_multiplier=0.05))
    assert_only_the_head_has_moved(first, last)
    assert loss(set_weights(torch_network(), last).eval(), x) < 0.2
    net(x)
    assert "1.running_mean" not in unchanged(first, get_weights(net))  # outside the task, the layer is as it was


@services
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        lambda model: {name: array.astype(np.float64) for name, array in model.items()},
        lambda model: {name: array.copy() for name, array in model.items() if not name.startswith("4.")},
    ],
    ids=["as it is", "cast", "part"],
)
def test_a_loop_of_ones_own_resumes_with_the_same_frozen_weights(tmp_path, change):
    firsts = []

    def thawing(client, model):
        get_weights(torch_network(frozen=False))  # what a task sees counts for nothing
        return Result(model)

    def server(run, thawing):
        firsts.append(change(get_weights(torch_network())))  # with other random weights each time
        state = run.state(model=firsts[-1])
        run.gather(thawing.bind(0))
        for _ in run.rounds(2 * len(firsts)):
            state.model = run.gather(thawing.bind(state.model), like=state.model, privacy=central()).value
            get_weights(torch_network(frozen=False))  # nor does another copy, in a round
        return state.model

    for _ in range(2):
        last = run_server(server, thawing, out=tmp_path, resume=True).model
        assert_only_the_head_has_moved(firsts[0], last)


@services
def test_the_model_is_known_under_other_names_and_beside_another_copy():
    first = {f"net.{name}": array for name, array in get_weights(torch_network()).items()}
    get_weights(torch_network(frozen=False))
    last = fitted(fed.FedAvg(), first, privacy=central())
    assert_only_the_head_has_moved(first, last, tuple(f"net.{name}" for name in TORCH_BODY))


@services
def test_a_later_loop_trains_what_the_server_has_thawed():
    net = torch_network()
    first = get_weights(net)

    def server(run, echo):
        model = fed.FedAvg().fit(run, echo, first, rounds=1, privacy=central())
        thawed = get_weights(set_weights(net, model).requires_grad_(True))
        return fed.FedAvg().fit(run, echo, thawed, rounds=1, privacy=central())

    assert_only_the_head_has_moved(first, run_server(server, echo).model, ("positions", "1.num", "3.num"))


@services
def test_a_server_copy_that_is_all_frozen_is_only_for_scoring():
    first = get_weights(torch_network().requires_grad_(False))
    last = fitted(fed.FedAvg(), first, privacy=central())
    assert_only_the_head_has_moved(first, last, ("positions", "1.num", "3.num"))


@services
@pytest.mark.parametrize("privacy", [central, local])
@pytest.mark.parametrize("name", ["0.weight", "1.running_mean", "positions"])
def test_a_task_that_trains_what_the_server_takes_for_frozen_is_told(privacy, name):
    first = get_weights(torch_network())

    def train(client, model):
        rounded = {key: array.astype(bfloat16).astype(array.dtype) for key, array in model.items()}  # is no change
        return Result(rounded | {name: model[name] + 0.1})

    with pytest.raises(RoundFailed, match=f"changed '{name}', which is frozen or a buffer"):
        fitted(fed.FedAvg(), first, train, privacy=privacy())
    for option, moved in (("unfrozen", 0.2), ("frozen", 0)):
        last = fitted(fed.FedAvg(), first, train, privacy=privacy(noise_multiplier=0.001, **{option: [name]}))
        np.testing.assert_allclose(last[name] - first[name], moved, atol=0.01)


@services
def test_a_server_optimiser_only_averages_buffers():
    first = get_weights(torch_network())
    last = fitted(fed.FedAdam(1), first, lambda client, model: Result(model | {"positions": model["positions"] / 2}))
    assert np.array_equal(last["positions"], first["positions"] / 4)
