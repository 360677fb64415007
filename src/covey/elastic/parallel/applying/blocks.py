"""Finding the blocks of a model: the parts that are sharded, checkpointed and initialised one at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def find_blocks(model: Any) -> list[Any]:
    """Return the layers that transformers names, or else the members of the model's outermost lists.

    One that shares a weight with the rest of the model is no block, since a weight is sharded in one place.
    """
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    found = list(_named(model, names)) or list(_listed(model, size_of(model.parameters())))
    owners = _owners(model.modules())
    blocks = [block for block in dict.fromkeys(found) if size_of(block.parameters())]
    inner = {module for block in blocks for module in block.modules() if module is not block}
    return [
        block
        for block in blocks
        if block not in inner and all(owners[weight] == count for weight, count in _owners(block.modules()).items())
    ]


def size_of(tensors: Iterable[Any]) -> int:
    """Return the bytes that these tensors take, or would take off the meta device."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _owners(modules: Iterable[Any]) -> Counter[int]:
    return Counter(id(weight) for module in modules for weight in module.parameters(recurse=False))


def _named(module: Any, names: set[str]) -> Iterator[Any]:
    for child in module.children():
        yield from [child] if type(child).__name__ in names else _named(child, names)


def _listed(module: Any, whole: int) -> Iterator[Any]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for child in module.children():
        inner = list(_listed(child, whole))
        is_callable = type(child).forward is not nn.Module.forward
        is_most = 2 * size_of(weight for block in inner for weight in block.parameters()) > whole
        yield from [child] if is_list and is_callable and not is_most else inner
