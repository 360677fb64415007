"""Where Covey keeps things for a user, outside any run, and the paths that users write."""

import os
from pathlib import Path

from covey.core.errors import UsageError


def state() -> Path:
    """The folder for what Covey remembers of a user's earlier commands."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "covey"


def environments() -> Path:
    """The folder in which apps' virtual environments are cached."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey" / "environments"


def expanded(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded. As in a shell, `~name` stays if there is no such user, where pathlib would raise."""
    if "\0" in os.fspath(path):
        raise UsageError(f"{os.fspath(path)[:100]!r} is not a path, since it holds a NUL")
    return Path(os.path.expanduser(path))  # noqa: PTH111
