"""The Python of the federated pages, run as it stands. What a block leaves to the reader is defined here."""

import textwrap

import numpy as np
import pytest

from covey import federated
from covey.federated import App, Result
from tests.docs.pages import covers, executed

TRUTH = np.array([1.0, -2.0, 3.0])


def load(client):
    x = np.random.default_rng(client.index).normal(size=(50, 3))
    return x, x @ TRUTH


def sgd(model, x, y, lr):
    error = x @ model["w"] - y
    return {"w": model["w"] - lr * x.T @ error / len(x)}, np.mean(error**2)


def initial_model(rng):
    return {"w": np.zeros(3)}


def train(client, model, lr=0.5):
    model, loss = sgd(model, *load(client), lr)
    return Result(model, weight=50, metrics={"loss": loss})


def page(code, **names):
    """Runs a block on a page that has imported covey.federated's names and made an app."""
    app = App()
    given = {name: getattr(federated, name) for name in federated.__all__}
    given |= {"np": np, "app": app, "load": load, "sgd": sgd, "initial_model": initial_model, "train": app.task(train)}
    return executed(code, **given | names)


def in_a_server_function(code, rounds):
    """An app whose server function is the block, with `model`, `state` and `rounds` at hand."""
    start = f"@app.server\ndef main(run, rounds={rounds}):\n    state = run.state(model=(model := initial_model(0)))\n"
    return page(start + textwrap.indent(code, "    "))["app"]


def losses(outcome):
    return [line["loss"] for line in outcome.metrics]


@covers("README.md", code="app = App()")
def test_the_first_app_learns(code):
    assert executed(code)["app"].run(clients=10, workers=0).model["w"] == pytest.approx(TRUTH, abs=0.01)


@covers("apps.md", code="app = App()", from_python="app.run(")
def test_the_written_out_loop_learns_and_runs_from_python(code, from_python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = executed(from_python, app=page(code)["app"])["outcome"]
    assert len(outcome.metrics) == 5
    assert losses(outcome)[-1] < losses(outcome)[0] / 2
    assert (tmp_path / "first/model.safetensors").exists()


@covers("apps.md", code="def largest")
def test_an_aggregate_of_ones_own(code):
    app, largest = App(), page(code)["largest"]
    task = app.task(lambda client: Result(np.array([client.index, -client.index])))
    app.server(lambda run: {"most": run.gather(task.bind(), aggregate=largest).value})
    assert app.run(clients=4, workers=0).model["most"].tolist() == [3, 0]


@covers("apps.md", message="client 7 sent")
def test_the_warning_about_a_bad_update_is_the_real_one(message, caplog):
    app, model = App(), {"fc1.weight": np.zeros((200, 784), np.int8)}

    @app.task
    def echo(client):
        return Result({"fc1.weight": np.zeros(3, np.int8)} if (client.index, client.round) == (7, 12) else model)

    @app.server
    def main(run):
        for _ in run.rounds(12):
            run.gather(echo.bind(), clients=[6, 7], min_clients=1, like=model)

    app.run(clients=8, workers=0)
    assert message.strip() in caplog.messages


@covers("strategies.md", code="FedAdam(lr=0.01).fit")
def test_a_strategy_learns(code):
    outcome = page(code)["app"].run(clients=20, workers=0)
    assert losses(outcome)[-1] < 0.7 * losses(outcome)[0]


@covers("strategies.md", code="run.stream(")
def test_a_stream_learns(code):
    outcome = in_a_server_function(code + "return state.model", rounds=30).run(clients=40, workers=0)
    assert outcome.model["w"] == pytest.approx(TRUTH, abs=0.1)


@pytest.mark.services
@covers("privacy.md", code="CentralDP(clip")
def test_a_private_and_secure_run_spends_its_budget(code):
    outcome = in_a_server_function(f"return {code}", rounds=3).run(clients=400, workers=0)
    assert outcome.metrics[-1]["epsilon"] == pytest.approx(4, rel=0.02)
    assert np.sign(outcome.model["w"]).tolist() == np.sign(TRUTH).tolist()


@covers("devices.md", code="eligible=Eligibility", refusal="would starve")
def test_eligibility_learns_and_refuses_what_cannot_be_met(code, refusal):
    assert in_a_server_function(code, rounds=2).run(clients=200, workers=0).metrics[-1]["loss"] < 5
    with pytest.raises(ValueError, match="starve") as refused:
        in_a_server_function(code, rounds=200).run(clients=5000, workers=0)
    assert str(refused.value).startswith(refusal.strip().removesuffix("..."))


@covers("devices.md", code="client.examples(")
def test_a_collection_is_read(code, tmp_path):
    (tmp_path / "monday.txt").write_text("milk")
    notes = executed(code, client=federated.Client(config={"collections": {"notes": str(tmp_path)}}))["notes"]
    assert [(note["name"], note["data"]) for note in notes] == [("monday.txt", b"milk")]


@covers("partitions.md", code="partition.dirichlet")
def test_a_partition_deals_out_every_row(code):
    names = executed(code, app=App(), y=np.arange(100) % 10)
    names["train"](federated.Client(index=3, count=4), {})
    assert sorted(np.concatenate(list(names["shares"](4)))) == list(range(100))


@pytest.mark.services
@covers("analytics.md", code="describe(")
def test_the_statistics_are_those_of_all_rows(code, tmp_path):
    import pandas

    ages = {"a": [10, 30] * 5, "b": [40, 70] * 5, "c": [50] * 5}
    for site, rows in ages.items():
        pandas.DataFrame({"age": rows, "weight": 70}).to_csv(tmp_path / site)
    sites = {site: {"data": str(tmp_path / site)} for site in ages}
    (line,) = page(code, pandas=pandas)["app"].run(clients=sites, workers=0).metrics
    assert (line["summary"]["age"]["mean"], line["ages"]) == (40, [5, 15, 5])
    assert line["median_age"] == pytest.approx(40, abs=0.01)


@pytest.mark.services
@covers("tables.md", code="Tables(app)", later="new.csv")
def test_new_rows_are_prepared_as_the_training_rows_were(code, later, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.csv").write_text("age,outcome\n" + "".join(f"{20 + 3 * n},{n % 2}\n" for n in range(40)))
    # The block leaves off with `...`, in the task and in the server function.
    code = code.replace("...", "return Result(x)", 1).replace("...", "run.log(**gather(run, schema))", 1)

    def gather(run, schema):
        results = run.gather(names["train"].bind({}, schema), aggregate=federated.Collect()).value
        return {"schema": schema, "rows": np.concatenate([one.value for one in results.values()]).ravel().tolist()}

    names = page(code, gather=gather)
    (line,) = names["app"].run(clients=2, workers=0, settings={"data": "new.csv"}).metrics
    prepared = page(later, schema=line["schema"])["x"]
    assert len(line["rows"]) == 32
    assert set(np.round(line["rows"], 4)) < set(prepared.ravel().round(4))


def network():
    import torch

    return torch.nn.Linear(3, 1, bias=False, dtype=torch.float64)


def loss_of(net, client):
    import torch

    x, y = map(torch.from_numpy, load(client))
    return ((net(x)[:, 0] - y) ** 2).mean()


@pytest.mark.services
@covers("frameworks.md", task="set_weights(network()")
@covers("strategies.md", step="client.correct(")
def test_a_torch_model_goes_in_and_out_and_is_corrected(task, step):
    import torch

    start = "optimizer, loss = torch.optim.SGD(net.parameters(), 0.25), loss_of(net, client)\n"
    code = task.replace("    ...\n", textwrap.indent(start + step, "    "))
    names = page(code, torch=torch, network=network, loss_of=loss_of, y=range(50), app=(app := App()))
    model = federated.get_weights(network())
    app.server(lambda run: federated.FedProx().fit(run, names["train"], model, rounds=20))  # which insists on `correct`
    assert app.run(clients=4, workers=0).model["weight"][0] == pytest.approx(TRUTH, abs=0.01)


FLOWER_PROJECT = """
    [project]
    name = "port"
    version = "1.0"
    [tool.flwr.app]
    components = {serverapp = "before:server", clientapp = "before:client"}
    config = {rounds = 10}
"""
FLOWER_PREAMBLE = """
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from learning import Net, fit, load
"""
LEARNING = """
    import torch

    def Net():
        return torch.nn.Linear(3, 1, bias=False)

    def load(index):
        return torch.randn(50, 3, generator=torch.Generator().manual_seed(index))

    def fit(net, data, lr):
        for _ in range(5):
            loss = ((net(data)[:, 0] - data @ torch.tensor([1.0, -2.0, 3.0])) ** 2).mean()
            net.weight.data -= lr * torch.autograd.grad(loss, net.weight)[0]
        return loss.item()
"""


@pytest.mark.services
@covers("flower.md", before="ClientApp()", after="app = App()")
def test_both_sides_of_the_port_learn(before, after, covey):
    import torch

    covey.write("port/pyproject.toml", FLOWER_PROJECT)
    covey.write("port/learning.py", LEARNING)
    covey.write("port/before.py", FLOWER_PREAMBLE + before)
    covey("run", "port", "--clients", 4, "--workers", 0)
    assert torch.load(covey.folder / "net.pt")["weight"][0].tolist() == pytest.approx(TRUTH, abs=0.01)

    names = executed(textwrap.dedent(LEARNING))
    ported = page(after, **{name: names[name] for name in ("Net", "load", "fit")})["app"]
    assert ported.run(clients=4, workers=0).model["weight"][0] == pytest.approx(TRUTH, abs=0.01)
