"""One rank's state at one moment, which a save turns into a snapshot."""

import copy
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from covey.core import linux
from covey.elastic.training import ranks
from covey.elastic.training.snapshot import Draft

_MOST_OF_SPARE_MEMORY = 0.25


@dataclass(frozen=True)
class Capture:
    """The state dicts point at the live tensors, unless the capture has been `set_aside`."""

    states: dict[str, Any]
    generators: bytes
    checksums: ranks.Checksums | None = None  # of one that was set aside without a copy

    def set_aside(self) -> "Capture":
        """Make it fit to be saved later, whatever the script does to its objects until then.

        Where there is no room for a copy, checksums can at least tell whether it is still as it was.
        """
        wanted = Draft(self.states).size * int(os.environ["LOCAL_WORLD_SIZE"])
        if wanted < _MOST_OF_SPARE_MEMORY * linux.spare_memory():
            with suppress(MemoryError, torch.cuda.OutOfMemoryError):
                return replace(self, states=_copied(self.states))
        return replace(self, checksums=ranks.checksums_of(self.states))

    def has_changed(self) -> bool:
        """Whether the script has changed what was set aside without a copy."""
        return self.checksums is not None and self.checksums != ranks.checksums_of(self.states)


def _copied(value: Any) -> Any:
    """`copy.deepcopy` refuses a tensor that has a gradient's history, such as a loss."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _copied(item)
        return mapping
    if isinstance(value, list):
        return list(map(_copied, value))
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray | set) else value
