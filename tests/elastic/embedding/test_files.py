"""Exported tables, and the pure parts that their bytes depend on."""

import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from covey import elastic
from covey.core.errors import CoveyError, UsageError
from covey.elastic.embedding.keys import GOLDEN, RowKeys, mixed, unmixed

pytestmark = pytest.mark.services

STORED = Path(__file__).parents[2] / "stored/table-1.safetensors"
PAIRS = [[0, 0], [-1, 2**63 - 1], [-(2**63), 5]]


def sample():
    import torch

    table, ids = elastic.GrowingEmbedding(3, features=["user", "item"], seed=7), torch.tensor(PAIRS)
    return table, ids, table(ids).detach()


def test_an_export_loads_for_inference_and_reads_as_safetensors(tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr("covey.elastic.embedding.files.PIECE_BYTES", 100)
    table, ids, vectors = sample()
    table.export(tmp_path / "new/table.safetensors")
    tensors = load_file(tmp_path / "new/table.safetensors")
    rows = {(one, feature): row.tolist() for one, feature, row in zip(*map(tensors.get, ["ids", "features", "weight"]))}  # noqa: B905
    assert [[rows[one, feature] for feature, one in enumerate(pair)] for pair in PAIRS] == vectors.tolist()
    for path in (tmp_path / "new/table.safetensors", STORED):
        loaded = elastic.GrowingEmbedding.load(path).train()
        assert torch.equal(loaded(ids), vectors)
        assert not loaded({"user": torch.tensor([5])})["user"].any()
        assert loaded.count() == 6
    with pytest.raises(UsageError, match="for inference"):
        loaded.step()
    torch.nn.Sequential(loaded).load_state_dict({})
    elastic.GrowingEmbedding(3, mode="mean").export(tmp_path / "empty")
    assert elastic.GrowingEmbedding.load(tmp_path / "empty")(ids).tolist() == [[0, 0, 0]] * 3


def test_a_damaged_file_is_refused_or_reads_the_same(tmp_path):
    _, ids, vectors = sample()
    whole, rng, path = STORED.read_bytes(), random.Random(0), tmp_path / "table"
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :] for at in range(len(whole))]
    said = []
    for damaged in [*flipped, *(whole[:at] for at in range(0, len(whole), 7)), whole + b"\0"]:
        path.write_bytes(damaged)
        try:
            assert elastic.GrowingEmbedding.load(path)(ids).equal(vectors)
        except CoveyError as error:
            said.append(str(error))
    assert len(said) > len(whole)
    assert all(str(path) in one for one in said)


def test_other_files_are_refused(tmp_path):
    save_file({"weight": np.zeros(3)}, tmp_path / "model")
    for name, message in (("model", "not written by table.export"), ("absent", "No such file"), ("", "directory")):
        with pytest.raises(UsageError, match=message):
            elastic.GrowingEmbedding.load(tmp_path / name)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 9) | st.integers(0, 2**64 - 1), st.integers(0, 2)), max_size=30))
def test_keys_stay_apart_even_when_their_hashes_are_close_or_equal(pairs):
    hashes, features = (np.array([pair[at] for pair in pairs], kind) for at, kind in enumerate((np.uint64, np.int16)))
    ids = unmixed(hashes ^ (features.astype(np.uint64) * GOLDEN >> np.uint64(12))).view(np.int64)
    keys = RowKeys.of(ids, features)
    distinct, inverse = keys.distinct()
    assert np.array_equal(keys.hashes, hashes)
    assert distinct.hashes.tolist() == sorted(one for one, _ in set(pairs))
    assert np.array_equal(distinct.ids[inverse], ids)
    assert np.array_equal(distinct.features[inverse], features)
    assert np.array_equal(keys.owners(7), RowKeys.of(ids).owners(7))


@pytest.mark.parametrize("stride", [1, 2**16, 2**32, 2**47, 10**9])
def test_patterned_ids_spread_over_buckets_and_ranks(stride):
    keys = RowKeys.of(np.arange(1 << 16) * stride)
    assert np.bincount(keys.hashes.view(np.int64) & (2**17 - 1)).max() < 10
    assert np.bincount(keys.owners(3)) / len(keys) == pytest.approx([1 / 3] * 3, abs=0.01)
    assert mixed(np.array([GOLDEN])).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's first number from the seed 0
