"""Workers' saves of keyed rows into real launchers' buffers, and from there to the neighbour, all in one process."""

import asyncio
import os
from hashlib import sha256

import numpy as np

from covey.elastic.messages.peers import SnapshotId
from covey.elastic.messages.workers import BufferAnswer, BufferRequest
from covey.elastic.training.resharding.parts import PartPlan
from covey.elastic.training.resharding.row_area import RowLayout, read_records
from covey.elastic.training.saving.buffers import BufferClient
from covey.elastic.training.sharding.row_copies import DeferredRows, PlainRows
from covey.elastic.training.sharding.rows import RowColumn, RowSchema
from covey.elastic.training.snapshot import PartsSummary, SnapshotPlan
from tests.elastic.sharded.test_part_exchange import Node


class RandomRows(PlainRows):
    """Rows that are made, changed and freed at random."""

    def __init__(self, dim, block_rows, seed):
        columns = {"ids": RowColumn("int64"), "values": RowColumn("float32", (dim,)), "seen": RowColumn("int16")}
        super().__init__(RowSchema(columns, ("seen", -1), {"dim": dim}), block_rows)
        self.dim, self.rng = dim, np.random.default_rng(seed)

    def grow(self, count):
        self.add(self._drawn(count))

    def change(self, count, *, frees=False):
        slots = self.rng.integers(self.length, size=count) if self.length else np.zeros(0, int)
        drawn = self._drawn(len(slots))
        drawn["seen"][:] = -1 if frees else drawn["seen"]
        for number, slot in enumerate(slots):
            for name, column in self.blocks[slot // self.block_rows].items():
                column[slot % self.block_rows] = drawn[name][number]
        self.mark(slots)

    def _drawn(self, count):
        ids, values = self.rng.integers(-(2**63), 2**63, count), self.rng.random((count, self.dim), np.float32)
        return {"ids": ids, "values": values, "seen": self.rng.integers(100, size=count, dtype=np.int16)}


class SavingNode(Node):
    """A launcher with one worker, whose channel for buffers this is."""

    def __init__(self, folder, rank, world):
        super().__init__(folder, rank)
        self.client, self.layout = BufferClient(self, has_peers=world > 1), RowLayout()
        self.loop, self.saves, self.received = asyncio.get_running_loop(), 0, 0
        next_bytes = self.exchange._next_bytes

        async def counted(*arguments):
            piece = await next_bytes(*arguments)
            self.received += len(piece)
            return piece

        self.exchange._next_bytes = counted

    def send(self, message):
        self.message = message

    def receive(self, _):
        assert isinstance(self.message, BufferRequest)
        reserving = self.buffers.reserve(self.message.size, self.message.slack)
        slot, fd = asyncio.run_coroutine_threadsafe(reserving, self.loop).result()
        return BufferAnswer(slot), [os.dup(fd)]

    async def save_state(self, state, world):
        listed = SnapshotPlan(state)
        part = PartPlan.of(listed, world, self.layout)
        common = SnapshotPlan(state, parts=PartsSummary([part.size] * world, {}), named_as=listed)
        await asyncio.to_thread(self.client.take, common, part)
        self.client.save(common, part, 0, urgent=False)
        self.saves += 1
        saved, id = self.message, SnapshotId(self.saves, 1, 0, self.saves)
        parts, tails = {self.rank: (0, *saved.part)}, {self.rank: saved.tail}
        self.buffers.commit(id, saved.size, part_count=world, parts=parts, tails=tails)
        self.exchange.note_commit()
        if world == 1:
            self.client.prepare(common, part)
            await asyncio.wrap_future(self.client._mapping)


def digest_of(rows):
    """A digest of what a full save has of these rows. pytest would take minutes to show a difference in the bytes."""
    records = [np.empty(0, rows.schema.record())]
    for piece in rows.pieces():
        records.append(np.empty(len(piece["ids"]), rows.schema.record()))
        for name, column in piece.items():
            records[-1][name] = column
    return sha256(b"".join(one.tobytes() for one in records)).hexdigest()


def digest_in(part, name, rows):
    pieces = read_records(part.file.fd, part.start, DeferredRows(name, rows.schema))
    return sha256(b"".join(records.tobytes() for records in pieces)).hexdigest()
