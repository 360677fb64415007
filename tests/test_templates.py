"""Each template with its real framework, simulated and on two nodes."""

import re
import runpy

import numpy as np
import pytest
import safetensors.numpy

from tests.cluster import outputs
from tests.templates import new, simulate_here, train

pytestmark = pytest.mark.xdist_group("templates")  # so that the nodes are started once
services = pytest.mark.services

# Progress, and what TensorFlow writes before it reads its log level.
EXPECTED = re.compile(r"round \d|WARNING: All log messages before absl|[IWE]0000 ")

# Frameworks are slow to import, so each run also tries a client that has no rows in one round.
EMPTIED = """

whole_load = load


def load(client):
    data = whole_load(client)
    if (client.round, client.index) != (2, 1):
        return data
    return [] if isinstance(data, list) else tuple(part[:0] for part in data)
"""

# Each task notes what the global generators give after it. No simulation's may be among those of the nodes.
WATCHED = """

import random as python_random
import sys

whole_train = train.function


def watched_train(client, *args, **kwargs):
    result = whole_train(client, *args, **kwargs)
    torch = sys.modules.get("torch")
    with open("{folder}/draws", "a") as file:
        print(python_random.random(), np.random.random(), torch and torch.rand(1, dtype=float).item() or "", file=file)
    return result


train.function = watched_train
"""

QUICKER = {
    # Or each of five processes would compile the same functions.
    "jax": """
jax.config.update("jax_compilation_cache_dir", "{folder}/compiled")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
""",
    "huggingface": "LENGTH = 24\n",
}


@pytest.fixture(scope="module")
def nodes(lasting_cluster):
    return lasting_cluster.start_nodes(2)


def both_ways(covey, nodes, template, workers, **settings):
    app = new(covey, template)
    with (app / "app.py").open("a") as file:
        file.write((EMPTIED + WATCHED + QUICKER.get(template, "")).format(folder=covey.folder))
    simulated = train(covey, app, "--workers", workers, **settings)
    public = (covey.folder / "draws").read_text().split()
    deployed = train(covey, app, cluster=nodes, **settings)
    secret = (covey.folder / "draws").read_text().split()[len(public) :]
    assert len(secret) == len(public) > 0
    assert not set(secret) & set(public)
    assert [line for line in simulated.stderr.splitlines() if not EXPECTED.match(line)] == []
    for run in (simulated, deployed):
        assert len(run.rounds) == settings["rounds"]
        assert "left out" not in run.stderr
    return simulated, deployed


@pytest.mark.parametrize(
    ("template", "workers"),
    [
        ("numpy", 1),
        # No worker spares an import. Those that would not survive a fork get one.
        pytest.param("lightning", 0, marks=services),
        pytest.param("fastai", 0, marks=services),
        pytest.param("tensorflow", 1, marks=services),
        pytest.param("jax", 1, marks=services),
    ],
)
def test_a_template_learns_digits_to_the_same_bytes_simulated_and_deployed(covey, nodes, template, workers):
    simulated, deployed = both_ways(covey, nodes, template, workers, rounds=4)
    assert min(simulated.rounds[-1]["accuracy"], deployed.rounds[-1]["accuracy"]) > 0.88
    assert simulated.model == deployed.model


@services
def test_pytorch_learns_digits_to_the_same_bytes_at_any_worker_count(covey, nodes):
    pooled, deployed = both_ways(covey, nodes, "pytorch", 2, rounds=4)
    without_workers = simulate_here(covey.folder / "pytorch", covey.folder / "here", rounds=4)
    assert min(rounds[-1]["accuracy"] for rounds in (without_workers, pooled.rounds, deployed.rounds)) > 0.88
    assert outputs(covey.folder / "here")[0] == pooled.model == deployed.model


def test_numpy_applies_a_strategys_correction(covey):
    app = new(covey, "numpy") / "app.py"
    plain = train(covey, app, "--workers", 0, rounds=4)
    app.write_text(app.read_text().replace("FedAvg", "Scaffold"))
    corrected = train(covey, app, "--workers", 0, rounds=4)
    assert corrected.rounds[-1]["accuracy"] > 0.88
    assert corrected.model != plain.model


@services
def test_opacus_learns_with_noise_that_the_seed_does_not_give_and_counts_every_round(covey, nodes):
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
    from dp_accounting.rdp import RdpAccountant

    simulated, deployed = both_ways(covey, nodes, "opacus", 0, rounds=5)
    step = PoissonSampledDpEvent(1 / 12, GaussianDpEvent(2.0))  # 719 images make 12 batches
    spent = [RdpAccountant().compose(step, 12 * rounds).get_epsilon(1e-5) for rounds in range(1, 6)]
    for run in (simulated, deployed):
        assert run.rounds[-1]["accuracy"] > 0.7
        assert [line["epsilon"] for line in run.rounds] == pytest.approx(spent, rel=0.02)
    assert simulated.model != deployed.model


# The client with the fewest images spends the most. It is never accepted, and round 2 is played twice.
UNLUCKY = """

whole_load, whole_train, whole_accuracy = load, train.function, accuracy


def load(client):
    return tuple(part[: 64 if client.index else None] for part in whole_load(client))


def refused_train(client, *args):
    result = whole_train(client, *args)
    return Result({}) if client.index else result


def accuracy(model):
    assert len(Path(__file__).parents[1].joinpath("out/passes.jsonl").read_text().splitlines()) != 2
    return whole_accuracy(model)


train.function = refused_train
"""


@services
def test_opacus_counts_results_that_are_refused_and_rounds_that_are_played_again(covey):
    from dp_accounting import GaussianDpEvent
    from dp_accounting.rdp import RdpAccountant

    path = new(covey, "opacus") / "app.py"
    path.write_text(path.read_text() + UNLUCKY)
    app, options = runpy.run_path(str(path))["app"], {"clients": 2, "workers": 0, "out": covey.folder / "out"}
    with pytest.raises(AssertionError):
        app.run(settings={"rounds": 2}, **options)
    lines = app.run(settings={"rounds": 2}, resume=True, **options).metrics
    spent = [RdpAccountant().compose(GaussianDpEvent(2.0), passes).get_epsilon(1e-5) for passes in (1, 3)]
    assert [line["epsilon"] for line in lines] == pytest.approx(spent, rel=0.02)


@services
def test_opacus_counts_a_pass_whose_line_is_cut_short(covey):
    template, path = runpy.run_path(str(new(covey, "opacus") / "app.py")), covey.folder / "passes.jsonl"
    record, epsilon = template["record_pass"], template["epsilon"]
    record(path, 1.0, [3])
    record(path, 1.0, [3])
    whole = path.read_text()
    expected = record(path, 2.0, [3])
    cuts = [whole[:end] for end in range(whole.index("\n") + 2, len(whole))]
    for text in (*cuts, cuts[0] + "\0" * 20):  # a power cut may leave zeros
        path.write_text(text)
        assert record(path, 2.0, [3]) == expected
        assert record(path, 2.0, [3])[:-1] == expected
    assert epsilon(expected, 1e-5) > epsilon(expected[1:], 1e-5)


@services
@pytest.mark.timeout(400)
def test_huggingface_lowers_the_held_out_loss_and_sends_only_the_adapter(covey, nodes):
    simulated, deployed = both_ways(covey, nodes, "huggingface", 0, rounds=2, steps=2)
    for run in (simulated, deployed):
        assert run.rounds[-1]["test_loss"] < run.rounds[-1]["untrained_loss"] - 0.2
    assert simulated.model == deployed.model
    adapter = safetensors.numpy.load(simulated.model)
    assert all("lora_" in name and np.any(array) for name, array in adapter.items())
    assert 0 < sum(array.size for array in adapter.values()) < 1e6
