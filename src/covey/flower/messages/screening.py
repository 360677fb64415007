"""Keeping NaN and infinity in a client's reply away from the strategy, which would average them into the model."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import client_app

from covey.core.values.arrays import Array
from covey.federated.transforms.validation import Refused
from covey.flower.messages import arrays
from covey.flower.messages.records import category_of, pack

WEIGHTS = ("num-examples", "num_examples")

_Handler = Callable[[Message, Context], Message]


def screen(reply: RecordDict, message_type: str, sent: Sequence[bytes], factors: Collection[str] = ()) -> None:
    """Raise `Refused` for a reply that would spoil what it is aggregated into.

    A metric that only describes a result, such as one site's undefined AUC, may be NaN: see `undefined`.

    Args:
        reply: What the client has answered.
        message_type: Of the message that it has answered.
        sent: That message's arrays. Infinity that comes back where it was, as in an attention mask, is no fault.
        factors: The metrics, besides the number of examples, that the strategy multiplies updates by.
    """
    has_arrays = False
    for record in reply.values():
        if isinstance(record, ArrayRecord):
            for name, array in record.items():
                has_arrays = True
                _screen_array(name, array.data, sent)
    is_evaluation = category_of(message_type) == "evaluate"
    for name, number in _metrics(reply):
        if name in WEIGHTS and not 0 <= number < math.inf:
            raise Refused(f"sent {number} as its {name!r}")
        is_result = "loss" in name.lower() if is_evaluation else not has_arrays
        if (is_result and number != number) or (name in factors and not abs(number) < math.inf):
            raise Refused(f"sent {'NaN' if number != number else 'infinity'} as its {name!r}")


def screen_before_mods() -> None:
    """Have ClientApps that are made from now on screen a reply before any mod gets it.

    Once SecAgg+ has masked NaN, or a mod has quantized it, the server sees only ordinary numbers. Keeping NaN out of
    the model therefore rests on this patch of Flower's `make_ffn`: a ClientApp binds its mods to each handler as the
    app's module is imported, and has no public way to add an innermost one.
    """
    module: Any = client_app
    chain = module.make_ffn
    module.make_ffn = lambda handler, mods: chain(handler, [*mods, _screening_mod] if mods else mods)


def is_finite(array: Array) -> bool:
    """Whether it has neither NaN nor infinity."""
    if array.dtype.kind not in "fc":
        return True
    # The sum of squares is the quickest pass, but it may overflow.
    return bool((array.dtype.char in "fd" and math.isfinite(np.vdot(array, array))) or np.isfinite(array).all())


def _screening_mod(message: Message, context: Context, call_next: _Handler) -> Message:
    sent = pack(message.content).arrays  # now, since the handler may take them out
    reply = call_next(message, context)
    if isinstance(reply, Message) and reply.has_content():
        screen(reply.content, message.metadata.message_type, sent)
    return reply


def _screen_array(name: str, data: bytes, sent: Sequence[bytes]) -> None:
    array = arrays.view(data)
    if array is None or is_finite(array):
        return
    if np.isnan(array).any():
        raise Refused(f"sent NaN in the array {name!r}")
    where = np.isinf(array)
    for given in map(arrays.view, sent):
        if given is not None and given.shape == array.shape and np.array_equal(given[where], array[where]):
            return
    raise Refused(f"sent infinity in the array {name!r}")


def _metrics(reply: RecordDict) -> Iterator[tuple[str, float]]:
    for record in reply.values():
        if isinstance(record, MetricRecord):
            for name, value in record.items():
                for number in value if isinstance(value, list) else (value,):
                    yield name, number
