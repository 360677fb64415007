"""What every framework's model is seen as: weights by name, and a way to replace them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey.core.arrays import Arrays
from covey.core.errors import UsageError, sample
from covey.federated.weights.roles import ArrayRole


class Weight(NamedTuple):
    tensor: Any
    trainable: bool
    is_parameter: bool = False  # if it is not trainable: it has been frozen, and is no buffer

    @property
    def role(self) -> ArrayRole:
        return ArrayRole.TRAINED if self.trainable else ArrayRole.FROZEN if self.is_parameter else ArrayRole.BUFFER


@dataclass(frozen=True)
class View:
    kind: str  # the model's class, for messages
    weights: dict[str, Weight]
    write: Callable[[Arrays], object]  # takes arrays that fit but are still the caller's, and returns the model
    remedy: str  # for a model without weights
    start: Callable[[Arrays], object] | None = None  # gives such a model its first ones, where that can be done

    def require_weights(self) -> None:
        if not self.weights:
            raise UsageError(f"this {self.kind} has no weights; {self.remedy}")

    def require_fit(self, arrays: Arrays) -> None:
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
        if found := [f"{fault}: {sample(names, 4)}" for fault, names in faults.items() if names]:
            raise UsageError(
                f"the arrays do not fit this {self.kind} ({'; '.join(found)}). "
                "Give all the weights of the same architecture, or exactly the trainable ones"
            )
