"""For `covey launch`: train a table inside a model under DDP, and beside it one that admits and evicts ids."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from covey import elastic

SAMPLES, BATCH, STAGES, STEPS = 480, 24, 3, 16  # each stage is left by `break`, before its epoch's end
_generator = torch.Generator().manual_seed(0)
IDS = torch.randint(-(2**62), 2**62, (150,), generator=_generator)
PLACES = (torch.rand(SAMPLES, 2, generator=_generator) ** 3 * len(IDS)).long()
TARGETS = torch.randn(len(IDS), generator=_generator)[PLACES].sum(1)


class Net(torch.nn.Module):
    def __init__(self, table=None):
        super().__init__()
        torch.manual_seed(0)
        self.head = torch.nn.Linear(4, 1)
        self.table = table or elastic.GrowingEmbedding(4, optimizer="adagrad", lr=0.2, eps=1e-3)

    def forward(self, ids):
        return self.head(self.table(ids).sum(1))[:, 0]


def die_in_next_save(mortal, *point):
    """After the next save has written a part of its rows."""
    from covey.elastic.training.saving import row_writer

    def dying(*arguments):
        row_writer.used_runs = used_runs
        yield from used_runs(*arguments)
        mortal.die_once(*point)

    used_runs, row_writer.used_runs = row_writer.used_runs, dying


def await_world(step):
    """If the test has named a world size for this step, wait to be stopped, and started again at that size."""
    gate = Path(sys.argv[1], f"gate-{step}")
    if gate.exists() and dist.get_world_size() != int(gate.read_text()):
        print(f"held at {step}", flush=True)
        time.sleep(120)


def main():
    import mortal

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    passing = elastic.GrowingEmbedding(2, optimizer="adam", eps=1e-3, admit_after=2, evict_after=3, features=["a", "b"])
    frozen = elastic.GrowingEmbedding.load(Path(sys.argv[1], "frozen.safetensors"))
    passing.step()  # as a table has to, if it steps less often than the optimiser
    before = frozen(IDS)
    state = elastic.State(model=model, optimizer=optimizer, passing=passing, frozen=frozen, save_every=1)
    for _ in range(STAGES):
        for batch in state.batches(SAMPLES, BATCH, shuffle=False):
            await_world(batch.step)
            indices = torch.as_tensor(batch.indices)
            ids, targets = IDS[PLACES[indices]], TARGETS[indices]
            optimizer.zero_grad()
            loss = (model(ids) - targets).square().mean() + (passing(ids).sum((1, 2)) - targets).square().mean()
            (loss * batch.scale).backward()
            optimizer.step()
            model.module.table.step()
            if batch.step % 2:  # so that every other save has to wait
                passing.step()
            if batch.step in (5, 18, 41):
                mortal.die_once(batch.step)
            if batch.step == 25:
                die_in_next_save(mortal, "save")
            if batch.step == 35:
                state.save()
                mortal.die_once("saved")
            if (batch.step + 1) % STEPS == 0:
                break
        model.module.table.lr *= 0.5
        passing(IDS[:4].view(2, 2)), passing.step()  # a restart does this again, and has to undo it
    assert frozen(IDS).equal(before)
    assert frozen.count() == 3
    state.save()
    mortal.die_once("end")
    dist.destroy_process_group()
    assert model.module.table.count() > 100  # which the last restart has not called yet
    os.write(1, b"done\n")


if __name__ == "__main__":
    main()
