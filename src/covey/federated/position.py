"""Where a run is, and the randomness that belongs to that place.

Every generator derives from the seed and a position, so a resumed run needs no generator's state.
"""

from typing import NamedTuple

import numpy as np

_SERVER, _COHORT, _CLIENT, _SPEED, _DROPOUT, _COMPRESSION = range(6)


class RunPosition(NamedTuple):
    """Where a run is: its loop, its round and its exchange. With the seed, that decides every generator."""

    seed: int
    loop: int  # how many `run.rounds` loops have begun
    round: int  # 0 outside a loop
    call: int  # how many exchanges this round, or this stretch between loops, has had

    def server_entropy(self) -> np.random.SeedSequence:
        """The seed of `run.rng` in this round."""
        return np.random.SeedSequence(self.seed, spawn_key=(_SERVER, self.loop, self.round))

    def cohort_entropy(self) -> np.random.SeedSequence:
        """The seed from which this call's cohort is drawn."""
        return np.random.SeedSequence(self.seed, spawn_key=(_COHORT, *self[1:]))

    def client_entropy(self, index: int) -> np.random.SeedSequence:
        """The seed of a client's `rng` in this call."""
        return np.random.SeedSequence(self.seed, spawn_key=(_CLIENT, *self[1:], index))

    def speed_entropy(self, index: int) -> np.random.SeedSequence:
        """The seed of a client's speed under the virtual clock, which is the same throughout the run."""
        return np.random.SeedSequence(self.seed, spawn_key=(_SPEED, index))

    def dropout_entropy(self, index: int) -> np.random.SeedSequence:
        """The seed that decides whether a client drops out of this call, under the virtual clock."""
        return np.random.SeedSequence(self.seed, spawn_key=(_DROPOUT, *self[1:], index))

    def compression_entropy(self, index: int) -> np.random.SeedSequence:
        """The seed of the generator with which a client packs its update in this call."""
        return np.random.SeedSequence(self.seed, spawn_key=(_COMPRESSION, *self[1:], index))

    def __str__(self) -> str:
        return f"round {self.round}" if self.round else "the exchange"
