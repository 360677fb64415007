"""Letting a forced resume's new arguments take effect.

An optimiser's state dict holds its learning rate, and a scheduler's holds its length. Loaded as they are, they would
undo `--lr` and `--epochs` without a word. So a snapshot records what the script made them with, and what it makes them
with now is kept wherever that differs. The same goes for the `Hyperparameters` of a table.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, TypeAlias

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from covey.elastic.training.sharding.optimizers import state_of
from covey.elastic.training.sharding.rows import Hyperparameters

_TABLES = "covey:tables"  # no keyword can clash with this

_Path: TypeAlias = tuple[Any, ...]  # an object's name, and then the keys that lead to an entry of its state dict


def of(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters of the optimisers and schedulers among the objects, by name, and those of tables."""
    found = {name: _plain(one.state_dict()) for name, one in objects.items() if isinstance(one, LRScheduler)}
    for name, one in objects.items():
        if isinstance(one, Optimizer):
            found[name] = [_plain({**group, "params": None}) for group in one.param_groups]
    tables = _of_tables(objects)
    return found | {_TABLES: tables} if tables else found


def changed_in_tables(objects: Mapping[str, Any], before: Mapping[str, Any]) -> dict[_Path, dict[str, Any]]:
    """The hyperparameters that the script now gives its tables, as far as they differ from those `before`."""
    then = before.get(_TABLES)
    return {path: _differing(then.get(path, {}), now) for path, now in _of_tables(objects).items()} if then else {}


def put_into(name: str, state: Any, changed: Mapping[_Path, dict[str, Any]]) -> None:
    """Put what `changed_in_tables` has returned into the saved state dict of the object that has this name."""
    for path, values in changed.items():
        with suppress(LookupError):  # it is another object's
            reduce(getitem, path, {name: state}).update(values)


def _of_tables(objects: Mapping[str, Any]) -> dict[_Path, dict[str, Any]]:
    return dict(entry for name, one in objects.items() for entry in _marked(state_of(one), (name,)))


def _marked(value: Any, path: _Path) -> Iterator[tuple[_Path, dict[str, Any]]]:
    if isinstance(value, Hyperparameters):
        yield path, _plain(value)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _marked(item, (*path, key))


def changed_entries(
    objects: Mapping[str, Any], before: Mapping[str, Any], saved: Callable[[str], Any]
) -> dict[str, dict[str, Any]]:
    """The entries to put into the saved state dicts, by name. The objects are as the script has made them."""
    now = of(objects)
    entries: dict[str, dict[str, Any]] = {}
    changed = {name for name in now.keys() & before.keys() if now[name] != before[name]}
    for name, optimizer in objects.items():
        if not isinstance(optimizer, Optimizer):
            continue
        schedulers = {
            key: one for key, one in objects.items() if isinstance(one, LRScheduler) and one.optimizer is optimizer
        }
        if not changed & {name, *schedulers}:
            continue
        groups = saved(name)["param_groups"]
        if schedulers and not any(isinstance(one, ReduceLROnPlateau) for one in schedulers.values()):
            _replay({one: _last_epoch(saved(key)) for key, one in schedulers.items()})
            entries |= {key: copy.deepcopy(one.state_dict()) for key, one in schedulers.items()}
            fresh = [{key: group[key] for key in group.keys() - {"params"}} for group in optimizer.param_groups]
        else:
            entries |= {key: _differing(before[key], now[key]) for key in changed & schedulers.keys()}
            fresh = list(map(_differing, before[name], now[name]))
        entries[name] = {"param_groups": [old | new for old, new in zip(groups, fresh, strict=False)]}
    return entries


def _replay(last_epochs: Mapping[Any, int]) -> None:
    """Step new schedulers to where the saved ones were, since most compute each rate from the one before."""
    firsts = {scheduler: _last_epoch(scheduler.state_dict()) for scheduler in last_epochs}
    with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
        for epoch in range(max(last_epochs.values())):
            for scheduler, last_epoch in last_epochs.items():
                if firsts[scheduler] <= epoch < min(last_epoch, getattr(scheduler, "total_steps", last_epoch)):
                    scheduler.step()


def _last_epoch(state: Mapping[str, Any]) -> int:
    """A `ChainedScheduler` leaves the counting to its members."""
    return int(state["last_epoch"]) if "last_epoch" in state else _last_epoch(state["_schedulers"][0])


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in now.items() if value != before.get(key, value)}


def _plain(value: Any) -> Any:
    """A copy with numbers and text alone, which compares equal after a save."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, int | float | str) else None
