"""The port on which a launcher serves the training state, over real sockets."""

import asyncio
import os
import socket
import ssl
from contextlib import closing, suppress

import pytest

from covey.elastic.launcher.peers.connection import (
    PeerConnection,
    PeerLost,
    accept_peers,
    fetch_snapshot,
    give_snapshot,
)
from covey.elastic.launcher.storage.checkpoints import CheckpointFolder
from covey.elastic.launcher.storage.snapshot_buffers import SnapshotBuffers
from covey.elastic.messages.codec import encode
from covey.elastic.messages.peers import MemberAddress, SnapshotId, SnapshotRequest
from covey.node.replicas.certificate import certificate_from
from tests.cluster import Relay

STATE = b"the weights " * 100_000


def serving(tmp_path, call):
    """Run `call(port)` beside a launcher that holds the state. Return how many callers it has greeted."""
    greeted = []

    async def run():
        buffers = SnapshotBuffers(CheckpointFolder(tmp_path, 1, None), None)
        os.pwrite((await buffers.reserve(len(STATE)))[1], STATE, 0)
        buffers.commit(SnapshotId(7), len(STATE))

        async def greet(connection):
            greeted.append(connection)
            await connection.receive(SnapshotRequest)
            await give_snapshot(connection, buffers, SnapshotId(7))
            connection.close()

        listener = socket.create_server(("127.0.0.1", 0))
        with closing(await accept_peers(listener, certificate_from("ours"), greet)):
            await call(listener.getsockname()[1])

    asyncio.run(run())
    return len(greeted)


def test_the_state_reaches_another_node_of_the_job_and_cannot_be_read_on_the_way(tmp_path):
    async def fetch(port):
        buffers = SnapshotBuffers(CheckpointFolder(tmp_path, 1, None), None)
        with closing(Relay(port, records=True)) as relay:
            await fetch_snapshot(
                MemberAddress("id", "a", "127.0.0.1", relay.port), certificate_from("ours"), SnapshotId(7), buffers
            )
        assert buffers.latest.common.read(0, len(STATE) + 1) == STATE
        passed = b"".join([*relay.recorded["up"], *relay.recorded["down"]])
        assert len(passed) > len(STATE)
        assert not [word for word in (b"the weights", b"SnapshotRequest", b"CERTIFICATE") if word in passed]

    assert serving(tmp_path, fetch) == 1


def test_a_launcher_does_not_talk_to_one_of_another_job(tmp_path):
    async def connect(port):
        with pytest.raises(PeerLost):
            await PeerConnection.connect("127.0.0.1", port, certificate_from("theirs"))

    assert serving(tmp_path, connect) == 0


@pytest.mark.parametrize("shows", ["no TLS", "no certificate", "another job's certificate"])
def test_a_caller_without_the_jobs_certificate_gets_nothing(tmp_path, shows):
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    if shows == "another job's certificate":
        (tmp_path / "theirs.pem").write_text(certificate_from("theirs"))
        trusting.load_cert_chain(tmp_path / "theirs.pem")

    async def ask(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=None if shows == "no TLS" else trusting)
        writer.write(encode(SnapshotRequest(SnapshotId(7))) + b"\n")
        with closing(writer), suppress(OSError):
            assert b"weights" not in await reader.read()

    assert serving(tmp_path, ask) == 0
