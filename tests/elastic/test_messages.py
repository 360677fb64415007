"""The messages between the processes of an elastic job: each survives the trip, and nothing else gets through."""

import asyncio
import dataclasses
import json
import os
import socket
from contextlib import closing, suppress
from enum import Enum
from pathlib import Path
from random import Random
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

import pytest

from covey.elastic.channel import Channel
from covey.elastic.launcher.peers.connection import PeerConnection, PeerLost
from covey.elastic.launcher.settings import LauncherSettings
from covey.elastic.messages.codec import MalformedMessage, Message, decode, encode
from covey.elastic.messages.node import FromNode, GenerationFormed, ToNode
from covey.elastic.messages.peers import Farewell, FromLeader, ToLeader
from covey.elastic.messages.rendezvous import FromRendezvous, NodeReport
from covey.elastic.messages.workers import ForkStarted, FromWorker, ToWorker
from covey.elastic.progress import ProgressField
from covey.protocol.training import LaunchOptions
from tests.fuzz.guard import as_json, fuzz

# Each class of message, with what its receiver expects.
KINDS = [(base, kind) for base in Message.__subclasses__() for kind in base.__subclasses__() or [base]]


def drawn(kind, rng):
    """A random value of an annotated type."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return drawn(rng.choice(parts), rng)
    if origin is Literal:
        return rng.choice(parts)
    if origin is list:
        return [drawn(parts[0], rng) for _ in range(len(ProgressField) if parts[0] is float else rng.randrange(3))]
    if origin is tuple:
        return tuple(drawn(part, rng) for part in parts)
    if origin is dict:
        return {drawn(str, rng): drawn(parts[1], rng) for _ in range(rng.randrange(3))}
    if issubclass(kind, Enum):
        return rng.choice(list(kind))
    if issubclass(kind, tuple):
        return kind(*(drawn(part, rng) for part in kind.__annotations__.values()))
    if kind is LaunchOptions:  # whose flags for output take few texts
        flags = {"redirects": "0:1", "tee": "2", "local_ranks_filter": "0,1"}
        kind = dataclasses.make_dataclass("Free", [(one.name, one.type) for one in dataclasses.fields(kind)])
        while True:
            with suppress(ValueError):
                return LaunchOptions(**vars(drawn(kind, rng)) | flags)
    if dataclasses.is_dataclass(kind):
        for _ in range(1000):
            try:
                return kind(**{field.name: drawn(field.type, rng) for field in dataclasses.fields(kind)})
            except ValueError:  # its own checks have refused the values
                continue
    text = "".join(rng.choices('ab "\\é\n\udc80', k=rng.randrange(4))) if rng.random() < 0.9 else "a/b"
    plain = {NoneType: None, bool: rng.random() < 0.5, int: rng.randrange(300), float: rng.random() * 100}
    return {**plain, str: text, Path: Path("/", text)}[kind]


@pytest.mark.parametrize(("expected", "kind"), KINDS, ids=lambda kind: kind.__name__)
def test_a_message_arrives_as_it_was_sent(expected, kind):
    for seed in range(30):
        message = drawn(kind, Random(seed))
        data = encode(message)
        assert b"\n" not in data
        assert repr(decode(data, expected)) == repr(message)  # unlike ==, this tells 1 from True, and text from an enum


@pytest.mark.parametrize(
    "expected",
    [ToLeader, FromLeader, ToWorker, FromWorker, ToNode, FromNode, LauncherSettings, FromRendezvous, NodeReport],
)
def test_a_damaged_message_is_read_or_refused(expected):
    valid = [encode(drawn(kind, Random(seed))) for base, kind in KINDS if base is expected for seed in range(3)]
    pinned = [b"", b"[" * 100_000, b'{"type": []}', b"\xff"]
    fuzz(lambda data: decode(data, expected), valid, as_json, pinned=pinned, refusals=MalformedMessage)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ([], "not a JSON object with a type"),
        ({"type": "FromWorker"}, "'FromWorker', which is no FromWorker"),
        ({"type": "BecomeStore", "port": 1}, "'BecomeStore', which is no FromWorker"),
        ({"type": "ForkStarted"}, "ForkStarted is malformed: it lacks a field"),
        ({"type": "ForkStarted", "pid": True}, "its field pid has a wrong value"),
        ({"type": "ForkStarted", "pid": "secret"}, "its field pid has a wrong value$"),
        ({"type": "ProbePassed", "seconds": 10**400}, "its field seconds"),
        ({"type": "LastSaveRequest", "position": [1, 2, 3]}, "its field position"),
    ],
)
def test_a_refusal_says_what_is_wrong(fields, why):
    with pytest.raises(MalformedMessage, match=why):
        decode(json.dumps(fields).encode(), FromWorker)


def test_another_version_may_add_fields_and_leave_out_those_with_defaults():
    data = b'{"type": "GenerationFormed", "number": 2, "members": [], "colour": "red"}'
    assert decode(data, FromNode) == GenerationFormed(2, [])


def test_a_malformed_message_closes_a_channel_for_both_sides(capfd):
    ours, fd = Channel.pair()
    with closing(ours), closing(Channel(fd)) as theirs:
        theirs.send(ForkStarted(7))
        os.write(fd, b"nonsense")
        assert [ours.receive(FromWorker) for _ in range(2)] == [(ForkStarted(7), []), (None, [])]
        assert theirs.receive(ToWorker) == (None, [])
    assert "is closed, since a message is not a JSON object" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("data", "farewell", "complaints"),
    [(encode(Farewell()) + b"\n", True, 0), (b'{"type": "Hel', False, 0), (b'{"type": "Hello"}\n', False, 1)],
)
def test_a_peer_that_sends_no_proper_message_is_lost(capfd, data, farewell, complaints):
    async def receive():
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.sendall(data)
        with closing(await PeerConnection.over(ours)) as connection:
            await connection.receive(ToLeader)

    with pytest.raises(PeerLost) as lost:
        asyncio.run(receive())
    assert (lost.value.farewell, len(capfd.readouterr().err.splitlines())) == (farewell, complaints)
