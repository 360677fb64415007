"""Telling of a trouble that comes again at every try."""

from collections.abc import Callable


class RepeatFilter:
    """Reports an error's text, unless it is the same as the last one."""

    def __init__(self, tell: Callable[[str], object]) -> None:
        self._tell = tell
        self._last: str | None = None

    def __call__(self, trouble: object) -> None:
        text = str(trouble)
        if text != self._last:
            self._tell(text)
        self._last = text

    def clear(self) -> None:
        """Note that the error has passed, so that it is reported if it comes again."""
        self._last = None
