"""The values of `privacy=`: `CentralDP` and `LocalDP`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from covey.core.errors import UsageError
from covey.core.text import checks
from covey.federated.aggregate.differences import check_patterns

MIN_NOISE, MAX_NOISE = 1e-3, 1e6
_MIN_KEY_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """The options that central and local differential privacy share. `CentralDP` describes them."""

    clip: float
    noise_multiplier: float | None = None
    epsilon: float | None = None
    delta: float = 1e-5
    max_participations: int | None = None
    # Not in the repr, which names the account that a run's noise and clip are kept under.
    frozen: Sequence[str] = field(default=(), repr=False)
    unfrozen: Sequence[str] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        checks.number("clip", self.clip, least=1e-20, most=1e20)
        checks.number("delta", self.delta, least=1e-12, below=1)
        if self.noise_multiplier is None and self.epsilon is None:
            raise UsageError(f"{type(self).__name__} needs a noise_multiplier or an epsilon")
        if self.noise_multiplier is not None:
            checks.number("noise_multiplier", self.noise_multiplier, least=MIN_NOISE, most=MAX_NOISE)
        if self.epsilon is not None:
            checks.number("epsilon", self.epsilon, above=0)
        if self.max_participations is not None:
            checks.whole_number("max_participations", self.max_participations, least=1)
        check_patterns("frozen", self.frozen)
        check_patterns("unfrozen", self.unfrozen)


@dataclass(frozen=True, kw_only=True)
class LocalDP(Privacy):
    """Each client clips its update and adds Gaussian noise itself, so the server need not be trusted with it.

    Kasiviswanathan et al., "What Can We Learn Privately?", 2008. The attributes are those of `CentralDP`.
    """


@dataclass(frozen=True, kw_only=True)
class CentralDP(Privacy):
    """Each client's update is clipped, and the server adds Gaussian noise to their sum.

    McMahan et al., "Learning Differentially Private Recurrent Language Models", 2018.

    Attributes:
        clip: The largest L2 norm of an update.
        noise_multiplier: The noise's deviation, in units of `clip`. Without it, the least that keeps the
            rest of the loop within `epsilon`.
        epsilon: What the whole run may spend. The loop ends before the round that would spend more. It also
            binds later exchanges that state no `epsilon` of their own.
        delta: The other half of the guarantee. Keep it well below one over the number of clients.
        max_participations: No client is asked more often, and epsilon counts only so many rounds.
        frozen: Patterns, such as "backbone.*", for arrays of the model that stay as they are and get no noise.
            So do the frozen parameters and constant buffers that `get_weights` has seen on the server.
        unfrozen: Patterns for arrays that tasks change, though `get_weights` has seen them frozen or as buffers.
        clip_quantile: Start at `clip` and move it towards this quantile of the updates' norms, as in
            Andrew et al., "Differentially Private Learning with Adaptive Clipping", 2021.
        key: The secret behind noise and cohorts, to repeat a run. By default each run makes its own.
    """

    clip_quantile: float | None = None
    key: bytes | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip_quantile is not None:
            checks.number("clip_quantile", self.clip_quantile, above=0, below=1)
        if self.key is not None and not (isinstance(self.key, bytes) and len(self.key) >= _MIN_KEY_BYTES):
            raise UsageError(f"key must be {_MIN_KEY_BYTES} or more secret bytes, such as those of os.urandom(32)")

    def deviations(self, noise: float, expected: float) -> tuple[float, float]:
        """Share a noise multiplier between the updates and the count of those that were clipped.

        One client moves the count by 1 at most. It gets the paper's deviation, or more where that would take over a
        tenth of the budget.
        """
        if self.clip_quantile is None:
            return noise, 0
        count = max(expected / 20, 3.2 * noise)
        return 1 / math.sqrt(noise**-2 - count**-2), count
