"""A script's arguments as its checkpoints record them, so that a resume can tell whether they have changed."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from covey.core.errors import UsageError, sample
from covey.core.secrets.redaction import Redactor
from covey.core.secrets.secret_finder import SecretFinder

# For each flag, the words that follow it, with a "" before each repeat. Words before any flag are under "".
Arguments: TypeAlias = dict[str, list[str]]

_FLAG = re.compile(r"--?[^\W\d][\w.:-]*")
_KEY = re.compile(r"[+~]*[^\W\d][\w.]*")  # of Hydra's key=value
_PLAIN = re.compile(r"(?i)[-+]?(\d{1,12}\.?\d{0,17}|\.\d{1,17})(e[-+]?\d{1,3})?|true|false|")
_DIGEST_MARK = "sha256:"


def recorded(words: Sequence[str], secrets: Iterable[str] = ()) -> Arguments:
    """Group the words by flag, so that the order of flags and `--a=1` for `--a 1` make no difference.

    People share checkpoints, and an argument may be a key. So any value but a number is recorded as a digest. Since a
    password can be guessed from its digest, nothing at all is recorded of `secrets`, or of what looks like one.
    """
    arguments: Arguments = {}
    flag = ""
    for word in without_secrets(words, secrets):
        name, equals, value = word.partition("=")
        if _FLAG.fullmatch(name):
            flag = name
            arguments[flag] = [*arguments[flag], ""] if flag in arguments else []
            arguments[flag] += [concealed(value)] if equals else []
        elif value.strip("=") and not flag and _KEY.fullmatch(name):
            arguments.setdefault(name, []).append(concealed(value))
        else:
            arguments.setdefault(flag, []).append(concealed(word))
    return arguments


def without_secrets(words: Sequence[str], secrets: Iterable[str]) -> list[str]:
    """With `***` for these secrets, and for those that the words show to be one."""
    redactor = Redactor(secrets)
    return [redactor.whole(word) for word in SecretFinder().arguments(words)]


def read(stored: Any) -> Arguments | None:
    """Check what a file holds. Files of format 1 hold None. Raises `TypeError` for anything else."""
    is_sound = isinstance(stored, dict) and all(
        isinstance(values, list) and all(isinstance(value, str) for value in values) for values in stored.values()
    )
    if stored is not None and not is_sound:
        raise TypeError("these are no arguments")
    return None if stored is None else dict(stored)


def check_unchanged(before: Arguments | None, now: Arguments) -> None:
    """Refuse to go on from a run that had other arguments."""
    if before is None or before == now:
        return
    raise UsageError(
        f"the checkpoints are of a run with other arguments: {sample(changes(before, now))}. "
        "Add --force before the script to go on from them anyway, or choose another --out"
    )


def changes(before: Arguments, now: Arguments) -> list[str]:
    """Describe each difference, without any value that is concealed."""
    flags = [flag for flag in {**before, **now} if before.get(flag) != now.get(flag)]
    return [_describe(flag, before.get(flag), now.get(flag)) for flag in flags]


def concealed(value: str) -> str:
    """A number or a truth value as it is, and a digest of anything else."""
    return value if _PLAIN.fullmatch(value) else digest(value)


def digest(value: str) -> str:
    """What stands for a value that is not to be shown."""
    return _DIGEST_MARK + hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:16]


def _describe(flag: str, before: list[str] | None, now: list[str] | None) -> str:
    name = flag or "an argument without a flag"
    if before is None or now is None:
        return f"{name} is new" if before is None else f"{name} is gone"
    if before and now and all(value and not value.startswith(_DIGEST_MARK) for value in (*before, *now)):
        return f"{name} was {' '.join(before)} and is now {' '.join(now)}"
    return f"{name} has changed"
