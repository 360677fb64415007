"""From a report that has come from another machine to a reply that can be added up."""

from collections.abc import Mapping
from typing import Any

from covey.core import codec
from covey.core.blobs import Blobs, DamagedBlob, verify
from covey.core.checksums import quick_checksum
from covey.core.values import Value
from covey.federated import spool
from covey.federated.client import Result
from covey.federated.deployment import payloads
from covey.federated.fleet import Exchange, Reply
from covey.federated.folder import writing
from covey.federated.vetting import Refused, vet
from covey.federated.wrapping import Wrapping
from covey.protocol.phases import Outcome

_MOST_IN_MEMORY = 256  # small results that wait to be added up. A file for each would take longer than the sum


def read(exchange: Exchange, client: int, report: Mapping[str, Any], blobs: Blobs) -> Reply:
    """The worker has checked its result, but nothing from a node is believed."""
    if report["failure"]:
        return Reply(
            client, report["failure"], report["traceback"], is_fatal=report.get("fault") == Outcome.FAILED_HALTED
        )
    terms, is_wrapped = exchange.terms, len(exchange.arguments) > 2
    inline, blob = ((report["value"] or {}).get(form) for form in ("inline", "blob"))
    try:
        summary = payloads.from_text(report["summary"] or "")
        if not (isinstance(summary, dict) and {"weight", "metrics"} <= summary.keys()):
            raise Refused("sent no weight and metrics")
        value, checksum = None, None
        if inline:
            value = payloads.from_text(inline)
        elif blob:
            value, checksum = _stored(blobs, blob, summary.get("checksum"))
        result = Result(value, summary["weight"], summary["metrics"])
        if is_wrapped:
            result = Wrapping.of(exchange.arguments).receive(result, terms, exchange.arguments)
        vetted = vet(result, terms)
    except codec.Undecodable as error:
        return Reply(client, f"sent what is {error}")
    except Refused as refusal:
        return Reply(client, str(refusal))

    reply = vetted.reply(client, terms, report["state"] and report["state"].encode())
    if terms.by_hand or (inline and terms.summation and terms.cohort_size <= _MOST_IN_MEMORY):
        return reply._replace(value=vetted.value)
    update = None if vetted.value is None else str(client)
    with writing(terms.spool):
        if update and (inline or vetted.value is not value):
            checksum = spool.put_checked(terms.spool, update, vetted.value)
        elif update:
            terms.spool.mkdir(exist_ok=True)
            (terms.spool / update).hardlink_to(blobs.path(str(blob)))
    return reply._replace(update=update, checksum=checksum)


def _stored(blobs: Blobs, digest: str, sent_checksum: object) -> tuple[Value, int]:
    """A result that has been found whole, and its checksum.

    The checksum that its worker has sent is far quicker to check than the SHA-256, which decides if that one is
    missing or differs. So a node cannot fail the job by sending a wrong one.
    """
    path = blobs.path(digest)
    try:
        data = codec.mapped(path)
    except FileNotFoundError:
        raise DamagedBlob(f"{path}, a client's result, is missing") from None
    checksum = quick_checksum([data])
    if not (isinstance(sent_checksum, int) and sent_checksum == checksum):
        verify(path, digest)
    return codec.decode(data), checksum
