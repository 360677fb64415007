"""Loading a snapshot into a script's objects, and finding where its loop goes on."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import torch

from covey.core.errors import UsageError, sample
from covey.core.terminal import say
from covey.elastic.tether import Invocation
from covey.elastic.training import generators, hyperparameters, ranks
from covey.elastic.training.order import Position
from covey.elastic.training.snapshot import Snapshot
from covey.elastic.training.world import World

# What a snapshot holds beside the script's objects. No keyword can clash with these.
PLACE, GENERATORS, RANKS = "covey:place", "covey:generators", "covey:ranks"


class Place(TypedDict):
    """Where in the script a snapshot was taken. Format 1 lacks what is not required."""

    loop: int  # which call of `batches`
    shape: list[Any]  # of that loop's order: the length, and the key of the shuffle
    step: int
    position: list[int]
    is_over: NotRequired[bool]  # the script has left the loop for good, before its end
    job: NotRequired[str]
    hyperparameters: NotRequired[dict[str, Any]]


class Restorer:
    """Restores one rank from a snapshot. It is made while the objects are still as the script has made them."""

    def __init__(self, snapshot: Snapshot, objects: Mapping[str, Any], world: World, invocation: Invocation) -> None:
        if (saved := set(snapshot.names()) - {PLACE, GENERATORS, RANKS}) != objects.keys():
            raise UsageError(
                f"the checkpoint holds {sample(sorted(saved)) or 'no objects'}, and State was given "
                f"{sample(sorted(objects)) or 'none'}; to start afresh, choose another --out"
            )
        self._snapshot, self._objects, self._world = snapshot, objects, world
        self._by_rank = snapshot.nested(RANKS)
        self.place: Place = snapshot.read(PLACE)
        is_resumed = self.place.get("job") != invocation.job
        self._is_forced = is_resumed and invocation.force
        self._check_lost_ranks(may_refuse=is_resumed and not invocation.force)
        before = self.place.get("hyperparameters", {}) if self._is_forced else {}
        self._changed = hyperparameters.changed_entries(objects, before, lambda name: snapshot.read(name, "cpu"))

    def load(self) -> None:
        """Load every object, with this rank's own values where the ranks' differed."""
        for name, one in self._objects.items():
            # A module copies into its own tensors, so a second set on its device would only take room.
            device = "cpu" if isinstance(one, torch.nn.Module) else None
            state = self._snapshot.read(name, device)
            if self._by_rank and name in self._by_rank[0].names():
                state = ranks.with_part(state, ranks.read_part(self._by_rank, self._world.rank, name, one, device))
            if name in self._changed:
                state = ranks.with_part(state, {"entries": self._changed[name]})
            one.load_state_dict(state)

    def enter_loop(self, shape: list[Any], own_generators: Mapping[str, Any]) -> Position | None:
        """Begin the loop that the snapshot was taken in. Return where it goes on, or None if it is over."""
        position = Position(*self.place["position"])
        if position.offset and self.place["shape"] != shape:
            length = self.place["shape"][0]
            then = f"{length:,} samples, not {shape[0]:,}" if length != shape[0] else "another seed or shuffle"
            raise UsageError(
                f"the checkpoint is from the middle of an epoch with {then}; put that back, or start afresh"
            )
        if self.place["loop"]:  # the script's code between the loops has run again, and may have stepped a scheduler
            self.load()
        # Not before now, since the script's set-up has to draw what it drew the first time.
        if self._world.rank < len(captured := self._snapshot.read(GENERATORS)):
            generators.restore(captured[self._world.rank], own_generators)
        if not self.place.get("is_over") or self._is_forced:
            return position
        if not self._world.rank:
            say(f"covey: the script had left its loop at step {self.place['step']:,}; --force goes on with that loop")
        return None

    def _check_lost_ranks(self, *, may_refuse: bool) -> None:
        """A job that has lost a node has to go on. Someone who resumes with fewer workers can still choose."""
        if self._world.size >= len(self._by_rank):
            return
        if names := [name for name in self._by_rank[0].names() if not ranks.is_replica(self._objects[name])]:
            loss = (
                f"each rank has values of its own in {sample(names)}, and going from {len(self._by_rank)} workers to "
                f"{self._world.size} drops those of the ranks that are gone"
            )
            if may_refuse:
                raise UsageError(f"{loss}; resume with as many workers as before, or add --force")
            if not self._world.rank:
                say(f"covey: {loss}")
