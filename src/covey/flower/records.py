"""Flower's records as Covey's values. Arrays stay the bytes that Flower has made of them."""

from collections.abc import Sequence
from typing import NamedTuple

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, Metadata, MetricRecord, RecordDict
from flwr.app.message.message import make_message

from covey.core import codec
from covey.core.values import plain


class Packed(NamedTuple):
    # Encoded already, since Covey refuses a NaN that it can see, and in Flower a loss may be one.
    outline: bytes
    arrays: list[bytes]  # apart, so that messages can share them


def pack(content: RecordDict) -> Packed:
    outline, arrays = list[object](), list[bytes]()
    for name, record in content.items():
        if isinstance(record, ArrayRecord):
            outline.append((name, "arrays", {key: (a.dtype, a.shape, a.stype) for key, a in record.items()}))
            arrays += (array.data for array in record.values())
        else:
            outline.append((name, "metrics" if isinstance(record, MetricRecord) else "config", dict(record)))
    return Packed(b"".join(codec.encode(plain(outline))), arrays)


def unpack(outline: bytes, arrays: Sequence[bytes]) -> RecordDict:
    content, data = RecordDict(), iter(arrays)
    for name, kind, items in codec.decode(outline):
        if kind == "arrays":
            found = {key: Array(dtype, shape, stype, next(data)) for key, (dtype, shape, stype) in items.items()}
            content[name] = ArrayRecord(found)
        else:
            content[name] = MetricRecord(items) if kind == "metrics" else ConfigRecord(items)
    return content


def message(metadata: Metadata, body: RecordDict | Error) -> Message:
    return make_message(metadata, error=body) if isinstance(body, Error) else make_message(metadata, body)
