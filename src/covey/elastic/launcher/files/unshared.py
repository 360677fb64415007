"""Finding out that a script's own checkpoint is out of one node's reach, under `--no-python`.

Launchers cannot follow what such a program reads and writes, so they search for its checkpoints.

Most scripts go on from their checkpoint if it is there, and otherwise start afresh. Their ranks would then differ.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from covey.elastic.launcher.files import kinds
from covey.elastic.messages.peers import ScriptCheckpoint

_CLOCK_SLACK_SECONDS = 2.0


def newest_checkpoint(out: Path, args: Sequence[str], since: float) -> ScriptCheckpoint | None:
    """Return the newest one written after `since` in the working folder, in `out`, or at a path among `args`."""
    named = [Path(arg.rpartition("=")[2]) for arg in args if "/" in arg]
    out = out.relative_to(Path.cwd()) if out.is_relative_to(Path.cwd()) else out
    found = [(_modified(path), path) for path in _checkpoints_below([*named, Path(), out])]
    modified, path = max(found, key=lambda one: one[0], default=(0.0, Path()))
    return ScriptCheckpoint(str(path), modified) if modified > since else None


def is_here(checkpoint: ScriptCheckpoint) -> bool:
    """Whether this node sees another's checkpoint, and not just an earlier file of that name."""
    return _modified(Path(checkpoint.path)) > checkpoint.modified - _CLOCK_SLACK_SECONDS


def refusal(checkpoint: ScriptCheckpoint) -> str:
    """Return why a rank is not started, in words that follow its name."""
    return (
        f"lacks {checkpoint.path!r}, which the script wrote on another node, so the ranks could go on from "
        "different states. Keep it in a folder that the nodes share, or use covey.elastic. If the script needs it on "
        "one node only, add --rdzv-conf check_checkpoints=false"
    )


def _checkpoints_below(tops: Sequence[Path]) -> Iterator[Path]:
    yield from filter(_is_checkpoint, tops)
    folders = deque(tops)
    while folders:
        with suppress(OSError, ValueError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in ("__pycache__", "site-packages"):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry.path))
                elif kinds.is_checkpoint(entry.name) and _is_checkpoint(Path(entry.path)):
                    yield Path(entry.path)


def _is_checkpoint(path: Path) -> bool:
    with suppress(OSError):
        return kinds.is_checkpoint(path.name) and path.suffix != ".py" and path.is_file()
    return False


def _modified(path: Path) -> float:
    """Return 0 if there is no such file. It is opened, since NFS may otherwise answer from its cache."""
    with suppress(OSError, ValueError):
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.fstat(fd).st_mtime
        finally:
            os.close(fd)
    return 0.0
