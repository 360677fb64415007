"""The secrets of the job that this process works for. `terminal.say` and `terminal.clipped` mask them."""

from collections.abc import Iterable
from typing import Any

from covey.core.secrets.redaction import Redactor
from covey.core.secrets.secret_finder import hide_urls

_redactor = Redactor(())


def set_secrets(secrets: Iterable[str]) -> None:
    """Mask these from now on, in place of those of any earlier job."""
    global _redactor
    _redactor = Redactor(secrets)


def masked_within(value: Any) -> Any:
    """A value of JSON's kinds, without the job's secrets in its texts."""
    return _redactor.within(value)


def masked(text: str) -> str:
    """The text without the job's secrets, and without the password or signature of any URL."""
    return hide_urls(_redactor.whole(text))
