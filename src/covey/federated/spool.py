"""The folder where one exchange's updates wait."""

import os
import shutil
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

from covey.core import codec, files, values
from covey.core.checksums import quick_checksum
from covey.core.errors import Damaged
from covey.core.values import Value


class Spool:
    """Deleted with its last reference, unless kept. Whoever writes first creates it: most never exist."""

    def __init__(self, parent: Path, name: str | None = None) -> None:
        self.path = parent / (name or os.urandom(8).hex())
        self._deletion = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        if name:
            self.keep()

    def read(self, name: str) -> Value:
        try:
            return codec.view(self.path / name)
        except (OSError, codec.Undecodable):
            raise self.damaged() from None

    def load(self, name: str) -> Value:
        """As `read`, into memory of its own."""
        return values.copy(self.read(name))

    def checksum(self) -> int:
        """The CRC-32 of its files and their names."""
        crc = 0
        with suppress(FileNotFoundError):
            for path in sorted(self.path.iterdir()):
                crc = files.crc32(path, zlib.crc32(os.fsencode(path.name), crc))
        return crc

    def damaged(self) -> Damaged:
        return Damaged(f"{self.path} is missing or damaged; restore the run's folder from a copy")

    def keep(self) -> None:
        self._deletion.detach()


def check(path: Path, checksum: int | None) -> None:
    """Call after an update has been used. Raises `Damaged` if its file has changed since it was written."""
    if checksum is not None and quick_checksum([codec.mapped(path)]) != checksum:
        raise Damaged(f"{path} is damaged: it does not match the checksum that it was written with")


def put_checked(folder: Path, name: str, value: Value) -> int:
    """As `put`, and return the checksum for `check`."""
    put(folder, name, value)
    return quick_checksum(codec.encode(value))


def put(folder: Path, name: str, value: Value) -> str:
    folder.mkdir(exist_ok=True)
    files.write(folder / name, codec.encode(value), durable=False)
    return name
