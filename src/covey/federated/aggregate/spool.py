"""The folder where one exchange's updates wait."""

import os
import shutil
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

from covey.core.errors import Damaged
from covey.core.storage import files
from covey.core.values import codec, nested
from covey.core.values.checksums import quick_checksum
from covey.core.values.nested import Value


class Spool:
    """A folder of encoded values, which is deleted with its last reference, unless it is kept.

    Whoever writes first creates the folder: most never exist.
    """

    def __init__(self, parent: Path, name: str | None = None) -> None:
        self.path = parent / (name or os.urandom(8).hex())
        self._deletion = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        if name:
            self.keep()

    def read(self, name: str) -> Value:
        """A value whose arrays are views of its file. Raises `Damaged` if that cannot be read."""
        try:
            return codec.view(self.path / name)
        except (OSError, codec.Undecodable):
            raise self.damaged() from None

    def load(self, name: str) -> Value:
        """As `read`, into memory of its own."""
        return nested.copy(self.read(name))

    def checksum(self) -> int:
        """The CRC-32 of its files and their names."""
        crc = 0
        with suppress(FileNotFoundError):
            for path in sorted(self.path.iterdir()):
                crc = files.crc32(path, zlib.crc32(os.fsencode(path.name), crc))
        return crc

    def damaged(self) -> Damaged:
        """The error to raise if its files are not as they were written."""
        return Damaged(f"{self.path} is missing or damaged; restore the run's folder from a copy")

    def delete(self) -> None:
        """Delete the folder at once, whoever may still have a reference."""
        self._deletion()

    def keep(self) -> None:
        """Leave the folder on disk when the last reference goes."""
        self._deletion.detach()


def check(path: Path, checksum: int | None) -> None:
    """Raise `Damaged` if a file has changed since it was written. Call it after the update has been used."""
    if checksum is not None and quick_checksum([codec.mapped(path)]) != checksum:
        raise Damaged(f"{path} is damaged: it does not match the checksum that it was written with")


def put_checked(folder: Path, name: str, value: Value) -> int:
    """As `put`, and return the checksum for `check`."""
    put(folder, name, value)
    return quick_checksum(codec.encode(value))


def put(folder: Path, name: str, value: Value) -> str:
    """Write a value to a spool's folder, and return its name."""
    folder.mkdir(exist_ok=True)
    files.write(folder / name, codec.encode(value), durable=False)
    return name
