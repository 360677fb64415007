"""The loops of a script that `covey launch` has not started."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.elastic.training.data.source import LoopSource
from covey.elastic.training.loop.leaving import StepIterator
from covey.elastic.training.saving.capture import StateContents
from covey.elastic.training.sharding.rows import KeyedRows, update_watchers
from covey.elastic.training.world import Collectives


class UnsavedLoops:
    """Stands in for a `LoopRunner` where there is no launcher. The loops are the same, and nothing is saved."""

    def __init__(self, world: Collectives, contents: StateContents) -> None:
        self._world, self._contents, self._loop = world, contents, -1
        self.step, self._has_saved = 0, False
        optimizers = (one for one in contents.objects.values() if isinstance(one, torch.optim.Optimizer))
        self._counted: Any = next(optimizers, None)
        self._counting = register_optimizer_step_post_hook(self._count)
        update_watchers.append(self._count)

    def begin(self, make_source: Callable[[int], LoopSource]) -> Iterator[Any]:
        """Begin a loop. `make_source` gets its number."""
        if self._loop < 0 and not self._has_saved:  # any steps so far were a warm-up
            self.step = 0
        if self._loop < 0:
            self._counting.remove()
            update_watchers.remove(self._count)
        self._loop += 1
        source = make_source(self._loop)
        self._world.check_same(f"state.{source.kind}", source.terms)
        return StepIterator(self._steps(source), on_leave=lambda: None)

    def save(self) -> None:
        """Save nothing."""
        self._has_saved = True

    def log(self, metrics: dict[str, Any]) -> None:
        """Do nothing."""

    def note_read(self) -> None:
        """Do nothing."""

    def _count(self, stepped: Any, *_: object) -> None:
        """Until the first loop, the steps are those of the State's first optimiser, or else of one of its tables."""
        if self._counted is None and isinstance(stepped, KeyedRows) and stepped in self._contents.rows:
            self._counted = stepped
        self.step += stepped is self._counted

    def _steps(self, source: LoopSource) -> Generator[Any, None, None]:
        for step in source.steps(self.step):
            try:
                yield step.item
            finally:
                self.step += 1
