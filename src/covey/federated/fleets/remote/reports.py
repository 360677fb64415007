"""Turning a report that has come from another machine into a reply that can be added up."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from covey.core.storage.blobs import BlobStore, DamagedBlob, verify
from covey.core.values import codec
from covey.core.values.checksums import quick_checksum
from covey.core.values.nested import Value
from covey.federated.aggregate import spool
from covey.federated.aggregate.reply import Reply
from covey.federated.client import Result
from covey.federated.fleet import Exchange
from covey.federated.fleets.remote import payloads
from covey.federated.journal.run_folder import writing
from covey.federated.tasks.carryover.guard import CarryoverGuard
from covey.federated.transforms.chain import TransformChain
from covey.federated.transforms.validation import Refused, StopRun, vet
from covey.protocol.phases import PhaseOutcome

_MOST_IN_MEMORY = 256  # small results that wait to be added up. A file for each would take longer than the sum


def read(
    exchange: Exchange, client: int, report: Mapping[str, Any], blobs: BlobStore, guard: CarryoverGuard | None = None
) -> Reply:
    """Decode and check a client's report, and spool its value. A malformed one gives a failed reply.

    The worker has checked its result, but nothing from a node is believed. `guard` watches the app's own transforms
    from one report to the next.
    """
    if report["failure"]:
        return Reply(
            client, report["failure"], report["traceback"], is_fatal=report.get("fault") == PhaseOutcome.FAILED_HALTED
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
            watch = partial((guard or CarryoverGuard()).call_hook, client, exchange.arguments)
            result = TransformChain.of(exchange.arguments).receive(result, terms, exchange.arguments, watch)
        vetted = vet(result, terms)
    except codec.Undecodable as error:
        return Reply(client, f"sent what is {error}")
    except Refused as refusal:
        return Reply(client, str(refusal), is_fatal=isinstance(refusal, StopRun))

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


def _stored(blobs: BlobStore, digest: str, sent_checksum: object) -> tuple[Value, int]:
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
