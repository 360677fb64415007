"""What scripts under FSDP2 do beside the plain step: gradient accumulation, saves of their own, odd optimisers."""

import json
import re

import numpy as np
import pytest

from tests.elastic import mortal

pytestmark = pytest.mark.services

ACCUMULATING = """
    import torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    import mortal
    from covey import elastic

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    x = torch.randn(4, 2, 8, 3)[:, dist.get_rank()].repeat(3, 1, 1)
    shards = init_device_mesh("cpu", (2,))
    replicas = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    halves = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    models = torch.nn.ModuleDict(dict(
        always=fully_shard(torch.nn.Linear(3, 2), mesh=shards),
        once=fully_shard(torch.nn.Linear(3, 2), mesh=shards),
        mixed=fully_shard(torch.nn.Linear(3, 2), mesh=shards, mp_policy=halves),
        hybrid=fully_shard(torch.nn.Linear(3, 2), mesh=replicas),
    ))
    optimizer = torch.optim.SGD(models.parameters(), lr=0.05)
    state = elastic.State(models=models, optimizer=optimizer, losses=[], save_every=1)
    for name, model in models.items():
        for step in state.steps(12):
            if step in (3, 7):
                dist.barrier()
                mortal.die_once(name, step)
            is_last = step % 4 == 3
            if name == "hybrid":
                model.set_requires_all_reduce(is_last)
            elif name != "always":
                model.set_requires_gradient_sync(is_last)
            loss = (model(x[step]) - x[step, :, :2]).pow(2).mean()
            loss.backward()
            state.losses.append(loss.item())
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
    mortal.report(losses=state.losses, weights=[one.full_tensor().tolist() for one in models.parameters()])
    dist.destroy_process_group()
"""


def test_no_save_falls_among_accumulated_gradients_even_before_the_first_update(covey):
    expected, _ = mortal.launch(covey, ACCUMULATING, "--out=plain", workers=2, dies=False)
    losses = np.reshape(expected[0]["losses"], (4, 3, 4)).mean(2)
    assert all(losses[:, -1] < losses[:, 0])
    reports, stderr = mortal.launch(covey, ACCUMULATING, "--out=out", workers=2)
    assert "restart 8 of" in stderr
    assert reports == expected


FACTORED = """
    import os, torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    import mortal
    from covey import elastic

    class Factored(torch.optim.Optimizer):
        # As Adafactor, whose moments have shapes of their own. torch's cannot step DTensors.
        def __init__(self, weights, lr):
            super().__init__(weights, {"lr": lr})

        @torch.no_grad()
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                moments, squares = self.state[weight], weight.grad.square()
                if not moments:
                    moments["rows"] = torch.zeros_like(squares.sum(1, keepdim=True))
                    moments["columns"] = squares.new_zeros(1, weight.shape[1])
                moments["rows"].add_(squares.sum(1, keepdim=True))
                moments["columns"].add_(squares.sum(0, keepdim=True))
                weight.sub_(weight.grad / (moments["rows"] + moments["columns"]).sqrt() * self.param_groups[0]["lr"])

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    x = torch.randn(16, 7)
    model = torch.nn.Sequential(torch.nn.Linear(7, 5, bias=False), torch.nn.Linear(5, 3, bias=False))
    if dist.get_world_size() == 1 or os.environ["TORCHELASTIC_RESTART_COUNT"] in "02":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), Factored, lr=0.3)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = Factored(model.parameters(), lr=0.3)
    state = elastic.State(model=model, optimizer=optimizer, losses=[], save_every=100)
    for step in state.steps(15):
        if step and not step % 3:
            dist.barrier()
            mortal.die_once(step)
        optimizer.zero_grad()
        loss = (model(x) - x[:, :3]).pow(2).mean()
        loss.backward()
        optimizer.step()
        state.losses.append(loss.item())
        state.log(loss=loss)
        if step % 3 == 1:
            state.save()
    mortal.report(losses=state.losses)
    dist.destroy_process_group()
"""


def test_moments_of_odd_shapes_plain_values_and_metrics_come_back_from_the_scripts_own_saves(covey):
    (expected,), _ = mortal.launch(covey, FACTORED, "--out=plain", dies=False)
    assert expected["losses"][-1] < expected["losses"][0] / 2
    reports, stderr = mortal.launch(covey, FACTORED, "--out=out", workers=2)
    assert re.findall(r"from step (\d+)", stderr) == ["2", "5", "8", "11"]
    np.testing.assert_allclose(reports[1]["losses"], expected["losses"], atol=1e-5)
    logged = map(json.loads, (covey.folder / "out/metrics.jsonl").read_text().splitlines())
    assert [line["loss"] for line in logged] == reports[0]["losses"]
