"""What holds for an app's own strategies, transforms and compressions. tests/docs runs the manual's FedNova."""

import random
from dataclasses import InitVar, dataclass, field, replace
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from covey import federated as fed
from covey.core.errors import CoveyError, UsageError
from covey.federated import App, Compression, Refused, Result, RoundFailed, Strategy, Transform
from covey.federated.journal.run_folder import ResumeRefused
from covey.federated.tasks import seeding
from tests.cluster import outputs
from tests.docs.pages import executed
from tests.federated import extended_app


def step(client, model):
    client.rng.random(client.config.get("rows", 0))
    return Result({"w": model["w"] + client.index + 1})


@dataclass(frozen=True)
class With(Strategy):
    transform: object

    def train(self, round, state):
        round.use(self.transform)
        return super().train(round, state)


def fit(strategy, *marked, task=step, clients=3, **options):
    app = App()
    task = app.task(task)
    for kind in marked:
        app.transform(kind)
    app.server(lambda run: strategy.fit(run, task, {"w": np.zeros(2)}, **{"rounds": 1} | options))
    return app.run(clients=clients, workers=0)


def never(client, model):
    pytest.exit("a task was sent")


@dataclass(frozen=True)
class Scale(Transform):
    factor: object = 2

    def perform(self, inner, client, context):
        result = context.checked(inner())
        return replace(result, value={"w": result.value["w"] * self.factor})


@dataclass(frozen=True)
class Whole(Compression):
    def pack(self, update, rng, memory):
        return {"values": update}

    def packed_like(self, size):
        return {"values": np.empty(size)}

    def unpack(self, packed, size):
        return packed["values"]


def test_nodes_workers_and_a_resumed_run_give_the_same_bytes(covey, cluster):
    cluster.start_server().start_nodes(2)
    command = ("run", extended_app.__file__, "--clients", 2)
    cluster(*command, "--out", "nodes")
    covey(*command, "--out", "workers", "--workers", 1)
    extended_app.app.run(clients=2, workers=0, out=covey.folder / "resumed", settings={"rounds": 3})
    outcome = extended_app.app.run(clients=2, workers=0, out=covey.folder / "resumed", resume=True)
    assert outputs(covey.folder / "nodes") == outputs(covey.folder / "workers") == outputs(covey.folder / "resumed")
    assert (outcome.model["w"].mean(), outcome.model["n"]) == (pytest.approx(1, abs=0.1), 20)
    assert [line["calls"] for line in outcome.metrics] == list(range(1, 21))


NOTEBOOK = """
from dataclasses import dataclass
from covey.federated import App, Result, Strategy, Transform
app = App()

@app.task
def train(client):
    return Result(0.0)

class Base(Transform):
    OFFSET = 10
    @property
    def extra(self):
        return 100

@app.transform
@dataclass(frozen=True)
class Add(Base):
    amount: float = 1000

class Own(Strategy):
    @staticmethod
    def rate():
        return 10000

@app.server
def main(run, rounds=1):
    Own.rate()
    for _ in run.rounds(rounds):
        run.gather(train.bind())
"""


@pytest.mark.parametrize("number", ["= 10\n", "return 100\n", "= 1000\n", "return 10000\n"])
def test_an_edit_in_a_notebook_is_changed_code(number, tmp_path):
    def run(code, **options):
        return executed(code)["app"].run(clients=1, workers=0, out=tmp_path / "run", **options)

    run(NOTEBOOK)
    assert len(run(NOTEBOOK, resume=True, settings={"rounds": 2}).metrics) == 2
    with pytest.raises(ResumeRefused, match="the code has changed"):
        run(NOTEBOOK.replace(number, number.replace("1", "2")), resume=True, settings={"rounds": 3})


def test_a_name_of_coveys_is_free_and_stands_in_for_nothing():
    own = type("CapWeight", (Scale,), {"__module__": __name__})
    assert fit(With(own()), own, max_weight=5).model["w"].tolist() == [4, 4]


@pytest.mark.parametrize(
    ("transform", "marked", "words"),
    [
        (Scale(), [], "the app has no transform 'Scale'; mark it with @app.transform"),
        (Scale, [Scale], r"write Scale\(\)"),
        (len, [], "is no Transform"),
        (Scale(len), [Scale], "the fields of Scale travel to clients, and hold a builtin.* at 'factor'"),
        (Scale(), [type("Scale", (Scale,), {"__module__": __name__})], "two transforms are named 'Scale'"),
        (Scale(), [Scale, type("Scale", (Scale,), {"__module__": "other"})], "two transforms are named 'Scale'"),
        (Scale(), [With], "goes on a subclass of Transform or Compression"),
        (Scale(), [type("Bare", (Transform,), {"__init__": lambda self: None})], "make it a dataclass"),
        (Scale(), [type("Bare", (Scale,), {"__annotations__": {"more": int}})], "make it a dataclass"),
        (Scale(), [type("Part", (Compression,), {"pack": len})], "must define packed_like, unpack"),
        (Scale(), [type("Around", (Whole,), {"perform": len})], "may not override perform or receive"),
    ],
)
def test_a_transform_that_cannot_travel_is_refused_before_any_task(transform, marked, words):
    with pytest.raises(UsageError, match=words):
        fit(With(transform), *marked, task=never)


def test_a_compression_must_be_marked_too():
    with pytest.raises(UsageError, match="the app has no transform 'Whole'"):
        fit(fed.FedAvg(), task=never, compress=Whole())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda values: values[7], "sent what Spoilt cannot read: IndexError: index 7"),
        (lambda values: np.append(values, 0), "sent what Spoilt unpacks to shape (3,), expected (2,)"),
        (lambda values: None, "sent what Spoilt unpacks to shape ()"),
        (lambda values: values / 0, "sent infinity"),
    ],
)
def test_what_cannot_be_unpacked_is_refused_by_name(spoil, words, caplog):
    class Spoilt(Whole):
        def unpack(self, packed, size):
            return spoil(packed["values"]) if packed["values"][0] == 1 else packed["values"]

    assert fit(fed.FedAvg(), Spoilt, compress=Spoilt()).model["w"].tolist() == [2.5, 2.5]
    assert f"client 0 {words}" in caplog.text


def test_a_transform_refuses_by_name_and_keeps_only_values(caplog):
    class Picky(Transform):
        def perform(self, inner, client, context):
            client.memory["kept"] = len if client.index == 0 else 0
            return inner()

        def receive(self, result, context):
            if result.value["w"][0] == 2:
                raise Refused("sent a two")
            return result

    assert fit(With(Picky()), Picky, min_clients=1).model["w"].tolist() == [3, 3]
    assert "left in a transform's memory a builtin" in caplog.text
    assert "sent a two" in caplog.text


CENTRAL, LOCAL = fed.CentralDP(clip=1, noise_multiplier=0.01), fed.LocalDP(clip=1, noise_multiplier=0.01)


@pytest.mark.services
@pytest.mark.parametrize("privacy", [CENTRAL, LOCAL], ids=["central", "local"])
def test_what_a_transform_or_a_compression_returns_is_clipped(privacy):
    class Loud(Whole):
        def unpack(self, packed, size):
            return packed["values"] * (1000 if privacy is CENTRAL else 1)

    model = fit(With(Scale(1000)), Scale, Loud, privacy=privacy, compress=Loud()).model
    assert np.linalg.norm(model["w"]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("privacy", [CENTRAL, LOCAL], ids=["central", "local"])
def test_nothing_of_the_apps_may_undo_the_clipping(privacy):
    class Late(Transform):
        def receive(self, result, context):
            return result

    class Bare(Strategy):
        def train(self, round, state):
            round.gather(privacy=None)

    with pytest.raises(UsageError, match="Late cannot go with privacy="):
        fit(With(Late()), Late, task=never, privacy=privacy)
    with pytest.raises(UsageError, match="may not replace the privacy="):
        fit(Bare(), task=never, privacy=privacy)


def test_the_model_that_updates_are_measured_from_cannot_be_written():
    class InPlace(Transform):
        def perform(self, inner, client, context):
            context.model["w"] += inner().value["w"]

    with pytest.raises(RoundFailed, match="read-only"):
        fit(With(InPlace()), InPlace)


def test_a_compression_sees_neither_the_tasks_draws_nor_the_memory_of_others():
    class Remember(Transform):
        def perform(self, inner, client, context):
            client.memory[f"raw/{context.task}"] = 1
            return inner()

    class Drawn(Whole):
        def pack(self, update, rng, memory):
            memory["own"] = 1
            return {"values": np.array([rng.random(), len(memory)])}

    few, many = (
        fit(With(Remember()), Remember, Drawn, compress=Drawn(), clients={"a": {"rows": rows}}).model["w"].tolist()
        for rows in (1, 9)
    )
    assert (few, few[1]) == (many, 1)


def test_mistakes_in_a_strategys_hooks_are_named():
    class Silent(Strategy):
        def train(self, round, state):
            round.gather()

    class Greedy(Strategy):
        def initial_state(self, model):
            return {"best": 0}

    with pytest.raises(UsageError, match=r"Silent.train\(\) returns a dict of metrics.*not None"):
        fit(Silent())
    with pytest.raises(UsageError, match=r"fit\(\) uses state.best itself"):
        fit(Greedy())


KEPT = {}


class InModule(Whole):
    def pack(self, update, rng, memory):
        KEPT["rest"] = KEPT.get("rest", 0) + update
        return {"values": KEPT["rest"]}


class InClass(Whole):
    total = np.zeros(2)

    def unpack(self, packed, size):
        self.total[...] += packed["values"]
        return self.total


class InBase(InClass):
    pass


class Counting(Transform):
    def perform(self, inner, client, context):
        KEPT["calls"] = KEPT.get("calls", 0) + 1
        return replace(inner(), weight=KEPT["calls"])


SEEN = []


class Seeing(Transform):
    def receive(self, result, context):
        SEEN.append(1)
        return replace(result, weight=len(SEEN))


@dataclass(frozen=True)
class InField(Whole):
    rests: dict = field(default_factory=dict)

    def pack(self, update, rng, memory):
        self.rests["w"] = update
        return {"values": update}


class ForReceive(Transform):
    def perform(self, inner, client, context):
        self.round = client.round
        return inner()


@dataclass(frozen=True)
class Frozen(ForReceive):
    pass


def fit_with(transform, **options):
    if isinstance(transform, Compression):
        return fit(fed.FedAvg(), type(transform), compress=transform, **options)
    return fit(With(transform), type(transform), **options)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (InModule, r"keeps `KEPT` from call to call, and the result of InModule.pack\(\).*the `memory` that pack"),
        (InClass, r"keeps `InClass.total`.*InClass.unpack\(\).*the strategy's state"),
        (InBase, "keeps `InBase.total`"),
        (Counting, r"keeps `KEPT`.*Counting.perform\(\).*client.memory"),
        (Seeing, r"keeps `SEEN`.*Seeing.receive\(\)"),
        (InField, r"changes `self.rests` in InField.pack\(\).*`memory`"),
        (ForReceive, r"changes `self.round` in ForReceive.perform\(\).*client.memory"),
        (Frozen, r"changes its instance .*'round'.* in Frozen.perform\(\).*client.memory"),
    ],
)
def test_a_hook_that_keeps_anything_outside_its_memory_stops_the_run(kind, words):
    with pytest.raises(CoveyError, match=words):
        fit_with(kind(), min_clients=1, rounds=2)


def test_the_server_of_a_deployment_watches_receive_too(covey, cluster):
    app = covey.folder / "seeing" / "app.py"
    app.parent.mkdir()
    source = Path(extended_app.__file__).read_text().replace("app = App()", "app, SEEN = App(), []")
    counting = "SEEN.append(1)\n        return replace(result, weight=len(SEEN))\n"
    app.write_text(source.replace("return result\n", counting))
    cluster.start_server().start_nodes(1)
    assert "keeps `SEEN`" in cluster("run", app, "--clients", 1, status=1).stderr


@cache
def ones(size):
    return np.ones(size)


def test_a_hook_may_fill_a_cache_and_count_for_its_metrics():
    tables, counts = {}, {"calls": 0}

    class Cached(Transform):
        def perform(self, inner, client, context):
            result = context.checked(inner())
            size = len(result.value["w"])
            if size not in tables:
                tables[size] = np.ones(size)
            counts["calls"] += 1
            return replace(result, value={"w": result.value["w"] * tables[size] * ones(size)}, metrics=dict(counts))

    assert fit_with(Cached(), rounds=3).model["w"].tolist() == [6, 6]


def test_clients_get_the_attributes_that_the_server_has():
    @dataclass(frozen=True)
    class Percent(Scale):
        times: InitVar[int] = 1

        def __post_init__(self, times):
            object.__setattr__(self, "factor", self.factor * times / 100)

    assert fit_with(Percent(50, times=3)).model["w"].tolist() == [3, 3]


def test_the_global_generators_are_seeded_for_a_hook(monkeypatch):
    class Drawing(Whole):
        def pack(self, update, rng, memory):
            return {"values": np.array([np.random.random(), random.random()])}

    monkeypatch.setattr(seeding, "is_needed", lambda: False)  # as without a framework
    first = fit_with(Drawing()).model["w"].tolist()
    np.random.random(), random.random()
    assert fit_with(Drawing()).model["w"].tolist() == first


@pytest.mark.parametrize(
    ("base", "hooks", "words"),
    [
        (Transform, {"perform": lambda *_: None}, r"got None from Own.perform\(\), which must return a Result"),
        (Transform, {"receive": lambda *_: None}, r"got None from Own.receive\(\)"),
        (Transform, {"preform": len}, "Own would do nothing; define perform"),
        (Whole, {"pack": lambda *_: {"values": np.ones(3)}}, r"shape \(3,\).*Own.packed_like\(\)"),
    ],
)
def test_a_mistake_in_a_hook_is_blamed_on_that_hook(base, hooks, words):
    with pytest.raises(CoveyError, match=words):
        fit_with(type("Own", (base,), {"__module__": __name__, **hooks})())


def test_a_tasks_mistake_is_not_blamed_on_a_transform():
    class Passing(Transform):
        def perform(self, inner, client, context):
            return inner()

    with pytest.raises(RoundFailed, match="returned None; a task returns Result"):
        fit_with(Passing(), task=lambda client, model: None)
    with pytest.raises(RoundFailed, match="raised FrozenInstanceError"):
        fit_with(Passing(), task=lambda client, model: setattr(Scale(), "factor", 1))


def test_a_momentum_on_the_strategy_is_pointed_to_initial_state(tmp_path):
    class Heavy(Strategy):
        def __init__(self):
            self.velocity = np.zeros(2)

        def train(self, round, state):
            self.velocity += round.gather().value["w"]
            state.model = {"w": self.velocity.copy()}
            return {}

    class Heir(Heavy):
        pass

    app = App()
    task = app.task(step)
    app.server(lambda run, rounds=3: Heir().fit(run, task, {"w": np.zeros(2)}, rounds=rounds))
    app.run(clients=1, workers=0, out=tmp_path / "run")
    with pytest.raises(ResumeRefused, match=r"initial_state\(\)"):
        app.run(clients=1, workers=0, out=tmp_path / "run", resume=True, settings={"rounds": 4})


def test_an_update_covers_only_what_follows_a_gradient():
    model = {"w": np.ones(2, ml_dtypes.bfloat16), "bn.running_var": np.ones(1), "steps": np.array(0)}
    trained = {"w": np.full(2, 2, ml_dtypes.bfloat16), "bn.running_var": np.full(1, 0.5), "steps": np.array(3)}
    assert fed.get_update(model, trained).tolist() == [1, 1]
    moved = fed.apply_update(model, np.full(2, 2.0**-12), trained)
    assert [array.tolist() for array in moved.values()] == [[1 + 2.0**-12] * 2, [0.5], 3]
    with pytest.raises(UsageError, match=r"has shape \(2,\), not \(3,\)"):
        fed.apply_update(model, np.ones(3), trained)
