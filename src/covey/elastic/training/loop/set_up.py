"""Keeping restored gradients through a `zero_grad()` in the script's set-up, which was meant for its first start."""

import ast
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from covey.elastic.training.loop import call_sites


class SetUpGuard:
    """Calls `load_gradients` after each `zero_grad()`, until an update, a `zero_grad()` in a loop, or `close`."""

    def __init__(self, load_gradients: Callable[[], None]) -> None:
        self._load_gradients, self._is_open = load_gradients, True
        self._patches = ExitStack()
        self._patches.enter_context(register_optimizer_step_post_hook(self._end_set_up))
        for kind in (torch.optim.Optimizer, torch.nn.Module):
            self._patches.callback(setattr, kind, "zero_grad", kind.zero_grad)
            kind.zero_grad = self._guarded(kind.zero_grad)

    def close(self) -> None:
        """Let `zero_grad()` do its work from now on."""
        self._end_set_up()
        self._patches.close()

    def _end_set_up(self, *_: object) -> None:
        self._is_open = False

    def _guarded(self, zero_grad: Callable[..., None]) -> Callable[..., None]:
        @wraps(zero_grad)
        def guarded(*arguments: Any, **options: Any) -> None:
            zero_grad(*arguments, **options)
            self._is_open = self._is_open and not _is_in_loop()
            if self._is_open:
                self._load_gradients()

        return guarded


def _is_in_loop() -> bool:
    """A loop that does nothing else, as over several optimisers, does not count."""
    for frame, line in call_sites.script_frames():
        for node in call_sites.statements_around(frame.f_code.co_filename, line):
            body = node.body if isinstance(node, ast.For | ast.While) else []
            if any("zero_grad" not in ast.unparse(one) or not isinstance(one, ast.Expr) for one in body):
                return True
    return False
