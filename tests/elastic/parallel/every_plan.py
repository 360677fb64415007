"""For `covey launch` on four ranks: train each model under each sharding, beside a copy in this process alone."""

import copy
import io
import itertools
import warnings
from contextlib import nullcontext

import models
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from covey import elastic
from covey.core.errors import CoveyError, UsageError

warnings.simplefilter("error", UserWarning)
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
TEXT, POINTS = (models.texts(10), models.text_loss), (models.points(30), models.point_loss)


def planned(model, data, loss, **pins):
    def optimizer(weights):
        groups = [{"params": [one for one in weights if one.dim() == dim], "weight_decay": dim / 10} for dim in (1, 2)]
        return torch.optim.AdamW(groups, 0.01, eps=1e-3)

    def trial(model, size):
        return loss(model, data[torch.randint(len(data), (size,))])

    pins = {"precision": "float32", "batch_size": 10, "trial": trial} | pins
    return elastic.parallelize(model, optimizer=optimizer, **pins), optimizer


def train(model, optimizer, data, loss, pieces_of):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in range(3):
        optimizer.zero_grad()
        for number, piece in enumerate(pieces := pieces_of(data.roll(10 * step, 0)[:10])):
            is_paused = hasattr(model, "no_sync") and step == 1 and number < len(pieces) - 1
            with model.no_sync() if is_paused else nullcontext():
                (loss(model, piece[0]) * piece[1]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()


def check_training(make, data, loss, **pins):
    torch.manual_seed(0)
    alone = make()
    torch.manual_seed(rank)
    model = make()
    drawn = torch.get_rng_state()
    plan, optimizer = planned(model, data, loss, **pins)
    assert torch.equal(drawn, torch.get_rng_state())
    assert (plan.sharding, plan.checkpointing) == (pins["sharding"], 2 * pins["checkpointing"])

    def pieces_of(rows):
        count = -(-3 // plan.micro_batch)
        pieces = rows.tensor_split(ranks)[rank].tensor_split(count)
        return [(piece, len(piece) * ranks / len(rows)) for piece in pieces]

    before = loss(copy.deepcopy(alone), data).item()
    train(plan.model, plan.optimizer, data, loss, pieces_of)
    train(alone, optimizer(list(alone.parameters())), data, loss, lambda rows: [(rows, 1)])
    whole = plan.full_state_dict()
    assert loss(copy.deepcopy(alone), data) < before
    if not rank:
        torch.testing.assert_close(whole, dict(alone.state_dict()), atol=2e-5, rtol=1e-4)
    with torch.no_grad():
        if not rank or plan.sharding in ("fsdp", "hybrid"):
            torch.testing.assert_close(loss(plan.model.eval(), data), loss(alone.eval(), data), atol=1e-4, rtol=1e-4)
    return plan


for sharding, checkpointing in zip(("ddp", "zero", "hybrid", "fsdp"), itertools.cycle((True, False))):
    check_training(models.Gpt, *TEXT, sharding=sharding, checkpointing=not checkpointing, micro_batch=2)
    sharded = check_training(models.Awkward, *POINTS, sharding=sharding, checkpointing=checkpointing)
check_training(models.in_place, *TEXT, sharding="fsdp", checkpointing=False)


class Routed(torch.nn.Module):
    """Each layer is a bucket by itself. `route` says which a rank runs, and `how` in what way."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512, bias=False) for _ in range(3))

    def forward(self, x, route=(0, 1, 2), how=lambda layer, x: layer(x)):
        for number in route:
            x = how(self.layers[number], x)
        return x.square().mean()


def routed(sharding):
    return planned(Routed(), ROWS, lambda model, rows: model(rows), sharding=sharding, checkpointing=False)[0]


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


# The ranks use different weights, in different orders, some twice, and the backward pass has a collective of its own.
ROWS, ROUTES = torch.ones(2, 512, requires_grad=True), [(0, 1, 2), (2, 1, 2, 0), (1,), (2, 2)]
plan, alone = routed("ddp"), Routed()
for route in ROUTES:
    (alone(ROWS, route) / ranks).backward()
for options in ({}, {"how": reentrant}):
    plan.optimizer.zero_grad()
    rows = ROWS.clone()
    rows.register_hook(lambda _: dist.barrier())
    loss = plan.model(rows, ROUTES[rank], **options) / 2
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(
        *([one.grad for one in each.parameters()] for each in (plan.model, alone)), atol=1e-7, rtol=1e-4
    )
if not rank:
    plan.optimizer.step()
with pytest.raises(UsageError, match="in different steps"):
    plan.model(ROWS).backward()

plan, rows = routed("ddp"), ROWS.clone()
rows.register_hook(lambda _: 1 / 0)
with pytest.raises(ZeroDivisionError):
    plan.model(rows).backward()
plan.optimizer.zero_grad(set_to_none=False)
for go_on in (plan.model(ROWS).backward, plan.optimizer.step):
    with pytest.raises(UsageError, match="an earlier backward pass has failed"):
        go_on()

# Sharded blocks of one size, of which one rank skips one, or drops its result.
with pytest.raises(UsageError, match=r"runs the block layers\.2 while another runs the block layers\.1"):
    routed("fsdp").model(ROWS, (0, 1) if rank else (0, 2))
plan = routed("fsdp")
loss = plan.model(ROWS, how=lambda layer, x: (layer(x), x)[not rank and layer is plan.model.layers[1]])
with pytest.raises(UsageError, match=r"through layers\.1 while another takes gradients through layers\.0"):
    loss.backward()

# A sharded model holds a table, and the two are clipped together.
torch.manual_seed(0)
model = torch.nn.Sequential(elastic.GrowingEmbedding(8, lr=0.5), torch.nn.Linear(8, 8), torch.nn.Linear(8, 64))
plan, losses = planned(model, *TEXT, sharding="fsdp")[0], []
for _ in range(4):
    plan.optimizer.zero_grad()
    losses.append(models.text_loss(model, TEXT[0]))
    losses[-1].backward()
    assert elastic.clip_grad_norm_(model, 0.05) > 0.05
    assert elastic.clip_grad_norm_(model, 1) == pytest.approx(0.05, rel=1e-3)
    plan.optimizer.step()
    model[0].step()
assert losses[-1] < losses[0]
assert model[0].count() == len(TEXT[0][:, :-1].unique())

# A model on the meta device gets the same values under each plan.
firsts = []
for sharding in ("ddp", "fsdp"):
    torch.manual_seed(rank)
    with torch.device("meta"):
        model = models.Gpt()
    firsts.append(planned(model, *TEXT, sharding=sharding)[0].full_state_dict())
torch.testing.assert_close(*firsts, atol=0, rtol=0)
if not rank:
    torch.save(firsts[0], "first.pt")


# One rank alone runs out of memory in the trial; then one alone fails in it.
def greedy(model, size):
    if rank == 2 and size > 20:
        torch.empty(1 << 60, dtype=torch.uint8)
    return models.text_loss(model, models.texts(size, 200))


sizes = torch.tensor([1, -1]) * planned(models.Gpt(), *TEXT, trial=greedy, batch_size=128)[0].micro_batch
dist.all_reduce(sizes, dist.ReduceOp.MAX)
assert sizes[0] == -sizes[1] <= 20
with pytest.raises(ZeroDivisionError if rank == 1 else CoveyError, match="division"):
    planned(models.Gpt(), *TEXT, trial=lambda model, size: models.text_loss(model, TEXT[0]) * (1 / (rank - 1)))
with pytest.raises(UsageError, match="the ranks disagree"):
    planned(models.Gpt(depth=1 + rank % 2), *TEXT)

with pytest.raises(UsageError, match="full_state_dict"):
    torch.save(sharded.model.state_dict(), io.BytesIO())
if not rank:
    with pytest.raises(UsageError, match="rank 0 runs the model without rank 1"):
        sharded.model.train()(POINTS[0])
dist.barrier()
print("checked")
dist.destroy_process_group()
