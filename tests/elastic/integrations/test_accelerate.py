"""`State` and `state.loader` with what Accelerate prepares."""

from collections import Counter

import pytest

from tests.elastic import mortal

pytestmark = pytest.mark.services

SCRIPT = """
import os
from pathlib import Path
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset
from covey import elastic
from mortal import die_once, report

x = torch.randn(28, 3, generator=torch.Generator().manual_seed(0))
samples = [(number, one, one @ torch.tensor([[1.0], [-2.0], [3.0]])) for number, one in enumerate(x)]

class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples)

def train(is_saved):
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    net = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.15, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, scheduler, shuffled, stream = accelerator.prepare(
        net, optimizer, scheduler, DataLoader(samples, 2, shuffle=True), DataLoader(Stream(), 2)
    )
    accelerator.dataloader_config.use_seedable_sampler = True
    seedable = accelerator.prepare(DataLoader(samples, 2, shuffle=True))
    if is_saved:
        state = elastic.State(model=model, optimizer=optimizer, scheduler=scheduler, save_every=1)
    for epoch, loader in enumerate([shuffled, shuffled, seedable, seedable, seedable, stream, stream]):
        for _, inputs, targets in state.loader(loader) if is_saved else loader:
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if is_saved and state.step in (4, 7, 12, 20, 25, 28, 39, 46):
                die_once(state.step)
    return [*net.weight[0].tolist(), scheduler.get_last_lr()[0]]

if not Path("deaths/plain").exists():
    Path(f"plain-{os.environ['RANK']}").write_text(repr(train(is_saved=False)))
    torch.distributed.barrier()
    die_once("plain")
    torch.distributed.barrier()
report(plain=eval(Path("plain-0").read_text()), saved=train(is_saved=True))
"""


def test_a_killed_loop_that_accumulates_ends_as_a_plain_one_does(covey):
    (report, _), _ = mortal.launch(covey, SCRIPT, workers=2)
    assert len(list(covey.folder.glob("deaths/*"))) == 9
    assert report["saved"] == report["plain"]
    assert report["saved"][:3] == pytest.approx([1, -2, 3], abs=0.2)


PENDING = """
from pathlib import Path
import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from torch.utils.data import DataLoader
from covey import elastic
from mortal import die_once, report

def train(is_saved):
    torch.manual_seed(0)
    plugin = GradientAccumulationPlugin(num_steps=3, sync_with_dataloader=False)
    accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
    net = torch.nn.Linear(3, 1)
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 0.2), DataLoader(torch.randn(28, 3), 4)
    )
    if is_saved:
        state = elastic.State(model=model, optimizer=optimizer, save_every=1)
    for epoch in range(8):
        for inputs in state.loader(loader) if is_saved else loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(inputs)[:, 0] - inputs.sum(1)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        if is_saved and epoch in (0, 1, 2, 7):
            die_once(epoch)
    weights = net.weight[0].tolist()
    torch.nn.init.zeros_(net.weight)  # which the last save must not see
    return weights

report(plain=train(is_saved=False), saved=train(is_saved=True))
"""


def test_gradients_that_an_epoch_leaves_to_the_next_outlast_a_kill(covey):
    from covey import elastic

    (report,), _ = mortal.launch(covey, PENDING, "--out", "out")
    assert len(list(covey.folder.glob("deaths/*"))) == 4
    assert report["saved"] == report["plain"] == pytest.approx([1, 1, 1], abs=0.1)
    assert elastic.load(covey.folder / "out")["model"]["weight"][0].tolist() == report["plain"]
    (resumed,), said = mortal.launch(covey, PENDING, "--out", "out", "--resume", dies=False)
    assert resumed == report
    assert "step 56" in said


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (2, 1)])
@pytest.mark.parametrize("split_batches", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_rest_of_an_epoch_is_dealt_out_after_a_resize(before, after, split_batches, drop_last):
    from accelerate.data_loader import prepare_data_loader
    from torch.utils.data import DataLoader

    from covey.elastic.training.data.prepared import ShardSampling

    def samplings(size):
        options = {"split_batches": split_batches, "use_seedable_sampler": True, "data_seed": 1}
        loaders = [DataLoader(range(77), 6, shuffle=True, drop_last=drop_last) for _ in range(size)]
        prepared = [prepare_data_loader(one, None, size, rank, **options) for rank, one in enumerate(loaders)]
        return [ShardSampling(one.base_dataloader) for one in prepared]

    old = samplings(before)
    seen = Counter(index for one in old for batch in list(one.draw(0))[:2] for index in batch)
    rests = [list(one.dealt_from(2 * old[0].batch_size * old[0].replicas)) for one in samplings(after)]
    left = {index for rest in rests for batch in rest for index in batch}
    assert left == set(range(77)) - seen.keys()
    assert len(set(map(len, rests))) == 1
