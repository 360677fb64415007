"""One client's answer to a call, after it has been checked."""

from typing import Any, NamedTuple

from covey.core.values.nested import Value
from covey.federated.aggregate.layout import Layout


class Reply(NamedTuple):
    """One client's answer, already checked. It has a `failure`, or else the fields below that."""

    client: int
    failure: str | None = None
    traceback: str | None = None
    weight: float = 0
    metrics: dict[str, Any] = {}  # noqa: RUF012
    layout: Layout | None = None  # given where the terms want one and have no `like`
    update: str | None = None  # the value's file in the spool, unless it is None or in a subtotal
    version: bytes | None = None  # the client's new state, if that changed
    outlier: bool = False  # its weight or values are too extreme for a partial
    foreseen: bool = False  # its failure is one that a simulation was asked for, so it is no news
    value: Value = None  # in place of `update`, where the terms ask for that, or a small value is to be added up
    seconds: float | None = None  # that the client took, to succeed or to fail. It is only ever shown
    is_fatal: bool = False  # its failure ends the run
    checksum: int | None = None  # of the update's file, if that came from another machine: see `spool.check`
