"""`parallelize` on real ranks: the same training under each plan, real limits on memory, restarts and resizes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import SHORT_TIMEOUTS
from tests.elastic import mortal
from tests.elastic.launcher.test_nodes import join, launch
from tests.processes import wait_until
from tests.runtimes.services import free_port

pytestmark = pytest.mark.services

HERE = Path(__file__).parent


def test_every_plan_trains_as_one_process_would_and_no_rank_hangs(covey):
    import torch

    from covey import elastic
    from tests.elastic.parallel import models

    assert covey("launch", "--nproc-per-node=4", HERE / "every_plan.py").stdout.count("checked") == 4
    with torch.device("meta"):
        model = models.Gpt()
    torch.manual_seed(0)
    plan = elastic.parallelize(
        model, optimizer=torch.optim.SGD, trial=lambda model, size: models.text_loss(model, models.texts(size))
    )
    torch.testing.assert_close(plan.full_state_dict(), torch.load(covey.folder / "first.pt"), atol=0, rtol=0)


def run_ranks(folder, way, ranks):
    """Start ranks as torchrun would, with no launcher. Return their exit statuses and their errors."""
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command, options = [sys.executable, HERE / "limited_gpt.py", way], {"stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen(command, cwd=folder, env=os.environ | shared | {"RANK": str(rank)}, **options)
        for rank in range(ranks)
    ]
    try:
        said = "".join(one.communicate(timeout=150)[1] for one in started)
    finally:
        for one in started:
            one.kill()
    return [one.wait() for one in started], said


def test_a_gpt_that_runs_out_of_memory_under_ddp_trains_within_it(tmp_path):
    statuses, said = run_ranks(tmp_path, "ddp", 2)
    assert all(statuses)
    assert "can't allocate memory" in said
    for way, ranks in (("alone", 1), ("plan", 2)):
        statuses, said = run_ranks(tmp_path, way, ranks)
        assert not any(statuses), said
    alone, *ranks = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("alone-0", "plan-0", "plan-1"))
    assert alone["losses"][-1] < alone["losses"][0] - 0.3
    for rank in ranks:
        assert rank["sharding"] != "ddp"
        assert rank["peak"] <= rank["memory"]
        assert rank["losses"] == pytest.approx(alone["losses"], rel=1e-4)


RESTARTED = """
import os
from pathlib import Path
import models, mortal, torch, torch.distributed as dist
from covey import elastic

dist.init_process_group("gloo")
torch.manual_seed(0)
ranks, data, trials = dist.get_world_size(), models.texts(64, 17), []

def trial(model, size):
    trials.append(size)
    return models.text_loss(model, models.texts(size, 17))

def optimizer(weights):
    return torch.optim.AdamW(weights, 0.01, eps=1e-4)

# The script pins another plan for each size, and a precision only at its first start.
sharding, is_first = {3: "zero", 2: "fsdp"}.get(ranks), ranks == 3
plan = elastic.parallelize(
    models.Gpt(), optimizer=optimizer, trial=trial, sharding=sharding, precision="float32" if is_first else None
)
if not dist.get_rank():
    is_lowered, is_kept = "lowered" in plan.reasons[0], "as the job began" in plan.reasons[2]
    with open("starts", "a") as starts:
        print(plan.sharding, bool(trials), is_lowered, is_kept, file=starts)
state = elastic.State(model=plan.model, optimizer=plan.optimizer, save_every=1)
for batch in state.batches(data, 32, epochs=5, shuffle=False):
    if batch.step == 2:
        mortal.die_once("killed")
    if batch.step == 4 and ranks == 3:
        torch.empty(1 << 60, dtype=torch.uint8) if not Path("resumed").exists() else exit(0)
    if batch.step == 7 and ranks == 2:
        exit(0)
    plan.optimizer.zero_grad()
    for piece in batch.split(plan.micro_batch):
        with plan.autocast():
            loss = models.text_loss(plan.model, piece.data)
        (loss * piece.scale).backward()
    plan.optimizer.step()
mortal.report(loss=loss.item())
"""


def test_a_restart_keeps_the_plan_and_a_resize_or_a_lack_of_memory_changes_it(covey):
    import torch

    from covey import elastic
    from tests.elastic.parallel import models

    covey.write("models.py", (HERE / "models.py").read_text())
    _, said = mortal.launch(covey, RESTARTED, "--out=out", "--max-restarts=2", workers=3, status=1)
    assert re.search("failed with .*can't allocate memory", said)
    covey.write("resumed", "")
    for workers in (3, 2, 1):
        reports, _ = mortal.launch(covey, RESTARTED, "--out=out", "--resume", workers=workers)
    assert (covey.folder / "starts").read_text().splitlines() == [
        "zero True False True",
        "zero False False True",  # after the kill
        "zero True True True",  # after running out of memory
        "zero True True True",  # after doing so again, and --resume
        "fsdp True False True",
        "ddp True False True",
    ]
    torch.manual_seed(0)
    alone = models.Gpt()
    optimizer = torch.optim.AdamW(alone.parameters(), 0.01, eps=1e-4)
    for rows in models.texts(64, 17).split(32) * 5:
        optimizer.zero_grad()
        models.text_loss(alone, rows).backward()
        optimizer.step()
    assert reports[0]["loss"] < 3.5  # from 4.2
    torch.testing.assert_close(elastic.load(covey.folder / "out")["model"], alone.state_dict(), atol=1e-4, rtol=1e-3)


NO_ROOM = """
import torch
from covey import elastic
from covey.core.errors import UsageError
from covey.elastic.parallel.measuring.memory import memory_in_use

def planned(memory):
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(64)))
    trial = lambda model, size: model(torch.ones(size, 512)).sum()
    return elastic.parallelize(model, optimizer=torch.optim.Adam, trial=trial, memory=memory, batch_size=1)

torch.optim.Adam([torch.ones(1)])  # which imports much
plan = planned(memory_in_use(torch.device("cpu")) + (400 << 20))  # training takes 256M, and two snapshots 384M
try:
    elastic.State(model=plan.model, optimizer=plan.optimizer)
except UsageError as error:
    print(error)
"""


def test_a_state_with_no_room_is_refused(covey):
    script = covey.write("train.py", NO_ROOM)
    said = covey("launch", "--out=out", script)
    assert re.search(r"with room for a State's snapshots, no plan fits .* It would take \d+M", said.stdout)


def test_the_advice_counts_a_peak_that_no_look_has_seen(covey):
    script = "import torch\nfrom covey import elastic\nelastic.State()\ntorch.ones(500 << 20, dtype=torch.uint8)"
    said = covey("launch", covey.write("train.py", script)).stderr
    assert 500 < float(re.search(r"peaked at ([\d.]+)M", said)[1]) < 1000


ON_NODES = """
import time
import torch, torch.distributed as dist
from covey import elastic

dist.init_process_group("gloo")
has_both = dist.get_world_size() == 4
plan = elastic.parallelize(
    torch.nn.Linear(4, 1),
    optimizer=lambda weights: torch.optim.SGD(weights, 0.1),
    trial=lambda model, size: model(torch.ones(size, 4)).sum(),
    sharding="hybrid",
    precision="bfloat16" if has_both else None,
)
state = elastic.State(model=plan.model, optimizer=plan.optimizer, save_every=1)
for step in state.steps(10_000 if has_both else state.step + 30):
    rows = torch.randn(32, 4)
    plan.optimizer.zero_grad()
    with plan.autocast():
        loss = (plan.model(rows) - rows[:, :1]).square().mean()
    loss.backward()
    plan.optimizer.step()
    if has_both:
        print("has saved" * (step == 5), end="\\n" * (step == 5))
        time.sleep(0.2)
assert loss < 0.01
print("ended with", plan.sharding, plan.precision)
"""


def test_the_precision_outlives_the_leading_node(covey, cluster):
    join(cluster.start_server(timeouts=SHORT_TIMEOUTS), "a", "b")
    job = launch(cluster, "--nnodes=1:2", "--nproc-per-node=2", "--memory=4G", covey.write("job/train.py", ON_NODES))
    wait_until(lambda: "has saved" in cluster.job_log(job), 90)
    cluster.kill(cluster.nodes[re.findall(r"starting 4 workers on (\w)", cluster.job_log(job))[-1]])
    cluster("wait", job)
    said = cluster.job_log(job)
    assert "hybrid sharding in groups of 2" in said
    assert "of its 1.8G (its share of the job's --memory)" in said
    assert "ended with fsdp bfloat16" in said
