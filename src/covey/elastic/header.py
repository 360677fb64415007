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
PARTS = "covey:parts"  # with a dot and a rank's number, the name of the bytes of that rank's part


class SnapshotHeader(NamedTuple):
    """The parsed header of a snapshot."""

    tensors: dict[str, Any]  # safetensors' own entries
    about: dict[str, Any]  # Covey's entry in the metadata
    end: int  # where the tensors' bytes begin


def read_header(fd: int, start: int = 0) -> SnapshotHeader:
    """Read the header of the snapshot that begins at this offset in a file."""
    with reading():
        (length,) = LENGTH.unpack(os.pread(fd, LENGTH.size, start))
        tensors = json.loads(os.pread(fd, min(length, os.fstat(fd).st_size), start + LENGTH.size))
        about = json.loads(tensors["__metadata__"]["covey"])
        format = about["format"]
        if format not in range(1, FORMAT + 1):
            raise CoveyError(f"the checkpoint has format {format}, which needs a newer Covey than this one")
        return SnapshotHeader(tensors, about, start + LENGTH.size + length)


def parts_in(header: SnapshotHeader) -> list[tuple[int, int]]:
    """Return where each part of a sharded snapshot lies in its checkpoint, as an offset and a size."""
    spans = []
    with reading():
        for number in range(header.about.get("parts", 0)):
            start, end = header.tensors[f"{PARTS}.{number}"]["data_offsets"]
            if not (type(start) is type(end) is int and 0 <= start < end < 2**62):
                raise ValueError(f"part {number} has an impossible place")
            spans.append((header.end + start, end - start))
    return spans


@contextmanager
def reading() -> Iterator[None]:
    """Report a parsing error as a damaged checkpoint.

    A checksum shows only that the file is as it was written, by whatever program.
    """
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error) as error:
        raise CoveyError(f"the checkpoint is damaged, or not one of Covey's ({error!r:.200})") from None
