"""The arithmetic of shards, against torch's own, and the reading of checkpoints that are damaged."""

import itertools
import math
import os
from random import Random

import pytest

from covey.elastic.launcher.storage.choosing import newest_complete
from covey.elastic.messages.peers import Holding, SnapshotId
from covey.elastic.training.sharding import regions
from covey.elastic.training.sharding.regions import MeshCut


def test_the_newest_snapshot_that_has_all_its_parts_is_chosen():
    old, new, whole = SnapshotId(5), SnapshotId(6), SnapshotId(4)
    held = [Holding(new, 3, [0, 2]), Holding(new, 3, [2, 7]), Holding(old, 3, [0, 2]), Holding(old, 3, [1])]
    assert newest_complete(held) == old
    assert newest_complete([*held, Holding(new, 3, [1])]) == new
    assert newest_complete([*held[:3], Holding(whole, 0, [])]) == whole
    assert newest_complete(held[:3]) is None


def elements(region):
    return list(itertools.product(*([at for span in spans for at in range(*span)] for spans in region)))


def drawn_sharding(rng, shape):
    mesh = tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
    cuts = tuple(MeshCut(rng.randrange(len(shape)), rng.choice([1, 1, 2, 3])) for _ in mesh)
    return [regions.region_of(shape, cuts, mesh, place) for place in itertools.product(*map(range, mesh))]


@pytest.mark.parametrize("seed", range(3))
def test_any_sharding_has_each_element_once_and_gives_any_other_all_that_it_needs(seed):
    rng = Random(seed)
    for _ in range(40):
        shape = tuple(rng.randint(0, 9) for _ in range(rng.randint(1, 3)))
        sources, target = drawn_sharding(rng, shape), rng.choice(drawn_sharding(rng, shape))
        assert sorted(itertools.chain(*map(elements, sources))) == elements(regions.whole(shape))
        filled = {}
        for source in sources:
            ours, strides = elements(source), regions.strides_of(regions.shape_of(source))
            for overlap in regions.overlaps(source, target):
                for box in regions.halved(overlap, strides, 5):
                    assert regions.reach(box.shape, strides) <= 5
                    for inside in itertools.product(*map(range, box.shape)):
                        at = sum((a + b) * stride for a, b, stride in zip(box.source, inside, strides, strict=True))
                        filled[tuple(map(sum, zip(box.target, inside, strict=True)))] = ours[at]
        assert [filled[place] for place in sorted(filled)] == elements(target)


@pytest.mark.services
def test_regions_are_those_that_fsdp_over_tensor_parallelism_makes_with_torch_chunk():
    import torch

    def chunk(tensor, count, index):
        return [*tensor.chunk(count), *[tensor[:0]] * count][index]

    for length, dp, tp in itertools.product(range(1, 17), (1, 2, 3, 7), (2, 3)):
        for place in itertools.product(range(dp), range(tp)):
            region = regions.region_of((length,), (MeshCut(0, tp), MeshCut(0)), (dp, tp), place)
            expected = chunk(chunk(torch.arange(length), tp, place[1]), dp, place[0])
            assert [at for (at,) in elements(region)] == expected.tolist()


def checkpoint_of(shards):
    """The bytes of a checkpoint with one tensor, `model.w`, and a part for each of these shards of it."""
    from covey.elastic.training.resharding.parts import plan_part
    from covey.elastic.training.snapshot import DeferredTensor, PartsSummary, SnapshotPlan

    parts = [plan_part({"w": shard}, len(shards)) for shard in shards]
    saved = {"model": {"w": DeferredTensor("w", "float32", shards[0].shape, "cpu", (MeshCut(0),))}}
    data = b""
    for plan in (SnapshotPlan(saved, parts=PartsSummary([part.size for part in parts], {})), *parts):
        buffer = memoryview(bytearray(plan.size))
        plan.write(buffer)
        data += buffer
    return data


@pytest.mark.services
def test_copies_that_differ_among_groups_of_ranks_go_to_no_other_group_unless_forced(tmp_path):
    import torch

    from covey.core.errors import UsageError
    from covey.elastic.training.resharding.reader import ShardReader
    from covey.elastic.training.sharding.dtensors import LocalShard, MeshPosition
    from covey.elastic.training.snapshot import Snapshot

    def shard(group):
        mesh = MeshPosition((1,), (0,), group)
        return LocalShard(torch.full((2,), float(group)), (2,), regions.whole((2,)), (MeshCut(0),), mesh)

    def restored(group, *, is_forced=False):
        target = shard(group)
        target.tensor.zero_()
        ShardReader(snapshot, held, None, takes_any_copy=is_forced).fill([(snapshot.read("model")["w"], target)])
        return target.tensor.tolist()

    (tmp_path / "checkpoint").write_bytes(checkpoint_of([shard(1), shard(2)]))
    with (tmp_path / "checkpoint").open() as file:
        snapshot = Snapshot(file.fileno())
        held = {rank: (snapshot.fd, start) for rank, (start, _) in enumerate(snapshot.parts)}
        assert [restored(1), restored(2), restored(3, is_forced=True)] == [[1, 1], [2, 2], [1, 1]]
        with pytest.raises(UsageError, match="w differs among the groups of ranks"):
            restored(3)


@pytest.mark.services
def test_a_sharded_checkpoint_that_is_damaged_is_read_or_refused(tmp_path):
    import torch
    from safetensors.torch import load

    from covey import elastic
    from covey.core.errors import CoveyError
    from covey.elastic.training.sharding.dtensors import LocalShard

    tensor, halves = torch.arange(12.0).view(4, 3), [(0, 2), (2, 4)]
    data = checkpoint_of([LocalShard(tensor[a:b], (4, 3), (((a, b),), ((0, 3),))) for a, b in halves])
    path = tmp_path / "checkpoint"
    path.write_bytes(data)
    assert elastic.load(path)["model"]["w"].equal(tensor)
    assert len(load(data)) == 2

    rng, refused = Random(0), 0
    for at, byte in enumerate(data):
        if byte == ord(" "):
            continue
        path.write_bytes(data[:at] + bytes([rng.choice(b'019-"[]n')]) + data[at + 1 :])
        try:
            elastic.load(path)
        except CoveyError:
            refused += 1
    assert refused > len(data) / 2
    os.truncate(path, len(data) - math.prod(tensor.shape))
    with pytest.raises(CoveyError):
        elastic.load(path)
