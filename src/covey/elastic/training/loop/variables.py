"""The numbers that a loop leaves in the script's variables, such as its last loss or a running total.

After a restart a finished loop yields nothing, and the code after it would find them unset, or still 0.
"""

import ast
import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from covey.elastic.training.loop import call_sites


def numbers_left() -> dict[str, Any]:
    """Return the numbers in the variables that are set by the `for` statement that the script is ending."""
    frame, statement = call_sites.running_for()
    if not (frame and statement):
        return {}
    names, variables = call_sites.names_in(statement, ast.Store), frame.f_locals
    found = {name: variables[name] for name in sorted(names) if _is_number(variables.get(name))}
    return {name: value.detach().clone() if torch.is_tensor(value) else value for name, value in found.items()}


def put_back(numbers: Mapping[str, Any], *, only_unset: bool) -> None:
    """Give the variables of the `for` statement that the script is beginning these numbers, as a debugger would."""
    frame, statement = call_sites.running_for()
    if not (frame and statement):
        return
    variables = frame.f_locals
    for name in call_sites.names_in(statement, ast.Store) & numbers.keys():
        if name not in variables or (_is_number(variables[name]) and not only_unset):
            variables[name] = numbers[name].clone() if torch.is_tensor(numbers[name]) else numbers[name]
    if sys.version_info < (3, 13):  # where a function's `f_locals` is only a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _is_number(value: Any) -> bool:
    is_scalar_tensor = type(value) is torch.Tensor and value.layout == torch.strided and value.numel() == 1
    return is_scalar_tensor or type(value) in (int, float, bool, np.float32, np.float64, np.int64)
