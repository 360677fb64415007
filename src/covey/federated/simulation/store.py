"""What simulated clients keep between calls: their states, and their vaults."""

import hmac
import os
from collections.abc import Iterable
from pathlib import Path

from covey.core import codec, files
from covey.core.values import Value
from covey.federated.folder import writing
from covey.federated.journal import CLIENTS, SECRET, VAULTS, load_checked

_INLINE, _FILED = b"=", b"@"
_INLINE_BYTES = 4096


class ClientStore:
    """A call names the version of the state that it starts from, so a retry starts where the first try did.

    A state of at most 4 kB is its own version, which spares a file and a sync for each client.
    """

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._folder = journal / CLIENTS

    def load(self, version: bytes | None) -> Value:
        if version is None:
            return {}
        if version.startswith(_INLINE):
            return codec.decode(bytearray(version[1:]))
        return load_checked(self._path(version))

    def save(self, state: Value) -> bytes:
        chunks = codec.encode(state)
        if sum(map(len, chunks)) <= _INLINE_BYTES:
            return b"".join((_INLINE, *chunks))
        version = _FILED + os.urandom(12).hex().encode()
        files.write(self._path(version), files.with_checksum(chunks), durable=True)
        return version

    def forget(self, versions: Iterable[bytes]) -> None:
        for version in versions:
            if version.startswith(_FILED):
                self._path(version).unlink(missing_ok=True)

    def files_of(self, version: bytes | None) -> list[Path]:
        return [self._path(version)] if version and version.startswith(_FILED) else []

    def keep_only(self, versions: Iterable[bytes]) -> None:
        """Delete what crashes and failed rounds have left."""
        if stored := {_FILED + path.name.encode() for path in self._folder.iterdir()}:
            self.forget(stored.difference(versions))

    def withdraw(self, client: int, name: str) -> Value:
        path = self._journal / VAULTS / f"{client}-{name}"
        return load_checked(path) if path.exists() else None

    def deposit(self, client: int, name: str, value: Value) -> None:
        """Whole or not at all, but not synced: a simulated client has nothing to hide from its own machine."""
        path = self._journal / VAULTS / f"{client}-{name}"
        with writing(self._journal):
            if value is None:
                path.unlink(missing_ok=True)
            else:
                draft = path.with_suffix(".draft")
                files.write(draft, files.with_checksum(codec.encode(value)), durable=False)
                draft.replace(path)

    def secret(self, client: int) -> bytes:
        return hmac.digest((self._journal / SECRET).read_bytes(), b"client %d" % client, "sha256")

    def _path(self, version: bytes) -> Path:
        return self._folder / version[1:].decode()
