"""Reading TOML that people write, with one kind of error for all that can be wrong with it."""

import tomllib
from collections.abc import Callable
from typing import Any

from covey.core.text.nesting import MAX_LEVELS, is_too_deep


class BadToml(ValueError):
    """The text is not TOML that Covey can read. The message says why."""


def parse(text: str, parse_float: Callable[[str], float] = float) -> dict[str, Any]:
    """Parse TOML, and raise `BadToml` for anything that is wrong with it."""
    too_deep = BadToml(f"it is nested more than {MAX_LEVELS} deep")
    try:
        document = tomllib.loads(text, parse_float=parse_float)
    except tomllib.TOMLDecodeError as error:
        raise BadToml(str(error)) from None
    except ValueError:
        raise BadToml("a number has thousands of digits") from None
    except RecursionError:
        raise too_deep from None
    if is_too_deep(document):
        raise too_deep
    return document
