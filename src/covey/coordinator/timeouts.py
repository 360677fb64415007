"""How long the coordinator waits for others. Tests shorten these times, so that they need not wait them out."""

from dataclasses import dataclass
from typing import Self

from covey.core.clock import timeouts_from
from covey.protocol.states import COME_BACK_SECONDS, OFFLINE_SECONDS, POLL_SECONDS

TIMEOUTS_VARIABLE = "COVEY_TEST_TIMEOUTS"  # a JSON object, such as {"offline": 3}. It is no setting for users


@dataclass(frozen=True)
class Timeouts:
    """The coordinator's timeouts, in seconds. `poll` must stay well below `offline` and `come_back`."""

    poll: float = POLL_SECONDS  # the longest that a node's request is held for news, and so its heartbeat
    offline: float = OFFLINE_SECONDS  # of silence, after which a node is offline and may start in another place
    come_back: float = COME_BACK_SECONDS  # of silence, after which jobs give a node or a device up
    lease: float = 60.0  # of silence, after which a server process is replaced
    regrow: float = 60.0  # for which an elastic job that has given room back does not grow
    cancel: float = 5.0  # the longest that the answer to a cancel is held for the job's end

    @classmethod
    def from_environment(cls) -> Self:
        """The defaults, with the changes that `TIMEOUTS_VARIABLE` asks for."""
        return timeouts_from(cls, TIMEOUTS_VARIABLE)


DEFAULT_TIMEOUTS = Timeouts()
