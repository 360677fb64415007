"""The plan as the job remembers it. Launchers keep it as text, and know only whether memory has run out since."""

from contextlib import suppress
from dataclasses import dataclass

from covey.elastic import launcher_connection
from covey.elastic.messages import codec
from covey.elastic.messages.workers import PlanMade
from covey.elastic.parallel.deciding.facts import Choice

LESS_AFTER_FAILURE = 0.8  # the share of a failed plan's memory that the next may need


@dataclass(frozen=True)
class RememberedPlan(codec.Message):
    """A choice, with all that it takes to apply it again and to tell whether it still holds."""

    model: str  # a digest of its weights' names and shapes
    setting: str  # a digest of the ranks, the device, the pins and the script's arguments
    choice: Choice
    blocks: list[int]  # which of those that `find_blocks` finds
    reasons: list[str]
    need: int  # of memory, beyond what was in use already
    limit: int
    ceiling: int | None = None  # on the need, since memory has run out in this setting
    is_tried: bool = True  # False while the trial runs, which the kernel may end
    no_room_to_save: str = ""  # what it would take, if it has left no room for a State's snapshots

    def holds(self, setting: str, limit: int, in_use: int) -> bool:
        """Whether to go on with this plan. What is free on a machine wavers, so a small change does not count."""
        has_room = limit >= self.limit or in_use + self.need <= limit
        if self.no_room_to_save and limit > self.limit:
            return False
        return self.is_tried and setting == self.setting and has_room and not self._has_grown(limit)

    def next_ceiling(self, setting: str, limit: int, *, has_failed: bool) -> int | None:
        """Return the most that the next plan may need, if memory has run out with this one or an earlier one."""
        # A coordinator gives such a job more memory, and the plan must not grow into that.
        if has_failed and (setting == self.setting or not self._has_grown(limit)):
            return int(self.need * LESS_AFTER_FAILURE)
        return self.ceiling if setting == self.setting and not self._has_grown(limit) else None

    def _has_grown(self, limit: int) -> bool:
        return limit > 1.25 * self.limit and (self.ceiling is not None or self.need > self.limit / 8)


def recall(number: int) -> RememberedPlan | None:
    """Return the plan of the script's call with this number. One that cannot be read is made again."""
    launcher = launcher_connection.current
    if launcher and number < len(launcher.plans):
        with suppress(codec.MalformedMessage):
            return codec.decode(launcher.plans[number].encode(errors="replace"), RememberedPlan)
    return None


def has_failed(number: int) -> bool:
    """Whether the job has run out of memory since that plan was made."""
    launcher = launcher_connection.current
    return bool(launcher and number in launcher.failed_plans)


def remember(number: int, plan: RememberedPlan) -> None:
    """Give a plan to the launcher, if there is one."""
    if launcher_connection.current:
        launcher_connection.current.channel.send(PlanMade(number, codec.encode(plan).decode()))
