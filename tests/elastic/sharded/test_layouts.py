"""State that is saved under one sharding, and restored under the same or another."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.elastic import mortal
from tests.elastic.launcher.rendezvous.test_per_node import ended, nodes  # noqa: F401

pytestmark = pytest.mark.services

LAYOUTS = Path(__file__).with_name("layouts.py").read_text()
STORED = Path(__file__).parents[2] / "stored"


def train(covey, plan, *flags, workers):
    """Each entry of the plan is a sharding, and the step at which the workers die or, in the last, break off."""
    for mark in covey.folder.glob("deaths/*"):
        mark.unlink()
    covey.write("plan.json", json.dumps(plan))
    return mortal.launch(covey, LAYOUTS, *flags, workers=workers)


def test_training_goes_on_under_every_other_sharding_and_size_and_loads_whole(covey):
    import torch

    from covey import elastic

    (expected,), _ = train(covey, [["ddp", 40]], "--out=plain", workers=1)
    assert expected["losses"][-1] < expected["losses"][0] / 3

    layouts = ["ddp", "fsdp", "2d", "2d", "hsdp", "hsdp", "zero", "zero", "tp", "tp", "ddp", "zero", "2d"]
    plan = [[layout, 2 * number + 3] for number, layout in enumerate(layouts)]
    _, stderr = train(covey, plan, "--out=out", workers=4)
    assert re.findall(r"from step (\d+)", stderr) == [str(step) for step in range(2, 26, 2)]
    reports, stderr = train(
        covey, [["fsdp", 31], ["zero", 35], ["fsdp", 40]], "--out=out", "--resume", "--force", workers=3
    )
    assert re.findall(r"from step (\d+)", stderr) == ["27", "30", "34"]
    for report in reports:
        for name, value in expected.items():
            np.testing.assert_allclose(report[name], value, atol=1e-4, err_msg=name)

    loaded, plain = elastic.load(covey.folder / "out"), elastic.load(str(covey.folder / "plain"))
    assert {name: one.tolist() for name, one in loaded["model"].items()}.items() < reports[0].items()
    assert loaded["losses"] == reports[0]["losses"]
    for name in ("model", "average"):
        torch.testing.assert_close(loaded[name], plain[name], atol=1e-4, rtol=0)
    torch.testing.assert_close(loaded["optimizer"]["state"], plain["optimizer"]["state"], atol=1e-4, rtol=0)


MIXED = """
    import torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    import mortal
    from covey import elastic

    def whole(value):
        if isinstance(value, dict):
            return {str(key): whole(item) for key, item in value.items()}
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        return value.tolist() if hasattr(value, "tolist") else value

    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)), mesh=mesh)
    optimizer = torch.optim.RMSprop(model.parameters())
    state = elastic.State(model=model, optimizer=optimizer, made_later={"both": {}})
    for step in state.steps(2):
        optimizer.zero_grad()
        model(torch.randn(4, 3) * (1 + rank)).pow(3).sum().backward()
        optimizer.step()
        state.made_later["best"] = model[0].weight.detach().clone()
        state.made_later["both"] = {"rank": rank, "bias": model[0].bias.detach().clone()}
    mortal.report(**whole({"later": state.made_later, "model": model.state_dict(), "moments": optimizer.state_dict()}))
    dist.destroy_process_group()
"""


def test_a_new_rank_gets_its_shards_but_not_the_values_that_differed_beside_them(covey):
    before, _ = mortal.launch(covey, MIXED, "--out=out", workers=2, dies=False)
    *old, new = mortal.launch(covey, MIXED, "--out=out", "--resume", workers=3, dies=False)[0]
    assert old == before
    assert before[0]["model"]["1.running_mean"] != before[1]["model"]["1.running_mean"]
    assert new["model"] == before[0]["model"] | {"1.running_mean": [0] * 5, "1.running_var": [1] * 5}
    assert new["moments"] == before[0]["moments"]
    assert new["later"] == {"best": new["model"]["0.weight"], "both": {"bias": new["model"]["0.bias"]}}


REFUSED = """
    import torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DTensor, Partial, Shard
    import mortal
    from covey import elastic

    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    replicas = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(rank)
    rows = torch.ones(1 + 2 * rank)

    def too_early():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        return dict(model=fully_shard(model, mesh=mesh), optimizer=optimizer)

    def overlapping():
        model = nn.Linear(4, 4)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, overlap_with_ddp=True)
        return dict(model=model, zero=zero)

    cases = dict(
        partial=lambda: dict(loss=DTensor.from_local(torch.ones(2), mesh, [Partial()])),
        uneven=lambda: dict(rows=DTensor.from_local(rows, mesh, [Shard(0)], shape=(4,), stride=(1,))),
        shapes=lambda: dict(model=fully_shard(nn.Linear(4 + rank, 4), mesh=mesh)),
        stages=lambda: dict(model=fully_shard(nn.Linear(4, 4), mesh=mesh) if rank else nn.Linear(4, 4)),
        replicas=lambda: dict(model=fully_shard(nn.Linear(4, 4), mesh=replicas)),
        meta=lambda: dict(model=fully_shard(nn.Linear(4, 4, device="meta"), mesh=mesh)),
        first=lambda: dict(model=FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))),
        too_early=too_early,
        overlapping=overlapping,
    )
    said = {}
    for name, objects in cases.items():
        given = objects()
        try:
            elastic.State(**given)
        except ValueError as error:
            said[name] = str(error)
    mortal.report(**said)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_a_sharding_that_cannot_be_restored_or_on_which_ranks_disagree_is_refused_at_the_start(covey):
    reports, _ = mortal.launch(covey, REFUSED, workers=2, dies=False)
    expected = {
        "partial": "cannot save loss, which has the placement Partial",
        "uneven": "cannot save rows: its shard here has the shape",
        "shapes": r"disagree on model.weight: it is torch.float32 \(4, 4\) as Shard\(0\) .* \(4, 5\) .* on rank 1",
        "stages": "disagree on model.weight: it is missing or not sharded on rank 0",
        "replicas": "disagree on model.weight: it is replicated, but has other values on rank 1",
        "meta": "on the meta device",
        "first": "FSDP2's fully_shard",
        "too_early": "SGD trains 2 parameters that elastic.State was not given",
        "overlapping": "overlap_with_ddp",
    }
    assert len(reports) == 2
    for report in reports:
        assert {name: why for name, why in expected.items() if not re.search(why, report.get(name, ""))} == {}, report


ZERO = """
    import torch, torch.distributed as dist
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from covey import elastic

    dist.init_process_group("gloo")
    model = torch.nn.Linear(2, 2)
    elastic.State(model=model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
"""


def test_nodes_that_have_no_key_to_copy_shards_with_are_refused_at_the_start(covey, nodes):  # noqa: F811
    script = covey.folder / covey.write("zero.py", ZERO)
    for command in [nodes.ranked("ab"[rank], rank, script) for rank in range(2)]:
        assert "set COVEY_RENDEZVOUS_KEY to the same secret on every node" in ended(command, 1)[1]


def test_load_opens_what_earlier_releases_saved_and_refuses_what_is_no_checkpoint(tmp_path):
    import safetensors.torch

    from covey import elastic
    from covey.core.errors import CoveyError

    for run in ("elastic-1", "elastic-2"):
        (path,) = (STORED / run).glob("checkpoints/*")
        tensors = safetensors.torch.load_file(path)
        for place in (path, path.parent, STORED / run):
            model = elastic.load(place)["model"]
            assert model
            assert all(tensor.equal(tensors[f"model.{name}"]) for name, tensor in model.items())

    sharded = elastic.load(STORED / "elastic-2-sharded")  # of layouts.py, under FSDP2 over tensor parallelism
    biases = [0.1183, -0.1581, -0.1955, -0.2855, -0.1268, 0.1947, -0.0451, -0.4244, -0.3954, 0.0469]
    assert sharded["model"]["up.bias"].tolist() == pytest.approx(biases, abs=1e-4)

    (tmp_path / "notes").write_text("no checkpoint")
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / path.name).write_bytes(path.read_bytes()[:-1] + b"?")
    refusals = {
        ".": "holds no checkpoint",
        "none": "there is no",
        "notes": "not one of Covey's",
        "bad": "is damaged",
        f"bad/{path.name}": "does not match its checksum",
    }
    for name, why in refusals.items():
        with pytest.raises(CoveyError, match=why):
            elastic.load(tmp_path / name)
