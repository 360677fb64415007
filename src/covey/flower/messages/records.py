"""Converts Flower's records to and from values that Covey can send. Arrays stay in Flower's own encoding."""

import base64
import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, Metadata, MetricRecord, RecordDict
from flwr.app.message.message import make_message

from covey.flower.messages.arrays import new_array


def _as_json(thing: Any) -> Any:
    return {"bytes": base64.b64encode(thing).decode()} if isinstance(thing, bytes) else int(thing)


_ENCODER = json.JSONEncoder(default=_as_json, check_circular=False)
# An outline has lists of pairs, so its only objects stand for bytes.
_DECODER = json.JSONDecoder(object_hook=lambda found: base64.b64decode(found["bytes"]))


class PackedRecords(NamedTuple):
    """An encoded `RecordDict`: a JSON outline of its records, and the bytes of its arrays in order."""

    # Python's JSON, which has NaN: Covey refuses one that it can see, and in Flower a loss may be one.
    outline: bytes
    arrays: list[bytes]  # apart, so that messages can share them


def pack(content: RecordDict) -> PackedRecords:
    """Encode a message's records, without copying its arrays."""
    outline, arrays = list[object](), list[bytes]()
    for name, record in content.items():
        if isinstance(record, ArrayRecord):
            outline.append((name, "arrays", [(key, a.dtype, a.shape, a.stype) for key, a in record.items()]))
            arrays += (array.data for array in record.values())
        else:
            outline.append((name, "metrics" if isinstance(record, MetricRecord) else "config", list(record.items())))
    return PackedRecords(_ENCODER.encode(outline).encode(), arrays)


def unpack(outline: bytes, arrays: Sequence[bytes]) -> RecordDict:
    """Rebuild the records that `pack` has encoded."""
    content, data = RecordDict(), iter(arrays)
    for name, kind, items in _DECODER.decode(outline.decode()):
        if kind == "arrays":
            content[name] = record = ArrayRecord()  # given a dict, it would make each array anew, slowly
            for key, *described in items:
                record[key] = _array(*described, next(data))
        else:
            content[name] = MetricRecord(dict(items)) if kind == "metrics" else ConfigRecord(dict(items))
    return content


def message(metadata: Metadata, body: RecordDict | Error) -> Message:
    """Build a Flower message from its metadata, and its records or an error."""
    return make_message(metadata, error=body) if isinstance(body, Error) else make_message(metadata, body)


def category_of(message_type: str) -> str:
    """Return a message type without its action: "train" for "train.finetune"."""
    return message_type.partition(".")[0]


def _array(*fields: Any) -> Array:
    dtype, shape, stype, data = fields
    if not (type(dtype) is type(stype) is str and type(data) is bytes):
        raise TypeError("not an array")
    return new_array(dtype, tuple(map(operator.index, shape)), stype, data)
