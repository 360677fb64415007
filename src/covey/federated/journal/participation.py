"""Which clients were left out of a run's exchanges, and which named sites had no part in its result.

The counts commit with the rounds, so they are the same after a resume. Nothing is counted under central privacy,
where nothing may show who was asked.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from covey.core.console.terminal import clipped
from covey.core.errors import CoveyError, counted, sample
from covey.federated.journal.commits import CommitTracker
from covey.federated.journal.database import Journal, ParticipationCount
from covey.federated.sites import Sites

# A site's counts are kept for each task that sends values in rounds, since a site that is only ever heard in
# evaluation has no part in the model. All other exchanges count under one of these two, which no task can be called.
OUTSIDE_ROUNDS = ""
ONLY_METRICS = "(metrics)"
_REASON_CHARACTERS = 300


class LeftOut(NamedTuple):
    """A client that was left out of some exchanges, how often, and why the last time."""

    name: str
    times: int
    reason: str


class SitesMissing(CoveyError):
    """The run has ended, but named sites that it asked have had no part in it."""


class Participation:
    """Counts the outcomes of a run's exchanges."""

    def __init__(self, commits: CommitTracker, names: Sequence[str]) -> None:
        self._commits = commits
        self._names = names
        self._are_named = isinstance(names, Sites) and names.are_fixed
        # Those that this loop has recorded as heard, so that a round in which all goes well writes nothing.
        self._heard: defaultdict[tuple[int, str], set[int]] = defaultdict(set)

    def count(
        self, accepted: Iterable[int], failures: Mapping[int, str], *, task: str = OUTSIDE_ROUNDS, excused: bool = False
    ) -> None:
        """Count one exchange. `excused` says that the app has allowed it to go without some of its clients."""
        if self._are_named:
            heard = self._heard[self._commits.loop, task]
            for client in set(accepted) - heard:
                heard.add(client)
                self._add(client, task, ParticipationCount(heard=True))
        for client, reason in failures.items():
            is_needed = self._are_named and not excused
            self._add(
                client,
                task,
                ParticipationCount(needed=is_needed, left_out=1, reason=clipped(reason, _REASON_CHARACTERS)),
            )

    def expect(self, clients: Iterable[int], task: str) -> None:
        """Mark clients as needed that are still at work in a stream, though later tasks have come back."""
        if self._are_named:
            for client in set(clients) - self._heard[self._commits.loop, task]:
                self._add(client, task, ParticipationCount(needed=True))

    def _add(self, client: int, task: str, counts: ParticipationCount) -> None:
        self._commits.add_turnout(self._names[client], task, counts)


def left_out(journal: Journal) -> list[LeftOut]:
    """Every client that was left out of an exchange, with those that were left out most often first."""
    totals: defaultdict[str, ParticipationCount] = defaultdict(ParticipationCount)
    for name, _, counts in journal.turnouts():
        totals[name] += counts
    found = [LeftOut(name, total.left_out, total.reason or "") for name, total in totals.items() if total.left_out]
    return sorted(found, key=lambda client: (-client.times, client.name))


def describe(clients: Sequence[LeftOut]) -> str:
    """One line for a summary, such as "west (12 times), north (1 time)"."""
    return sample([f"{client.name} ({counted(client.times, 'time')})" for client in clients], 20)


def check_sites(journal: Journal, allowance: str = "min_clients=") -> None:
    """Raise `SitesMissing` if a named site was asked, and has had no part although the app did not allow that."""
    by_site: defaultdict[str, defaultdict[str, ParticipationCount]] = defaultdict(
        lambda: defaultdict(ParticipationCount)
    )
    for name, task, counts in journal.turnouts():
        by_site[name][task] += counts
    unheard = {name: _never_heard(tasks) for name, tasks in sorted(by_site.items())}
    missing = [f"{name} ({why})" for name, why in unheard.items() if why]
    if missing:
        raise SitesMissing(
            f"the run has ended without any part from {sample(missing)}. Its results are kept. Mend that and run "
            f"it anew, or let the app do without some sites by giving {allowance}"
        )


def _never_heard(tasks: Mapping[str, ParticipationCount]) -> str | None:
    """Why a site with these counts is missing, if it does."""
    heard = {task for task, counts in tasks.items() if counts.heard}
    for task, counts in tasks.items():
        if task == OUTSIDE_ROUNDS:
            has_part = bool(heard)
        elif task == ONLY_METRICS:
            has_part = bool(heard - {OUTSIDE_ROUNDS})
        else:
            has_part = counts.heard
        if counts.needed and not has_part:
            is_one_of_several = bool(heard - {OUTSIDE_ROUNDS, ONLY_METRICS})
            return f"in the task {task}, {_explain(counts)}" if is_one_of_several else _explain(counts)
    return None


def _explain(counts: ParticipationCount) -> str:
    if not counts.left_out:
        return "it was still at work on its first task"
    return f"left out {counted(counts.left_out, 'time')}: it {counts.reason}"
