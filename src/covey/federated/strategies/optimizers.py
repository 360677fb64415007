"""Strategies that take the mean update for a gradient, and step along it with an optimiser on the server."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from covey.core.text import checks
from covey.core.values import nested
from covey.core.values.arrays import Array, Arrays
from covey.core.values.nested import Value, Where
from covey.federated.aggregate.differences import Differences, check_patterns, dotted, find_variances, is_learned
from covey.federated.aggregate.layout import flatten, replace_leaves
from covey.federated.journal.state import RunState
from covey.federated.strategies.round import Round
from covey.federated.strategies.strategy import Strategy
from covey.federated.weights.roles import ArrayRole, roles_of


@dataclass(frozen=True)
class ServerOptimizer(Strategy, ABC):
    """The base of strategies that step along the mean update with an optimiser, at the learning rate `lr`.

    Integers, statistics, buffers and the arrays whose names match a pattern in `averaged` are only averaged.
    """

    lr: float = 1.0
    _: KW_ONLY
    averaged: Sequence[str] = ()

    def __post_init__(self) -> None:
        checks.number("lr", self.lr, above=0)
        check_patterns("averaged", self.averaged)

    def _start(self) -> list[float]:
        """The first value of each moment."""
        return []

    @abstractmethod
    def _step(self, update: Array, *moments: Array) -> tuple[Array, ...]:
        """The direction to move in, and then the new moments."""

    def initial_state(self, model: Arrays) -> dict[str, Value]:
        size = self._differences(model).size
        dtype = (
            np.float64 if any(np.asarray(leaf).dtype == np.float64 for _, leaf in nested.leaves(model)) else np.float32
        )
        buffers = {where for where, role in roles_of(model).items() if role is ArrayRole.BUFFER}
        return {
            "moments": [np.full(size, start, dtype) for start in self._start()],
            "unstepped": sorted(buffers | find_variances(flatten(model)), key=repr),
        }

    def train(self, round: Round, state: RunState) -> Mapping[str, Any]:
        trained = round.gather()
        self._move(state, trained.value)
        return trained.metrics

    @np.errstate(under="ignore")
    def _move(self, state: RunState, mean: Value) -> None:
        """Take one step from `state.model` towards the clients' mean model, and update the moments."""
        differences = self._differences(state.model)
        direction, *moments = self._step(differences.of(mean), *(old.astype(np.float64) for old in state.moments))
        means = flatten(mean)
        stepped = differences.applied(self.lr * direction, means)
        # These keep their places among the moments, whose length a stored run has fixed.
        state.model = replace_leaves(stepped, {where: means[where] for where in state.unstepped})
        for old, new in zip(state.moments, moments, strict=True):
            np.clip(new, np.finfo(old.dtype).min, np.finfo(old.dtype).max, out=old, casting="same_kind")

    def _differences(self, model: Value) -> Differences:
        def is_stepped(where: Where, dtype: str) -> bool:
            name = dotted(where)
            return is_learned(where, dtype) and not any(fnmatchcase(name, pattern) for pattern in self.averaged)

        return Differences.around(model, is_stepped)


@dataclass(frozen=True)
class PlainStep(ServerOptimizer):
    """SGD on the server: the model moves by `lr` times the mean update."""

    def _step(self, update: Array, *moments: Array) -> tuple[Array, ...]:
        return (update,)


@dataclass(frozen=True)
class FedAvgM(ServerOptimizer):
    """FedAvg with momentum on the server.

    Hsu et al., "Measuring the Effects of Non-Identical Data Distribution for Federated Visual Classification", 2019.
    """

    momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("momentum", self.momentum, least=0, below=1)

    def _start(self) -> list[float]:
        return [0]

    def _step(self, update: Array, *moments: Array) -> tuple[Array, ...]:
        velocity = self.momentum * moments[0] + update
        return velocity, velocity


@dataclass(frozen=True)
class _Adaptive(ServerOptimizer):
    lr: float = 0.01
    beta1: float = 0.9
    tau: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("beta1", self.beta1, least=0, below=1)
        checks.number("tau", self.tau, above=0)

    @abstractmethod
    def _variance(self, old: Array, squares: Array) -> Array: ...

    def _start(self) -> list[float]:
        return [0, self.tau**2]

    def _step(self, update: Array, *moments: Array) -> tuple[Array, ...]:
        mean = self.beta1 * moments[0] + (1 - self.beta1) * update
        variance = self._variance(moments[1], update.clip(-1e150, 1e150) ** 2)
        return mean / (np.sqrt(variance) + self.tau), mean, variance


@dataclass(frozen=True)
class FedAdagrad(_Adaptive):
    """Adagrad on the server. Reddi et al., "Adaptive Federated Optimization", 2021."""

    beta1: float = 0

    def _variance(self, old: Array, squares: Array) -> Array:
        return old + squares


@dataclass(frozen=True)
class FedAdam(_Adaptive):
    """Adam on the server, with no correction of bias. Reddi et al., "Adaptive Federated Optimization", 2021."""

    beta2: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number("beta2", self.beta2, least=0, below=1)

    def _variance(self, old: Array, squares: Array) -> Array:
        return self.beta2 * old + (1 - self.beta2) * squares


@dataclass(frozen=True)
class FedYogi(FedAdam):
    """Yogi on the server, whose steps grow more slowly than Adam's.

    Reddi et al., "Adaptive Federated Optimization", 2021.
    """

    def _variance(self, old: Array, squares: Array) -> Array:
        variance: Array = old - (1 - self.beta2) * squares * np.sign(old - squares)
        return variance
