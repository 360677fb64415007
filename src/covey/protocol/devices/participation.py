"""The limits on how often a client takes part. A device, the coordinator and a simulation all ask this."""

from enum import StrEnum
from typing import NamedTuple


class Policy(StrEnum):
    """What can make a client not eligible."""

    MIN_EXAMPLES = "min_examples"
    MIN_SEPARATION = "min_separation"
    MAX_PARTICIPATIONS = "max_participations"
    TASK = "task"
    SIGNER = "signer"  # its owner does not trust the app's
    RUNTIME = "runtime"  # its owner takes only promoted ones


TOO_FEW_EXAMPLES = "has fewer examples than min_examples"


class ParticipationHistory(NamedTuple):
    """One client's part in one job. A turn is a round, counted over all the job's loops."""

    participations: int = 0
    last_turn: int | None = None

    def bar(self, turn: int, min_separation: int, max_participations: int | None) -> Policy | None:
        """The limit that keeps the client out of this turn, if any does."""
        if max_participations and self.participations >= max_participations:
            return Policy.MAX_PARTICIPATIONS
        if min_separation > 1 and self.last_turn is not None and turn - self.last_turn < min_separation:
            return Policy.MIN_SEPARATION
        return None

    def after(self, turn: int) -> "ParticipationHistory":
        """The history once the client has taken part in this turn."""
        return ParticipationHistory(self.participations + 1, max(turn, self.last_turn or 0))
