"""The options of `gather` and `stream`, and the reasons why some of them cannot go together."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace

from covey.core.errors import UsageError
from covey.core.text import checks
from covey.core.values.nested import UnsupportedValue, Value, leaves, plain
from covey.federated.aggregate.differences import Differences
from covey.federated.aggregate.dithering import DitheredMean, DitheredRobust, dither
from covey.federated.aggregate.gathered import Gathered
from covey.federated.aggregate.layout import Layout, is_half
from covey.federated.aggregate.robust.rules import Robust
from covey.federated.aggregate.sums import Mean, Sum, Summation
from covey.federated.eligibility import Eligibility, Weigh
from covey.federated.exchange.privacy_options import CentralDP, Privacy
from covey.federated.exchange.secure_options import FEWEST, SecureAggregation
from covey.federated.exchange.sending import CohortCall
from covey.federated.exchange.tally import Aggregate
from covey.federated.fleet import Cohort
from covey.federated.journal.timeline import Disclosure
from covey.federated.position import RunPosition
from covey.federated.task import Call, Task
from covey.federated.transforms.chain import CapWeight, Transform, TransformChain, check_sendable
from covey.federated.transforms.compression import Compression

_MAX_DEADLINE = 1e9


@dataclass(frozen=True)
class GatherRequest:
    """The arguments of one `Run.gather` or `Run.stream`. Making it refuses options that cannot go together."""

    call: Call
    clients: int | Iterable[str | int] | None
    fraction: float | None
    min_clients: int | None
    deadline: float | None
    like: Value
    aggregate: Aggregate
    secure: bool | SecureAggregation
    privacy: Privacy | None
    compress: Compression | None
    max_weight: float | None
    relative: bool
    eligible: Eligibility | None
    over_selection: float

    def __post_init__(self) -> None:
        self._check_kinds()
        objection = self._objection()
        if objection:
            raise UsageError(objection)

    def check_for_stream(self) -> None:
        """Raise `UsageError` for options that a stream cannot have."""
        if self.secure:
            raise UsageError("a stream cannot be secure: masks need a cohort that is fixed before any result is sent")
        if isinstance(self.privacy, CentralDP):
            raise UsageError(
                "a stream cannot go with CentralDP: one client's speed decides who else is in a sum, so clipping "
                "does not bound its effect. Use LocalDP, or a synchronous strategy"
            )
        if self.privacy and self.privacy.max_participations:
            raise UsageError("a stream cannot go with max_participations: it asks whichever client is idle")
        if self.like is None:
            raise UsageError("stream() needs like=, the layout of the results")

    def with_one_cap(self) -> "GatherRequest":
        """This request with the lower `max_participations` in both `privacy` and `eligible`, so that they agree."""
        caps = [given.max_participations for given in (self.privacy, self.eligible) if given]
        cap = min(filter(None, caps), default=None)
        if not (self.privacy and cap):
            return self
        privacy, eligible = self.privacy, self.eligible or Eligibility()
        return replace(
            self, privacy=replace(privacy, max_participations=cap), eligible=replace(eligible, max_participations=cap)
        )

    def cohort_call(self, position: RunPosition, cohort: Cohort) -> CohortCall:
        """Build the call to this cohort, with its chain of transforms."""
        fewest = self.fewest
        if len(cohort.members) < fewest:
            what = repr(self.aggregate) if isinstance(self.aggregate, Robust) else "secure aggregation"
            raise UsageError(f"{what} needs at least {fewest} clients, and the cohort has {len(cohort.members)}")
        call = self.call
        if (
            self.eligible and self.eligible.min_examples
        ):  # innermost, since a strategy's transform may change the weight
            call = replace(call, steps=(Weigh(self.eligible.min_examples), *call.steps))
        like, steps = self._layout(), list[Transform](call.steps)
        aggregate, dithers = self.aggregate, self._dithers(position)
        if like and (call.widens or dithers):
            like = like.widened()
        elif dithers:
            aggregate = DitheredRobust(aggregate, position) if isinstance(aggregate, Robust) else DitheredMean(position)
        if self.max_weight is not None:
            steps.append(CapWeight(float(self.max_weight)))
        if self.compress:
            steps.append(self.compress)
        if like and (self.compress or self.privacy):
            Differences(like, {})  # refuses what is not a real number
        # A sum of differences is no difference from anything.
        chain = TransformChain(tuple(steps), like, bool(self.relative) and not isinstance(self.aggregate, Sum))
        cohort = Cohort(cohort.members, max(cohort.minimum, fewest))
        cohort_call = CohortCall(call, chain, position, cohort, like, aggregate, self.deadline)
        return replace(cohort_call, disclosure=self._disclosure(), is_secret=isinstance(self.privacy, CentralDP))

    def narrowed(self, gathered: Gathered, call: CohortCall) -> Gathered:
        """The outcome in the dtypes of `like`, if it was combined in float32 and no strategy is there to take that."""
        if self.call.widens or not (call.like and call.like.narrow):
            return gathered
        return replace(gathered, value=dither(gathered.value, call.like.narrow, call.position))

    def _dithers(self, position: RunPosition) -> bool:
        """Whether this may be a round of the app's own that averages a 16-bit model."""
        is_average = type(self.aggregate) is Mean or isinstance(self.aggregate, Robust)
        if self.call.widens or not (position.round and self.relative and is_average):
            return False
        return any(is_half(leaf) for _, leaf in leaves((self.call.args, self.call.kwargs)))

    def _disclosure(self) -> Disclosure:
        if isinstance(self.privacy, CentralDP):
            return Disclosure.NOTHING
        return Disclosure.FAILURES if self.secure or self.privacy else Disclosure.EVERYTHING

    def _layout(self) -> Layout | None:
        if self.like is None:
            return None
        try:
            return Layout(
                plain(self.like), self.aggregate.python_int if isinstance(self.aggregate, Summation) else "int64"
            )
        except UnsupportedValue as error:
            raise UsageError(f"like= was given {error}") from None

    def _check_kinds(self) -> None:
        if not isinstance(self.call, Call):
            task = self.call.name if isinstance(self.call, Task) else "task"
            raise UsageError(f"gather() takes {task}.bind(...) of an @app.task function, not {self.call!r}")
        deadline = self.deadline
        if deadline is not None and not (isinstance(deadline, numbers.Real) and 0 < float(deadline) <= _MAX_DEADLINE):
            raise UsageError(f"deadline is a number of seconds above 0, or None, not {deadline!r}")
        for name in ("aggregate", "secure", "privacy", "compress", "eligible"):
            given = getattr(self, name)
            if isinstance(given, type):
                raise UsageError(f"{name}= takes an instance: write {given.__name__}()")
        if not (isinstance(self.aggregate, Summation) or callable(self.aggregate)):
            raise UsageError(
                f"aggregate= takes Mean(), Median(), Collect() or the like, or a function, not {self.aggregate!r}"
            )
        if not isinstance(self.secure, bool | SecureAggregation):
            raise UsageError(f"secure= takes True, False or SecureAggregation(...), not {self.secure!r}")
        if not isinstance(self.privacy, Privacy | None):
            raise UsageError(f"privacy= takes CentralDP(...) or LocalDP(...), not {self.privacy!r}")
        if not isinstance(self.compress, Compression | None):
            raise UsageError(f"compress= takes Quantize(), TopK(...) or your own Compression, not {self.compress!r}")
        for step in self.call.steps:
            if isinstance(step, Compression):
                raise UsageError(f"{type(step).__name__} is a Compression; give it as compress=, not as a transform")
        for transform in (*self.call.steps, *filter(None, [self.compress])):
            check_sendable(transform)
        if not isinstance(self.eligible, Eligibility | None):
            raise UsageError(f"eligible= takes Eligibility(...), not {self.eligible!r}")
        checks.number("over_selection", self.over_selection, least=1, most=10)
        if self.max_weight is not None:
            checks.number("max_weight", self.max_weight, above=0)

    def _objection(self) -> str | None:
        if self.secure and self.compress:
            return "compress= cannot go with secure=: a masked update looks random, and cannot be made smaller"
        if not isinstance(self.aggregate, Summation):
            needs = f"{getattr(self.aggregate, '__name__', type(self.aggregate).__name__)} needs each client's result"
            if self.secure:
                return f"{needs}, and secure aggregation gives only their sum; use Mean() or Sum()"
            if isinstance(self.privacy, CentralDP):
                return f"{needs}, and CentralDP protects only their sum; use Mean() or Sum(), or LocalDP"
        if self.privacy and self.max_weight is not None:
            return "max_weight= cannot go with privacy=, under which every client has the same weight"
        receivers = [type(step) for step in self.call.steps if type(step).receive is not Transform.receive]
        if self.privacy and receivers:
            return (
                f"{receivers[0].__name__} cannot go with privacy=: its receive() would change results after they have "
                "been clipped. Do that work in perform(), or give a Compression as compress="
            )
        if self.like is None and (self.privacy or self.compress):
            return f"{'privacy' if self.privacy else 'compress'}= needs like=, the layout of the results"
        if isinstance(self.privacy, CentralDP) and self.min_clients is not None and self.rate < 1:
            return "min_clients= cannot go with CentralDP and fraction=, where the cohort's size is random and secret"
        return None

    @property
    def fewest(self) -> int:
        """The least number of results from which the aggregate can be computed."""
        return self.aggregate.fewest if isinstance(self.aggregate, Robust) else FEWEST if self.secure else 1

    @property
    def is_named(self) -> bool:
        """Whether `clients` is a list, and not a count."""
        return isinstance(self.clients, Iterable)

    @property
    def rate(self) -> float:
        """The sampling rate for the accountant.

        Only a coin tossed in secret for each client amplifies privacy. Any other cohort counts as a rate of 1.
        """
        is_poisson = isinstance(self.privacy, CentralDP) and not self.privacy.max_participations and not self.eligible
        return float(self.fraction) if is_poisson and isinstance(self.fraction, numbers.Real) else 1.0
