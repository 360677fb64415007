"""The `name=value` arguments of flags such as `--set` and `--config`."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from covey.core.errors import UsageError


def split_pairs(pairs: Iterable[str], flag: str) -> dict[str, str]:
    """Read the `name=value` arguments of a repeated flag. The last one for a name wins."""
    split = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (equals and name.strip()):
            raise UsageError(f"{flag} takes name=value, not {pair!r}")
        split[name.strip()] = text
    return split


class SpeltFloat(float):
    """A number that is printed as it was typed, so that `1.10` does not turn into `1.1`."""

    def __init__(self, text: str) -> None:
        self._text = text.replace("_", "")

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return SpeltFloat, (self._text,)


def guess(text: str, parse_float: Callable[[str], float] = float) -> Any:
    """Read text that has no declared type: as JSON if it is that, else as it stands."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=parse_float, parse_constant=_refuse)
    return text


def _refuse(constant: str) -> Any:
    raise ValueError(constant)
