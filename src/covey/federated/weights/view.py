"""`ModelView`, the one form in which `get_weights` and `set_weights` see any framework's model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey.core.errors import UsageError, sample
from covey.core.values.arrays import Arrays
from covey.federated.weights.roles import ArrayRole


class Weight(NamedTuple):
    """One tensor of a model, in its framework's own type."""

    tensor: Any
    trainable: bool
    is_parameter: bool = False  # if it is not trainable: it has been frozen, and is no buffer

    @property
    def role(self) -> ArrayRole:
        """Whether it is trained, frozen or a buffer."""
        return ArrayRole.TRAINED if self.trainable else ArrayRole.FROZEN if self.is_parameter else ArrayRole.BUFFER


@dataclass(frozen=True)
class ModelView:
    """A model's weights by name, and a way to replace them."""

    kind: str  # the model's class, for messages
    weights: dict[str, Weight]
    write: Callable[[Arrays], object]  # takes arrays that fit but are still the caller's, and returns the model
    remedy: str  # for a model without weights
    start: Callable[[Arrays], object] | None = None  # gives such a model its first ones, where that can be done

    def require_weights(self) -> None:
        """Raise `UsageError` if the model has no weights."""
        if not self.weights:
            raise UsageError(f"this {self.kind} has no weights; {self.remedy}")

    def require_fit(self, arrays: Arrays) -> None:
        """Raise `UsageError` unless these arrays match all the weights, or exactly the trainable ones."""
        shapes = {name: tuple(np.shape(weight.tensor)) for name, weight in self.weights.items()}
        trainable = [name for name, weight in self.weights.items() if weight.trainable]
        # Whoever sends no frozen weight means the trainable ones, and need not hear of all the others.
        sends_frozen = any(name in arrays for name in shapes.keys() - trainable)
        expected = trainable if trainable and not sends_frozen else list(shapes)
        faults = {
            "missing": [repr(name) for name in expected if name not in arrays],
            "unexpected": [repr(name) for name in arrays if name not in shapes],
            "misshapen": [
                f"{name!r} is {array.shape} and should be {shapes[name]}"
                for name, array in arrays.items()
                if shapes.get(name, array.shape) != array.shape
            ],
        }
        found = [f"{fault}: {sample(names, 4)}" for fault, names in faults.items() if names]
        if found:
            raise UsageError(
                f"the arrays do not fit this {self.kind} ({'; '.join(found)}). "
                "Give all the weights of the same architecture, or exactly the trainable ones"
            )
