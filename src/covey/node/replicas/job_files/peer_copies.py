"""What a node knows of the files that an elastic job's launchers have given each other."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from covey.elastic.messages.codec import decode_lines
from covey.elastic.messages.files import AgreedFile


class PeerCopies:
    """Follows a launcher's record of `AgreedFile`s, so that only the node which wrote a file saves it."""

    def __init__(self) -> None:
        self.record: Path | None = None
        self._read = 0
        self._agreed: dict[str, int] = {}
        self._copies: set[tuple[str, int, int]] = set()
        self._turn = threading.Lock()

    def follow(self, record: Path) -> None:
        """Go on with a new launcher's record."""
        with self._turn:
            self.record, self._read = record, 0

    def update(self) -> None:
        """Read the new lines. A launcher adds a file's line before it puts the file in place."""
        if not self.record:
            return
        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
        with self._turn, suppress(OSError), os.fdopen(os.open(self.record, flags), "rb") as lines:
            lines.seek(self._read)
            files, length = decode_lines(lines, AgreedFile)
            self._read += length
            for file in files:
                self._agreed[file.path] = file.modified
                (self._copies.add if file.is_copy else self._copies.discard)((file.path, file.modified, file.size))

    def agreed(self, path: str) -> int | None:
        """The time of the last version of a file that all nodes have had, if there has been one."""
        return self._agreed.get(path)

    def is_copy(self, path: str, modified: int, size: int) -> bool:
        """Whether this version of a file, or of the one that it links to, is another node's to save."""
        return bool(self._copies) and (os.path.realpath(path), modified, size) in self._copies
