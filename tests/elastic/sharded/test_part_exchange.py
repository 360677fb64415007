"""Launchers that copy each other's parts of sharded snapshots, over real sockets and with no workers."""

import asyncio
import json
import os
import socket
from contextlib import suppress
from dataclasses import replace

import pytest

from covey.core.errors import CoveyError
from covey.elastic.header import FORMAT, LENGTH, PARTS
from covey.elastic.launcher.peers.connection import PeerLost, accept_peers
from covey.elastic.launcher.peers.part_exchange import PartExchange
from covey.elastic.launcher.rendezvous.keys import certificate_from
from covey.elastic.launcher.storage.checkpoints import CheckpointFolder, listed
from covey.elastic.launcher.storage.choosing import newest_complete
from covey.elastic.launcher.storage.snapshot_buffers import SnapshotBuffers
from covey.elastic.messages.node import GenerationFormed
from covey.elastic.messages.peers import Greeting, MemberAddress, SnapshotId, StartWorkers
from covey.elastic.messages.workers import STAMP_BYTES

NODES, SIZE = 3, 300_000
START = StartWorkers(1, 0, False, NODES, 0, NODES, 0, ("", 0), False, None, [], None)
ENTRIES = {f"{PARTS}.{rank}": {"data_offsets": [rank * SIZE, (rank + 1) * SIZE]} for rank in range(NODES)}
TEXT = json.dumps({"__metadata__": {"covey": json.dumps({"format": FORMAT, "parts": NODES})}, **ENTRIES}).encode()
COMMON = LENGTH.pack(len(TEXT)) + TEXT


def part(step, rank):
    return bytes([step, rank]) * (SIZE // 2)


class Node:
    """A launcher's buffers and its side of the exchange. The test plays its one worker."""

    def __init__(self, folder, rank):
        self.folder, self.rank = folder / str(rank), rank
        self.buffers = SnapshotBuffers(CheckpointFolder(self.folder, 2), None)
        self.exchange = PartExchange(self.buffers, 5)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = MemberAddress(str(rank), "abc"[rank], *self.listener.getsockname())

    async def start(self, generation):
        async def greet(connection):
            with suppress(PeerLost, OSError, asyncio.CancelledError):
                await self.exchange.serve(connection, await connection.receive(Greeting))
            connection.close()

        self.server = await accept_peers(self.listener, generation.certificate, greet)
        self.exchange.begin(generation, replace(START, node_rank=self.rank))

    async def write(self, step):
        await self.exchange.await_copy()
        _, fd = await self.buffers.reserve(len(COMMON) + SIZE)
        os.pwrite(fd, os.urandom(STAMP_BYTES), os.fstat(fd).st_size - STAMP_BYTES)
        os.pwrite(fd, COMMON + part(step, self.rank), 0)

    async def save(self, step):
        await self.write(step)
        parts = {self.rank: (0, len(COMMON), SIZE)}
        self.buffers.commit(SnapshotId(step, 1, 0, step), len(COMMON), part_count=NODES, parts=parts)
        self.exchange.note_commit()

    def checkpoints(self):
        return {one.step: one.path.read_bytes() for one in listed(self.folder)}


def checkpoint(step):
    return {step: COMMON + b"".join(part(step, rank) for rank in range(NODES))}


def newest_on(nodes):
    newest = newest_complete(one.holding() for node in nodes for one in node.buffers.held())
    return newest and newest.step


@pytest.fixture
def after_two_saves(tmp_path):
    def run(scenario):
        async def main():
            nodes = [Node(tmp_path, rank) for rank in range(NODES)]
            generation = GenerationFormed(1, [node.address for node in nodes], certificate_from("the key"))
            for node in nodes:
                await node.start(generation)
            for step in (1, 2):
                await asyncio.gather(*(node.save(step) for node in nodes))
            await asyncio.gather(*(node.exchange.await_copy() for node in nodes))
            await asyncio.wait_for(scenario(*nodes), 30)
            for node in nodes:
                node.server.close()

        asyncio.run(main())

    return run


@pytest.mark.parametrize("lost", range(NODES))
def test_a_node_that_dies_in_a_save_leaves_the_save_before_and_one_of_the_rest_writes_it(after_two_saves, lost):
    async def scenario(*nodes):
        rest = [node for node in nodes if node.rank != lost]
        nodes[lost].server.close()
        for node in rest:
            await node.save(3)
        with pytest.raises(CoveyError, match=f"the shards of step 3 could not be copied from {'abc'[lost]}"):
            await nodes[(lost + 1) % NODES].write(4)
        assert newest_on(rest) == 2
        for node in rest:
            node.buffers.writes = True
            node.exchange.note_workers_gone()
        assert await asyncio.gather(*(node.exchange.hand_over() for node in rest)) == [False, True]
        assert [node.checkpoints() for node in rest] == [checkpoint(2), {}]

    after_two_saves(scenario)


def test_a_save_that_is_being_written_over_is_neither_offered_nor_written(after_two_saves):
    async def scenario(a, b, c):
        await a.save(3)
        c.exchange.note_workers_gone()  # so a's copy of step 3 fails
        b.exchange.note_workers_gone()
        a.exchange.note_workers_gone()
        assert newest_on([a, b, c]) == 2
        await a.write(4)
        assert [one.id.step for one in a.buffers.held()] == [3]
        assert (newest_on([a, b]), newest_on([b, c])) == (None, 2)
        assert not await a.buffers.flush()
        assert not list(a.folder.iterdir())

    after_two_saves(scenario)


def test_a_node_that_leaves_stays_until_its_last_save_is_copied_and_on_the_leaders_disk(after_two_saves):
    async def scenario(a, b, c):
        await b.save(3)
        b.exchange.note_workers_gone()
        leaving = asyncio.create_task(b.exchange.hand_over())
        await a.save(3)
        assert not (await asyncio.wait([leaving], timeout=0.2))[0]  # c's worker is slow
        await c.save(3)
        assert await leaving
        assert a.checkpoints() == checkpoint(3)
        await a.exchange.await_copy()
        assert newest_on([a, c]) == 3

    after_two_saves(scenario)


def test_a_leader_writes_the_last_save_while_two_neighbours_that_leave_still_have_it(after_two_saves):
    async def scenario(a, b, c):
        assert newest_on([a]) is None
        await a.buffers.write_if_possible()
        await a.buffers.look_on_disk(-1)
        assert (newest_on([a]), a.checkpoints()) == (2, checkpoint(2))

    after_two_saves(scenario)
