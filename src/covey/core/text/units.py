"""Durations and sizes as people write them."""

import re
from datetime import timedelta
from typing import overload

from covey.core.errors import UsageError

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_PREFIXES = "kmgt"


@overload
def seconds(given: str | timedelta) -> float: ...
@overload
def seconds(given: object) -> object: ...
def seconds(given: object) -> object:
    """Read "90m", "1h 30m", "01:30:00" or "5400". What is no text or timedelta is left for the caller to judge."""
    if isinstance(given, timedelta):
        return given.total_seconds()
    if not isinstance(given, str):
        return given
    text = given.strip().lower()[:100]
    if re.fullmatch(_NUMBER, text):
        return float(text)
    clock = re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text)
    if clock:
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    if re.fullmatch(rf"({_NUMBER} *[a-z]+ *)+", text):
        parts = re.findall(rf"{_NUMBER} *([a-z]+)", text)
        if all(unit in _SECONDS for _, unit in parts):
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise UsageError(f'{given[:100]!r} is not a duration; write seconds, or the like of "90m" or "1h30m"')


def size(given: object) -> object:
    """Read "4G", "4 GB" or "4Gi", all as 4 x 2^30 bytes."""
    if not isinstance(given, str):
        return given
    match = re.fullmatch(rf"{_NUMBER} *(?:([{_PREFIXES}])i?)?b?", given.strip().lower()[:100])
    if match:
        return round(float(match[1]) * 1024 ** (_PREFIXES.index(match[2]) + 1 if match[2] else 0))
    raise UsageError(f'{given[:100]!r} is not a size; write the like of "512M" or "4G"')


def show_seconds(seconds: float) -> str:
    """A duration for people, as in "1h30m"."""
    if seconds < 60:
        return f"{round(seconds, 2):g}s"
    minutes, rest = divmod(round(seconds), 60)
    return "".join(f"{count}{unit}" for count, unit in zip((*divmod(minutes, 60), rest), "hms", strict=True) if count)


def show_size(size: int) -> str:
    """A size for people, as in "1.5G" or "200M"."""
    return f"{round(size / 2**30, 1):g}G" if size >= 2**30 else f"{size / 2**20:.0f}M"
