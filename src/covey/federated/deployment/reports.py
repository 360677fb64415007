"""From a report that has come from another machine to a reply that can be added up."""

import hashlib
import time
from collections.abc import Mapping
from typing import Any

from covey.core import codec
from covey.core.blobs import Blobs, DamagedBlob
from covey.core.values import Value
from covey.federated import spool
from covey.federated.client import Result
from covey.federated.deployment import payloads
from covey.federated.fleet import Exchange, Reply
from covey.federated.folder import writing
from covey.federated.vetting import Refused, vet
from covey.federated.wrapping import Wrapping
from covey.protocol.phases import Outcome

_FRESH_SECONDS = 1.0


def read(exchange: Exchange, client: int, report: Mapping[str, Any], blobs: Blobs) -> Reply:
    """The worker has checked its result, but nothing from a node is believed."""
    if report["failure"]:
        return Reply(
            client, report["failure"], report["traceback"], is_fatal=report.get("fault") == Outcome.FAILED_HALTED
        )
    terms, is_wrapped = exchange.terms, len(exchange.arguments) > 2
    inline, blob = ((report["value"] or {}).get(form) for form in ("inline", "blob"))
    try:
        value = payloads.from_text(inline) if inline else _stored(blobs, blob) if blob else None
        match payloads.from_text(report["summary"] or ""):
            case {"weight": weight, "metrics": metrics}:
                result = Result(value, weight, metrics)
            case _:
                raise Refused("sent no weight and metrics")
        if is_wrapped:
            result = Wrapping.of(exchange.arguments).receive(result, terms, exchange.arguments)
        vetted = vet(result, terms)
    except codec.Undecodable as error:
        return Reply(client, f"sent what is {error}")
    except Refused as refusal:
        return Reply(client, str(refusal))

    reply = vetted.reply(client, terms, report["state"] and report["state"].encode())
    if terms.by_hand:
        return reply._replace(value=vetted.value)
    update = None if vetted.value is None else str(client)
    with writing(terms.spool):
        if update and (inline or vetted.value is not value):
            spool.put(terms.spool, update, vetted.value)
            blob = spool.digest_if_small(terms.spool / update, vetted.value)
        elif update:
            terms.spool.mkdir(exist_ok=True)
            (terms.spool / update).hardlink_to(blobs.path(str(blob)))
    return reply._replace(update=update, digest=blob)


def _stored(blobs: Blobs, digest: str) -> Value:
    """A small blob is checked in memory. A large one was hashed as it arrived, and is again if it has waited since."""
    path = blobs.path(digest)
    status = path.stat()
    if status.st_size <= spool.SMALL_BYTES:
        data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() != digest:
            raise DamagedBlob(f"{path}, a client's result, is damaged")
        return codec.decode(data)
    is_fresh = time.time() - status.st_mtime < _FRESH_SECONDS
    return codec.view(path if is_fresh else blobs.verified_path(digest))
