"""The global generators of Python, NumPy and torch, which commit with each round that has drawn from them."""

import ctypes
import importlib.util
import random
import sys
from typing import Any

import numpy as np

from covey.federated.journal.database import Journal, PendingChanges

GeneratorStates = dict[str, Any]  # by the library's name, in a form that JSON can hold

_TWISTER_BYTES = 4 * (624 + 1)  # its words, and its position among them


class GlobalGenerators:
    """Saves and restores the global random generators for one loop.

    Make it at the loop's head: it puts the generators back as the loop's last commit left them.
    """

    def __init__(self, journal: Journal, loop: int) -> None:
        self._key = f"generators/{loop}"
        self._initial = _capture()
        self.committed: GeneratorStates = journal.noted(self._key, loop) or {}  # only those that rounds have drawn from
        _restore(self.committed)
        self._latest = _capture() if self.committed else self._initial
        self._twister = _twister()

    def go_back_to(self, committed: GeneratorStates) -> None:
        """Put all the generators as they were when this was `committed`."""
        _restore(self._initial | committed)
        self._twister = None

    def end_round(self, changes: PendingChanges) -> None:
        """Add the generators to what commits with the round, if it has drawn from any."""
        before, self._twister = self._twister, _twister()
        # A normal deviate that NumPy has in hand is drawn without a change to the twister.
        is_as_before = before and before == self._twister and not self._latest["numpy"]["has_gauss"]
        now = _capture(self._latest["numpy"] if is_as_before else None)
        drawn = {name: state for name, state in now.items() if state != self._latest.get(name)}
        if drawn:
            self.committed = changes.notes[self._key] = self.committed | drawn
        self._latest = now


def _twister() -> bytes | None:
    """The bytes of NumPy's global Mersenne twister, which are quicker to get than its state."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return None
    return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)


def _capture(numpy: Any = None) -> GeneratorStates:
    """Return the states of all the generators. Pass NumPy's as `numpy` if it is already known."""
    if numpy is None:
        numpy = np.random.get_state(legacy=False)
        numpy["state"] = {key: np.asarray(part).tolist() for key, part in numpy["state"].items()}
    states = {"python": random.getstate(), "numpy": numpy}
    torch = sys.modules.get("torch")
    if torch:
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        states["torch"] = [state.numpy().tobytes().hex() for state in (torch.get_rng_state(), *on_gpus)]
    return states


def _restore(states: GeneratorStates) -> None:
    if "python" in states:
        version, words, spare = states["python"]
        random.setstate((version, tuple(words), spare))
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "torch" in states and importlib.util.find_spec("torch"):  # a forced resume may do without it
        import torch

        on_cpu, *on_gpus = (torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8) for state in states["torch"])
        torch.set_rng_state(on_cpu)
        if on_gpus:
            torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])
