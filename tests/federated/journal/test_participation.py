"""A run whose result lacks a named site does not succeed, and who was left out is counted."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from covey.federated import CentralDP, FaultTolerantFedAvg, FedAvg, FedBuff, Result
from covey.federated.journal.participation import SitesMissing, describe, left_out
from covey.federated.journal.run_folder import claim
from tests.federated.apps import run_server

SITES = ["east", "north", "south", "west"]


def zeros():
    return {"w": np.zeros(4)}


def train(client, model):
    return Result({"w": model["w"] + np.eye(4)[client.index]})


def train_but_not_west(client, model):
    if client.index == 3:
        raise OSError("no such table")
    return train(client, model)


def evaluate(client, model):
    return Result(metrics={"score": 1.0})


def counts(out):
    with claim(out, resume=True) as folder:
        return left_out(folder.journal)


@pytest.mark.parametrize("options", [{}, {"secure": True}, {"deadline": 60}])
def test_a_site_that_only_ever_evaluates_fails_the_run_which_keeps_its_model(tmp_path, options):
    def server(run, train, evaluate):
        return FedAvg().fit(run, train, zeros(), rounds=3, evaluate=evaluate, **options)

    for resume in (False, True):
        with pytest.raises(SitesMissing, match=r"from west \(left out 3 times: it raised OSError: no such table\)"):
            run_server(server, train_but_not_west, evaluate, clients=SITES, out=tmp_path, resume=resume)
        np.testing.assert_allclose(load_file(tmp_path / "model.safetensors")["w"], [1, 1, 1, 0], atol=1e-3)
        assert describe(counts(tmp_path)) == "west (3 times)"


@pytest.mark.parametrize(
    ("strategy", "options", "clients", "named"),
    [
        (FedAvg(), {"min_clients": 3}, SITES, "west (3 times)"),
        (FaultTolerantFedAvg(), {}, SITES, "west (3 times)"),
        (FedAvg(), {}, 4, "client-3 (3 times)"),
        (FedAvg(), {"privacy": CentralDP(clip=1, noise_multiplier=1)}, SITES, ""),
    ],
)
def test_it_succeeds_where_that_is_allowed_or_nothing_may_show(tmp_path, strategy, options, clients, named):
    def server(run, train):
        return strategy.fit(run, train, zeros(), rounds=3, **options)

    run_server(server, train_but_not_west, clients=clients, out=tmp_path)
    assert describe(counts(tmp_path)) == named


def test_one_round_is_a_part_and_the_counts_outlast_a_crash(tmp_path):
    def flaky(client, model):
        return train(client, model) if client.round == 1 else train_but_not_west(client, model)

    def server(run, train):
        def crash_once(round, model, metrics):
            if round == 3 and not (run.out / "crashed").exists():
                (run.out / "crashed").touch()
                raise ZeroDivisionError

        return FedAvg().fit(run, train, zeros(), rounds=5, on_round=crash_once)

    with pytest.raises(ZeroDivisionError):
        run_server(server, flaky, clients=SITES, out=tmp_path)
    run_server(server, flaky, clients=SITES, out=tmp_path, resume=True)
    assert counts(tmp_path) == [("west", 4, "raised OSError: no such table")]


def test_a_run_without_rounds_needs_its_sites_too():
    with pytest.raises(SitesMissing, match="west"):
        run_server(lambda run, train: run.gather(train.bind(zeros())).value, train_but_not_west, clients=SITES)


@pytest.mark.parametrize(("rounds", "reason"), [(60, "fell over 20 rounds behind"), (10, "still at work")])
def test_a_site_that_is_too_slow_for_a_stream_is_missed(rounds, reason):
    def server(run, train):
        return FedBuff(concurrency=4).fit(run, train, zeros(), rounds=rounds, clients=2)

    sites = {name: {"speed": 1} for name in SITES}
    assert run_server(server, train, clients=sites, clock={"seconds": 1}).model["w"].all()
    with pytest.raises(SitesMissing, match=f"west .*{reason}"):
        run_server(server, train, clients=sites | {"west": {"speed": 0.03}}, clock={"seconds": 1})


def test_sites_that_a_stream_has_only_just_asked_are_not_missed():
    def server(run, train):
        return FedBuff(concurrency=3).fit(run, train, zeros(), rounds=1, clients=1)

    assert run_server(server, train, clients=SITES).model["w"].sum() == 1
