import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import safetensors.numpy

from covey.core.errors import UsageError
from covey.federated import App, Result, get_weights, set_weights
from tests.federated.apps import run_server
from tests.frameworks import tensorflow_or_jax

services = pytest.mark.services


def assert_same(first, second):
    assert list(first) == list(second)
    for name, array in first.items():
        assert (array.dtype, array.shape) == (second[name].dtype, second[name].shape), name
        assert np.array_equal(array, second[name]), name


def moved(arrays):
    return {name: np.asarray(array + 1).astype(array.dtype) for name, array in arrays.items()}


def assert_round_trip(model, **which):
    """What goes in comes out, and neither side holds the other's memory."""
    before = get_weights(model, **which)
    given, expected = moved(before), moved(before)
    model = set_weights(model, given)
    assert_same(moved(before), expected)
    for array in (*given.values(), *get_weights(model).values()):
        array[...] = 0
    assert_same(get_weights(model, **which), expected)
    return model


def saved(arrays, folder):
    """The file that a run leaves, after the arrays have been to the clients and back."""
    app = App()

    @app.task
    def echo(client, model):
        return Result(model)

    @app.server
    def main(run):
        return run.gather(echo.bind(arrays)).value

    app.run(clients=2, workers=0, out=folder / "run")
    return str(folder / "run/model.safetensors")


def test_no_framework_is_imported():
    code = """if True:
        import sys
        from covey.federated import get_weights, set_weights
        for call in (lambda: get_weights({"w": 1}), lambda: set_weights(object(), {})):
            try:
                call()
            except ValueError as error:
                print(error)
        print(sorted(sys.modules.keys() & {"torch", "tensorflow", "keras", "jax", "sklearn", "fastai", "opacus"}))
    """
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.splitlines()
    assert [line.partition(";")[0] for line in lines] == [
        "cannot find the weights of a dict",
        "cannot find the weights of a object",
        "[]",
    ]


# scikit-learn


@pytest.fixture(scope="module")
def iris():
    from sklearn.datasets import load_iris

    x, y = load_iris(return_X_y=True)
    return (x - x.mean(axis=0)) / x.std(axis=0), y


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "name", ["LogisticRegression", "SGDClassifier", "Perceptron", "LinearSVC", "Ridge", "SGDRegressor"]
)
def test_a_linear_model_that_was_never_fitted_predicts_with_anothers_weights(iris, name, classes):
    from sklearn import linear_model, svm

    kind = getattr(linear_model, name, None) or getattr(svm, name)
    x, y = iris
    fitted = kind().fit(x, y % classes)
    assert np.array_equal(set_weights(kind(), get_weights(fitted)).predict(x), fitted.predict(x))
    assert_round_trip(fitted)


def test_a_linear_model_trains_on_from_its_weights_and_keeps_its_labels(iris, tmp_path):
    from sklearn.linear_model import SGDClassifier

    x, labels = iris[0], np.array(["a", "b", "c"])[iris[1]]
    fitted = SGDClassifier(random_state=0).fit(x, labels)
    fresh = SGDClassifier(learning_rate="constant", eta0=1e-9)
    fresh.classes_ = fitted.classes_
    set_weights(fresh, safetensors.numpy.load_file(saved(get_weights(fitted), tmp_path)))
    fresh.partial_fit(x[:5], labels[:5])
    assert np.array_equal(fresh.predict(x), fitted.predict(x))


def test_an_mlp_takes_anothers_weights(iris):
    from sklearn.neural_network import MLPClassifier

    x, y = iris
    first, second = (MLPClassifier((5,), random_state=seed).partial_fit(x, y, classes=[0, 1, 2]) for seed in (0, 1))
    assert list(get_weights(first)) == ["coefs_.0", "coefs_.1", "intercepts_.0", "intercepts_.1"]
    assert np.array_equal(set_weights(second, get_weights(first)).predict_proba(x), first.predict_proba(x))
    assert_round_trip(first)


def test_estimators_without_weights_are_refused_with_a_remedy(iris):
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import RANSACRegressor, Ridge, SGDClassifier
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline

    for model, message in [
        (RandomForestClassifier(2).fit(*iris), "can be averaged.*--template xgboost"),
        (RANSACRegressor().fit(*iris), "can be averaged"),
        (make_pipeline(Ridge()), "its last step"),
        (SGDClassifier(average=True), "average=False"),
        (Ridge(), "fit it first"),
        (MLPClassifier(), "call partial_fit"),
    ]:
        with pytest.raises(UsageError, match=message):
            get_weights(model)


@pytest.mark.parametrize(
    ("arrays", "fitted_says", "fresh_says"),
    [
        ({"coef_": np.ones((3, 4))}, "missing: 'intercept_'", "takes 'coef_' and 'intercept_'"),
        ({"coef_": np.ones((3, 4)), "intercept_": np.ones(3), "w": 1}, "unexpected: 'w'", "was given: .*'w'"),
        ({"coef_": np.ones((3, 4)), "intercept_": np.ones(2)}, r"'intercept_' is \(2,\) and should be \(3,\)", "takes"),
        ({"coef_": np.ones((3, 4)), "intercept_": np.array(["a"] * 3)}, "are not: 'intercept_'", "are not"),
        ([np.ones((3, 4)), np.ones(3)], "not a list", "not a list"),
    ],
)
def test_arrays_that_do_not_fit_are_named_and_change_nothing(iris, arrays, fitted_says, fresh_says):
    from sklearn.linear_model import LogisticRegression

    fitted, fresh = LogisticRegression().fit(*iris), LogisticRegression()
    before = get_weights(fitted)
    for model, message in ((fitted, fitted_says), (fresh, fresh_says)):
        with pytest.raises(UsageError, match=message):
            set_weights(model, arrays)
    assert_same(get_weights(fitted), before)
    assert vars(fresh) == vars(LogisticRegression())


# PyTorch


def tied_net():
    from torch import nn

    net = nn.ModuleDict({"module": nn.Embedding(5, 3), "norm": nn.BatchNorm1d(3), "head": nn.Linear(3, 5)})
    net.head.weight = net.module.weight
    return net


@services
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_keeps_buffers_ties_and_dtypes_and_loads_the_saved_model(dtype, tmp_path):
    import safetensors.torch
    import torch

    net, other = (tied_net().to(getattr(torch, dtype)) for _ in range(2))
    assert assert_round_trip(net) is net
    assert net.head.weight is net.module.weight
    arrays = get_weights(net)
    assert set(arrays) == set(net.state_dict()) - {"head.weight"}
    assert (arrays["module.weight"].dtype.name, arrays["norm.num_batches_tracked"].dtype.name) == (dtype, "int64")
    assert list(get_weights(net, trainable=True)) == list(dict(net.named_parameters()))

    file = saved(arrays, tmp_path)
    safetensors.torch.load_model(other, file)
    assert_same(get_weights(other), arrays)
    widened = set_weights(tied_net().double(), safetensors.torch.load_file(file))
    assert torch.equal(widened.head.weight, net.head.weight.double())


@services
def test_torch_takes_all_weights_or_the_trainable_ones_and_no_mixture():
    import torch

    net = tied_net()
    net.head.bias.requires_grad_(False)
    before, trainable = get_weights(net), moved(get_weights(net, trainable=True))
    for arrays, message in [
        (trainable | {"head.bias": np.ones(5)}, "missing: 'norm.running_mean'"),
        ({"module.weight": np.ones((5, 3))}, r"\(missing: 'norm.weight', 'norm.bias'\)"),
        (trainable | {"norm.bias": np.ones(1)}, "misshapen: 'norm.bias'"),
    ]:
        with pytest.raises(UsageError, match=message):
            set_weights(net, arrays)
        assert_same(get_weights(net), before)
    trainable["norm.bias"] = np.broadcast_to(np.float32(2), 3)  # read-only, as a mapped file's arrays are
    assert_same(get_weights(set_weights(net, trainable)), before | trainable)
    with pytest.raises(UsageError, match="frozen"):
        get_weights(net.requires_grad_(False), trainable=True)
    for unready, message in [(torch.nn.LazyLinear(2), "one batch"), (tied_net().to("meta"), "meta device")]:
        with pytest.raises(UsageError, match=message):
            get_weights(unready)


@services
def test_torchs_wrappers_leave_no_mark_on_the_names(tmp_path):
    import torch
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner
    from lightning import Fabric, LightningModule
    from opacus import GradSampleModule
    from torch import distributed, nn

    def bare():
        return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))

    def compiled(module):
        return torch.compile(module, backend="eager")

    lit = LightningModule()
    for name, layer in bare().named_children():
        lit.add_module(name, layer)
    distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for wrapped in (
            lit,
            Fabric(accelerator="cpu").setup(bare()),
            Learner(DataLoaders(), bare(), loss_func=nn.MSELoss()),
            GradSampleModule(bare()),
            nn.DataParallel(bare()),
            compiled(nn.parallel.DistributedDataParallel(bare())),
            nn.Sequential(compiled(nn.Linear(2, 3)), nn.DataParallel(nn.Linear(3, 1))),
        ):
            assert list(get_weights(wrapped)) == list(bare().state_dict())
            assert assert_round_trip(wrapped) is wrapped
    finally:
        distributed.destroy_process_group()


@services
def test_of_a_lora_model_only_the_adapter_is_trainable():
    from peft import LoraConfig, get_peft_model
    from torch import nn

    net = get_peft_model(nn.Sequential(nn.Linear(8, 8)), LoraConfig(r=2, target_modules=["0"]))
    base = {name: array for name, array in get_weights(net).items() if "lora" not in name}
    assert [array.shape for array in get_weights(net, trainable=True).values()] == [(2, 8), (8, 2)]
    after = get_weights(assert_round_trip(net, trainable=True))
    assert_same({name: after[name] for name in base}, base)


# Keras and TensorFlow


def keras_net():
    import keras

    class Scale(keras.Layer):
        def build(self, shape):
            self.factors = [self.add_weight(shape=(), initializer="ones") for _ in range(2)]

        def call(self, x):
            return x * self.factors[0] * self.factors[1]

    shared, inputs = keras.layers.Dense(3), keras.Input((3,))
    block = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), Scale()])
    return keras.Model(inputs, keras.layers.Dense(1, use_bias=False)(block(shared(shared(inputs)))))


@services
@tensorflow_or_jax
def test_keras_names_depend_on_the_architecture_alone(tmp_path):
    import keras
    import safetensors.tensorflow

    first, second, x = keras_net(), keras_net(), np.arange(12.0).reshape(4, 3)
    first.compile("adam", "mse", metrics=["mae"])
    first.fit(x, np.ones(4), verbose=0)
    assert list(get_weights(first)) == [
        *("dense.kernel", "dense.bias"),
        *(f"sequential.batch_normalization.{name}" for name in ("gamma", "beta", "moving_mean", "moving_variance")),
        *("sequential.scale.variable", "sequential.scale.variable_1", "dense_1.kernel"),
    ]
    set_weights(second, safetensors.tensorflow.load_file(saved(get_weights(first), tmp_path)))
    assert np.array_equal(second(x), first(x))

    assert_round_trip(second).layers[1].trainable = False
    trainable = get_weights(assert_round_trip(second, trainable=True), trainable=True)
    assert list(trainable) == [name for name in get_weights(first) if "dense." not in name and "moving" not in name]
    assert_same(trainable, dict(zip(trainable, map(np.asarray, second.trainable_weights), strict=True)))
    assert_round_trip(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, dtype="bfloat16")]))
    with pytest.raises(UsageError, match="build it first"):
        get_weights(keras.Sequential([keras.layers.Dense(1)]))


@services
@tensorflow_or_jax
def test_a_tf_module_is_named_by_its_attributes():
    import keras
    import tensorflow as tf

    def build():
        net, inner = tf.Module(), tf.Module()
        inner.moving_mean, inner.parent = tf.Variable([0.5], trainable=False), net
        net.blocks = [inner, {"w": tf.Variable(tf.ones((2, 2), tf.bfloat16))}]
        net.tied, net.noise, net.score = net.blocks[1]["w"], tf.random.Generator.from_seed(0), keras.metrics.Mean()
        net.head = keras.layers.Dense(1, use_bias=False)
        net.head.build((None, 2))
        return net

    arrays = get_weights(assert_round_trip(build()))
    assert list(arrays) == ["blocks.0.moving_mean", "blocks.1.w", "head.kernel"]
    assert_same(get_weights(set_weights(build(), arrays)), arrays)
    assert list(get_weights(build(), trainable=True)) == ["blocks.1.w", "head.kernel"]


# JAX


@services
@tensorflow_or_jax
def test_a_pytree_comes_back_new_with_its_structure(tmp_path):
    import jax
    import safetensors.flax
    from jax import numpy as jnp

    layer = namedtuple("Layer", "w b")(jnp.ones((2, 3), jnp.bfloat16), np.zeros(3))
    tree = {"params": [layer, None], "batch_stats": {"mean": jnp.zeros(3)}, "key": jax.random.key(0), "act": jnp.tanh}
    before, new = get_weights(tree), assert_round_trip(tree)
    assert list(before) == ["batch_stats.mean", "params.0.w", "params.0.b"]
    assert list(get_weights(tree, trainable=True)) == ["params.0.w", "params.0.b"]
    assert_same(get_weights(tree), before)
    assert jax.tree.structure(new) == jax.tree.structure(tree)
    assert list(map(type, jax.tree.leaves(new))) == list(map(type, jax.tree.leaves(tree)))

    loaded = safetensors.flax.load_file(saved(get_weights(new), tmp_path))
    assert_same(get_weights(set_weights(tree, loaded)), get_weights(new))
    with pytest.raises(UsageError, match=r"both be named 'a\.b'"):
        get_weights({"a.b": jnp.ones(1), "a": {"b": jnp.ones(1)}})


@pytest.mark.services
def test_torchscript_works_and_what_cannot_be_averaged_is_refused():
    import torch
    from sklearn.linear_model import RANSACRegressor, SGDClassifier, SGDRegressor

    net = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert list(get_weights(torch.jit.script(net))) == ["0.weight", "0.bias"]
    with pytest.raises(UsageError, match="quantised"):
        get_weights(torch.ao.quantization.quantize_dynamic(net))
    net.register_buffer("graph", torch.eye(2).to_sparse())
    with pytest.raises(UsageError, match="'graph' is sparse"):
        get_weights(net)
    with pytest.raises(UsageError, match="densify"):
        get_weights(SGDClassifier().fit([[0], [1]], [0, 1]).sparsify())
    line = {"coef_": np.ones(1), "intercept_": np.array(2.0)}
    with pytest.raises(UsageError, match="no weights that can be averaged"):
        set_weights(RANSACRegressor(), line)
    assert set_weights(SGDRegressor(), line).partial_fit([[1]], [3]).predict([[1]]) == pytest.approx([3], abs=0.01)


@pytest.mark.services
def test_a_server_function_may_return_the_network_itself():
    import torch

    net = torch.nn.Linear(2, 1)
    saved = run_server(lambda run: net).model
    assert {name: array.tolist() for name, array in saved.items()} == {
        name: weight.tolist() for name, weight in net.named_parameters()
    }
