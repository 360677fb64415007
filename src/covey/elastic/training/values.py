"""Plain values in a State, such as the best loss so far."""

from typing import Any

import numpy as np
import torch


class PlainValue:
    """Gives a plain value the two methods of anything else that a State keeps."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> Any:
        """Return the value itself."""
        return self.value

    def load_state_dict(self, saved: Any) -> None:
        """Take the saved value. A list, dict, set, array or tensor is filled in place, as the script may hold it."""
        held = self.value
        if isinstance(held, list) and isinstance(saved, list):
            held[:] = saved
        elif (isinstance(held, dict) and isinstance(saved, dict)) or (isinstance(held, set) and isinstance(saved, set)):
            held.clear()
            held.update(saved)
        elif isinstance(held, torch.Tensor) and isinstance(saved, torch.Tensor) and _are_alike(held, saved):
            held.detach().copy_(saved)
        elif isinstance(held, np.ndarray) and isinstance(saved, np.ndarray) and _are_alike(held, saved):
            held[...] = saved
        else:
            self.value = saved


def _are_alike(held: Any, saved: Any) -> bool:
    return bool(held.shape == saved.shape and held.dtype == saved.dtype)
