"""When a device's owner lets it work."""

import re
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from jeepney import DBusAddress, DBusErrorResponse, Properties
from jeepney.io.blocking import open_dbus_connection
from jeepney.wrappers import unwrap_msg

from covey.core.errors import UsageError
from covey.protocol.states import Requirement

PAUSED = "paused"  # a file in the device's folder
_BUSY_SHARE, _SAMPLE_SECONDS = 0.25, 1.0
_NETWORK = DBusAddress("/org/freedesktop/NetworkManager", *["org.freedesktop.NetworkManager"] * 2)
_LOGIN = DBusAddress("/org/freedesktop/login1", "org.freedesktop.login1", "org.freedesktop.login1.Manager")
_METERED = (1, 3)  # yes, and NetworkManager's guess of yes
_TIME = r"(\d{1,2})(?:[:.h]?(\d\d))?(am|pm)?"


class Hours(NamedTuple):
    """A span of the local day, in minutes since midnight. It may run over midnight."""

    start: int
    end: int

    @classmethod
    def read(cls, text: str) -> "Hours":
        """Parse a value of `--hours`, such as 22:00-06:00 or 10pm-6am."""
        match = re.fullmatch(rf"{_TIME}(?:-|\u2013|to|\.\.){_TIME}", "".join(text.lower().split()))
        if match:
            start, end = _minute(*match.groups()[:3]), _minute(*match.groups()[3:])
            if start is not None and end is not None and start != end and bool(match[3]) == bool(match[6]):
                return cls(start % 1440, end)
        raise UsageError(f"--hours takes two different times of day, such as 22:00-06:00, not {text!r}")

    def include(self, minute: int) -> bool:
        """Whether this minute of the day is in the span."""
        return self.start <= minute < self.end if self.start < self.end else not self.end <= minute < self.start


@dataclass
class Conditions:
    """The owner's conditions on hours, disk, battery, network and idleness."""

    folder: Path
    required: Collection[Requirement] = ()
    min_battery: int = 0
    min_free_disk: int = 0
    hours: Collection[Hours] = ()

    def __post_init__(self) -> None:
        self._load = _Load()

    def unmet(self) -> str | None:
        """The first condition that does not hold, by the name of its flag."""
        now = time.localtime()
        if (self.folder / PAUSED).exists():
            return PAUSED
        if self.hours and not any(hours.include(now.tm_hour * 60 + now.tm_min) for hours in self.hours):
            return "hours"
        if self.min_free_disk and shutil.disk_usage(self.folder).free < self.min_free_disk:
            return "min-free-disk"
        if self.min_battery or Requirement.MAINS in self.required:
            battery = psutil.sensors_battery() if Path("/sys/class/power_supply").is_dir() else None
            if battery and not battery.power_plugged:
                if Requirement.MAINS in self.required:
                    return Requirement.MAINS
                if battery.percent < self.min_battery:
                    return "min-battery"
        if Requirement.UNMETERED in self.required:
            metered = _property(_NETWORK, "Metered")
            if metered is None:
                return "unmetered, which only NetworkManager can tell"
            if metered in _METERED:
                return Requirement.UNMETERED
        if Requirement.IDLE in self.required and (_property(_LOGIN, "IdleHint") is False or self._load.is_high()):
            return Requirement.IDLE
        return None


class _Load:
    """How busy the processors are with all but this process and those below it."""

    def __init__(self) -> None:
        self._sampled, self._seconds, self._high = 0.0, 0.0, 0

    def is_high(self) -> bool:
        """Whether others keep the processors busy.

        One busy second in the midst of work is forgiven: a process that is ending counts as nobody's.
        """
        is_fresh = time.monotonic() - self._sampled > 10 * _SAMPLE_SECONDS
        if is_fresh:
            self._sampled, self._seconds = time.monotonic(), _others_seconds()
            time.sleep(_SAMPLE_SECONDS / 2)
        passed = time.monotonic() - self._sampled
        if passed >= _SAMPLE_SECONDS or is_fresh:
            before, self._sampled, self._seconds = self._seconds, time.monotonic(), _others_seconds()
            is_busy = (self._seconds - before) / passed > _BUSY_SHARE * (psutil.cpu_count() or 1)
            self._high = self._high + 1 + is_fresh if is_busy else 0
        return self._high >= 2


def _others_seconds() -> float:
    me, ours = psutil.Process(), 0.0
    for process in (me, *me.children(recursive=True)):
        with suppress(psutil.Error):
            ours += sum(process.cpu_times()[:4])
    spent = psutil.cpu_times()
    return spent.user + spent.nice + spent.system - ours


def _property(address: DBusAddress, name: str) -> Any:
    """None where the system has no such service."""
    # jeepney raises the last two for a bus that refuses us, or whose address it cannot use.
    with suppress(OSError, DBusErrorResponse, ValueError, RuntimeError), open_dbus_connection("SYSTEM") as bus:
        return unwrap_msg(bus.send_and_get_reply(Properties(address).get(name), timeout=2))[0][1]
    return None


def _minute(hour: str, minute: str | None, half: str | None) -> int | None:
    found = (int(hour) % 12 + 12 * (half == "pm") if half else int(hour)) * 60 + int(minute or 0)
    return found if found <= 1440 and int(minute or 0) < 60 and (not half or 1 <= int(hour) <= 12) else None
