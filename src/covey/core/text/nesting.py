"""How deep a document may be, so that nothing that reads or writes it runs out of stack."""

from typing import Any

MAX_LEVELS = 100


def is_too_deep(document: dict[str, Any]) -> bool:
    """Whether dicts and lists are nested more than `MAX_LEVELS` deep. It does not recurse."""
    level: list[Any] = [document]
    for _ in range(MAX_LEVELS):
        members = (one for holder in level for one in (holder.values() if isinstance(holder, dict) else holder))
        level = [one for one in members if isinstance(one, dict | list)]
        if not level:
            return False
    return True
