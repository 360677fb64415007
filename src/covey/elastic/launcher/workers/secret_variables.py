"""Telling a launcher and its workers which of their variables hold the job's secrets."""

import os
from collections.abc import Iterable, Mapping, Sequence

from covey.core.secrets.redaction import is_secret
from covey.core.secrets.secret_finder import SecretFinder

_NAMES = "COVEY_SECRET_VARIABLES"


def naming(secrets: Iterable[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that lists the secret ones: those of `--secret`, and those of `--env` named like secrets."""
    named_so = [name for name, value in variables.items() if is_secret(name, value)]
    return {_NAMES: " ".join([*secrets, *named_so])}


def values() -> list[str]:
    """Return the values of the variables that `naming` has listed for this process."""
    return [os.environ[name] for name in os.environ.get(_NAMES, "").split() if name in os.environ]


def all_secrets(words: Sequence[str]) -> set[str]:
    """Return `values()`, and the secrets among the script's arguments and all of this process's variables."""
    finder = SecretFinder(values())
    finder.arguments(words)
    finder.settings(os.environ)
    return finder.found
