"""A strategy's hooks can drop neither its parent's algorithm nor the protection that `fit` was given."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest

from covey import federated as fed
from covey.core.errors import CoveyError, UsageError
from covey.federated import App, Result, Strategy, Transform

LOCAL = fed.LocalDP(clip=0.01, noise_multiplier=1e-3)


@dataclass(frozen=True)
class Shrink(Transform):
    factor: float = 1

    def perform(self, inner, client, context):
        result = context.checked(inner())
        update = self.factor * fed.get_update(context.model, result.value)
        return replace(result, value=fed.apply_update(context.model, update, result.value))


class Push(Transform):
    def perform(self, inner, client, context):
        client.correction = lambda gradients, weights: gradients.update(w=gradients["w"] - 1)
        return inner()


app = App()
app.transform(Shrink)
app.transform(Push)


@app.task
def descend(client, model, lr=0.1, push=0):
    for _ in range(3):
        gradients = client.correct({"w": model["w"] - 3 - client.index**2 - push}, model)
        model["w"] = (model["w"] - lr * gradients["w"]).astype(model["w"].dtype)
    return Result(model, 1, {"loss": 1.0})


@app.task
def never(client, model):
    pytest.exit("a task was sent")


def fit(strategy, task=descend, model=None, out=None, **options):
    model = model or {"w": np.ones(1)}
    app.server(lambda run: strategy.fit(run, task, model, **{"rounds": 2} | options))
    return app.run(clients=3, workers=0, out=out).model["w"].tolist()


def using(parent, *transforms, **options):
    class Child(type(parent)):
        def train(self, round, state):
            round.use(*transforms, **options)
            return super().train(round, state)

    return Child(**vars(parent))


def training(hook):
    return type("Own", (Strategy,), {"train": lambda self, round, state: hook(round, state)})()


@pytest.mark.parametrize("protection", [{"secure": True}, {"privacy": LOCAL}], ids=["secure", "privacy"])
@pytest.mark.parametrize("hook", ["initial_state", "train"])
def test_no_exchange_from_a_hook_goes_unprotected(hook, protection):
    def main(run):
        bare = type("Bare", (Strategy,), {hook: lambda *_: run.gather(never.bind(0))})
        bare().fit(run, never, {"w": np.ones(1)}, rounds=1, **protection)

    app.server(main)
    with pytest.raises(UsageError, match=rf"calls never\(\) without the {next(iter(protection))}= that fit"):
        app.run(clients=3, workers=0)


def test_nor_does_a_stream_or_an_evaluation():
    class Scores(Strategy):
        def train(self, round, state):
            return {}

        def evaluate(self, round):
            round.run.stream(never.bind(0), concurrency=1)

    with pytest.raises(UsageError, match="without the secure="):
        fit(Scores(), evaluate=never, secure=True)


def test_another_task_may_be_called_with_the_rounds_protection():
    def hook(round, state):
        state.model = round.run.gather(descend.bind(round.model), like=round.model, **round.protection).value
        return {}

    assert fit(training(hook), privacy=LOCAL) == pytest.approx([1.02], abs=1e-3)


def test_a_hook_adds_to_the_arguments_of_fit():
    both = fit(fed.FedAvg(), args={"lr": 0.2, "push": 1})
    assert fit(using(fed.FedAvg(), args={"lr": 0.2}), args={"lr": 0.5, "push": 1}) == both
    with pytest.raises(UsageError, match="no option 'lr'; give the task's in args="):
        fit(using(fed.FedAvg(), lr=0.2), never)


PARENTS = [fed.FedProx(1), fed.FedMedian(), fed.FedAdam(), fed.FaultTolerantFedAvg(), fed.QFedAvg(client_lr=0.1)]


@pytest.mark.parametrize("parent", [*PARENTS, fed.FedBuff(concurrency=3)], ids=repr)
def test_a_subclass_keeps_its_parents_algorithm_and_its_own_transform(parent):
    assert fit(using(parent, Shrink())) == pytest.approx(fit(parent), abs=1e-12)
    assert fit(using(parent, Shrink(0))) == pytest.approx([1])


@pytest.mark.parametrize("parent", PARENTS[:2], ids=repr)
def test_a_transform_or_an_aggregate_outlasts_a_train_that_never_calls_its_parents(parent):
    child = type("Child", (type(parent),), {"train": Strategy.train})
    assert fit(child(**vars(parent))) == fit(parent) != fit(fed.FedAvg())


def test_the_corrections_of_a_parent_and_of_each_transform_add_up():
    assert fit(using(fed.FedProx(1), Push(), Push())) == pytest.approx(fit(fed.FedProx(1), args={"push": 2}))


@pytest.mark.parametrize(
    ("strategy", "options", "words"),
    [
        (using(fed.Scaffold(), Shrink()), {}, "Scaffold cannot go with Shrink"),
        (using(fed.FedMedian(), aggregate=fed.Mean()), {}, "cannot go with aggregate=: it has an aggregate of its own"),
        (using(fed.FedAvg(), aggregate=fed.Mean()), {"aggregate": fed.Median()}, "may not replace the aggregate="),
        (using(fed.FedAvg(), fed.TopK()), {}, "TopK is a Compression; give it as compress="),
        (using(fed.FedAvg(), discount=1), {}, "needs concurrency= too"),
        (type("Lax", (fed.Scaffold,), {"incompatible": {}})(), {"privacy": LOCAL}, "Lax cannot go with privacy="),
        (type("Old", (Strategy,), {"aggregate_fit": len})(), {}, r"Old.aggregate_fit\(\) is no hook.*Override train"),
        (type("Old", (fed.FedProx,), {"gather": len})(), {}, r"Old.gather\(\) is no hook.*round.use"),
    ],
)
def test_what_would_be_dropped_is_refused_before_any_task(strategy, options, words):
    with pytest.raises(UsageError, match=words):
        fit(strategy, never, **options)


def test_a_train_that_does_not_set_the_model_is_refused():
    def in_place(round, state):
        state.model["w"][...] = round.gather().value["w"]
        return {}

    with pytest.raises(UsageError, match=r"not the model\. The new model goes in state\.model"):
        fit(training(lambda round, state: round.gather().value))
    with pytest.raises(UsageError, match=r"has never set state\.model"):
        fit(training(lambda round, state: round.gather().metrics))
    assert fit(training(in_place)) == fit(fed.FedAvg())


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_model_that_is_not_finite_never_commits(dtype, tmp_path):
    def hook(round, state):
        state.model["w"][0] = np.nan if round.number == 2 else 2
        return {"done": 1}

    with pytest.raises(CoveyError, match=r"Own.train\(\) has left NaN or infinity in 'w'"):
        fit(training(hook), model={"w": np.ones(1, dtype)}, out=tmp_path / "run")
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_infinity_that_the_first_model_had_may_stay(dtype):
    def hook(round, state):
        state.model = {"w": state.model["w"] + 1}
        return {}

    assert fit(training(hook), model={"w": np.array([0, -np.inf], dtype)}) == [2, -np.inf]


@pytest.mark.parametrize(
    ("parent", "options"),
    [
        (fed.FedAvg(), {"privacy": LOCAL}),
        (fed.FedAvg(), {"privacy": fed.CentralDP(clip=0.01, noise_multiplier=1e-3)}),
        (fed.QFedAvg(client_lr=0.1), {}),
    ],
)
def test_a_transform_may_return_a_16_bit_model_in_float32(parent, options):
    model = {"w": np.ones(1, ml_dtypes.bfloat16)}
    assert fit(using(parent, Shrink()), model=model, **options) == fit(parent, model=model, **options)
