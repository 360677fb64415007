"""What a run has spent of its clients' privacy. A charge is on disk before its task is sent, and is never undone."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from covey.core.errors import UsageError
from covey.federated.folder import RunFolder, writing
from covey.federated.privacy import accounting
from covey.federated.privacy.accounting import Cost

RELEASED = "released"  # in the journal, once a private result has reached the app


class Charge(NamedTuple):
    noise: float
    rate: float
    cap: int | None
    budget: float | None
    delta: float
    members: list[int]  # recorded only under a cap
    named: bool  # the app chose them, so no others can stand in
    total: float | None = None  # the run's epsilon with this charge, for a reader that has no accountant

    @property
    def cost(self) -> Cost:
        return Cost(self.noise, self.rate, self.cap)


def recorded(folder: RunFolder, *loop_and_round: int) -> list[Charge]:
    return [Charge(*charge) for charge in folder.journal.charges(*loop_and_round)]


def spent(charges: Sequence[Charge]) -> dict[str, float | None] | None:
    """Rounds that were charged for and then failed are in it, though in no line of metrics."""
    if not charges:
        return None
    epsilon, delta = charges[-1].total, charges[-1].delta
    try:
        epsilon = accounting.epsilon([charge.cost for charge in charges], delta) if epsilon is None else epsilon
    except UsageError:  # there is no accountant, so the run has failed before it sent a task
        return None
    return {"epsilon": epsilon if math.isfinite(epsilon) else None, "delta": delta}


class Ledger:
    def __init__(self, folder: RunFolder, population: int) -> None:
        self._folder = folder
        self._population = population

    @cached_property
    def charges(self) -> list[Charge]:
        return recorded(self._folder)

    @cached_property
    def participations(self) -> Counter[int]:
        return Counter(client for charge in self.charges for client in charge.members)

    def costs(self, count: int | None = None) -> list[Cost]:
        return [charge.cost for charge in self.charges[:count]]

    def add(self, key: str, loop: int, round: int, charge: Charge) -> int:
        """Return the charge's number, which counts from 1."""
        charge = charge._replace(total=accounting.epsilon([*self.costs(), charge.cost], charge.delta))
        self.participations.update(charge.members)
        self.charges.append(charge)
        with writing(self._folder.path):
            return self._folder.journal.charge(key, loop, round, charge)

    def release(self) -> None:
        if not self._folder.journal.recall(RELEASED):
            with writing(self._folder.path):
                self._folder.journal.record(RELEASED, True)

    def objection_to(self, coming: Sequence[Charge]) -> str | None:
        """Why the run cannot afford these as well."""
        costs, asked = self.costs(), 0
        for charge in coming:
            costs.append(charge.cost)
            if charge.budget and (total := accounting.epsilon(costs, charge.delta)) > charge.budget:
                return f"it would take epsilon to {total:.5g}, and the budget is {charge.budget:g}"
            if charge.cap:
                times = len([other for other in coming if other.cap])
                done = {client for client, count in self.participations.items() if count >= charge.cap}
                room = charge.cap * self._population - sum(min(n, charge.cap) for n in self.participations.values())
                asked += len(charge.members)
                if charge.named and any(self.participations[client] + times > charge.cap for client in charge.members):
                    return f"a client that it names has had its {charge.cap} participations"
                if len(charge.members) > self._population - len(done) or asked > room:
                    return f"too few clients are left with under {charge.cap} participations"
        return None

    def objection_to_round(self, loop: int, round: int) -> str | None:
        """Why a round like the one before it cannot be afforded. One that a crash has cut short is paid for."""
        if not self.charges or recorded(self._folder, loop, round):
            return None
        return self.objection_to(recorded(self._folder, loop, round - 1))
