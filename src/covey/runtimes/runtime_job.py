"""A job that a build or a check needs done. `covey.jobs` runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


@dataclass(frozen=True)
class RuntimeJob:
    """A description of a job that builds or checks a runtime."""

    name: str
    entry: Path  # all of its folder is sent, and is also the input `code`
    spec: Mapping[str, Any]  # of a script job, unless it says otherwise
    scheduling: Mapping[str, Any] = field(default_factory=dict)
    is_followed: bool = False  # its log is shown


class RuntimeJobOutcome(NamedTuple):
    """How a `RuntimeJob` has ended."""

    trouble: str | None  # what went wrong, or None if it has succeeded
    has_run: bool  # false if no node has taken it
    nodes: int = 0
    log: str = ""
    is_mishap: bool = False  # it was cancelled, or a node was lost or could not set it up


Runner = Callable[[RuntimeJob, Path], RuntimeJobOutcome]  # runs a job, and puts its outputs in the folder
