"""Under central privacy, a simulation keeps no update and names no client."""

import shutil

import numpy as np
import pytest

from covey.federated import CentralDP, Result, RoundFailed
from covey.federated.lifecycle import ending
from covey.federated.secure.server import SecureExchange
from tests.federated.apps import run_server
from tests.federated.secret_app import MARK, holders

PRIVACY = CentralDP(clip=1, noise_multiplier=1, key=bytes(16))
ZEROS = np.zeros(50)


class Crash(Exception):
    pass


def marked(client):
    return Result(np.full(50, MARK))


def private_round(run, task, **options):
    state = run.state(model={"w": ZEROS})
    for _ in run.rounds(1):
        state.model = {"w": run.gather(task.bind(), like=ZEROS, privacy=PRIVACY, **options).value}
    return state.model


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_run_that_stops_in_a_secure_round_keeps_no_update_and_resumes_to_the_same_model(
    tmp_path, monkeypatch, is_killed
):
    def server(run, task):
        for _ in run.rounds(1):  # a run that has committed nothing would leave no journal
            pass
        return private_round(run, task, secure=True)

    def crash(*_):
        shutil.copytree(tmp_path / "failed", tmp_path / "killed")
        raise Crash

    monkeypatch.setattr(SecureExchange, "_mask", crash)
    with pytest.raises(Crash):
        run_server(server, marked, out=tmp_path / "failed")
    monkeypatch.undo()
    out = tmp_path / ("killed" if is_killed else "failed")
    if is_killed:
        assert len(holders(out)) == 4
        ending.end_stopped_run(out, ending.INTERRUPTED, None)
    assert not holders(out)
    found = run_server(server, marked, out=out, resume=True)
    assert found.model["w"].tobytes() == run_server(server, marked).model["w"].tobytes()


@pytest.mark.parametrize("secure", [False, True])
def test_a_round_that_fails_keeps_no_update_and_names_no_client(tmp_path, caplog, secure):
    def task(client):
        if client.name == "north":
            raise FileNotFoundError("north.csv")
        return marked(client)

    def server(run, task):
        with pytest.raises(
            RoundFailed, match=r"raised FileNotFoundError \(in test_secret_exchanges.py, line"
        ) as failure:
            run.gather(task.bind(), like=ZEROS, privacy=PRIVACY, secure=secure, min_clients=3)
        assert ("north" in str(failure.value), failure.value.failures, holders(tmp_path)) == (False, {}, [])
        private_round(run, task, secure=secure)

    run_server(server, task, out=tmp_path, clients=["north", "south", "west"])
    assert "north" not in caplog.text
    assert "only journal/failures.log" in caplog.text
    assert "round 1: north raised FileNotFoundError: north.csv" in (tmp_path / "journal/failures.log").read_text()


def test_a_message_that_several_clients_share_is_only_in_the_journal(tmp_path, caplog):
    def task(client):
        return {}["rabies"]

    with pytest.raises(RoundFailed, match=r"raised KeyError .* journal/failures\.log") as failure:
        run_server(private_round, task, out=tmp_path)
    assert "rabies" not in str(failure.value)
    assert "raised KeyError: 'rabies'" in (tmp_path / "journal/failures.log").read_text()
    run_server(private_round, marked, out=tmp_path)  # the log is not in the way, and not taken for this run's
    assert "left out" not in caplog.text


def test_virtual_time_does_not_depend_on_who_was_drawn():
    def played(key):
        asked = []

        def task(client):
            asked.append(client.index)
            return Result(0.0)

        def server(run, task):
            for _ in run.rounds(3):
                run.gather(task.bind(), like=0.0, fraction=0.2, privacy=CentralDP(clip=1, noise_multiplier=1, key=key))

        return asked, [
            line["virtual_seconds"] for line in run_server(server, task, clients=20, clock={"spread": 1}).metrics
        ]

    (some, times), (others, same_times) = played(bytes(16)), played(bytes(range(16)))
    assert some != others
    assert times == same_times == sorted(set(times))
