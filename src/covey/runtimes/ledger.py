"""Where runtimes' histories are kept: in a folder, or by a coordinator, which keeps them in a folder.

FOLDER/NAME.json   {"format": 2, "entries": [ENTRY, ...], "checksum": CRC}, the newest last
"""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from covey.core.errors import CoveyError, Damaged, UsageError
from covey.core.storage import files, places, private_files
from covey.protocol.client.link import Link, Rejected, linked
from covey.protocol.reading import explained
from covey.protocol.runtimes import Entry, RuntimeName
from covey.runtimes.history import RuntimeHistory


class EntryRefused(CoveyError):
    """The runtime's history does not allow this entry, such as the promotion of a build that has failed a check."""


class _LedgerFile(BaseModel):
    format: Literal[1, 2] = 2
    entries: list[Entry]


class RuntimeLedger(ABC):
    """The record of every runtime's builds, check results and promotions."""

    @abstractmethod
    def names(self) -> list[str]:
        """The runtimes that have entries."""

    @abstractmethod
    def history(self, name: str) -> RuntimeHistory:
        """A runtime's entries. An unknown runtime has none."""

    @abstractmethod
    def add(self, name: str, entry: Entry, *, dry_run: bool = False) -> None:
        """Append an entry, or raise `EntryRefused`. With `dry_run`, only check that it could be appended."""


class FolderLedger(RuntimeLedger):
    """A ledger in a folder, with one JSON file for each runtime. New entries are recorded in the name of `actor`."""

    def __init__(self, folder: Path, actor: str = "") -> None:
        self._folder, self._actor = folder, actor

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("[!.]*.json"))

    def history(self, name: str) -> RuntimeHistory:
        path = self._folder / f"{name}.json"
        if not path.exists():
            return RuntimeHistory(name, [])
        stored = path.read_bytes()
        with suppress(ValueError, RecursionError):
            if files.is_whole_json(json.loads(stored), since=2):
                return RuntimeHistory(name, _LedgerFile.model_validate_json(stored).entries)
        raise Damaged(f"{path} is damaged, or needs a newer Covey than this one; restore it from a copy, or upgrade")

    def add(self, name: str, entry: Entry, *, dry_run: bool = False) -> None:
        private_files.private_folder(self._folder)
        with files.locked(self._folder, "another command"):
            history, now = self.history(name), datetime.now(UTC)
            objection = history.objection(entry, now)
            if objection:
                raise EntryRefused(objection)
            if not dry_run:
                entries = [*history.entries, entry.model_copy(update={"time": now, "actor": self._actor})]
                record = files.with_json_checksum(_LedgerFile(entries=entries).model_dump(mode="json"))
                with files.replacing(self._folder / f"{name}.json") as draft:
                    draft.write_text(json.dumps(record))


class CoordinatorLedger(RuntimeLedger):
    """A coordinator's ledger, reached through its API."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def names(self) -> list[str]:
        return list(self._link.call("GET", "/v1/runtimes"))

    def history(self, name: str) -> RuntimeHistory:
        return RuntimeHistory(name, _LedgerFile(entries=self._link.call("GET", f"/v1/runtimes/{name}")).entries)

    def add(self, name: str, entry: Entry, *, dry_run: bool = False) -> None:
        try:
            self._link.call("POST", f"/v1/runtimes/{name}?dry_run={dry_run:d}", entry)
        except Rejected as error:
            raise EntryRefused(str(error)) if error.status == 409 else error from None


def own_folder() -> Path:
    """The folder of the ledger that is used when no coordinator is named."""
    return places.state() / "runtimes"


@contextmanager
def opened(server: str | None) -> Iterator[RuntimeLedger]:
    """Open the ledger of this coordinator, or with None the user's own."""
    if server:
        with linked(server) as link:
            yield CoordinatorLedger(link)
    else:
        yield FolderLedger(own_folder(), os.environ.get("LOGNAME") or f"user {os.getuid()}")


def split(reference: str) -> tuple[str, str]:
    """Split NAME, NAME:STAGE or NAME@DIGEST into the name and the rest."""
    name, *rest = re.split("[:@]", reference.strip().lower(), maxsplit=1)
    if rest == [""]:
        raise UsageError(f"{reference[:80]!r} lacks its stage or digest")
    with explained(repr(reference[:80])):
        return TypeAdapter(RuntimeName).validate_python(name), "".join(rest)
