"""Small values inside JSON messages, as base64."""

import base64
import binascii
from collections.abc import Sequence

from covey.core.storage.files import Buffer
from covey.core.values import codec
from covey.core.values.nested import Value
from covey.protocol.states import INLINE_BYTES


def is_small(chunks: Sequence[Buffer]) -> bool:
    """Whether an encoded value is small enough to travel inside a message."""
    return sum(map(len, chunks)) <= INLINE_BYTES


def to_text(chunks: Sequence[Buffer]) -> str:
    """Turn an encoded value into base64."""
    return base64.b64encode(b"".join(chunks)).decode()


def from_text(text: str) -> Value:
    """Decode a value from base64, or raise `codec.Undecodable`."""
    try:
        return codec.decode(bytearray(base64.b64decode(text, validate=True)))
    except (binascii.Error, ValueError):
        raise codec.Undecodable("not a readable value: it is not base64") from None
