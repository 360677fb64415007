"""Loading a snapshot into a script's objects, and finding where its loop goes on."""

import copy
from functools import cached_property
from typing import Any, NotRequired, TypedDict

import torch

from covey.core.console.terminal import say
from covey.core.errors import UsageError, sample
from covey.elastic.launcher_connection import LauncherConnection
from covey.elastic.training import generators
from covey.elastic.training.data.order import DataPosition
from covey.elastic.training.data.source import Bookmark
from covey.elastic.training.resharding.placing import StatePlacer
from covey.elastic.training.resharding.reader import ShardReader
from covey.elastic.training.resharding.row_reader import RowReader
from covey.elastic.training.saving import gradients, hyperparameters, ranks
from covey.elastic.training.saving.capture import CURSOR, LOOP_END, StateContents
from covey.elastic.training.saving.resizing import MISSING, agreed, are_weights_apart
from covey.elastic.training.sharding import optimizers
from covey.elastic.training.snapshot import Snapshot, SnapshotPlan
from covey.elastic.training.values import PlainValue
from covey.elastic.training.world import Collectives

# What a snapshot holds beside the script's objects. No keyword can clash with these.
PLACE, GENERATORS, RANKS = "covey:place", "covey:generators", "covey:ranks"


class LoopPosition(TypedDict):
    """Where in the script a snapshot was taken. Format 1 lacks what is not required."""

    loop: int  # which of the job's loops, or -1 before the first
    shape: list[Any]  # of that loop's order: the length, and the key of the shuffle
    step: int
    position: list[int]
    is_over: NotRequired[bool]  # the script has left the loop for good, before its end
    job: NotRequired[str]
    hyperparameters: NotRequired[dict[str, Any]]
    parameters: NotRequired[dict[str, str]]  # each optimiser's, by name and in its order
    kind: NotRequired[str]  # the method of State that began the loop
    first_step: NotRequired[int]  # how many steps the job had completed by then
    is_finished: NotRequired[bool]  # the loop has had its last step
    calls: NotRequired[list[tuple[int, int]]]  # the lines and the counters of the call that began each loop
    source: NotRequired[int]  # a checksum of the script
    saves: NotRequired[dict[str, Any] | None]  # the `first` and the `last` call of `save` since, and their `count`


class Restorer:
    """Restores one rank from a snapshot. It is made while the objects are still as the script has made them."""

    def __init__(
        self, snapshot: Snapshot, contents: StateContents, world: Collectives, launcher: LauncherConnection
    ) -> None:
        objects, invocation = contents.objects, launcher.invocation
        saved = set(snapshot.names()) - {PLACE, GENERATORS, RANKS, CURSOR, LOOP_END}
        if saved != objects.keys():
            raise UsageError(
                f"the checkpoint holds {sample(sorted(saved)) or 'no objects'}, and State was given "
                f"{sample(sorted(objects)) or 'none'}; to start afresh, choose another --out"
            )
        self._snapshot, self._contents, self._objects, self._world = snapshot, contents, objects, world
        self._by_rank = snapshot.nested(RANKS)
        self._differing = set(self._by_rank[0].names() if self._by_rank else ())
        self._saved_size = len(snapshot.read(GENERATORS))
        self._has_generators = False
        self.place: LoopPosition = snapshot.read(PLACE)
        is_resumed = self.place.get("job") != invocation.job
        self.is_forced = is_resumed and invocation.force
        self._parameters = optimizers.parameter_names(objects)
        self._placer: StatePlacer | None = None
        if snapshot.parts or contents.is_sharded:
            in_file = {number: (snapshot.fd, start) for number, (start, _) in enumerate(snapshot.parts)}
            held = in_file if launcher.parts is None else launcher.parts
            reader = ShardReader(snapshot, held, world, takes_any_copy=self.is_forced)
            self._placer = StatePlacer(reader, RowReader(reader, world, contents.rows), objects)
        self._check_lost_ranks(may_refuse=is_resumed and not invocation.force)
        self._resized = {name: self._after_resize(name) for name in objects if self._changes_hands(name)}
        before = self.place.get("hyperparameters", {}) if self.is_forced else {}
        self._changed = hyperparameters.changed_entries(objects, before, self._read_settings)
        self._changed_in_tables = hyperparameters.changed_in_tables(objects, before)

    def load(self) -> None:
        """Load every object, with this rank's own values where the ranks' differed."""
        for name in self._objects:
            self._load(name)
        self.load_gradients()

    @property
    def has_gradients(self) -> bool:
        """Whether any gradients were pending."""
        return bool(self._gradients)

    def load_gradients(self) -> None:
        """Load the gradients that were pending, if any were."""
        gradients.load(self._objects, self._gradients)

    def variables(self, key: str) -> dict[str, Any]:
        """Return what the script's loops carried "in_loop" or "at_save".

        After a resize, a rank gets what all had in common, and its own numbers. An array that differed among the ranks
        is a share of the data, or has the shape of one, and the script has just made the new share.
        """
        own = _entries_under(key, self._cursor)
        if self._world.size == self._saved_size:
            return own
        by_rank = [_entries_under(key, one) for one in self._cursors()]
        found = {}
        for name, value in own.items():
            plans = [SnapshotPlan({"": one.get(name)}) for one in by_rank]
            has_arrays = any(tensor.numel() > 1 for plan in plans for tensor in plan.tensors.values())
            if len({plan.checksum() for plan in plans}) == 1 or not (self.is_new_rank or has_arrays):
                found[name] = value
        return found

    def load_plain_values(self) -> None:
        """Load the plain values alone."""
        for name, one in self._objects.items():
            if isinstance(one, PlainValue):
                self._load(name)

    def load_loop_end(self) -> None:
        """Undo what the script had changed between its last loop and its save, but for the tensors of its objects."""
        at_end = self.loop_end()
        if not at_end:
            return
        for name, part in at_end["parts"].items():
            one = self._objects[name]
            if part.get("entries", True):
                optimizers.load_into(one, ranks.with_part(optimizers.state_of(one), part))
        if "generators" in at_end:
            generators.restore(at_end["generators"], self._contents.generators)

    def loop_end(self) -> dict[str, Any] | None:
        """Return the small entries as they were at the end of the last loop, if the snapshot was taken after that."""
        if LOOP_END not in self._differing or self._world.size == self._saved_size:
            return self._read_own(LOOP_END)  # type: ignore[no-any-return]
        common = agreed([self._read(LOOP_END, rank) for rank in range(self._saved_size)], MISSING)
        common["parts"] = {name: part for name, part in common["parts"].items() if part and name not in self._differing}
        return dict(common)

    def bookmark(self) -> Bookmark:
        """Return where the snapshot's loop goes on. A new rank gets rank 0's cursor, to see that it does not hold."""
        return Bookmark(DataPosition(*self.place["position"]), (self._read_own(CURSOR) or {}).get("cursor"))

    def numbers(self) -> dict[int, dict[str, Any]]:
        """Return the numbers that finished loops have left in the script's variables: rank 0's, for a new rank."""
        return dict(self._cursor.get("numbers", {}))

    @property
    def is_new_rank(self) -> bool:
        """Whether the snapshot was saved by too few ranks to have this one."""
        return self._world.rank >= self._saved_size

    def enter_loop(self, kind: str, shape: list[Any]) -> tuple[Bookmark, bool]:
        """Begin the loop that the snapshot was taken in. Return where it has got to, and whether it goes on."""
        bookmark = self.bookmark()
        self._check_loop(kind, shape, is_in_epoch=bookmark.position.offset > 0)
        if self.place["loop"]:  # the script's code between the loops has run again, and may have stepped a scheduler
            self.load()
        else:
            self.load_plain_values()
            self.load_gradients()
        # Not before now, since the script's set-up has to draw what it drew the first time.
        self.restore_generators()
        goes_on = not self.place.get("is_over") or self.is_forced
        if not (goes_on or self._world.rank or self.place.get("saves")):
            say(f"covey: the script had left its loop at step {self.place['step']:,}; --force goes on with that loop")
        return bookmark, goes_on

    def restore_generators(self, *, once: bool = False) -> None:
        """Restore this rank's generators, if it has any in the snapshot. With `once`, not if that has been done."""
        if self._world.rank < self._saved_size and not (once and self._has_generators):
            generators.restore(self._snapshot.read(GENERATORS)[self._world.rank], self._contents.generators)
        self._has_generators = True

    @cached_property
    def _cursor(self) -> dict[str, Any]:
        return self._read_own(CURSOR) or {}

    def _cursors(self) -> list[dict[str, Any]]:
        ranks_apart = range(self._saved_size if CURSOR in self._differing else 0)
        return [self._read(CURSOR, rank) for rank in ranks_apart] or [self._cursor]

    @cached_property
    def _gradients(self) -> dict[str, Any]:
        if self._world.size == self._saved_size:
            return dict(self._cursor.get("gradients", {}))
        return gradients.mean([one.get("gradients", {}) for one in self._cursors()])

    def _load(self, name: str) -> None:
        one = self._objects[name]
        if name in self._resized:
            state = copy.deepcopy(self._resized[name])
        else:
            # A module copies into its own tensors, so a second set on its device would only take room.
            device = "cpu" if isinstance(one, torch.nn.Module) else None
            state = self._read_own(name, device, defers=bool(self._placer))
        if name in self._changed:
            state = ranks.with_part(state, {"entries": self._changed[name]})
        hyperparameters.put_into(name, state, self._changed_in_tables)
        names_then = self.place.get("parameters", {}).get(name)
        if names_then and name in self._parameters:
            state = optimizers.renumbered(one, state, names_then, self._parameters[name])
        optimizers.load_into(one, self._placer.placed(name, state) if self._placer else state)

    def _read_own(self, name: str, device: str | None = None, *, defers: bool = False) -> Any:
        if name not in self._snapshot.names():
            return None
        return self._read(name, self._world.rank if self._world.rank < self._saved_size else 0, device, defers=defers)

    def _read(self, name: str, rank: int, device: str | None = None, *, defers: bool = False) -> Any:
        state = self._snapshot.read(name, device, defers=defers)
        if name not in self._differing:
            return state
        return ranks.with_part(state, self._by_rank[rank].read(name, device, defers=defers))

    def _read_settings(self, name: str) -> Any:
        """Read a scheduler's state dict, or an optimiser's without its tensors, which may be too many for one rank."""
        is_optimizer = isinstance(self._objects[name], torch.optim.Optimizer)
        return self._snapshot.read(name, "cpu", defers=is_optimizer and bool(self._placer))

    def _changes_hands(self, name: str) -> bool:
        """Whether this rank's value is not simply the one that it had."""
        if name in self._contents.on_resize:
            return self._world.size != self._saved_size
        return name in self._differing and self._world.rank >= self._saved_size

    def _after_resize(self, name: str) -> Any:
        one, rule = self._objects[name], self._contents.on_resize.get(name)
        if rule:
            values = [self._read(name, rank, "cpu") for rank in range(self._saved_size)]
            return rule(values, self._world.rank, self._world.size)
        parts = [snapshot.read(name, "cpu") for snapshot in self._by_rank]
        if are_weights_apart(one, parts[0]):
            raise _weights_apart(name, "new ranks have none to start from")
        (form,) = parts[0]
        part = {form: agreed([part[form] for part in parts], copy.deepcopy(self._fresh(one, parts[0])))}
        state = self._snapshot.read(name, "cpu", defers=bool(self._placer))
        if form == "entries":  # what has no fresh value must not stay as rank 0's
            for key in parts[0][form].keys() - part[form].keys():
                del state[key]
        return ranks.with_part(state, part)

    def _fresh(self, one: Any, part: dict[str, Any]) -> Any:
        """An object's state dict as the script has made it, or only the entries that differed among the ranks."""
        state = optimizers.state_of(one)
        return {key: state[key] for key in part["entries"] if key in state} if "entries" in part else state

    def _check_loop(self, kind: str, shape: list[Any], *, is_in_epoch: bool) -> None:
        saved_kind, (length, _) = self.place.get("kind", "batches"), self.place["shape"]
        if saved_kind != kind:
            raise UsageError(f"the checkpoint is from a loop of state.{saved_kind}, not state.{kind}; start afresh")
        if is_in_epoch and self.place["shape"] != shape:
            then = f"{length:,} samples, not {shape[0]:,}" if length != shape[0] else "another seed or shuffle"
            raise UsageError(
                f"the checkpoint is from the middle of an epoch with {then}; put that back, or start afresh"
            )

    def _check_lost_ranks(self, *, may_refuse: bool) -> None:
        """A job that has lost a node has to go on. Someone who resumes with fewer workers can still choose."""
        if self._world.size >= len(self._by_rank):
            return
        differing = sorted(self._differing & self._objects.keys() - self._contents.on_resize.keys())
        for name in differing:
            if not self.is_forced and are_weights_apart(self._objects[name], self._by_rank[0].read(name, "cpu")):
                raise _weights_apart(name, "those of the ranks that are gone would be lost")
        names = [name for name in differing if not ranks.is_replica(self._objects[name])]
        if names:
            loss = (
                f"each rank has values of its own in {sample(names)}, and going from {len(self._by_rank)} workers to "
                f"{self._world.size} drops those of the ranks that are gone"
            )
            if may_refuse:
                raise UsageError(
                    f"{loss}; resume with as many workers as before, say in State(on_resize=...) what each rank gets, "
                    "or add --force to keep those of the ranks that are left"
                )
            if not self._world.rank:
                say(f"covey: {loss}")


def _entries_under(key: str, cursor: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(f"{key}:"): value for name, value in cursor.items() if name.startswith(f"{key}:")}


def _weights_apart(name: str, consequence: str) -> UsageError:
    return UsageError(
        f"the weights in {name} differ among the ranks, so {consequence}; say what each rank gets, "
        f'as with State(..., on_resize={{"{name}": lambda states, rank, size: states[0]}})'
    )
