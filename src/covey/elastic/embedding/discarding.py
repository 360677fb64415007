"""Letting the `zero_grad()` of a model, or of its optimiser, discard a batch for the model's tables too.

torch reaches only parameters, and has no hook for `zero_grad()`, so both methods are wrapped. Gradients that the
model's optimiser has stepped on are kept: `table.step()` may come after that `zero_grad()`, or only every few steps.
"""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.elastic.training.sharding.optimizers import parameters_of

# The tables with gradients that no optimiser has stepped on.
_undecided = weakref.WeakSet[Any]()
# For each table, its tie to each optimiser.
_ties = weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, "OptimizerTie"]]()


class OptimizerTie(NamedTuple):
    """Whether an optimiser has some, or all, of the trained parameters of a module that contains a table."""

    has_some: bool
    has_all: bool


def note_gradient(table: Any) -> None:
    """Have the table's `_keep_batch` or `_discard_batch` called, once the script has chosen."""
    _undecided.add(table)
    _watch_steps()
    for kind in (torch.nn.Module, torch.optim.Optimizer):
        if not hasattr(kind.zero_grad, "reaches_tables"):  # each time, since other wrappers put back what they found
            kind.zero_grad = _reaching_tables(kind.zero_grad)


def note_no_gradients(table: Any) -> None:
    """Note that the table has used or dropped its gradients."""
    _undecided.discard(table)


def _reaching_tables(zero_grad: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(zero_grad)
    def reaching(self: Any, *arguments: Any, **options: Any) -> None:
        zero_grad(self, *arguments, **options)
        for table in list(_undecided):
            if table in self.modules() if isinstance(self, torch.nn.Module) else _tie(table, self).has_all:
                _undecided.discard(table)
                table._discard_batch()

    vars(reaching)["reaches_tables"] = True
    return reaching


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_post_hook(_note_step)


def _note_step(optimizer: Any, *_: object) -> None:
    for table in list(_undecided):
        if _tie(table, optimizer).has_some:
            _undecided.discard(table)
            table._keep_batch()


def _tie(table: Any, optimizer: Any) -> OptimizerTie:
    ties = _ties.setdefault(table, weakref.WeakKeyDictionary())
    if optimizer not in ties:
        held = {id(weight) for weight in parameters_of(optimizer)}
        trained = [{id(one) for one in module.parameters() if one.requires_grad} for module in _containing(table)]
        # With no parent in sight, as after `gc.freeze()`, any optimiser's step keeps the gradients.
        has_some = len(trained) == 1 or any(ids & held for ids in trained)
        ties[optimizer] = OptimizerTie(has_some, any(ids and ids <= held for ids in trained))
    return ties[optimizer]


def _containing(table: Any) -> list[Any]:
    """The modules that contain the table, at any depth. A module does not know its parents, so all are asked."""
    modules = [one for one in gc.get_objects() if issubclass(type(one), torch.nn.Module)]
    found = {id(table): table}
    while parents := [one for one in modules if id(one) not in found and _has_child(one, found)]:
        found |= {id(one): one for one in parents}
    return list(found.values())


def _has_child(module: Any, among: dict[int, Any]) -> bool:
    return any(id(child) in among for child in vars(module).get("_modules", {}).values())
