"""Wrapping those functions of a script's libraries that matter when its nodes do not share their files.

A custom job's guard loads this file by its path, in any Python, so it uses the standard library alone.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# These open their files from compiled code, which raises no audit event. By module, class and function: the position
# and name of the parameter for the path, and the flags that it is opened with.
_COMPILED = {
    ("torch.serialization", "", "_open_zipfile_writer"): (0, "name_or_buffer", _WRITES),
    ("safetensors", "", "serialize_file"): (1, "filename", _WRITES),
    ("safetensors.torch", "", "load_file"): (0, "filename", os.O_RDONLY),
    ("xgboost.core", "Booster", "save_model"): (1, "fname", _WRITES),
}


class LibraryHooks:
    """Calls `before_open` with the path and the flags of each file that a library opens from compiled code.

    It also has every rank of a transformers Trainer end with the best model, if that is asked for.
    """

    def __init__(self, before_open: Callable[[Any, int], None]) -> None:
        self._before_open = before_open
        self._waiting: dict[tuple[str, str, str], Callable[[Any], Any]] = {
            place: functools.partial(self._announcing, *how) for place, how in _COMPILED.items()
        }
        self._waiting["transformers.trainer", "Trainer", "train"] = _sharing_best_model

    def install(self) -> None:
        """Wrap each function as soon as its module has been imported, before another can import it by name."""
        sys.meta_path.insert(0, self)
        self._wrap_imported()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Python calls this at each import. The other finders do the finding."""
        if all(place[0] != name for place in list(self._waiting)):
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        execute: Any = getattr(spec and spec.loader, "exec_module", None)

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            self._wrap_imported()

        if execute:
            spec.loader.exec_module = execute_and_wrap
        return spec

    def _wrap_imported(self) -> None:
        for place in [place for place in list(self._waiting) if place[0] in sys.modules]:
            module, class_name, name = place
            owner = vars(sys.modules[module]).get(class_name) if class_name else sys.modules[module]
            original: Any = owner and vars(owner).get(name)
            wrap = self._waiting.pop(place, None) if original else None
            if wrap:
                setattr(owner, name, functools.wraps(original)(wrap(original)))

    def _announcing(self, position: int, keyword: str, flags: int, original: Any) -> Callable[..., Any]:
        def wrapped(*arguments: Any, **options: Any) -> Any:
            path = arguments[position] if len(arguments) > position else options.get(keyword)
            if isinstance(path, (str, os.PathLike)):
                self._before_open(path, flags)
            return original(*arguments, **options)

        return wrapped


def _sharing_best_model(train: Any) -> Callable[..., Any]:
    """A rank that lacks the best checkpoint only warns, and keeps the last weights. So all take those of rank 0."""

    def wrapped(trainer: Any, *arguments: Any, **options: Any) -> Any:
        try:
            result = train(trainer, *arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise
        torch, model = sys.modules["torch"], trainer.model_wrapped
        model = getattr(model, "_orig_mod", model)  # under torch.compile
        if trainer.args.load_best_model_at_end and isinstance(model, torch.nn.parallel.DistributedDataParallel):
            group = model.process_group
            first = torch.distributed.get_global_rank(group, 0)
            for name, tensor in (*model.module.named_parameters(), *model.module.named_buffers()):
                if name not in model.parameters_to_ignore:
                    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
                    torch.distributed.broadcast(copy, first, group)
                    tensor.detach().copy_(copy)
        return result

    return wrapped
