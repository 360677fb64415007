"""Each template with its real framework, simulated and on two nodes."""

import re

import numpy as np
import pytest
import safetensors.numpy

from tests.templates import new, train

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


@pytest.fixture(scope="module")
def nodes(lasting_cluster):
    return lasting_cluster.start_nodes(2)


def both_ways(covey, nodes, template, workers, **settings):
    app = new(covey, template)
    with (app / "app.py").open("a") as file:
        file.write(EMPTIED)
    simulated = train(covey, app, "--workers", workers, **settings)
    deployed = train(covey, app, cluster=nodes, **settings)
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
    simulated, deployed = both_ways(covey, nodes, "pytorch", 0, rounds=4)
    pooled = train(covey, "pytorch", "--workers", 2, rounds=4)
    assert min(run.rounds[-1]["accuracy"] for run in (simulated, deployed, pooled)) > 0.88
    assert simulated.model == deployed.model == pooled.model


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
