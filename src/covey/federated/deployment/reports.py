"""From a report that has come from another machine to a reply that can be added up."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.core import codec
from covey.core.blobs import Blobs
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
        value = payloads.from_text(inline) if inline else codec.view(_stored(blobs, blob)) if blob else None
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
        elif update:
            terms.spool.mkdir(exist_ok=True)
            (terms.spool / update).hardlink_to(blobs.path(str(blob)))
    return reply._replace(update=update)


def _stored(blobs: Blobs, digest: str) -> Path:
    """The coordinator has hashed the blob as it arrived. One that has waited since is hashed again."""
    is_fresh = time.time() - blobs.path(digest).stat().st_mtime < _FRESH_SECONDS
    return blobs.path(digest) if is_fresh else blobs.verified_path(digest)
