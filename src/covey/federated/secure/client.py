"""A client's four stages of a secure exchange.

The task runs in the first, and its result waits in the client's vault. So a task that fails costs
no recovery, and a stage that is tried again masks the same result. Each later stage is recorded in the
vault before it is answered. A repeat gets the same answer, and any other request for it is refused.

A client contributes if its weight is above 0. It tells its neighbours so under their own keys, so each can refuse to
take part in a sum that has too few contributors, whatever the server has counted.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag

from covey.core.values import codec
from covey.core.values.nested import Value
from covey.federated.aggregate.layout import Layout
from covey.federated.client import Result
from covey.federated.exchange.keystream import add_masks
from covey.federated.exchange.secure_options import FEWEST
from covey.federated.secure import graph, shamir
from covey.federated.secure.encoding import Encoding, Scale, Widths, numbers_among
from covey.federated.secure.keys import NOTE_BYTES, KeyAgreement, Keys, PublicKeys, decrypt, encrypt, own_mask
from covey.federated.transforms.called_client import CalledClient
from covey.federated.transforms.chain import Inner, Transform, TransformContext, fingerprint
from covey.federated.transforms.validation import Refused, vet

_RECORD, _RESULT = "record", "result"


@dataclass(frozen=True)
class Advertise(Transform):
    """Stage 1: run the task, keep its result in the vault, and send public keys."""

    run: bytes  # which makes the call's fingerprint differ between runs
    scale: tuple[Any, ...]
    python_int: str
    like: Value  # the outline of what is summed, if the server knows it
    min_contributors: int

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        call = fingerprint(context.terms.task, context.terms.position, context.arguments)
        vetted = vet(
            inner(), replace(context.terms, like=Layout.outlined(self.like, self.python_int) if self.like else None)
        )
        result = Result(vetted.value, vetted.weight, vetted.metrics)
        layout = Layout(result.value, self.python_int)
        widths = Scale(*self.scale).widths_for(result, layout)

        record = client.store.withdraw(client.index, _RECORD)
        contributes = bool(result.weight)
        is_retry = record and record["call"] == call and "shared" not in record
        if not (is_retry and record["contributes"] == contributes):
            record = {"call": call, "secret": os.urandom(32), "scale": self.scale, "python_int": self.python_int}
            record |= {"min_contributors": max(self.min_contributors, FEWEST), "contributes": contributes}
            client.store.deposit(client.index, _RECORD, record)
        client.store.deposit(client.index, _RESULT, (call, result.value, result.weight, result.metrics))
        keys = Keys.of(record["secret"], call).public()
        # A client without data adds nothing to any metric, so it can go along with all of them.
        metrics = list(numbers_among(result.metrics)) if contributes else None
        advert = {"call": call, "keys": b"".join(keys), "layout": layout.outline(), "metrics": metrics}
        return Result(advert | {"widths": list(widths)})


@dataclass(frozen=True)
class _LaterStage(Transform):
    call: bytes

    def _record(self, client: CalledClient, after: str) -> dict[str, Any]:
        record: dict[str, Any] = client.store.withdraw(client.index, _RECORD)
        if not (record and record["call"] == self.call and after in record):
            raise Refused("no longer has its keys for this secure exchange")
        return record

    def _settle(self, client: CalledClient, record: dict[str, Any], stage: str, request: Value, **learned: Any) -> None:
        if stage not in record:
            record |= {stage: request, **learned}
            client.store.deposit(client.index, _RECORD, record)
        elif record[stage] != request:
            raise Refused(f"has {stage} on other terms already, and will not do so twice")


@dataclass(frozen=True)
class Share(_LaterStage):
    """Stage 2: given its circle's public keys, encrypt a share of both secrets for each member."""

    advertisers: int  # how many clients have sent keys, in all circles

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        record, circle = self._record(client, "secret"), _parcel(client)
        keys = Keys.of(record["secret"], self.call)
        if len(circle) < FEWEST or circle.get(client.index) != b"".join(keys.public()):
            raise Refused("was offered no neighbours, or keys in its name that are not its own")
        needed = graph.threshold(len(circle))
        contributes = bytes([record["contributes"]])
        pairs = zip(shamir.split(keys.pairing, circle, needed), shamir.split(keys.seed, circle, needed), strict=True)
        channel = KeyAgreement(client.index, keys.channel, self.call)
        note_keys = [channel.note_keys(peer, unpack_keys(packed).channel) for peer, packed in circle.items()]
        notes = [
            encrypt(own.outgoing, contributes + b"".join(pair)) for own, pair in zip(note_keys, pairs, strict=True)
        ]
        incoming = np.array([bytearray(own.incoming) for own in note_keys])  # kept, to save a second agreement
        unseen = min(self.advertisers, Scale(*record["scale"]).clients) - len(circle)
        self._settle(client, record, "shared", circle, notes=b"".join(notes), unseen=unseen, incoming=incoming)
        return Result(np.frombuffer(record["notes"], np.uint8).reshape(-1, NOTE_BYTES))


@dataclass(frozen=True)
class Mask(_LaterStage):
    """Stage 3: given the notes of those in its circle who are still there, send the result under a mask for each."""

    metrics: list[str]
    widths: list[int]

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        record, notes = self._record(client, "shared"), _parcel(client)
        keys, circle = Keys.of(record["secret"], self.call), record["shared"]
        if not (client.index in notes and notes.keys() <= circle.keys()) or len(notes) < graph.threshold(len(circle)):
            raise Refused("has too few neighbours left to hide its update among")
        publics = {peer: unpack_keys(circle[peer]) for peer in notes}
        incoming = dict(zip(circle, record["incoming"], strict=True))
        opened = {}
        for peer, note in notes.items():
            try:
                opened[peer] = decrypt(incoming[peer].tobytes(), note)
            except InvalidTag:
                raise Refused(f"got shares from client {peer} that are damaged, or belong to another call") from None
        shares = {peer: note[1:] for peer, note in opened.items()}
        contributors = [peer for peer, note in opened.items() if note[0]]
        _check_contributors(record, contributors)
        call, *held = client.store.withdraw(client.index, _RESULT) or [None]
        if call != self.call:
            raise Refused("no longer has its result for this secure exchange")
        result = Result(*held)
        if result.weight and not numbers_among(result.metrics).keys() >= set(self.metrics):
            raise Refused("was asked for a metric that it lacks, whose mean would be that of too few others")
        request = [list(notes), self.metrics, self.widths]
        self._settle(client, record, "masked", request, shares=shares, contributors=contributors)

        layout = Layout(result.value, record["python_int"])
        vector = Encoding(Scale(*record["scale"]), layout, self.metrics, Widths(*self.widths)).encode(result)
        pairing = KeyAgreement(client.index, keys.pairing, self.call)
        masks = [pairing.mask(peer, public.pairing) for peer, public in publics.items() if peer != client.index]
        add_masks(vector, [(own_mask(keys.seed, self.call), 1), *masks])
        return Result(vector)


@dataclass(frozen=True)
class Reveal(_LaterStage):
    """Stage 4: given who in its circle is in the sum, reveal shares of their seeds and the others' pairing keys."""

    def perform(self, inner: Inner, client: CalledClient, context: TransformContext) -> Result:
        record, summed = self._record(client, "masked"), sorted(set(_parcel(client)))
        circle, shares = record["shared"], record["shares"]
        if not (client.index in summed and set(summed) <= shares.keys()) or len(summed) < graph.threshold(len(circle)):
            raise Refused("was asked to unmask a sum with too few of its neighbours in it")
        _check_contributors(record, set(summed).intersection(record["contributors"]))
        self._settle(client, record, "revealed", summed)
        client.store.deposit(client.index, _RESULT, None)
        revealed = np.zeros((len(circle), shamir.SHARE_BYTES), np.uint8)
        for row, peer in zip(revealed, circle, strict=True):
            if peer in shares:
                pairing, seed = np.frombuffer(shares[peer], np.uint8).reshape(2, -1)
                row[:] = seed if peer in summed else pairing
        return Result(revealed)


def _check_contributors(record: dict[str, Any], contributors: Collection[int]) -> None:
    """A client knows only its own circle, so it takes all clients beyond that for contributors."""
    if len(contributors) + record["unseen"] < record["min_contributors"]:
        raise Refused("will not help to open a sum in which too few clients have a weight above 0")


def unpack_keys(packed: bytes) -> PublicKeys:
    """Split the bytes that a client has advertised into its public keys."""
    return PublicKeys(packed[:32], packed[32:64], packed[64:])


def _parcel(client: CalledClient) -> Value:
    return codec.decode(client.member.parcel or b"")
