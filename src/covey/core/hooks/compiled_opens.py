"""Hearing of the files that libraries open from compiled code, which raises no audit event."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# By module: the class and function, the position and name of its parameter for the path, and the flags for opening it.
MODULES = {
    "torch.serialization": ("", "_open_zipfile_writer", 0, "name_or_buffer", _WRITES),
    "safetensors": ("", "serialize_file", 1, "filename", _WRITES),
    "safetensors.torch": ("", "load_file", 0, "filename", os.O_RDONLY),
    "xgboost.core": ("Booster", "save_model", 1, "fname", _WRITES),
}


def wrap(module: Any, before_open: Callable[[Any, int], None]) -> None:
    """Have a module call `before_open` with the path and the flags of each file that it opens."""
    class_name, name, position, keyword, flags = MODULES[module.__name__]
    owner = vars(module).get(class_name) if class_name else module
    original = vars(owner).get(name) if owner else None
    if not original:
        return

    @functools.wraps(original)
    def announce(*arguments: Any, **options: Any) -> Any:
        path = arguments[position] if len(arguments) > position else options.get(keyword)
        if isinstance(path, (str, os.PathLike)):
            before_open(path, flags)
        return original(*arguments, **options)

    setattr(owner, name, announce)
