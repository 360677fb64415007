"""Encoding an exchange as the call that the coordinator is sent."""

import base64
from collections.abc import Callable, Collection, Iterable
from typing import Any

from covey.core import linux
from covey.core.storage.blobs import BlobStore
from covey.core.values import codec
from covey.core.values.nested import Value
from covey.federated.fleet import Exchange
from covey.federated.fleets.remote import payloads
from covey.federated.journal.run_folder import writing

_LARGE_BYTES = 16 << 20


class KeptCommits:
    """The commits whose tasks the coordinator must not drop yet.

    Those are all in which a stream has had tasks out since the last commit. `under_way` gives those that have now.
    """

    def __init__(self, under_way: Callable[[], Iterable[str]]) -> None:
        self._under_way = under_way
        self._latest, self._kept = "", set[str]()

    def besides(self, commit_id: str) -> set[str]:
        """The commits to keep, other than the last one, which `commit_id` names."""
        if commit_id != self._latest:
            self._latest, self._kept = commit_id, set(self._under_way())
        return self._kept - {commit_id}

    def add(self, commit_ids: Iterable[str], commit_id: str) -> None:
        """Keep these too, until the commit after `commit_id`."""
        self._kept = self.besides(commit_id).union(commit_ids)


def payload_of(arguments: Value, blobs: BlobStore, may_inline: bool = True) -> dict[str, str]:
    """Encode a call's arguments: inline if they are small, or else as a blob."""
    chunks = codec.encode(arguments)
    if may_inline and payloads.is_small(chunks):
        return {"inline": payloads.to_text(chunks)}
    if sum(map(len, chunks)) > _LARGE_BYTES:
        linux.release_freed_memory()  # last round's model, before this round's total is made
    with writing(blobs.folder):
        return {"blob": blobs.put(chunks)}


def call_of(exchange: Exchange, payload: dict[str, str], keeps: Collection[str]) -> dict[str, Any]:
    """The JSON of a call. `keeps` are the earlier commits whose tasks go on."""
    return {
        "task": exchange.terms.task,
        "moment": exchange.terms.position,
        "epoch": exchange.commit_id,
        "arguments": payload,
        "keeps": sorted(keeps),
        "is_secret": exchange.terms.is_secret,
        "parcels": {client: base64.b64encode(parcel).decode() for client, parcel in exchange.parcels.items()},
    }
