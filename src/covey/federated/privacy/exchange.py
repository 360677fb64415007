"""A private exchange: draw the cohort in secret, charge for it, and only then ask."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from covey.core.errors import UsageError
from covey.core.values import codec
from covey.core.values.arrays import is_integral
from covey.core.values.nested import Value, map_leaves, plain
from covey.federated.aggregate.differences import find_origin
from covey.federated.aggregate.gathered import Gathered, RoundFailed
from covey.federated.aggregate.layout import Layout, flatten, replace_leaves
from covey.federated.aggregate.robust.rules import Robust
from covey.federated.aggregate.spool import Spool
from covey.federated.aggregate.sums import Mean, Sum, Summation
from covey.federated.exchange.keystream import add_noise, derive
from covey.federated.exchange.privacy_options import CentralDP
from covey.federated.exchange.request import GatherRequest
from covey.federated.exchange.sending import CallSender, CohortCall
from covey.federated.fleet import Cohort, Sampling
from covey.federated.journal.run_folder import writing
from covey.federated.privacy import accounting
from covey.federated.privacy.frozen import find_frozen, floored, noisy_variances, refuse_bare_changes
from covey.federated.privacy.ledger import Charge, ChargeKind, PrivacyLedger, answer_key
from covey.federated.privacy.transforms import Clip, Perturb, protected, unmoved
from covey.federated.transforms.chain import Transform, TransformContext, fingerprint
from covey.federated.weights.roles import roles_of
from covey.protocol.states import EPSILON

_CLIP_LEARNING_RATE = 0.2
# Under Poisson sampling a cohort may be tiny, and its failing by chance is no reason to stop. So many say that
# the task is broken.
_TELLING_FAILURES = 5


class PrivateExchange:
    """One exchange under `CentralDP` or `LocalDP`. Making one charges the ledger.

    `clients` are all that may be asked, or None if anyone may. If a crash has left this very exchange charged, it costs
    more only where clients must add their noise again.
    """

    def __init__(
        self,
        sender: CallSender,
        ledger: PrivacyLedger,
        request: GatherRequest,
        call: CohortCall,
        clients: Sequence[int] | None,
        is_streamed: bool,
    ) -> None:
        privacy = request.privacy
        assert privacy
        self._sender, self._ledger, self._call, self._privacy = sender, ledger, call, privacy
        assert call.like
        model = find_origin(call.arguments, call.like)
        self._frozen = find_frozen(privacy, model, roles_of(plain(request.like)))
        self._variances = noisy_variances(model, self._frozen)
        if not call.chain.relative:
            refuse_bare_changes(self._variances)
        # Flooring each client's variances would bias their average, so that is done only where there is none.
        self._is_averaged = isinstance(call.aggregate, Mean | Robust)
        self._rate = request.rate
        self._sampling = call.sampling
        self._secret = (isinstance(privacy, CentralDP) and privacy.key) or sender.secret
        # Two updates differ by up to twice the clip. Centrally, one is compared with none.
        self._sensitivity = 1 if isinstance(privacy, CentralDP) else 2
        self._account = f"{call.task}/{privacy!r}/{self._rate}"
        call_id = fingerprint(call.task, call.position, call.arguments)
        self._key = sender.key(call_id, self._account, call.cohort.members, isinstance(call.aggregate, Mean))
        local = ChargeKind.STREAMED if is_streamed else ChargeKind.LOCAL
        self._kind = ChargeKind.CENTRAL if isinstance(privacy, CentralDP) else local
        self._number = sender.folder.journal.charge_number(self._key)
        is_repeat = bool(self._number) and self._kind != ChargeKind.CENTRAL and not ledger.is_answered(self._number)
        if is_repeat:
            self._charge_again()
        elif not self._number:
            self._number = self._charge(clients)

        charge, self._ordinal = ledger.charges[self._number - 1], ledger.ordinal(self._number)
        self._noise = charge.noise * self._sensitivity
        self._clip = sender.commits.noted(f"clip/{self._account}") or float(privacy.clip)
        members, minimum = ledger.indices(charge.members) or self._draw(self._ordinal), call.cohort.minimum
        self._cohort = Cohort(members, int(len(members) >= _TELLING_FAILURES) if self._rate < 1 else minimum)
        spent = ledger.metrics(None if is_repeat else self._number)[EPSILON]
        self.metrics = {EPSILON: spent, "noise_multiplier": self._noise}
        if isinstance(privacy, CentralDP) and privacy.clip_quantile:
            self.metrics["clip"] = self._clip

    def locally(self) -> CohortCall:
        """The call that has each client add its own noise."""
        frozen, assumed = self._frozen
        deviation, variances = self._clip * self._noise, [] if self._is_averaged else self._variances
        return self._with(Perturb(self._clip, deviation, self._ordinal, variances, frozen=frozen, assumed=assumed))

    def ask_locally(
        self, add_up: Callable[[CohortCall], tuple[Gathered, dict[int, bytes]]]
    ) -> tuple[Gathered, dict[int, bytes]]:
        """Have `add_up` send that call. A sum or an average is sealed, so that it comes back after a crash."""
        folder, fleet, key = self._sender.folder, self._sender.fleet, answer_key(self._number)
        sealed = folder.journal.sealed(key)
        if sealed:
            outcome, versions, fleet.now = sealed
            return Gathered(*outcome), versions
        try:
            gathered, versions = add_up(self.locally())
        except Exception as error:
            if not (isinstance(error, RoundFailed) and len(error.failures) >= len(self._cohort.members)):
                self._ledger.release()  # the server has had updates, though nothing has come of them
            raise
        if isinstance(self._call.aggregate, Summation | Robust):
            outcome = gathered.value, gathered.metrics, gathered.metrics_by_client, gathered.clients, gathered.failures
            with writing(folder.path):
                folder.journal.seal(key, (outcome, versions, fleet.now))
        return gathered, versions

    def centrally(
        self, add_up: Callable[[CohortCall, float], tuple[Gathered, dict[int, bytes]]]
    ) -> tuple[Gathered, dict[int, bytes]]:
        """Have `add_up` sum the clipped updates, add noise, and seal the outcome.

        `add_up` is also given a bound that no value of a result exceeds.
        """
        value, next_clip, versions = self._sender.once_in_secret(
            (self._key, self._number), lambda: self._add_up_with_noise(add_up)
        )
        if next_clip:
            self._sender.commits.note(f"clip/{self._account}", next_clip)
        return Gathered(value, {}, {}, [], {}), versions

    def released(self, gathered: Gathered) -> Gathered:
        """Record that an outcome reaches the app, and return it with the privacy metrics in place of the clients'."""
        self._ledger.release()
        value = gathered.value
        if self._is_averaged and not isinstance(self._privacy, CentralDP):
            value = floored(value, self._variances, self._clip * self._noise / math.sqrt(len(gathered.clients)))
            kept = unmoved(self._context(), self._frozen.places)  # even a mean of equal numbers is rounded
            value = replace_leaves(value, {where: kept[where] for where in self._frozen.places})
        return replace(gathered, value=value, metrics=dict(self.metrics))

    def _context(self) -> TransformContext:
        terms = self._sender.terms(self._call, Spool(self._sender.folder.journal.spools))
        return self._call.chain.context(terms, self._call.arguments)

    def _add_up_with_noise(self, add_up: Callable[[CohortCall, float], tuple[Gathered, dict[int, bytes]]]) -> Value:
        privacy, call = self._privacy, self._call
        assert isinstance(privacy, CentralDP)
        context, (frozen, assumed) = self._context(), self._frozen
        differences = protected(context, frozen)
        total, versions = np.zeros(differences.size + 1), dict[int, bytes]()
        answered, began = 0, self._sender.fleet.now
        if self._cohort.members:
            step = Clip(self._clip, frozen=frozen, assumed=assumed)
            clipped = replace(self._with(step), like=Layout(total), aggregate=Sum())
            gathered, versions = add_up(clipped, max(self._clip, 0.5))
            total += gathered.value if gathered.clients else 0
            answered = len(gathered.clients)
        if began is not None:
            # The secret cohort's time would name its slowest client, so the one that the seed has drawn stands in.
            self._sender.fleet.now = began + self._sender.fleet.seconds_for(call.cohort.members, context.terms)

        # Clients that failed count as zeros. Dividing by those that answered would show how many did.
        expected = self._rate * len(self._sender.fleet.names) if self._rate < 1 else len(self._cohort.members)
        update = total[:-1]
        for_update, for_count = privacy.deviations(self._noise, expected)
        # Bound to the sum, so that no two sums ever share their noise, even in two runs with one key.
        key = derive(self._secret, "noise", self._ordinal, self._clip, self._noise, codec.digest(total))
        add_noise(update, derive(key, "update"), for_update * self._clip)
        next_clip = None
        if privacy.clip_quantile:
            # A clipped update counts -1. One of zero must count 0, as a client that is not drawn does, or sampling
            # would amplify less than is claimed. A client that fails counts as the quantile, so it moves no clip.
            failed = len(self._cohort.members) - answered
            count = total[-1:] - answered / 2 - failed * (1 - privacy.clip_quantile)
            add_noise(count, derive(key, "count"), for_count)
            share = min(max(1 + count[0] / expected, -1), 2)
            next_clip = self._clip * math.exp(-_CLIP_LEARNING_RATE * (share - privacy.clip_quantile))
        if isinstance(call.aggregate, Mean):
            mean = differences.applied(update / expected, unmoved(context, frozen))
            mean = floored(mean, self._variances, for_update * self._clip / expected)
            if not all(np.isfinite(leaf).all() for leaf in flatten(mean).values()):
                raise UsageError("the noise is too large for the model's dtype; lower clip, or allow a larger epsilon")
            return mean, next_clip, versions
        wide = replace(context, terms=replace(context.terms, like=Layout(map_leaves(_widened, context.like.blank()))))
        return protected(wide, frozen).applied(update, unmoved(wide, frozen)), next_clip, versions

    def _with(self, step: Transform) -> CohortCall:
        """The call with this transform added.

        Compression stays outermost: it must work on the noisy update, and be undone before clipping.
        """
        own, chain = len(self._call.call.steps), self._call.chain
        steps = (*chain.steps[:own], step, *chain.steps[own:])
        return replace(self._call, chain=replace(chain, steps=steps), cohort=self._cohort)

    def _charge(self, clients: Sequence[int] | None) -> int:
        privacy, position, cap = self._privacy, self._call.position, self._privacy.max_participations
        budget = privacy.epsilon and float(privacy.epsilon)
        members = self._draw(self._ledger.ordinal(len(self._ledger.charges) + 1))
        cap = cap and int(cap)
        # Where clients come by themselves, the fleet holds them to the cap.
        counted = members if cap and self._sampling is not Sampling.FIRST_COME else []
        is_named = self._sampling is Sampling.NAMED
        names = [self._sender.fleet.names[client] for client in counted]
        charge = Charge(1, self._rate, cap, budget, float(privacy.delta), names, is_named, kind=self._kind)
        charge = charge._replace(noise=self._choose_noise(charge))
        objection = self._ledger.objection_to([charge])
        if objection:
            raise UsageError(f"the privacy budget does not cover {position}: {objection}")
        self._ledger.coverage.record(self._call.task, clients, is_private=True)
        _ = self._sender.secret  # on disk before a simulation's workers need it
        return self._ledger.add(self._key, position.loop, position.round, charge)

    def _charge_again(self) -> None:
        """An update that is made again may differ, and then has other noise, which the server could average."""
        if self._kind == ChargeKind.STREAMED and self._ledger.take_flights_credit():
            return
        charge, position = self._ledger.charges[self._number - 1].repeated(), self._call.position
        objection = self._ledger.objection_to([charge])
        if objection:
            raise UsageError(f"the privacy budget does not cover making the updates of {position} again: {objection}")
        self._ledger.add(None, position.loop, position.round, charge)

    def _choose_noise(self, charge: Charge) -> float:
        if self._privacy.noise_multiplier:
            return float(self._privacy.noise_multiplier) / self._sensitivity
        journal, key = self._sender.folder.journal, f"noise/{self._account}"
        # Chosen once, so that a run that is extended stops at its budget.
        noise = journal.recall(key)
        if not noise:
            assert charge.budget
            spent, times = self._ledger.costs(), self._sender.commits.rounds_left
            noise = accounting.least_noise(spent, charge.cost, times, charge.budget, charge.delta)
            if not noise:
                raise UsageError(
                    f"epsilon={charge.budget:g} is for the whole run, and leaves nothing for "
                    f"{self._call.position}: "
                    f"{accounting.epsilon(spent, charge.delta):.4g} is spent already"
                )
            journal.record(key, noise)
        return float(noise)

    def _draw(self, number: int) -> list[int]:
        asked, population = self._call.cohort.members, len(self._sender.fleet.names)
        central = isinstance(self._privacy, CentralDP)
        if self._sampling is not Sampling.RANDOM or not (central or self._privacy.max_participations):
            return asked
        # Local privacy hides nothing from the server, so there the seed can decide.
        secret = int.from_bytes(derive(self._secret, "cohort", number))
        rng = np.random.default_rng(secret if central else self._call.position.cohort_entropy())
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
