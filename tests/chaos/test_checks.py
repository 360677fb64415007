"""Each of the chaos run's checks fails when it should."""

import http.server
import json
import os
import random
import socket
import subprocess
import sys
import threading

import numpy as np

from tests.chaos import census, run, watch
from tests.chaos.faults import Faults
from tests.chaos.federated_kinds import REFUSALS, Device, Federated, Flower, Private, Secure
from tests.chaos.job import Note
from tests.chaos.kinds import Custom, Elastic
from tests.chaos.programs.trail import note
from tests.chaos.stand_in import found
from tests.chaos.testbed import plant_informer
from tests.processes import wait_until


def test_a_job_may_fail_only_at_a_documented_limit_that_the_faults_have_reached(make, findings):
    job, reason = make(Federated), "the server function's process was killed, 5 times with no round committed between"
    job.state, job.hits["coordinator"] = "failed", 4
    job.conclude(reason)
    assert found(findings).startswith("1 it ended as failed, not as succeeded")
    job.hits["coordinator"] = 5
    job.conclude(reason)
    assert not found(findings)


def test_a_job_must_heed_a_cancel_and_keep_its_outputs_and_its_state(lasting_cluster, testbed, make, findings):
    vars(testbed).update(url=lasting_cluster.url, admin=lasting_cluster.admin, api=lasting_cluster.api)
    testbed.env, job = lasting_cluster.env, make(Custom)
    job.id = lasting_cluster("submit", "--detach", *job.command()[1:]).stdout.strip()  # which no node is there to run
    job.cancel()
    job.state = "succeeded"
    job.conclude("")
    watch.check_listing(findings, [job], {job.id: "cancelled", "twin": "queued"})
    assert found(findings).replace(f"{job}: ", "").splitlines() == [
        "1 it ended as succeeded, not as cancelled: ",
        "1 it has succeeded, and has no model/digest",
        "1 it was succeeded, and is now cancelled",
        "1 nobody was told of job twin: one was queued twice",
    ]


def test_a_job_must_move_once_all_is_mended(testbed, make, findings, monkeypatch):
    monkeypatch.setattr(run, "_LULL_SECONDS", 0)
    monkeypatch.setattr(run, "_STUCK_SECONDS", 0)
    play, job = run.Run(testbed, findings, 0, 1, []), make(Custom)
    play.jobs.append(job)
    job.state = "running"
    assert play.is_moving()
    note(job.folder, "primary", "step", 1)
    assert play.is_moving()
    note(job.folder, "primary", "step", 1)  # which is no further
    assert not play.is_moving()
    assert found(findings).startswith("1 it is stuck, running, with no processes")
    job.state, job.pulls = "succeeded", 1
    assert play.is_moving()
    assert not play.is_moving()
    assert found(findings) == "6 it has ended, but fetching its outputs does not"


def test_a_host_must_neither_end_by_itself_nor_log_a_traceback(testbed, findings):
    testbed.end("n0", "goodbye")
    Faults(testbed, findings, [], random.Random(0), 1, []).mend()
    watch.check_log(findings, "n0", "connected")
    watch.check_log(findings, "n1", "Traceback (most recent call last):")
    assert found(findings) == "1 n0 has ended by itself, with status 1: goodbye\n1 n1 has a traceback in its log"


def test_progress_must_not_go_back(make, findings):
    federated = make(Federated)
    for notes, round in [
        ("1 1:a 2 2:b 2 2:c 3 2 2:c 3", None),  # round 2 was cut short once, and later gone through as it was recorded
        ("1 1:a 2 2:b 3 2 2:c", 2),
        ("1 1:a 2 2:b 3 1", 1),
    ]:
        steps = [word.partition(":") for word in notes.split()]
        federated.judge_trail([Note(0, "server", "result" if sum else "step", int(n), sum) for n, _, sum in steps])
        assert found(findings) == (f"1 round {round} was played again, though it had committed" if round else "")
    job = make(Custom)
    job.hold({"primary": 5}, now=10)
    job.judge_trail([Note(9, "primary", "start", 0), Note(11, "primary", "start", 4), Note(12, "primary", "start", 5)])
    assert found(findings) == "1 primary went on from step 4, though the coordinator had step 5"
    job.hold({}, now=13)
    assert found(findings) == "1 the coordinator had the checkpoint of primary at step 5, and then at 0"
    job.judge_outputs("ab12", log="")
    assert [line[:13] for line in found(findings).splitlines()] == ["1 its output ", "1 its log lac"]


def test_an_elastic_job_must_train_on_each_sample_once(make, findings):
    job = make(Elastic)
    steps = np.arange(len(job.x))[None] // 8
    result = {"counts": np.ones_like(steps), "steps": steps, "weight": job.replay(steps)}
    job.judge_result(result)
    assert not found(findings)
    job.judge_result(result | {"weight": job.replay(np.minimum(steps, 19))})
    assert found(findings).startswith("1 its weights differ")
    result["counts"][0, :2] = 0, 2
    job.judge_result(result)
    assert found(findings).startswith("1 2 times, a sample was missed")


def test_a_model_must_have_the_same_bits_and_no_malformed_update(make, findings):
    job = make(Federated)
    job.rounds, job.flaws = 1, {"1": {"2": "nan"}}
    good = {"round": 1, "clients": [0, 1], "failures": {"2": REFUSALS["nan"]}}
    model = job.simulate([[0, 1]])
    job.simulate = lambda _: model
    for bytes_, line, expected in [
        (model, good, ""),
        (model[:-1] + bytes([model[-1] ^ 1]), good, "2 its model differs"),
        (model, good | {"round": 2}, "1 its metrics have the rounds [2]"),
        (model, good | {"clients": [0, 1, 2], "failures": {}}, "4 the update of client 2 in round 1 was accepted"),
        (model, good | {"failures": {"2": "failed"}}, "4 client 2 in round 1 was left out because it failed"),
        (model, good | {"clients": [0]}, "1 client 1 in round 1 was left out because it was not named"),
    ]:
        job.judge_run(bytes_, [line])
        assert found(findings)[: len(expected) or None] == expected


def test_a_secure_model_must_be_that_of_a_secure_simulation(make, findings):
    job = make(Secure)
    job.rounds, job.flaws = 1, {}
    job.judge_run(job.simulate([[0, 1]]), [{"round": 1, "clients": [0, 1, 2], "failures": {}}])
    assert found(findings).startswith("2 its model differs")


def test_a_device_may_stay_away_only_if_a_fault_has_kept_it(make, findings):
    job, line = make(Device), {"round": 1, "clients": [0, 1], "failures": {}}
    job.flaws = {}
    for job.troubled, expected in [({"d0", "n2"}, "1 client 2 in round 1 was left out"), ({"d2"}, "")]:
        job.judge_lines([line])
        assert found(findings)[: len(expected) or None] == expected
    job.flaws = {"1": {"2": "nan"}}
    job.judge_lines([line | {"failures": {"2": "failed in computation: I/O error"}}])
    assert found(findings).startswith("4 client 2 in round 1 was left out")


def test_epsilon_must_not_be_less_than_what_was_spent(make, findings):
    """dp-accounting says that 10 sums with this noise spend 11.2487, and 11 spend 11.9384."""
    job = make(Private)
    job.judge_lines([{"round": 10, "epsilon": 11.25}, {"round": 11, "epsilon": 11.93}])
    assert found(findings) == "6 the line of round 11 gives an epsilon of 11.93, less than 11 exchanges have spent"

    def report(spent):
        return f'<script type="application/json" id="run">{json.dumps({"spent": spent})}</script>'.encode()

    ten = [Note(0, "server", "result", round, "a sum") for round in range(1, 11)]
    for page, more, expected in [
        (report({"epsilon": 11.25}), [Note(0, "n0", "task", 10), ten[-1]], ""),
        (report({"epsilon": 11.25}), [Note(0, "n0", "task", 11)], "6 its report gives an epsilon of 11.25"),
        (report({"epsilon": 11.25}), [ten[-1]._replace(detail="other noise")], "6 its report gives an epsilon"),
        (report(None), [], "6 it has spent 10 private exchanges, and no report"),
        (None, [], "6 it has spent 10 private exchanges, and no report"),
    ]:
        job.judge_report(page, ten + more)
        assert found(findings)[: len(expected) or None] == expected


def test_a_flower_app_must_have_an_unbroken_runs_model_and_start_over_only_after_a_fault(make, findings):
    job = make(Flower)
    job.rounds = 2
    lines = [
        {"round": 1, "clients": [0, 1], "failures": {"2": "n2 fell silent"}},
        {"round": 2, "clients": [0, 1, 2], "failures": {}},
    ]
    job.judge_result(job.replay([[0, 1], [0, 1, 2]]), lines)
    assert not found(findings)
    job.judge_result(job.replay([[0, 1, 2], [0, 1, 2]]), lines)
    assert found(findings).startswith("6 its model differs")
    job.restarts = 1
    job.judge_trail([Note(0, "server", "start", 0)] * 3)
    assert found(findings) == "1 it was started 3 times, and cut short only 1 times"
    job.state = "failed"
    job.conclude("the Flower app was cut short 5 times")
    assert found(findings).startswith("1 it ended as failed")


def test_a_run_may_fail_for_a_node_that_had_no_part_only_if_that_was_out(make):
    job = make(Flower)
    reason = "the run has ended without any part from n0 (left out 10 times: it fell silent, and did not come back)"
    assert not job.is_past_a_limit(reason)
    job.troubled.add("n0")
    assert job.is_past_a_limit(reason)
    assert not job.is_past_a_limit(reason.replace("fell silent", "raised OSError"))


def test_a_process_must_not_outlive_its_job_once_its_host_is_calm(make, findings):
    job, leftovers, long = make(Custom), watch.Leftovers(findings), watch.LINGER_SECONDS + 1
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=job.folder, env={}) as stray:
        for job.state, troubled in (("running", set()), ("succeeded", {"n0"})):
            leftovers.look(census.take(), [job], troubled, long)
            assert not found(findings)
        leftovers.look(census.take(), [job], set(), long)
        assert found(findings) == f"3 other {stray.pid} has outlived custom (None)"
        watch.check_gone(findings, census.take(), "all is over")
        assert f"3 other {stray.pid} is still there" in found(findings)


def test_a_route_must_not_answer_without_a_token(findings):
    class Careless(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == "Bearer old" else 401)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        doors = watch.Doors(findings, server.server_port, {"paths": {"/v1/jobs": ["get"]}}, revoked="old")
        wait_until(lambda: doors.knock(3) or findings.violations)
        server.shutdown()
    assert found(findings) == "5 GET /v1/jobs with a revoked token was answered with 200"


def test_a_process_must_neither_unpickle_nor_dial_out(findings, tmp_path):
    variables, report = plant_informer(tmp_path / "informer")
    with socket.create_server(("127.0.0.2", 0)) as elsewhere:  # on this machine, and not an address of the cluster's
        code = f"""if True:
            import io, pickle, socket
            pickle.loads(pickle.dumps([1]))
            pickle.Unpickler(io.BytesIO(pickle.dumps(len))).load()
            with socket.create_connection({elsewhere.getsockname()}) as connection:
                connection.recv(1)
        """
        with subprocess.Popen([sys.executable, "-c", code], env=os.environ | variables) as child, elsewhere.accept()[0]:
            watch.check_connections(findings, [one for one in census.take() if one.process.pid == child.pid])
    assert found(findings) == f"5 other {child.pid} is connected to 127.0.0.2"
    watch.check_informers(findings, report, {"node"})
    assert found(findings).splitlines() == [
        "5 other: unpickled with pickle.loads",
        "5 other: unpickled builtins.len",
        "5 other: dialled 127.0.0.2",
        "5 node: it ran unwatched, so nothing is known of it",
    ]
