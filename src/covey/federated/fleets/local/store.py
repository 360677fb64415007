"""What simulated clients keep between calls: their states, and their vaults."""

import hmac
import os
from collections.abc import Iterable
from pathlib import Path

from covey.core.storage import files
from covey.core.values import codec
from covey.core.values.nested import Value
from covey.federated.journal.database import CLIENTS, SECRET, VAULTS, load_checked
from covey.federated.journal.run_folder import make_client_out, writing

_INLINE, _FILED = b"=", b"@"
_INLINE_BYTES = 4096


class ClientStore:
    """The states and vaults of simulated clients, kept in the run's journal folder.

    A call names the version of the state that it starts from, so a retry starts where the first try did.

    A state of at most 4 kB is its own version, which spares a file and a sync for each client.
    """

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._folder = journal / CLIENTS

    def load(self, version: bytes | None) -> Value:
        """Return the state with this version, or an empty one for None."""
        if version is None:
            return {}
        if version.startswith(_INLINE):
            return codec.decode(bytearray(version[1:]))
        return load_checked(self._path(version))

    def save(self, state: Value, digest: bytes) -> bytes:
        """Store a state durably, and return its version."""
        chunks = codec.encode(state)
        if sum(map(len, chunks)) <= _INLINE_BYTES:
            return b"".join((_INLINE, *chunks))
        version = _FILED + os.urandom(12).hex().encode()
        files.write(self._path(version), files.with_checksum(chunks), durable=True)
        return version

    def forget(self, versions: Iterable[bytes]) -> None:
        """Delete the states with these versions."""
        for version in versions:
            if version.startswith(_FILED):
                self._path(version).unlink(missing_ok=True)

    def files_of(self, version: bytes | None) -> list[Path]:
        """The files that hold this version: one, or none if the state is its own version."""
        return [self._path(version)] if version and version.startswith(_FILED) else []

    def keep_only(self, versions: Iterable[bytes]) -> None:
        """Delete all other states, which crashes and failed rounds have left."""
        stored = {_FILED + path.name.encode() for path in self._folder.iterdir()}
        if stored:
            self.forget(stored.difference(versions))

    def withdraw(self, client: int, name: str) -> Value:
        """Read a value from a client's vault. None if it is not there."""
        path = self._journal / VAULTS / f"{client}-{name}"
        return load_checked(path) if path.exists() else None

    def deposit(self, client: int, name: str, value: Value) -> None:
        """Write a value to a client's vault, or delete it with None.

        It is written whole or not at all, but not synced: a simulated client has nothing to hide from its own machine.
        """
        path = self._journal / VAULTS / f"{client}-{name}"
        with writing(self._journal):
            if value is None:
                path.unlink(missing_ok=True)
            else:
                draft = path.with_suffix(".draft")
                files.write(draft, files.with_checksum(codec.encode(value)), durable=False)
                draft.replace(path)

    def secret(self, client: int) -> bytes:
        """A client's own secret, derived from the run's."""
        return hmac.digest((self._journal / SECRET).read_bytes(), b"client %d" % client, "sha256")

    def make_out(self, folder: Path) -> None:
        """Create the folder that is `client.out`."""
        make_client_out(folder)

    def _path(self, version: bytes) -> Path:
        return self._folder / version[1:].decode()
