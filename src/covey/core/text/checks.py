"""Checking the numbers that users give as options."""

import math
import numbers
import operator
from typing import Any

from covey.core.errors import UsageError


def whole_number(name: str, given: Any, *, least: int, most: float = math.inf) -> int:
    """Return the option `name` as an int, or raise `UsageError` if it is none or is out of range."""
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or given < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {given!r:.60}")
    if int(given) > most:
        raise UsageError(f"{name} must be at most {most:,}")
    return operator.index(given)


def number(
    name: str,
    given: Any,
    *,
    above: float = -math.inf,
    least: float = -math.inf,
    below: float = math.inf,
    most: float = math.inf,
) -> float:
    """Return the option `name` as a float, or raise `UsageError` if it is no number or is out of range."""
    found = float(given) if isinstance(given, numbers.Real) and not isinstance(given, bool) else math.nan
    if not (above < found < below and least <= found <= most):
        bounds = {"above": above, "at least": least, "below": below, "at most": most}
        wanted = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
        raise UsageError(f"{name} must be a finite number {wanted}".rstrip() + f", not {given!r}")
    return found
