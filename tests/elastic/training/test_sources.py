"""Each kind of loop goes on from every one of its bookmarks as if it had not stopped."""

import itertools
import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

from covey.core import linux
from covey.core.errors import UsageError
from tests.elastic import mortal

pytestmark = pytest.mark.services

LENGTH = 22


def alone():
    from covey.elastic.training.world import Collectives

    return Collectives()


def stored(value):
    from covey.elastic.training.snapshot import Snapshot, SnapshotPlan

    plan, fd = SnapshotPlan({"value": value}), linux.memory_file("snapshot")
    buffer = bytearray(plan.size)
    plan.write(memoryview(buffer))
    with os.fdopen(fd, "wb", buffering=0) as file:
        file.write(buffer)
        return Snapshot(fd).read("value")


def listed(item):
    data = getattr(item, "data", item)
    return (data["x"] if isinstance(data, dict) else data).tolist()


def trace(make_source, start=None, most=None):
    """Run a loop as a restarted script would. Return each step's data, and what a save after it would hold."""
    import torch

    from covey.elastic.training import generators

    torch.manual_seed(0)
    random.seed(0)
    source = make_source()
    if start:
        bookmark, drawn = start
        generators.restore(drawn, {})
        source.resume(bookmark._replace(cursor=stored(bookmark.cursor)))
    items, saves = [], []
    for step in itertools.islice(source.steps(0), most):
        items.append((listed(step.item), torch.rand(1).item(), random.random()))  # as dropout would draw
        saves.append((step.end, generators.capture({})))
    return items, saves


def assert_goes_on_everywhere(make_source, every=1):
    items, saves = trace(make_source)
    for done in range(1, len(saves) + 1, every):
        assert trace(make_source, saves[done - 1])[0] == items[done:], f"after {done} steps"
    return [data for data, *_ in items]


def samples_in(batches):
    return sorted(int(sample) for batch in batches for sample in batch)


class Noisy:
    """A data set with a random transform."""

    def __init__(self):
        self.loaded = []

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.loaded.append(index)
        return index + random.random() / 2


class Lazy:
    """Draws from a global generator all through the epoch."""

    def __len__(self):
        return 600

    def __iter__(self):
        return (random.randrange(LENGTH) for _ in range(600))


class Counting:
    """Has a generator of its own, and counts its epochs by itself."""

    def __init__(self):
        self.rng, self.epoch = np.random.default_rng(0), 0

    def __len__(self):
        return LENGTH

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(self.rng.permutation(LENGTH), self.epoch).tolist())


def loader_of(kind, dataset=None):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    dataset = dataset or Noisy()
    options = {
        "shuffle": {"shuffle": True},
        "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
        "distributed": {"sampler": DistributedSampler(dataset, 2, 1)},
        "counting": {"sampler": Counting()},
        "workers": {"shuffle": True, "num_workers": 2, "persistent_workers": True},
        "lazy": {"sampler": Lazy(), "batch_size": 1},
    }
    return DataLoader(dataset, **{"batch_size": 5, **options[kind]})


def loop_over(loader, epochs=2):
    from covey.elastic.training.data.loaders import loader_source

    return loader_source(loader, epochs, alone(), is_saved=True)


@pytest.mark.parametrize("kind", ["shuffle", "generator", "distributed", "counting"])
def test_a_loader_gives_what_it_gives_in_a_plain_loop_from_any_step_on(kind):
    import torch

    batches = assert_goes_on_everywhere(lambda: loop_over(loader_of(kind)))
    torch.manual_seed(0)
    random.seed(0)
    loader, plain = loader_of(kind), []
    for epoch in range(2):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for batch in loader:
            plain.append(batch.tolist())
            torch.rand(1), random.random()
    assert batches == plain


@pytest.mark.parametrize(("kind", "every"), [("workers", 3), ("lazy", 230)])
def test_draws_that_a_restart_does_not_repeat_change_no_batch(kind, every):
    batches = assert_goes_on_everywhere(lambda: loop_over(loader_of(kind)), every)
    assert len({sample % 1 for batch in batches for sample in batch}) == sum(map(len, batches))


def test_what_a_loader_skips_is_not_loaded():
    items, saves = trace(lambda: loop_over(loader_of("shuffle"), 1))
    dataset = Noisy()
    trace(lambda: loop_over(loader_of("shuffle", dataset), 1), saves[2])
    assert dataset.loaded == [int(sample) for batch, *_ in items[3:] for sample in batch]


def test_the_order_of_a_sampler_that_does_not_repeat_is_saved():
    from torch.utils.data import DataLoader

    class Unseeded(Counting):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(LENGTH).tolist())

    batches = assert_goes_on_everywhere(lambda: loop_over(DataLoader(Noisy(), 5, sampler=Unseeded()), 1))
    assert samples_in(batches) == list(range(LENGTH))


def test_a_sampler_that_has_changed_is_refused():
    from torch.utils.data import DataLoader

    _, saves = trace(lambda: loop_over(DataLoader(Noisy(), 5, sampler=range(LENGTH))))
    with pytest.raises(UsageError, match="now gives another order"):
        trace(lambda: loop_over(DataLoader(Noisy(), 5, sampler=range(1, LENGTH))), saves[1])


def test_the_rest_of_an_epoch_is_dealt_out_anew_at_each_resize():
    from torch.utils.data import DataLoader, DistributedSampler

    from covey.elastic.training.data.loaders import LoaderSource

    def source(rank, size, batch_size):
        loader = DataLoader(range(60), batch_size, sampler=DistributedSampler(range(60), size, rank))
        return LoaderSource(loader, 1, SimpleNamespace(rank=rank, size=size), is_saved=True)

    batches, start = [], None
    for size, batch_size, most in [(3, 2, 2), (2, 3, 2), (4, 2, None)]:
        by_rank = [trace(lambda: source(rank, size, batch_size), start, most) for rank in range(size)]  # noqa: B023
        batches += [data for items, _ in by_rank for data, *_ in items]
        start = by_rank[0][1][-1]
    assert samples_in(batches) == list(range(60))


def stream_of(kind):
    from torch.utils.data import IterableDataset, get_worker_info

    class Plain(IterableDataset):
        """Shuffles with a global generator, and splits itself among a loader's processes."""

        def __iter__(self):
            info = get_worker_info()
            ours = list(range(LENGTH))[info.id :: info.num_workers] if info else list(range(LENGTH))
            random.shuffle(ours)
            return (sample + random.random() / 2 for sample in ours)

    class Positioned(IterableDataset):
        at, read = 0, 0

        def __iter__(self):
            while self.at < LENGTH:
                self.at, self.read = self.at + 1, self.read + 1
                yield self.at - 1
            self.at = 0

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    class Reshuffled(IterableDataset):
        def __init__(self):
            self.rng, self.files = random.Random(0), list(range(LENGTH))

        def __iter__(self):
            self.rng.shuffle(self.files)
            return iter(self.files)

    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(LENGTH))

    if not kind.startswith("hugging face"):
        return {"plain": Plain, "positioned": Positioned, "reshuffled": Reshuffled, "unseeded": Unseeded}[kind]()
    import datasets

    stream = datasets.Dataset.from_dict({"x": range(LENGTH)}).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=0, buffer_size=5) if kind.endswith("shuffled") else stream


def batches_over(stream, workers=0, epochs=2):
    from covey.elastic.training.data.stream_batches import BatchStreamSource

    loading = {"num_workers": workers}
    return BatchStreamSource(stream, 4, epochs, "0 0", None, alone(), loading, drop_last=False, is_saved=True)


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        ("plain", 0),
        ("plain", 3),
        ("positioned", 0),
        ("reshuffled", 0),
        ("hugging face", 0),
        ("hugging face", 2),
        ("hugging face shuffled", 0),
    ],
)
def test_a_stream_gives_each_sample_once_an_epoch_from_any_step_on(kind, workers):
    batches = assert_goes_on_everywhere(lambda: batches_over(stream_of(kind), workers), every=1 + bool(workers))
    half = len(batches) // 2
    assert samples_in(batches[:half]) == samples_in(batches[half:]) == list(range(LENGTH))


def test_a_loader_over_a_stream_goes_on_too():
    from torch.utils.data import DataLoader

    batches = assert_goes_on_everywhere(lambda: loop_over(DataLoader(stream_of("plain"), 6)))
    assert samples_in(batches) == sorted([*range(LENGTH)] * 2)


def test_a_stream_that_has_a_position_is_not_read_again():
    _, saves = trace(lambda: batches_over(stream_of("positioned"), epochs=1))
    stream = stream_of("positioned")
    trace(lambda: batches_over(stream, epochs=1), saves[3])
    assert stream.read == LENGTH - 16


def test_a_position_that_loses_samples_only_later_on_is_not_relied_on():
    import datasets

    def shuffled():
        stream = datasets.Dataset.from_dict({"x": range(1500)}).to_iterable_dataset(num_shards=4)
        return batches_over(stream.shuffle(seed=1, buffer_size=1000), epochs=1)

    assert samples_in(assert_goes_on_everywhere(shuffled, every=150)) == list(range(1500))


def test_a_stream_with_no_position_is_refused_before_its_first_step():
    with pytest.raises(UsageError, match=r"Unseeded has no position .* other samples each time"):
        next(batches_over(stream_of("unseeded")).steps(0))
    with pytest.raises(UsageError, match="a generator has no position"):
        batches_over(number for number in range(9))


def test_samples_of_a_scripts_own_classes_are_told_apart():
    from covey.elastic.training.data.stream_reader import digest_of

    class Slotted:
        __slots__ = ("text",)

        def __init__(self, text):
            self.text = text

    for make in (Slotted, lambda text: SimpleNamespace(text=text)):
        assert digest_of(make("a")) == digest_of(make("a")) != digest_of(make("b"))


def test_a_stream_that_has_changed_is_refused():
    _, saves = trace(lambda: batches_over(stream_of("plain")))
    with pytest.raises(UsageError, match="does not go on with the sample that was next"):
        trace(lambda: batches_over(stream_of("positioned")), saves[1])


THREE_LOOPS = """
    import os, sys, torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
    from covey import elastic
    from mortal import die_once, report

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    class Stream(IterableDataset):
        def __init__(self, samples):
            self.samples = samples

        def __iter__(self):
            return iter(self.samples)

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    state = elastic.State(model=model, optimizer=optimizer, counts=torch.zeros(3, 24), save_every=1)

    def train(loop, samples, scale):
        optimizer.zero_grad()
        ((model(torch.zeros(len(samples), 1)) - 3).square().mean() * scale).backward()
        optimizer.step()
        counts = torch.bincount(samples, minlength=24) * float(scale > 0)
        dist.all_reduce(counts)
        state.counts[loop] += counts
        if state.step == int(os.environ["STOP_AT"]):
            sys.exit(0)
        die_once(state.step // 2)

    for samples in state.loader(DataLoader(range(24), 2, sampler=DistributedSampler(range(24)))):
        train(0, samples, 1)
    for batch in state.batches(Stream(range(24)), 5):
        train(1, batch.data, batch.scale)
    for batch in state.batches(Stream(range(20) if rank == 0 else range(19 + rank, 24, size - 1)), 6):
        train(2, batch.data, batch.scale)
    report(counts=state.counts.tolist(), bias=model.module.bias.item())
    dist.destroy_process_group()
"""


def test_ranks_that_die_and_change_in_number_skip_no_sample(covey):
    def run(workers, stop_at):
        options = {"workers": workers, "env": {"STOP_AT": str(stop_at)}}
        return mortal.launch(covey, THREE_LOOPS, "--out=out", "--resume", **options)

    run(2, stop_at=2)  # in the loader
    run(3, stop_at=6)  # in the stream that all have
    run(2, stop_at=10)  # in the ranks' own streams, after 3 samples of each
    reports, said = run(3, stop_at=-1)
    again = [0, 1, 2, 20, 21, 22]
    assert reports[0]["counts"] == [[1] * 24, [1] * 24, [1 + (sample in again) for sample in range(24)]]
    assert "this epoch begins again" in said
    assert [report["bias"] for report in reports] == [pytest.approx(3, abs=0.01)] * 3
