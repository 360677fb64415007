"""What every `Fleet` promises. Each kind runs `contract_app.py` once, and the tests read what that has seen."""

import json
from contextlib import closing

import pytest

from tests.cluster import Cluster
from tests.conftest import Command
from tests.federated.fleets import contract_app

SIMULATIONS = {"inline": {"workers": 0}, "pool": {"workers": 2}, "clocked": {"workers": 0, "clock": {"spread": 1.0}}}
DEPLOYED = [pytest.param(kind, marks=pytest.mark.services) for kind in ("nodes", "devices")]

pytestmark = pytest.mark.xdist_group("fleet-contract")


@pytest.fixture(scope="module", params=[*SIMULATIONS, *DEPLOYED])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def seen(kind, tmp_path_factory):
    folder = tmp_path_factory.mktemp(kind)
    if kind in SIMULATIONS:
        contract_app.app.run(clients=3, out=folder / "out", **SIMULATIONS[kind])
    else:
        with closing(Command(folder)) as covey:
            cluster = Cluster(covey).start_server()
            for name in ("a", "b", "c"):
                cluster.start_node(name, *(["--device"] if kind == "devices" else []))
            cluster("run", contract_app.__file__, "--clients", 3, "--on", kind, "--out", "out")
    return json.loads((folder / "out" / "seen.json").read_text())


def test_it_names_its_clients_and_states_what_it_can_do(seen, kind):
    assert len(set(seen["names"])) == seen["expected"] == 3
    are_devices = kind == "devices"
    assert seen["capabilities"] == {
        "is_remote": kind not in SIMULATIONS,
        "may_grow": are_devices,
        "calls": not are_devices,
    }


def test_only_a_fleet_that_calls_its_clients_lets_the_server_pick_them(seen):
    calls = seen["capabilities"]["calls"]
    assert seen["sampling"] == (["RANDOM", "NAMED", "ELIGIBLE"] if calls else ["FIRST_COME"] * 3)
    assert seen["seats"] == [10, 10 if calls else 13]


def test_a_cohort_is_sorted_and_has_the_size_and_the_minimum_that_were_asked_for(seen):
    assert [(len(members), minimum) for members, minimum in seen["cohorts"]] == [(3, 2), (2, 1), (2, 1), (2, 2)]
    assert all(members == sorted(set(members)) for members, _ in seen["cohorts"])
    assert seen["cohorts"][-1][0] == [0, 2]


def test_an_impossible_cohort_is_refused(seen):
    expected = ("1 or more", "not both", "can never be met", "there is no client 'nobody'")
    for words, refusal in zip(expected, seen["refusals"], strict=True):
        assert words in refusal


def test_each_member_replies_once_and_nobody_else_does(seen):
    assert seen["first"] == {"replies": [[0, [0, 1]], [2, [2, 1]]], "groups": [[0], [2]]}


def test_a_task_that_raises_fails_only_its_own_reply(seen):
    assert [client for client, value in seen["second"]["replies"] if value == "failed"] == [1]
    assert [group for group in seen["second"]["groups"] if group != [1]] == [[0], [2]]


def test_a_task_starts_from_the_last_state_that_was_accepted(seen):
    assert seen["second"]["replies"][0] == [0, [0, 2]]
    assert seen["third"]["replies"] == [[0, [0, 2]]]


def test_a_flight_lands_though_another_was_recalled(seen):
    assert seen["flown"] == ([[2, [2, 1]]] if seen["capabilities"]["calls"] else None)


def test_a_feed_fills_each_round_and_resumes_from_its_checkpoint(seen):
    first, second = seen["stream"]
    for played, open_calls in ((first, {1}), (second, {2, *first["needed"]})):
        clients, failures, calls = zip(*played["arrivals"], strict=True)
        assert len(set(clients)) == len(clients) == 2
        assert not any(failures)
        assert {*calls, *played["needed"]} <= open_calls
        assert not set(clients) & set(played["busy"])
    assert all(call == 1 for client, _, call in second["arrivals"] if client in first["busy"])


def test_virtual_time_passes_only_under_a_clock(seen, kind):
    before, after = seen["now"]
    assert before < after if kind == "clocked" else before is after is None
