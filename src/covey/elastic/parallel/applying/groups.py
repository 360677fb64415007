"""Process groups for collectives that must not be mixed up with the script's own."""

from typing import Any

import torch.distributed as dist

_GROUPS: list[Any] = []  # kept beyond the script's end, since gloo can deadlock if it is freed just after a collective


def separate_group(device: Any, backend: str | None = None) -> Any:
    """Return a new group of all ranks, with the timeout that the script has set for the device."""
    timeout = dist.group.WORLD._get_backend(device).options._timeout
    _GROUPS.append(dist.new_group(timeout=timeout, backend=backend))
    return _GROUPS[-1]
