"""Saves of keyed rows that copy only what has changed, to a node's buffers and to its neighbour's."""

import asyncio
from contextlib import asynccontextmanager
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import CoveyError
from covey.elastic.launcher.rendezvous.keys import certificate_from
from covey.elastic.launcher.storage import changes
from covey.elastic.launcher.storage.checkpoints import listed
from covey.elastic.messages.node import GenerationFormed
from covey.elastic.messages.workers import STRETCH

pytestmark = pytest.mark.services


@asynccontextmanager
async def ring(folder, count=2):
    """Gives the nodes, and a function that has each save its state and waits for the copies."""
    from tests.elastic.sharded.row_saves import SavingNode

    nodes = [SavingNode(folder, rank, count) for rank in range(count)]
    generation = GenerationFormed(1, [node.address for node in nodes], certificate_from("the key"))
    for node in nodes:
        await node.start(generation)

    async def save(*states):
        await asyncio.gather(*(node.save_state(state, count) for node, state in zip(nodes, states, strict=True)))
        await asyncio.wait_for(asyncio.gather(*(node.exchange.await_copy() for node in nodes)), 30)

    try:
        yield nodes, save
    finally:
        for node in nodes:
            node.server.close()


ACTIONS = st.sampled_from(["grow", "change", "change", "free", "clear", "copy", "other", "no memory"])
CHANGES = st.lists(st.tuples(ACTIONS, st.sampled_from("ab"), st.sampled_from([1, 3, 40, 900])), max_size=3)


@pytest.mark.parametrize("world", [1, 2])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(CHANGES, min_size=6, max_size=10), st.sampled_from([7, 256, 100_000]))
def test_any_changes_and_saves_give_the_rows_of_a_full_save(tmp_path_factory, world, between_saves, block_rows):
    from covey.elastic.training.sharding.row_copies import PlainRows
    from tests.elastic.sharded.row_saves import RandomRows, digest_in, digest_of

    async def main():
        tables, other, before = {"a": RandomRows(64, block_rows, 0), "b": RandomRows(1, 50, 1)}, b"", {}
        tables["a"].grow(1000)
        async with ring(tmp_path_factory.mktemp("rows"), world) as (nodes, save):
            theirs = {"a": RandomRows(1, 1, 2)}
            for actions in between_saves:
                saved = dict(tables)
                for action, name, count in actions:
                    if action == "grow":
                        tables[name].grow(count)
                    elif action in ("change", "free"):
                        tables[name].change(count, frees=action == "free")
                    elif action == "clear":
                        tables[name].clear()
                    elif action == "copy":  # as when a loop is left early
                        saved[name] = PlainRows.copy_of(tables[name])
                    elif action == "other":
                        other = bytes(count * 1000)
                    else:
                        for node in nodes:
                            node.buffers._most_memory = 0
                await save(*[saved | {"other": other}, theirs][:world])
                now = {name: digest_of(rows) for name, rows in saved.items()}
                for node in nodes:
                    assert len(node.buffers.held()) == (world if before else 1)
                    for held, expected in zip(node.buffers.held(), (now, before), strict=False):
                        part = held.all_parts()[0]
                        assert {name: digest_in(part, name, rows) for name, rows in saved.items()} == expected
                before = now

    asyncio.run(main())


def test_a_growing_table_costs_its_changes_to_save_and_to_copy(tmp_path, monkeypatch):
    from covey import elastic
    from covey.elastic.training.saving.row_writer import RowWriter
    from tests.elastic.sharded.row_saves import RandomRows, digest_in, digest_of

    write, written = RowWriter.write, []

    def counted(*arguments):
        done = write(*arguments)
        written.append(None if done is None else sum(len(one.offsets) * one.size for one in done))
        return done

    monkeypatch.setattr(RowWriter, "write", counted)

    async def main():
        tables = [RandomRows(64, 1000, seed) for seed in range(2)]
        async with ring(tmp_path) as (nodes, save):
            sizes, received = set(), []
            for number in range(30):
                for rows in tables:
                    rows.grow(200 if number else 10_000)
                    rows.change(50)
                await save(*({"rows": rows, "losses": [0.5] * 300 * number} for rows in tables))
                sizes.add(nodes[0].buffers.latest.common.file.size)
                received.append(nodes[1].received)
                nodes[1].received = 0
            assert len(sizes) > 3, "the buffers have never had to grow"
            assert max(*written[4:], *received[2:]) < tables[0].saved_bytes() / 20
            assert digest_in(nodes[1].buffers.latest.copies[0], "rows", tables[0]) == digest_of(tables[0])
            await nodes[0].buffers.flush()
        return {id for rows in tables for piece in rows.pieces() for id in piece["ids"].tolist()}

    ids = asyncio.run(main())
    assert elastic.load(tmp_path / "0")["rows"]["ids"].tolist() == sorted(ids)


def test_a_checkpoint_with_damaged_rows_is_read_or_refused(tmp_path):
    from safetensors.torch import load

    from covey import elastic
    from tests.elastic.sharded.row_saves import RandomRows

    async def main():
        rows = RandomRows(2, 4, 0)
        rows.grow(6)
        rows.change(1, frees=True)
        async with ring(tmp_path, 1) as ((node,), save):
            await save({"rows": rows})
            await node.buffers.flush()

    asyncio.run(main())
    data, path = listed(tmp_path / "0")[0].path.read_bytes(), tmp_path / "checkpoint"
    assert len(load(data)) == 1
    assert elastic.load(tmp_path / "0")["rows"]["values"].shape == (5, 2)
    rng, refused = Random(0), 0
    places = [at for at, byte in enumerate(data) if byte not in b" \0"]
    for at in places * 3:
        path.write_bytes(data[:at] + bytes([rng.choice(b'019-"[]n')]) + data[at + 1 :])
        try:
            elastic.load(path)
        except CoveyError:
            refused += 1
    assert refused > len(places)


@given(st.lists(st.tuples(st.integers(-1, 3 << 20), st.integers(-1, 3 << 20)), max_size=5), st.binary(max_size=1))
@settings(derandomize=True)
def test_a_list_of_changes_is_cut_into_batches_or_refused(stretches, rest):
    size = 5 << 20
    batches = changes.in_batches(b"".join(STRETCH.pack(*one) for one in stretches) + rest, size)
    if rest or any(min(one) < 0 or sum(one) > size for one in stretches):
        with pytest.raises(ValueError, match="stretch"):
            list(batches)
        return
    batches = list(batches)
    assert all(sum(count for _, count in batch) <= 1 << 20 for batch in batches)
    data = Random(0).randbytes(4099) * (size // 4099 + 1)
    cut = b"".join(data[offset : offset + count] for batch in batches for offset, count in batch)
    assert cut == b"".join(data[offset : offset + count] for offset, count in stretches)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 12), st.integers(1, 12))
def test_the_parts_of_a_checkpoint_that_all_ranks_hold_are_shared_out_evenly(parts, world):
    from covey.elastic.training.resharding.row_reader import readers_of

    readers = readers_of(dict.fromkeys(range(parts), range(world)))
    assert sorted(readers) == list(range(parts))
    assert max(map([*readers.values()].count, range(world))) == -(-parts // world)
