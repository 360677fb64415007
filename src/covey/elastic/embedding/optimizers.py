"""Sparse optimisers. Each updates copies of some rows, and of their state, in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from covey.elastic.embedding.keys import Array


@dataclass(frozen=True)
class RowOptimizer:
    """Plain SGD, and the base of the others. Its fields are its options, and `STATE` names what it keeps for a row."""

    NAME: ClassVar[str] = "sgd"
    STATE: ClassVar[tuple[str, ...]] = ()

    weight_decay: float = 0.0

    def update(self, weight: Array, state: Sequence[Array], gradient: Array, lr: float, number: int) -> None:
        """Apply the table's update with this number, which counts from 1. The gradient may be overwritten."""
        if self.weight_decay:
            gradient += self.weight_decay * weight
        self._apply(weight, state, gradient, lr, number)

    def _apply(self, weight: Array, state: Sequence[Array], gradient: Array, lr: float, number: int) -> None:
        gradient *= lr
        weight -= gradient


@dataclass(frozen=True)
class RowAdagrad(RowOptimizer):
    """As `torch.optim.Adagrad`."""

    NAME = "adagrad"
    STATE = ("sum",)

    eps: float = 1e-10
    initial_accumulator_value: float = 0.0

    def _apply(self, weight: Array, state: Sequence[Array], gradient: Array, lr: float, number: int) -> None:
        (squares,), scale = state, np.square(gradient)
        squares += scale
        np.sqrt(squares + self.initial_accumulator_value if self.initial_accumulator_value else squares, out=scale)
        scale += self.eps
        gradient /= scale
        super()._apply(weight, state, gradient, lr, number)


@dataclass(frozen=True)
class RowAdam(RowOptimizer):
    """As `torch.optim.SparseAdam`: a row's moments move only when it has a gradient."""

    NAME = "adam"
    STATE = ("exp_avg", "exp_avg_sq")

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _apply(self, weight: Array, state: Sequence[Array], gradient: Array, lr: float, number: int) -> None:
        (mean, squares), (first, second) = state, self.betas
        mean += (gradient - mean) * (1 - first)
        squares += (np.square(gradient) - squares) * (1 - second)
        weight -= mean / (np.sqrt(squares) + self.eps) * (lr * (1 - second**number) ** 0.5 / (1 - first**number))


@dataclass(frozen=True)
class RowFtrl(RowOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), with a group lasso that sets whole rows to zero (Ni et al., 2019).

    The linear term is kept multiplied by the learning rate, so that the rate may change. With no penalty it is Adagrad.
    """

    NAME = "ftrl"
    STATE = ("sum", "linear")

    l1: float = 0.0
    l2: float = 0.0
    group_lasso: float = 0.0
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0

    def _apply(self, weight: Array, state: Sequence[Array], gradient: Array, lr: float, number: int) -> None:
        squares, linear = state
        before = np.sqrt(squares + self.initial_accumulator_value) + self.eps
        # A row's first value is the centre of its first proximal term.
        np.copyto(linear, -before * weight, where=squares == 0)
        squares += np.square(gradient)
        after = np.sqrt(squares + self.initial_accumulator_value) + self.eps
        linear += lr * gradient - (after - before) * weight
        pull = np.clip(linear, -lr * self.l1, lr * self.l1) - linear
        least = lr * self.group_lasso * weight.shape[1] ** 0.5
        if least:
            pull *= 1 - least / np.maximum(np.linalg.norm(pull, axis=1, keepdims=True), least)
        np.divide(pull, after + lr * self.l2, out=weight)


OPTIMIZERS = {kind.NAME: kind for kind in (RowOptimizer, RowAdagrad, RowAdam, RowFtrl)}
