"""Checking the arguments that scripts give."""

from typing import Any

from covey.core.errors import UsageError
from covey.core.text.checks import whole_number


def as_count(given: Any, name: str, least: int = 1) -> int:
    """Check that an argument is a whole number. It is below 2^62, since positions in the data are computed in int64."""
    return whole_number(name, given, least=least, most=2**62 - 1)


def length_of(given: Any, name: str) -> tuple[Any, int]:
    """Check an argument that is a sequence or a count. Return the sequence (None for a count), and the length."""
    if hasattr(given, "__getitem__") and hasattr(given, "__len__") and not isinstance(given, str):
        return given, len(given)
    if isinstance(given, str) or not hasattr(given, "__index__"):
        advice = "; give it to state.loader, or give its .dataset" if hasattr(given, "dataset") else ""
        raise UsageError(f"{name} takes a length, or something with len() and [i], not {type(given).__name__}{advice}")
    return None, as_count(given, name, least=0)
