"""A client's four stages of a secure exchange.

The task runs in the first, and its result waits in the client's vault. So a task that fails costs
no recovery, and a stage that is tried again masks the same result. Each later stage is recorded in the
vault before it is answered. A repeat gets the same answer, and any other request for it is refused.
"""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag

from covey.core import codec
from covey.core.values import Value
from covey.federated.called import CalledClient
from covey.federated.client import Result
from covey.federated.keystream import add_masks
from covey.federated.layout import Layout
from covey.federated.secure import graph, shamir
from covey.federated.secure.encoding import Encoding, Scale, Widths, numbers_among
from covey.federated.secure.keys import NOTE_BYTES, Agreement, Keys, PublicKeys, own_mask
from covey.federated.secure.options import FEWEST
from covey.federated.vetting import Refused, vet
from covey.federated.wrapping import Basis, Inner, Step, fingerprint

_RECORD, _RESULT = "record", "result"


@dataclass(frozen=True)
class Advertise(Step):
    run: bytes  # which makes the call's fingerprint differ between runs
    scale: tuple[Any, ...]
    python_int: str
    like: Value  # the outline of what is summed, if the server knows it

    def perform(self, inner: Inner, client: CalledClient, basis: Basis) -> Result:
        call = fingerprint(basis.terms.task, basis.terms.moment, basis.arguments)
        vetted = vet(
            inner(), replace(basis.terms, like=Layout.outlined(self.like, self.python_int) if self.like else None)
        )
        result = Result(vetted.value, vetted.weight, vetted.metrics)
        layout = Layout(result.value, self.python_int)
        widths = Scale(*self.scale).widths_for(result, layout)

        record = client.store.withdraw(client.index, _RECORD)
        if not (record and record["call"] == call and "shared" not in record):
            record = {"call": call, "secret": os.urandom(32), "scale": self.scale, "python_int": self.python_int}
            client.store.deposit(client.index, _RECORD, record)
        client.store.deposit(client.index, _RESULT, (call, result.value, result.weight, result.metrics))
        keys = Keys.of(record["secret"], call).public()
        # A client without data adds nothing to any metric, so it can go along with all of them.
        metrics = list(numbers_among(result.metrics)) if result.weight else None
        advert = {"call": call, "keys": b"".join(keys), "layout": layout.outline(), "metrics": metrics}
        return Result(advert | {"widths": list(widths)})


@dataclass(frozen=True)
class _LaterStage(Step):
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
    """Given its circle's public keys, encrypt a share of both secrets for each member."""

    def perform(self, inner: Inner, client: CalledClient, basis: Basis) -> Result:
        record, circle = self._record(client, "secret"), _parcel(client)
        keys = Keys.of(record["secret"], self.call)
        if len(circle) < FEWEST or circle.get(client.index) != b"".join(keys.public()):
            raise Refused("was offered no neighbours, or keys in its name that are not its own")
        needed = graph.threshold(len(circle))
        pairs = zip(shamir.split(keys.pairing, circle, needed), shamir.split(keys.seed, circle, needed), strict=True)
        channel = Agreement(client.index, keys.channel, self.call)
        notes = [
            channel.encrypt(peer, unpack_keys(circle[peer]).channel, b"".join(pair))
            for peer, pair in zip(circle, pairs, strict=True)
        ]
        self._settle(client, record, "shared", circle, notes=b"".join(notes))
        return Result(np.frombuffer(record["notes"], np.uint8).reshape(-1, NOTE_BYTES))


@dataclass(frozen=True)
class Mask(_LaterStage):
    """Given the notes of those in its circle who are still there, send the result under a mask for each."""

    metrics: list[str]
    widths: list[int]

    def perform(self, inner: Inner, client: CalledClient, basis: Basis) -> Result:
        record, notes = self._record(client, "shared"), _parcel(client)
        keys, circle = Keys.of(record["secret"], self.call), record["shared"]
        if not (client.index in notes and notes.keys() <= circle.keys()) or len(notes) < graph.threshold(len(circle)):
            raise Refused("has too few neighbours left to hide its update among")
        publics = {peer: unpack_keys(circle[peer]) for peer in notes}
        channel, pairing = (Agreement(client.index, private, self.call) for private in (keys.channel, keys.pairing))
        shares = {}
        for peer, note in notes.items():
            try:
                shares[peer] = channel.decrypt(peer, publics[peer].channel, note)
            except InvalidTag:
                raise Refused(f"got shares from client {peer} that are damaged, or belong to another call") from None
        call, *held = client.store.withdraw(client.index, _RESULT) or [None]
        if call != self.call:
            raise Refused("no longer has its result for this secure exchange")
        self._settle(client, record, "masked", [list(notes), self.metrics, self.widths], shares=shares)

        result = Result(*held)
        layout = Layout(result.value, record["python_int"])
        vector = Encoding(Scale(*record["scale"]), layout, self.metrics, Widths(*self.widths)).encode(result)
        masks = [pairing.mask(peer, public.pairing) for peer, public in publics.items() if peer != client.index]
        add_masks(vector, [(own_mask(keys.seed, self.call), 1), *masks])
        return Result(vector)


@dataclass(frozen=True)
class Reveal(_LaterStage):
    """Given who in its circle is in the sum, reveal a share of their seeds, and of the others' pairing keys."""

    def perform(self, inner: Inner, client: CalledClient, basis: Basis) -> Result:
        record, summed = self._record(client, "masked"), sorted(set(_parcel(client)))
        circle, shares = record["shared"], record["shares"]
        if not (client.index in summed and set(summed) <= shares.keys()) or len(summed) < graph.threshold(len(circle)):
            raise Refused("was asked to unmask a sum with too few of its neighbours in it")
        self._settle(client, record, "revealed", summed)
        client.store.deposit(client.index, _RESULT, None)
        revealed = np.zeros((len(circle), shamir.SHARE_BYTES), np.uint8)
        for row, peer in zip(revealed, circle, strict=True):
            if peer in shares:
                pairing, seed = np.frombuffer(shares[peer], np.uint8).reshape(2, -1)
                row[:] = seed if peer in summed else pairing
        return Result(revealed)


def unpack_keys(packed: bytes) -> PublicKeys:
    return PublicKeys(packed[:32], packed[32:64], packed[64:])


def _parcel(client: CalledClient) -> Value:
    return codec.decode(client.member.parcel or b"")
