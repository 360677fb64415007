"""The files that a job has saved: what is recorded of each, and where one goes that several replicas write.

A file is named by its path under the job's outputs, such as `model/weights.pt`. The same rules hold on a coordinator
and behind an `out` URL.
"""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from covey.core.errors import Damaged
from covey.core.storage import files
from covey.protocol.states import DATA, MODEL_FOLDER, REPLICAS_FOLDER, WORK, ReplicaRole

# In the other folders the latest version of a file is the one to keep, whoever has written it.
_EVERY_VERSION_KEPT = (f"{MODEL_FOLDER}/", f"{DATA}/", f"{WORK}/")


@dataclass(frozen=True)
class StoredFile:
    """One version of a file, as it was when a node saved it."""

    digest: str
    size: int
    modified: int | None = None  # in nanoseconds since the epoch
    is_executable: bool = False
    replica: str = ""  # the one that saved it
    job: str = ""  # recorded only where several jobs may write


class FileUpdate(NamedTuple):
    """A file that a node has written, or with None, deleted."""

    file: StoredFile | None
    restored: str | None = None  # the digest of the version that the node began with, if another had saved that


class Writer(NamedTuple):
    """The replica that saves. One that `yields` was stopped or has failed, so its files may be half written."""

    replica: str
    yields: bool = False


class StorePlan(NamedTuple):
    """What a change does to the stored files, in this order."""

    moves_aside_to: str | None  # the new name of the version that has the file's name now
    target: str | None  # the name under which the new version is stored
    deletes: list[str]


def place(name: str, change: FileUpdate, writer: Writer, stored: Mapping[str, StoredFile]) -> StorePlan:
    """Decide where a change goes, so that no replica's version of a file is lost to another's.

    The primary's version keeps the name, or else the latest. The others go under `replicas/`.
    """
    current, aside = stored.get(name), aside_name(name, writer.replica)
    outdated = [aside] if aside in stored else []
    if current is None or not _is_anothers(name, current, change, writer):
        if change.file is None:
            return StorePlan(None, None, [name, *outdated])
        return StorePlan(None, name, outdated)
    if change.file is None:
        return StorePlan(None, None, outdated)
    if change.file.digest == current.digest:
        return StorePlan(None, name if writer.replica == ReplicaRole.PRIMARY else None, outdated)
    if writer.yields or current.replica == ReplicaRole.PRIMARY:
        return StorePlan(None, aside, [])
    return StorePlan(aside_name(name, current.replica), name, outdated)


def _is_anothers(name: str, current: StoredFile, change: FileUpdate, writer: Writer) -> bool:
    """Whether another replica has saved a version that this writer has not built on."""
    return may_conflict(name) and current.replica not in ("", writer.replica) and current.digest != change.restored


def in_the_way(old: Collection[str], new: Collection[str]) -> list[str]:
    """The old files that lie where a new one needs a folder, or in a folder that a new one replaces."""
    if not (old and new):
        return []
    names, folders = set(new), {folder for name in new for folder in _folders_of(name)}
    return [name for name in old if name in folders or not names.isdisjoint(_folders_of(name))]


def _folders_of(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def may_conflict(name: str) -> bool:
    """Whether each replica's version of this file is kept."""
    return name.startswith(_EVERY_VERSION_KEPT)


def aside_name(name: str, replica: str) -> str:
    """The name of a replica's version of a file, when another's has the file's own."""
    return f"{REPLICAS_FOLDER}/{replica}/{name}"


def own_name(name: str) -> str:
    """The name that a stored file had on its node."""
    return name.split("/", 2)[-1] if name.startswith(f"{REPLICAS_FOLDER}/") else name


def is_working_file(name: str) -> bool:
    """Whether it comes from the working folder, where a program may leave what it never meant to publish."""
    return own_name(name).startswith(f"{WORK}/")


def restore_status(path: Path, file: StoredFile) -> None:
    """Give a file that has been fetched the time that it had, and make it executable if it was."""
    if file.is_executable:
        mode = path.stat().st_mode
        path.chmod(mode | (mode & 0o444) >> 2)
    if file.modified is not None:
        os.utime(path, ns=(file.modified, file.modified))


def encode_index(fields: Mapping[str, Any]) -> bytes:
    """JSON, followed by its checksum. A `StoredFile` in it becomes an object."""
    return b"".join(files.with_checksum([json.dumps(fields, default=vars).encode()]))


def decode_index(data: bytes, name: str, *, unchecked_format: int | None = None) -> Any:
    """Read what `encode_index` wrote, or raise `Damaged`. Only an index of `unchecked_format` may lack a checksum."""
    content = files.verified(data, name, may_lack=True)
    try:
        fields = json.loads(bytes(content))
        is_whole = len(content) < len(data) or fields["format"] == unchecked_format
    except (ValueError, KeyError, TypeError, RecursionError):
        is_whole = False
    if not is_whole:
        raise Damaged(f"{name} is damaged: it does not match the checksum that it was written with")
    return fields
