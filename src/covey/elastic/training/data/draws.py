"""What a sampler or a stream carries from one epoch to the next, and draws its order from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from covey.elastic.training import generators

_MOST_ITEMS = 10_000  # in a list that is saved because it may be shuffled in place


class DrawState:
    """Some objects' attributes that are generators, count epochs, or are short lists, such as those of files."""

    def __init__(self, holders: Sequence[Any], more_generators: Mapping[str, Any]) -> None:
        self._holders = holders
        found = {key: value for key, _, _, value in self._attributes() if generators.is_generator(value)}
        self._generators = {**found, **more_generators}

    def capture(self) -> dict[str, Any]:
        """Return a copy of them, and of the global generators."""
        attributes = list(self._attributes())
        return {
            "generators": generators.capture(self._generators),
            "counters": {key: value for key, _, name, value in attributes if _is_counter(name, value)},
            "lists": {key: list(value) for key, _, _, value in attributes if _is_short_list(value)},
        }

    def restore(self, captured: Mapping[str, Any], *, keeps_set_epoch: bool = False) -> None:
        """Put back what `capture` has returned. Of a list only the order is put back, never other items."""
        generators.restore(captured["generators"], self._generators)
        for key, holder, name, value in list(self._attributes()):
            if key in captured["counters"] and not (keeps_set_epoch and hasattr(holder, "set_epoch")):
                setattr(holder, name, captured["counters"][key])
            elif key in captured["lists"] and _is_short_list(value) and sorted(value) == sorted(captured["lists"][key]):
                value[:] = captured["lists"][key]

    def _attributes(self) -> Iterator[tuple[str, Any, str, Any]]:
        for number, holder in enumerate(self._holders):
            for name, value in getattr(holder, "__dict__", {}).items():
                yield f"{number}.{name}", holder, name, value


def _is_counter(name: str, value: Any) -> bool:
    return type(value) is int and name.strip("_") in ("epoch", "current_epoch", "seed")


def _is_short_list(value: Any) -> bool:
    return type(value) is list and len(value) <= _MOST_ITEMS and set(map(type, value)) in ({int}, {str})
