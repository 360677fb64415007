"""How long a launcher waits and watches. Tests shorten these times, so that they need not wait them out."""

from dataclasses import dataclass
from typing import Self

from covey.core.clock import timeouts_from

# A JSON object, such as {"silence": 2}, for a node or for `covey launch` on one machine. It is no setting for users.
LAUNCHER_TIMEOUTS_VARIABLE = "COVEY_TEST_LAUNCHER_TIMEOUTS"


@dataclass(frozen=True)
class LauncherTimeouts:
    """A launcher's timeouts, in seconds. `silence` must stay well above the time between two heartbeats."""

    silence: float = 5.0  # after which another launcher is taken for cut off
    report: float = 2.0  # between two of the leader's reports to the coordinator
    straggler_window: float = 5.0  # of work, over which the ranks are compared

    @classmethod
    def from_environment(cls) -> Self:
        """The defaults, with the changes that `LAUNCHER_TIMEOUTS_VARIABLE` asks for."""
        return timeouts_from(cls, LAUNCHER_TIMEOUTS_VARIABLE)
