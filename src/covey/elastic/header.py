"""The header of a snapshot, which launchers read too. `training/snapshot.py` describes the format."""

import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from covey.core.errors import CoveyError

FORMAT = 2
LENGTH = struct.Struct("<Q")


class Header(NamedTuple):
    """What a snapshot says of itself."""

    tensors: dict[str, Any]  # safetensors' own entries
    about: dict[str, Any]  # Covey's entry in the metadata
    end: int  # where the tensors' bytes begin


def read_header(fd: int, start: int = 0) -> Header:
    """Read the header of the snapshot that begins at this offset in a file."""
    with reading():
        (length,) = LENGTH.unpack(os.pread(fd, LENGTH.size, start))
        tensors = json.loads(os.pread(fd, min(length, os.fstat(fd).st_size), start + LENGTH.size))
        about = json.loads(tensors["__metadata__"]["covey"])
        if (format := about["format"]) not in range(1, FORMAT + 1):
            raise CoveyError(f"the checkpoint has format {format}, which needs a newer Covey than this one")
        return Header(tensors, about, start + LENGTH.size + length)


@contextmanager
def reading() -> Iterator[None]:
    """A checksum vouches only that the file is as it was written, by whatever program."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error) as error:
        raise CoveyError(f"the checkpoint is damaged, or not one of Covey's ({error!r:.200})") from None
