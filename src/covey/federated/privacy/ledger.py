"""What a run has spent of its clients' privacy. A charge is on disk before its task is sent, and is never undone."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from covey.core.errors import UsageError
from covey.federated.journal.run_folder import RunFolder, writing
from covey.federated.privacy import accounting
from covey.federated.privacy.accounting import Cost
from covey.federated.privacy.coverage import PrivacyCoverage, why_no_epsilon
from covey.protocol.states import EPSILON, NO_EPSILON

RELEASED = "released"  # in the journal, once a private result has reached the app


class ChargeKind(StrEnum):
    """Who adds the noise, which decides what it costs to ask again."""

    CENTRAL = "central"
    LOCAL = "local"
    STREAMED = "streamed"  # local, and its tasks outlast their round


class Charge(NamedTuple):
    """The ledger's entry for one private exchange."""

    noise: float
    rate: float
    cap: int | None
    budget: float | None
    delta: float
    members: Sequence[str | int]  # their names, recorded only under a cap. Format 2 has their indices
    named: bool  # the app chose them, so no others can stand in
    total: float | None = None  # the run's epsilon with this charge, for a reader that has no accountant
    kind: str | None = None  # a `ChargeKind`, which format 2 did not record
    is_repeat: bool = False  # it pays for updates that a resumed run has had made again
    excess: float = 1.0  # how many times further than `noise` allows for one client could move what was released

    @property
    def cost(self) -> Cost:
        """This charge as the accountant takes it."""
        return Cost(self.noise / self.excess, self.rate, self.cap)

    def repeated(self) -> "Charge":
        """The charge for asking the same clients once more. That is beyond any cap on their participations."""
        return self._replace(cap=None, members=[], is_repeat=True)


def answer_key(number: int) -> str:
    """The name of the seal that holds the outcome of a locally private exchange, by its charge's number."""
    return f"answer-{number}"


def recorded(folder: RunFolder, *loop_and_round: int) -> dict[int, Charge]:
    """The run's charges, or one loop's, or one round's, by their numbers."""
    return {number: Charge(*charge) for number, charge in folder.journal.charges(*loop_and_round).items()}


def spent(folder: RunFolder) -> dict[str, Any] | None:
    """The run's `epsilon` and `delta`, and `why` there is no epsilon if an exchange without privacy has undone it.

    Rounds that were charged for and then failed are in it. None for a run that has had no private exchange.
    """
    charges = list(recorded(folder).values())
    if not charges:
        return None
    why = why_no_epsilon(folder.journal)
    if why:
        return {"epsilon": None, "delta": charges[-1].delta, "why": why}
    try:
        epsilon = _total(charges)
    except UsageError:  # there is no accountant, so the run has failed before it sent a task
        return None
    return {"epsilon": epsilon if math.isfinite(epsilon) else None, "delta": charges[-1].delta}


def _total(charges: Sequence[Charge]) -> float:
    last = charges[-1]
    return accounting.epsilon([charge.cost for charge in charges], last.delta) if last.total is None else last.total


class PrivacyLedger:
    """The charges of a run, over all its loops and resumes. `names` are its clients'."""

    def __init__(self, folder: RunFolder, names: Sequence[str]) -> None:
        self.coverage = PrivacyCoverage(folder, names)
        self._folder = folder
        self._names = names
        self._has_paid_for_flights = False

    @cached_property
    def charges(self) -> list[Charge]:
        """All charges, in order. A charge's number is its index plus 1."""
        return list(recorded(self._folder).values())

    @cached_property
    def participations(self) -> Counter[int]:
        """How many capped exchanges each client has been in.

        It goes by today's indices, as a forced resume may have numbered the clients anew.
        """
        return Counter(client for charge in self.charges for client in self.indices(charge.members))

    def costs(self) -> list[Cost]:
        """All charges, as the accountant takes them."""
        return [charge.cost for charge in self.charges]

    def ordinal(self, number: int) -> int:
        """A charge's place among those that are no repeats. Noise is derived from it, so a crash changes none."""
        return number - sum(charge.is_repeat for charge in self.charges[:number])

    def metrics(self, count: int | None = None) -> dict[str, Any]:
        """What a line of metrics says of epsilon, after so many charges or all. Empty before the first."""
        if not self.charges:
            return {}
        if self.coverage.why_no_epsilon:
            return {EPSILON: math.inf, NO_EPSILON: self.coverage.why_no_epsilon}
        return {EPSILON: _total(self.charges[:count])}

    def add(self, key: str | None, loop: int, round: int, charge: Charge) -> int:
        """Write a charge to the journal, and return its number, which counts from 1."""
        charge = charge._replace(total=accounting.epsilon([*self.costs(), charge.cost], charge.delta))
        self.participations.update(self.indices(charge.members))
        self.charges.append(charge)
        with writing(self._folder.path):
            return self._folder.journal.charge(key, loop, round, charge)

    def release(self) -> None:
        """Record that the server has seen a private result, so that the journal is kept even if the run fails."""
        if not self._folder.journal.recall(RELEASED):
            with writing(self._folder.path):
                self._folder.journal.record(RELEASED, True)

    def is_answered(self, number: int) -> bool:
        """Whether the outcome of this locally private exchange is kept, so that no client is asked again."""
        return self._folder.journal.is_sealed(answer_key(number))

    def objection_to(self, coming: Sequence[Charge]) -> str | None:
        """Why the run cannot afford these as well. One that states no budget is held to the last that was stated."""
        costs, asked, population = self.costs(), 0, len(self._names)
        limit = next((charge for charge in reversed(self.charges) if charge.budget and not charge.is_repeat), None)
        for charge in coming:
            costs.append(charge.cost)
            limit = charge if charge.budget else limit
            if limit and limit.budget:
                total = accounting.epsilon(costs, limit.delta)
                if total > limit.budget:
                    return f"it would take epsilon to {total:.5g}, and the budget is {limit.budget:g}"
            if charge.cap:
                times, members = len([other for other in coming if other.cap]), self.indices(charge.members)
                done = {client for client, count in self.participations.items() if count >= charge.cap}
                room = charge.cap * population - sum(min(n, charge.cap) for n in self.participations.values())
                asked += len(members)
                if charge.named and any(self.participations[client] + times > charge.cap for client in members):
                    return f"a client that it names has had its {charge.cap} participations"
                if len(members) > population - len(done) or asked > room:
                    return f"too few clients are left with under {charge.cap} participations"
        return None

    def objection_to_round(self, loop: int, round: int, resumes_stream: bool) -> str | None:
        """Why a round like the one before it cannot be afforded.

        Of one that a crash has cut short, all is paid for but the updates that clients must add noise to again.
        """
        if not self.charges:
            return None
        flights = self._for_flights(loop) if resumes_stream else []
        begun = self._of_round(loop, round)
        if begun:
            unanswered = [charge for number, charge in begun.items() if not self.is_answered(number)]
            coming = [charge.repeated() for charge in unanswered if charge.kind == ChargeKind.LOCAL]
            coming += [charge.repeated() for charge in unanswered if charge.kind == ChargeKind.STREAMED][len(flights) :]
        else:
            coming = [charge._replace(excess=1.0) for charge in self._of_round(loop, round - 1).values()]
        return self.objection_to([*flights, *coming])

    def pay_for_flights(self, loop: int, round: int) -> None:
        """Charge for the tasks that a private stream had under way at a crash, before they are started again."""
        for charge in self._for_flights(loop):
            self.add(None, loop, round, charge)
            self._has_paid_for_flights = True

    def take_flights_credit(self) -> bool:
        """Whether `pay_for_flights` has covered a repeated call of the stream too. It does so for one.

        A client is in a call's round once at most, with a task that was under way or else with a new one.
        """
        has_credit, self._has_paid_for_flights = self._has_paid_for_flights, False
        return has_credit

    def _for_flights(self, loop: int) -> list[Charge]:
        """They may come from any of the stream's calls, so the one with the least noise counts."""
        streamed = [charge for charge in recorded(self._folder, loop).values() if charge.kind == ChargeKind.STREAMED]
        return [streamed[-1].repeated()._replace(noise=min(charge.noise for charge in streamed))] if streamed else []

    def _of_round(self, loop: int, round: int) -> dict[int, Charge]:
        return {number: one for number, one in recorded(self._folder, loop, round).items() if not one.is_repeat}

    def indices(self, members: Iterable[str | int]) -> list[int]:
        """The indices of those members of a charge that are still among the run's clients."""
        present = (member for member in members if isinstance(member, int) or member in self._names)
        return [member if isinstance(member, int) else self._names.index(member) for member in present]
