"""What a task is given, and what it gives back."""

import os
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from covey.core.examples import Collections, ExampleSource, Selector

Gradients = TypeVar("Gradients", bound=MutableMapping[str, Any])
Correction: TypeAlias = Callable[[MutableMapping[str, Any], Mapping[str, Any]], None]


class Client:
    """The participant that a task runs as. Make one yourself to call a task in a unit test.

    Attributes:
        name: The site's or node's name.
        index: Its number, from 0 up to `count`.
        count: How many clients the run has.
        round: The round under way, or 0 outside `run.rounds`.
        config: The settings of the site's owner, such as where its data lies.
        seed: A 32-bit seed for frameworks, particular to this client and this call.
        state: Values that last between rounds and never leave the client. Changes are kept only if
            the result is accepted and the round commits.
        correction: For a `Transform` to set before it runs the task: the function of `(gradients, weights)` that
            `correct` calls, which changes the dict of gradients in place.
    """

    correction: Correction | None = None
    _outer_corrections: tuple[Correction, ...] = ()  # of the transforms around the one that sets `correction`

    def __init__(
        self,
        *,
        index: int = 0,
        count: int = 1,
        name: str | None = None,
        round: int = 1,
        config: Mapping[str, Any] | None = None,
        seed: int = 0,
        state: dict[str, Any] | None = None,
        out: str | os.PathLike[str] = ".",
    ) -> None:
        self.name = f"client-{index}" if name is None else name
        self.index = index
        self.count = count
        self.round = round
        self.config = dict(config or {})
        self.seed = seed
        self.state = {} if state is None else state
        self._out = out

    @cached_property
    def rng(self) -> np.random.Generator:
        """A generator particular to this client and this call."""
        return np.random.default_rng(self.seed)

    @cached_property
    def memory(self) -> dict[str, Any]:
        """Values that transforms keep between rounds, as tasks do in `state`. The two commit together."""
        return {}

    @property
    def out(self) -> Path:
        """A folder of this client's own, which outlives the run."""
        folder = Path(self._out)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def examples(
        self,
        collection: str,
        *,
        since: date | timedelta | str | float | None = None,
        until: date | timedelta | str | float | None = None,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        """Read from a collection that the client's owner has registered, in its own order.

        A row of SQLite comes with its columns, and a file with `name`, `time` and its bytes as `data`.

        Args:
            collection: Its name.
            since: Leave out what is older: a date, Unix time, or how long ago, such as "7d".
            until: Leave out what is this new or newer.
            limit: Stop after so many.
        """
        return self._library.select(Selector.of(collection, since, until, limit))

    @property
    def _library(self) -> ExampleSource:
        return Collections(self.config.get("collections", {}))

    def correct(self, gradients: Gradients, weights: Mapping[str, Any]) -> Gradients:
        """Apply the strategy's correction to one step's gradients, in place, and return them.

        Both are dicts with the model's names, of arrays or of a framework's tensors. FedProx and Scaffold
        need this before each step of the optimiser. Under any other strategy it changes nothing.
        """
        if self.correction:
            self.correction(gradients, weights)
        for correction in self._outer_corrections:
            correction(gradients, weights)
        return gradients

    def __repr__(self) -> str:
        return f"<Client {self.name!r}, {self.index} of {self.count}, round {self.round}>"


@dataclass
class Result:
    """What a task returns. `weight` is how much it counts in means, most often its number of examples."""

    value: Any = None
    weight: float = 1
    metrics: Mapping[str, Any] | None = None
