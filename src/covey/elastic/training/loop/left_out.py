"""Refusing a loop whose steps advance a scheduler or a random generator that the State was not given."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from covey.core.errors import UsageError
from covey.elastic.training import generators
from covey.elastic.training.data.stream_reader import digest_of
from covey.elastic.training.loop import call_sites, variables
from covey.elastic.training.saving.capture import StateContents

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MOST_DEPTH = 4  # at which one of the State's objects may hold another


class LeftOutCheck:
    """Watches those among the script's variables that a restart would set back. It is made before a loop's first step.

    Generators are watched in that step alone, since a loader may draw from one between steps, and saves that itself.
    They are not watched if the loop `is_resumed` in its middle, or chance would decide whether a restart is refused.
    """

    def __init__(self, contents: StateContents, *, is_resumed: bool) -> None:
        self._kept = [*contents.objects.values(), *contents.generators.values()]
        found = {name: one for name, one in _script_variables() if _can_advance(one)}
        self._watched = {
            name: (one, _progress(one))
            for name, one in found.items()
            if not (is_resumed and generators.is_generator(one))
        }

    def __bool__(self) -> bool:
        """Whether there is anything left to watch."""
        return bool(self._watched)

    def check(self) -> None:
        """Refuse what has advanced since the check was made, unless the State has it. Call this after each step."""
        for name, (one, before) in list(self._watched.items()):
            has_advanced = _progress(one) != before
            if has_advanced and not _holds(self._kept, one):
                raise UsageError(
                    f"the loop advances `{name}`, a {type(one).__name__} that a restart would set back to its start; "
                    f"give it to the State, as in State(..., {name}={name})"
                )
            if has_advanced or generators.is_generator(one):
                del self._watched[name]


def _script_variables() -> Iterator[tuple[str, Any]]:
    """The variables of the functions that are running, and of their modules."""
    for frame, _ in call_sites.script_frames():
        yield from list(frame.f_globals.items())
        yield from variables.read(frame, frame.f_code.co_varnames + frame.f_code.co_cellvars).items()


def _can_advance(value: Any) -> bool:
    is_scheduler = issubclass(type(value), torch.optim.lr_scheduler.LRScheduler)
    return is_scheduler or (type(value) in _GENERATORS and value is not torch.default_generator)


def _progress(one: Any) -> object:
    return digest_of(generators.state_of(one)) if generators.is_generator(one) else one.last_epoch


def _holds(holder: Any, one: Any, depth: int = 0) -> bool:
    """Whether `one` is this holder, or is inside it, as a warm-up is inside a `SequentialLR`."""
    if holder is one or depth > _MOST_DEPTH:
        return holder is one
    if not isinstance(holder, list | tuple):
        holder = (holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})).values()
    return any(_holds(member, one, depth + 1) for member in holder)
