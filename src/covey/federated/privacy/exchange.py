"""A private exchange: draw the cohort in secret, charge for it, and only then ask."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from covey.core import codec
from covey.core.arrays import is_integral
from covey.core.errors import UsageError
from covey.core.values import Value, map_leaves, plain
from covey.federated.aggregate.robust import Robust
from covey.federated.aggregate.sums import Mean, Sum
from covey.federated.asking import Asker, Question
from covey.federated.cohort import Cohort
from covey.federated.differences import find_origin
from covey.federated.keystream import add_noise, derive
from covey.federated.layout import Layout, flatten, replace_leaves
from covey.federated.privacy import accounting
from covey.federated.privacy.frozen import find_frozen, floored, noisy_variances, refuse_bare_changes
from covey.federated.privacy.ledger import Charge, Ledger
from covey.federated.privacy.options import CentralDP
from covey.federated.privacy.steps import Clip, Perturb, protected, unmoved
from covey.federated.request import Request
from covey.federated.spool import Spool
from covey.federated.tally import Gathered
from covey.federated.weights.roles import roles_of
from covey.federated.wrapping import Basis, Step, fingerprint

_CLIP_LEARNING_RATE = 0.2
# Under Poisson sampling a cohort may be tiny, and its failing by chance is no reason to stop. So many say that
# the task is broken.
_TELLING_FAILURES = 5


class PrivateExchange:
    """Making one charges the ledger, unless a crash has left this very exchange charged."""

    def __init__(self, asker: Asker, ledger: Ledger, request: Request, question: Question) -> None:
        privacy = request.privacy
        assert privacy
        self._asker, self._ledger, self._question, self._privacy = asker, ledger, question, privacy
        assert question.like
        model = find_origin(question.arguments, question.like)
        self._frozen = find_frozen(privacy, model, roles_of(plain(request.like)))
        self._variances = noisy_variances(model, self._frozen)
        if not question.wrapping.relative:
            refuse_bare_changes(self._variances)
        # Flooring each client's variances would bias their average, so that is done only where there is none.
        self._is_averaged = isinstance(question.aggregate, Mean | Robust)
        self._rate = request.rate
        self._named = request.is_named and not (request.eligible or question.intake)
        self._is_chosen = bool(request.is_named or request.eligible or question.intake)  # and not by us
        self._secret = (isinstance(privacy, CentralDP) and privacy.key) or asker.secret
        # Two updates differ by up to twice the clip. Centrally, one is compared with none.
        self._sensitivity = 1 if isinstance(privacy, CentralDP) else 2
        self._account = f"{question.call.task}/{privacy!r}/{self._rate}"
        call = fingerprint(question.call.task, question.moment, question.arguments)
        self._key = asker.key(call, self._account, question.cohort.members, isinstance(question.aggregate, Mean))
        self._number = asker.folder.journal.charge_number(self._key) or self._charge()

        charge = ledger.charges[self._number - 1]
        self._noise = charge.noise * self._sensitivity
        self._clip = asker.timeline.noted(f"clip/{self._account}") or float(privacy.clip)
        members, minimum = charge.members or self._draw(self._number), question.cohort.minimum
        self._cohort = Cohort(members, int(len(members) >= _TELLING_FAILURES) if self._rate < 1 else minimum)
        spent = accounting.epsilon(ledger.costs(self._number), privacy.delta)
        self.metrics = {"epsilon": spent, "noise_multiplier": self._noise}
        if isinstance(privacy, CentralDP) and privacy.clip_quantile:
            self.metrics["clip"] = self._clip

    def locally(self) -> Question:
        """The question that has each client add its own noise."""
        frozen, assumed = self._frozen
        deviation, variances = self._clip * self._noise, [] if self._is_averaged else self._variances
        return self._with(Perturb(self._clip, deviation, self._number, variances, frozen=frozen, assumed=assumed))

    def centrally(
        self, add_up: Callable[[Question, float], tuple[Gathered, dict[int, bytes]]]
    ) -> tuple[Gathered, dict[int, bytes]]:
        """`add_up` sums results, which have no value beyond the bound that it is given."""
        value, next_clip, versions = self._asker.once(
            (self._key, self._number), lambda: self._add_up_with_noise(add_up)
        )
        if next_clip:
            self._asker.timeline.note(f"clip/{self._account}", next_clip)
        return Gathered(value, {}, {}, [], {}), versions

    def released(self, gathered: Gathered) -> Gathered:
        self._ledger.release()
        value = gathered.value
        if self._is_averaged and not isinstance(self._privacy, CentralDP):
            value = floored(value, self._variances, self._clip * self._noise / math.sqrt(len(gathered.clients)))
            kept = unmoved(self._basis(), self._frozen.places)  # even a mean of equal numbers is rounded
            value = replace_leaves(value, {where: kept[where] for where in self._frozen.places})
        return replace(gathered, value=value, metrics=dict(self.metrics))

    def _basis(self) -> Basis:
        terms = self._asker.terms(self._question, Spool(self._asker.folder.journal.spools))
        return self._question.wrapping.basis(terms, self._question.arguments)

    def _add_up_with_noise(self, add_up: Callable[[Question, float], tuple[Gathered, dict[int, bytes]]]) -> Value:
        privacy, question = self._privacy, self._question
        assert isinstance(privacy, CentralDP)
        basis, (frozen, assumed) = self._basis(), self._frozen
        differences = protected(basis, frozen)
        total, versions = np.zeros(differences.size + 1), dict[int, bytes]()
        if self._cohort.members:
            step = Clip(self._clip, frozen=frozen, assumed=assumed)
            clipped = replace(self._with(step), like=Layout(total), aggregate=Sum())
            gathered, versions = add_up(clipped, max(self._clip, 0.5))
            total += gathered.value if gathered.clients else 0

        # Clients that failed count as zeros. Dividing by those that answered would show how many did.
        expected = self._rate * len(self._asker.fleet.names) if self._rate < 1 else len(self._cohort.members)
        update, within = total[:-1], total[-1:]
        for_update, for_count = privacy.deviations(self._noise, expected)
        # Bound to the sum, so that no two sums ever share their noise, even in two runs with one key.
        key = derive(self._secret, "noise", self._number, self._clip, self._noise, codec.digest(total))
        add_noise(update, derive(key, "update"), for_update * self._clip)
        next_clip = None
        if privacy.clip_quantile:
            add_noise(within, derive(key, "count"), for_count)
            share = min(max(within[0] / expected + 0.5, -1), 2)
            next_clip = self._clip * math.exp(-_CLIP_LEARNING_RATE * (share - privacy.clip_quantile))
        if isinstance(question.aggregate, Mean):
            mean = differences.applied(update / expected, unmoved(basis, frozen))
            mean = floored(mean, self._variances, for_update * self._clip / expected)
            if not all(np.isfinite(leaf).all() for leaf in flatten(mean).values()):
                raise UsageError("the noise is too large for the model's dtype; lower clip, or allow a larger epsilon")
            return mean, next_clip, versions
        wide = replace(basis, terms=replace(basis.terms, like=Layout(map_leaves(_widened, basis.like.blank()))))
        return protected(wide, frozen).applied(update, unmoved(wide, frozen)), next_clip, versions

    def _with(self, step: Step) -> Question:
        """Compression stays outermost: it must work on the noisy update, and be undone before clipping."""
        own, wrapping = len(self._question.call.steps), self._question.wrapping
        steps = (*wrapping.steps[:own], step, *wrapping.steps[own:])
        return replace(self._question, wrapping=replace(wrapping, steps=steps), cohort=self._cohort)

    def _charge(self) -> int:
        privacy, moment, cap = self._privacy, self._question.moment, self._privacy.max_participations
        budget, members = privacy.epsilon and float(privacy.epsilon), self._draw(len(self._ledger.charges) + 1)
        cap = cap and int(cap)
        counted = members if cap and not self._question.intake else []  # or else the coordinator holds to the cap
        charge = Charge(1, self._rate, cap, budget, float(privacy.delta), counted, self._named)
        charge = charge._replace(noise=self._choose_noise(charge))
        if objection := self._ledger.objection_to([charge]):
            raise UsageError(f"the privacy budget does not cover {moment}: {objection}")
        _ = self._asker.secret  # on disk before a simulation's workers need it
        return self._ledger.add(self._key, moment.loop, moment.round, charge)

    def _choose_noise(self, charge: Charge) -> float:
        if self._privacy.noise_multiplier:
            return float(self._privacy.noise_multiplier) / self._sensitivity
        journal, key = self._asker.folder.journal, f"noise/{self._account}"
        # Chosen once, so that a run that is extended stops at its budget.
        if not (noise := journal.recall(key)):
            assert charge.budget
            spent, times = self._ledger.costs(), self._asker.timeline.rounds_left
            if not (noise := accounting.least_noise(spent, charge.cost, times, charge.budget, charge.delta)):
                raise UsageError(
                    f"epsilon={charge.budget:g} is for the whole run, and leaves nothing for {self._question.moment}: "
                    f"{accounting.epsilon(spent, charge.delta):.4g} is spent already"
                )
            journal.record(key, noise)
        return float(noise)

    def _draw(self, number: int) -> list[int]:
        asked, population = self._question.cohort.members, len(self._asker.fleet.names)
        if self._is_chosen or not (isinstance(self._privacy, CentralDP) or self._privacy.max_participations):
            return asked
        # Local privacy hides nothing from the server, so there the seed can decide.
        secret = int.from_bytes(derive(self._secret, "cohort", number))
        central = isinstance(self._privacy, CentralDP)
        rng = np.random.default_rng(secret if central else self._question.moment.cohort_entropy())
        size = rng.binomial(population, self._rate) if self._rate < 1 else len(asked)
        counts = self._ledger.participations if self._privacy.max_participations else {}
        # Those who have taken part least go first, so the cap is reached only when all have reached it.
        drawn = rng.choice(population, min(size + len(counts), population), replace=False).tolist()
        return sorted(sorted(drawn, key=lambda client: counts.get(client, 0))[:size])


def _widened(thing: Value) -> Value:
    """A sum comes in int64 or float64."""
    if not isinstance(thing, np.ndarray):
        return thing
    return np.broadcast_to(np.zeros((), np.int64 if is_integral(thing.dtype.name) else np.float64), thing.shape)
