"""The errors that Covey explains itself, in one line and without a traceback, and the wording that messages share."""


class CoveyError(Exception):
    """The job cannot go on. The message says what is wrong, where, and what to do."""


class UsageError(CoveyError, ValueError):
    """The command, argument or file that the user gave is wrong."""


class Damaged(CoveyError):
    """Something stored is no longer as it was written. The message names it. Trying again will not help."""


def sample(names: list[str], most: int = 8) -> str:
    """List names for a message, cut short when there are many."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def plural(count: float, noun: str) -> str:
    """The noun, with an "s" unless the count is 1."""
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1,200 rows"."""
    return f"{count:,} {plural(count, noun)}"
