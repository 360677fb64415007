"""`state.log`, through restarts, resumes and changes of node."""

import json

import pytest

from tests.cluster import SHORT_TIMEOUTS
from tests.elastic.launcher.test_nodes import join, launch
from tests.processes import wait_until

pytestmark = pytest.mark.services

START = """
    import os, signal, sys, time
    import torch, torch.distributed as dist
    from covey import elastic

    dist.init_process_group("gloo")
    rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    state = elastic.State(model=model, optimizer=optimizer, save_every=4)

    def loss():
        return (model(torch.ones(1)) - 3).square().sum()

    def train():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value

    def die():
        time.sleep(0.3)  # so that the steps that are about to be lost have been written
        os.kill(os.getpid(), signal.SIGKILL)
"""
EPOCHS = """
    state.log(baseline=loss())
    for epoch in range(3):
        for _ in state.steps(10):
            state.log({"train/loss": train()}, rank=rank, attempt=attempt)
            if rank:
                state.log(last_stage=state.step)
            if state.step == 1 and not rank:
                state.log(nan=float("nan"), note=f"the key is {os.environ['API_KEY']}", by={"a": torch.ones(2)})
            if (state.step, attempt, rank) in ((14, 0, 1), (26, 1, 0)) and not os.path.exists("mended"):
                die()
            time.sleep(0.3 * (state.step in (12, 24)))
            dist.barrier()
        state.log(validation=loss())
    if rank:
        state.log(final=1, validation=-1)
"""


def rows_in(text):
    return [json.loads(line) for line in text.splitlines()]


def test_each_step_is_logged_once_through_a_restart_and_a_resume(covey):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    covey.write("train.py", START + EPOCHS)
    flags = ("launch", "--nproc-per-node=2", "--out=run", "--env=API_KEY=hunter2-hunter2", "--tensorboard=board")
    covey(*flags, "--max-restarts=1", "train.py", status=1)
    assert rows_in((covey.folder / "run/metrics.jsonl").read_text())[-1]["step"] > 24  # which is its last save
    covey.write("mended", "")
    covey(*flags, "--resume", "train.py")
    first, *rows = rows_in((covey.folder / "run/metrics.jsonl").read_text())
    assert first == {"step": 0, "baseline": rows[0]["train/loss"]}
    assert [(row["step"], row["rank"], row["last_stage"]) for row in rows] == [(at + 1, 0, at) for at in range(30)]
    assert [row["attempt"] for row in rows] == [0] * 12 + [1] * 12 + [0] * 6
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] / 50
    assert [row["step"] for row in rows if row.keys() & {"validation", "baseline"}] == [10, 20, 30]
    assert [rows[at]["validation"] for at in (9, 19)] == [rows[at]["train/loss"] for at in (10, 20)]
    assert (rows[1]["nan"], rows[1]["note"], rows[1]["by"]) == (None, "the key is ***", {"a": [1, 1]})
    assert (rows[-1]["final"], rows[-1]["validation"] > 0) == (1, True)
    (run,) = (covey.folder / "board").iterdir()
    points = EventAccumulator(str(run)).Reload().Scalars("attempt")
    assert [(point.step, point.value) for point in points] == [(row["step"], row["attempt"]) for row in rows]


def test_a_script_that_loops_by_itself_logs_at_its_optimisers_steps(covey):
    loop = """
    for step in range(state.step, 10):
        state.log(loss=train())
        if step % 4 == 3:
            state.save()
        if (step, attempt) in ((5, 0), (8, 1)):
            die()
    """
    covey.write("train.py", START + loop)
    covey("launch", "--max-restarts=2", "--out=run", "train.py")
    rows = rows_in((covey.folder / "run/metrics.jsonl").read_text())
    assert [row["step"] for row in rows] == list(range(1, 11))
    assert [row["loss"] for row in rows] == sorted({row["loss"] for row in rows}, reverse=True)


def test_a_node_that_has_joined_takes_over_with_all_the_metrics(covey, cluster):
    loop = f"""
    for step in state.steps(10**6):
        value = train()
        if not rank:
            state.log(loss=value, world=dist.get_world_size())
        time.sleep(0.02)
        if dist.get_world_size() == 1 and os.path.exists({str(covey.folder / "end")!r}):
            break
    """
    covey.write("train.py", START + loop)

    def worlds():
        if not any("metrics-" in one["name"] for one in cluster.api("GET", f"/v1/jobs/{job}/outputs")):
            return []
        cluster("pull", job, "--out=run")
        return [row["world"] for row in rows_in((covey.folder / "run/metrics.jsonl").read_text())]

    join(cluster.start_server(timeouts=SHORT_TIMEOUTS), "a")
    job = launch(cluster, "--nnodes=1:2", "train.py")
    wait_until(lambda: cluster.job(job)["training"] and cluster.job(job)["training"]["step"], 60)
    join(cluster, "b")
    wait_until(lambda: cluster.job(job)["training"]["workers"] == 2, 60)
    wait_until(lambda: worlds().count(2) > 8, 60)
    covey.write("end", "")
    cluster.kill(cluster.nodes["a"])
    cluster("wait", job)
    cluster("pull", job, "--out=run", "--tensorboard=board")
    rows = rows_in((covey.folder / "run/metrics.jsonl").read_text())
    assert [row["step"] for row in rows] == list(range(1, cluster.job(job)["training"]["step"] + 1))
    assert (rows[0]["world"], rows[-2]["world"], rows[-1]["world"]) == (1, 2, 1)
    assert rows[-1]["loss"] < rows[0]["loss"] / 10
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = (covey.folder / "board").iterdir()
    assert len(EventAccumulator(str(run)).Reload().Scalars("loss")) == len(rows)


def test_values_become_json_or_are_refused_by_name():
    import numpy as np
    import torch

    from covey.core.errors import UsageError
    from covey.elastic.training.metric_values import as_metrics

    total = torch.ones(1, requires_grad=True).bfloat16()
    given = {"a": total, "b": np.float32(0.5), "c": np.array([np.inf, 2]), 3: (True, 10**400), "e": np.int8(3)}
    assert json.dumps(as_metrics(given)) == '{"a": 1.0, "b": 0.5, "c": [null, 2.0], "3": [true, null], "e": 3}'
    cycle = []
    cycle.append(cycle)
    for value, why in [(object(), "is of the type object"), (torch.zeros(64, 64), "has 4,096"), (cycle, "is nested")]:
        with pytest.raises(UsageError, match=f"state.log: by/x {why}"):
            as_metrics({"by": {"x": value}})
    with pytest.raises(UsageError, match="adds the step itself"):
        as_metrics({"step": 1})
