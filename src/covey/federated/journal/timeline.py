"""The lines of timeline.jsonl: how long the clients of each exchange took, and who was left out and why.

It is for people to read, and no run depends on it. So it is not synced, and a round played again is in it twice.
Each line ends with a checksum of the rest of it. In format 1 there is none.
"""

import json
import logging
import re
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from covey.core.console.terminal import clipped
from covey.core.errors import counted
from covey.core.storage import files
from covey.federated.aggregate.reply import Reply
from covey.protocol.states import JOURNAL, TIMELINE

logger = logging.getLogger("covey")

FORMAT = 2
SECRET_FAILURES = "failures.log"  # in the journal, which no viewer gets
_CHECKED = re.compile(rb'(?s)(.*),"crc":"([0-9a-f]{8})"\}\n')
_NAMED = 32  # of those accepted, and as many again of those left out
_REASON_CHARACTERS = 300


class Disclosure(Enum):
    """How much the timeline may reveal about an exchange's clients."""

    NOTHING = auto()  # even their number is secret
    FAILURES = auto()  # a client's time would tell how much data it has
    EVERYTHING = auto()


class TimelineWriter:
    """Appends a line to a run's timeline.jsonl for each exchange. `names` are the clients' names, by index."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._path = folder / TIMELINE
        self._secret_path = folder / JOURNAL / SECRET_FAILURES
        self._names = names

    def record_in_secret(self, position: str, replies: Collection[Reply]) -> None:
        """Log failures in the journal's folder. Under central privacy, only its owner may learn who failed and why."""
        failed = [reply for reply in replies if reply.failure and not reply.foreseen][:_NAMED]
        if failed:
            lines = [f"{position}: {self._names[reply.client]} {reply.failure}\n" for reply in failed]
            lines += [f"{reply.traceback}\n" for reply in failed if reply.traceback][:1]
            with suppress(OSError), self._secret_path.open("a", errors="backslashreplace") as file:
                file.writelines(lines)

    def record(
        self, place: tuple[int, int, int], task: str, replies: Collection[Reply], disclosure: Disclosure
    ) -> None:
        """Append the line for one exchange, as far as `disclosure` allows. `place` is the loop, round and call."""
        if disclosure is Disclosure.NOTHING or not replies:
            return
        is_timed = disclosure is Disclosure.EVERYTHING
        failed = [reply for reply in replies if reply.failure]
        # Those that a simulation was asked to lose come last, so that they cannot crowd out news.
        failed.sort(key=lambda reply: (reply.foreseen, reply.client))
        times = sorted((one.seconds, one.client) for one in replies if one.seconds is not None and not one.failure)
        times = times[::-1] if is_timed else []
        line = {
            "format": FORMAT,
            **dict(zip(("loop", "round", "call"), place, strict=True)),
            "task": task,
            "accepted": len(replies) - len(failed),
            "left_out": len(failed),
            "median": _brief(times[len(times) // 2][0]) if times else None,
            "times": [(self._names[client], _brief(seconds)) for seconds, client in _representative(times)],
            "refusals": [
                (
                    self._names[reply.client],
                    _brief(reply.seconds) if is_timed and reply.seconds is not None else None,
                    clipped(reply.failure or "", _REASON_CHARACTERS),
                )
                for reply in failed[:_NAMED]
            ],
        }
        if self._path.exists() and not is_timeline(self._path):
            return
        text = json.dumps(line, separators=(",", ":")).removesuffix("}")
        with suppress(OSError), self._path.open("a") as file:  # not worth failing a round for
            file.write(f'{text},"crc":"{zlib.crc32(text.encode()):08x}"}}\n')


def is_timeline(path: Path) -> bool:
    """Whether this file is Covey's timeline. An app may have a file of its own by that name, which is left alone."""
    with suppress(OSError), path.open("rb") as file:
        if re.match(rb'\{"format":\d+,"loop":|$', file.read(30)):
            return True
        file.seek(max(path.stat().st_size - 30, 0))  # its start may be damaged
        return _CHECKED.fullmatch(file.read()) is not None
    return False


def drop_damaged_lines(path: Path) -> None:
    """Take the lines out of a timeline that are not as they were written, and say so."""
    if not is_timeline(path):
        return
    with path.open("rb") as file:
        damaged = sum(not _is_whole(line) for line in file)
        if damaged:
            file.seek(0)
            with files.replacing(path) as draft, draft.open("wb") as mended:
                mended.writelines(line for line in file if _is_whole(line))
            logger.warning("left %s out of %s", counted(damaged, "damaged line"), TIMELINE)


def _is_whole(line: bytes) -> bool:
    checked = _CHECKED.fullmatch(line)
    if checked:
        return zlib.crc32(checked[1]) == int(checked[2], 16)
    return line.startswith(b'{"format":1,')


def _representative(times: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """Pick the times to show from a large cohort: the slowest, and others at even steps down to the quickest."""
    if len(times) <= _NAMED:
        return times
    half = _NAMED // 2
    return times[:half] + [times[half + step * (len(times) - 1 - half) // (half - 1)] for step in range(half)]


def _brief(seconds: float) -> float:
    return float(f"{seconds:.3g}")
