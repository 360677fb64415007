import ctypes
import logging
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from covey.core.errors import CoveyError, UsageError
from covey.core.process.hardware import worker_environment
from covey.federated import Collect, Result
from covey.federated.aggregate.accumulator import QuickWeightedSum
from covey.federated.fleets.local import slot
from tests.federated.apps import attempts, gather_once, run_server


def noise(client):
    """Of very different sizes, so that any change in the order of the sum shows."""
    outlier = client.index % 10 == 3
    return Result(client.rng.normal(size=50) * 10.0 ** client.rng.integers(-8, 8), 1e-6 if outlier else client.seed)


def mean_bytes(task, count=47, **options):
    return gather_once(task, count=count, **options).value.tobytes()


def test_the_bits_are_the_same_at_any_worker_count():
    def uneven(client):
        time.sleep(0.2 * (client.index == 1))  # so that groups finish out of order
        return noise(client)

    assert {mean_bytes(uneven, workers=workers) for workers in (1, 2, 5, 13)} == {mean_bytes(noise)}


def test_sums_that_wait_on_disk_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(slot, "_ARENA_BYTES", 0)

    def first_is_last(client):
        while client.index == 0 and not (client.out.parent / "client-46").exists():
            time.sleep(0.01)
        attempts(client)
        return noise(client)

    assert mean_bytes(first_is_last, workers=2) == mean_bytes(noise)


def test_a_lost_worker_costs_a_retry_and_no_bits(tmp_path):
    def flaky(client):
        client.state["calls"] = client.state.get("calls", 0) + 1
        if attempts(client) <= {5: 2, 6: 1}.get(client.index, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        return Result(noise(client).value * client.state["calls"])

    def steady(client):
        return Result(noise(client).value)

    def server(run, task):
        for _ in run.rounds(1):
            mean = run.gather(task.bind()).value
        return {"mean": mean}

    model = run_server(server, flaky, clients=47, workers=2, out=tmp_path).model
    assert model["mean"].tobytes() == mean_bytes(steady)
    tries = [(tmp_path / f"clients/client-{index}/attempts").stat().st_size for index in range(4, 8)]
    assert tries == [1, 3, 2, 1]


def test_a_worker_lost_while_adding_leaves_no_trace():
    def sabotage(client):
        if client.index == 6 and attempts(client) == 1:

            def die_half_way(total, flat, weight):
                total.arrays[()][:10] += 1
                os._exit(1)

            QuickWeightedSum.add = die_half_way
        return noise(client)

    assert mean_bytes(sabotage, workers=2) == mean_bytes(noise)


@pytest.mark.services
def test_a_task_that_keeps_crashing_or_hangs_costs_only_its_client():
    def troubled(client):
        if client.index == 5:
            ctypes.string_at(0)
        if client.index == 9:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        if client.index == 21:
            os.kill(os.getpid(), signal.SIGSTOP)
        return noise(client)

    gathered = gather_once(troubled, count=47, workers=2, deadline=2)
    assert gathered.failures == {
        5: "lost its worker 3 times; the last one was killed by SIGSEGV",
        9: "passed the deadline of 2 s",
        21: "passed the deadline of 2 s",
    }
    assert gathered.value.tobytes() == mean_bytes(lambda c: None if c.index in (5, 9, 21) else noise(c))


def test_an_exception_is_not_retried(tmp_path):
    def train(client):
        return Result(attempts(client) / client.index)

    run_server(lambda run, task: run.log(mean=run.gather(task.bind()).value), train, workers=1, out=tmp_path)
    assert (tmp_path / "clients/client-0/attempts").read_text() == "."


def test_workers_stay_warm_and_one_that_dies_idle_is_replaced():
    def server(run, task):
        for round in run.rounds(3):
            pid = int(run.gather(task.bind()).value)
            run.log(pid=pid)
            if round == 2:
                os.kill(pid, signal.SIGKILL)

    pids = [line["pid"] for line in run_server(server, lambda client: Result(os.getpid()), workers=1).metrics]
    assert os.getpid() != pids[0] == pids[1] != pids[2]
    assert not psutil.Process().children()


def test_with_no_workers_tasks_run_here_and_are_late_all_the_same():
    def train(client):
        time.sleep(1.1 * (client.index == 1))
        return Result(os.getpid())

    gathered = gather_once(train, workers=0, deadline=1)
    assert (gathered.value, list(gathered.failures)) == (os.getpid(), [1])


@pytest.mark.parametrize(("workers", "threads"), [(0, 1), (2, 1), (1, 2)])
def test_threads_are_capped_for_tasks_only(workers, threads, monkeypatch):
    def blas_threads(client=None):
        import threadpoolctl

        return Result(max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))

    def server(run, task):
        run.log(task=run.gather(task.bind()).value, server=blas_threads().value)

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "8")
    before = blas_threads().value
    line = run_server(server, blas_threads, workers=workers, threads=threads).metrics[0]
    assert (line["task"], line["server"]) == (min(threads, len(os.sched_getaffinity(0))), before)


def test_workers_are_spread_over_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-5f")

    def server(run, task):
        run.log(gpus=[result.value for result in run.gather(task.bind(), aggregate=Collect()).value.values()])

    outcome = run_server(server, lambda client: Result(os.environ["CUDA_VISIBLE_DEVICES"]), clients=3, workers=3)
    assert outcome.metrics[0]["gpus"] == ["3", "GPU-5f", "3"]
    assert worker_environment(1, 1, {"CUDA_VISIBLE_DEVICES": "-1"})["CUDA_VISIBLE_DEVICES"] == "-1"


def test_what_a_worker_cannot_take_is_explained():
    generator = (n for n in range(3))
    with pytest.raises(UsageError, match="cannot be sent to a worker"):
        gather_once(lambda client: Result(next(generator)), workers=1)


def test_workers_that_die_loading_the_app_end_the_run():
    class Fatal:
        def __reduce__(self):
            return os._exit, (7,)

    fatal = Fatal()
    with pytest.raises(CoveyError, match="a worker exited with status 7 while loading the app"):
        gather_once(lambda client: Result(fatal), workers=1)


def test_an_app_typed_into_an_interpreter_runs_and_resumes(tmp_path):
    cell = f"""
import functools
import numpy as np
from covey.federated import App, FedAvg, Result

app = App()
STEP = 2

@functools.cache
def load(index):
    return index * STEP

@app.task
def train(client, model):
    return Result({{"w": model["w"] + load(client.index)}})

@app.server
def main(run, rounds=1):
    return FedAvg().fit(run, train, {{"w": np.zeros(1)}}, rounds=rounds)

print(app.run(clients=3, workers=2, out={str(tmp_path)!r}, resume=True, settings=SETTINGS).model["w"])
"""

    def type_in(text):
        done = subprocess.run([sys.executable, "-"], input=text, text=True, capture_output=True)
        return done.stdout or done.stderr

    assert type_in("SETTINGS = {}" + cell) == "[2.]\n"
    assert type_in("\n\nSETTINGS = {'rounds': 3}" + cell) == "[6.]\n"
    assert "the code has changed: load()" in type_in("SETTINGS = {'rounds': 3}" + cell.replace("* STEP", "+ STEP"))


def test_a_failure_is_shown_while_its_batch_still_runs(tmp_path, caplog):
    class Release(logging.Handler):
        def emit(self, record):
            (tmp_path / "shown").touch()

    def train(client):
        assert client.index > 0
        while not (tmp_path / "shown").exists():
            time.sleep(0.01)
        return Result(1)

    logging.getLogger("covey").addHandler(handler := Release())
    try:
        assert gather_once(train, count=40, workers=1).value == 1
    finally:
        logging.getLogger("covey").removeHandler(handler)
    assert "assert client.index > 0" in caplog.text
