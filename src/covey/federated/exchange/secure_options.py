"""The settings of secure aggregation, which `secure=` takes."""

from dataclasses import dataclass

from covey.core.errors import UsageError
from covey.core.text import checks

FEWEST = 2


@dataclass(frozen=True, kw_only=True)
class SecureAggregation:
    """SecAgg+, tuned otherwise than by `secure=True`. Results of any size are added up under all settings.

    Bell et al., "Secure Single-Server Aggregation with (Poly)Logarithmic Overhead", 2020.

    Attributes:
        max_value: The largest float that is expected. A larger one makes the values travel in more than 8 bytes.
        max_weight: The same, for a client's weight in a mean.
        tolerance: How far a mean, or each client's part in a sum, may be from the true one. For an array whose
            values are all below 1, it is relative to the largest of them.
        neighbours: With how many others a client shares keys. By default all in a cohort of up to 64,
            and in a larger one as many as its security needs.
        min_contributors: The sum is opened only if so many clients in it have a weight above 0. By default
            `min_clients`, or without that half the cohort. It is never fewer than two.
    """

    max_value: float = 1000
    max_weight: float = 100_000
    tolerance: float = 1e-5
    neighbours: int | None = None
    min_contributors: int | None = None

    def __post_init__(self) -> None:
        checks.number("max_value", self.max_value, least=1e-30, most=1e30)
        checks.number("max_weight", self.max_weight, least=1, most=1e15)
        checks.number("tolerance", self.tolerance, above=0)
        if self.neighbours is not None and checks.whole_number("neighbours", self.neighbours, least=2) % 2:
            raise UsageError(f"neighbours must be even, not {self.neighbours}")
        if self.min_contributors is not None:
            checks.whole_number("min_contributors", self.min_contributors, least=1)
