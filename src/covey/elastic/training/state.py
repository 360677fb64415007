"""All that a script needs in order to go on where it was: its objects, and its place in the data."""

from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from covey.core.console.terminal import say
from covey.core.errors import UsageError, sample
from covey.core.text import units
from covey.elastic import launcher_connection
from covey.elastic.training import accelerated, ddp, generators
from covey.elastic.training.checks import as_count, length_of
from covey.elastic.training.data.batches import Batch, BatchSource
from covey.elastic.training.data.order import SampleOrder
from covey.elastic.training.data.prepared import source_of
from covey.elastic.training.data.source import CountSource, LoopSource
from covey.elastic.training.data.stream_batches import BatchStreamSource
from covey.elastic.training.data.streams import is_stream
from covey.elastic.training.loop import call_sites
from covey.elastic.training.loop.runner import LoopRunner
from covey.elastic.training.loop.unsaved import UnsavedLoops
from covey.elastic.training.metric_values import as_metrics
from covey.elastic.training.resharding import refusals
from covey.elastic.training.saving.capture import StateContents
from covey.elastic.training.saving.relay import relay_snapshot
from covey.elastic.training.saving.resizing import ResizeRule
from covey.elastic.training.saving.saver import SaveInterval
from covey.elastic.training.snapshot import SnapshotPlan
from covey.elastic.training.values import PlainValue
from covey.elastic.training.world import Collectives


class State:
    """Keeps what a script needs in order to go on after a failure, and restores it if the job has been saved.

    It takes objects that have `state_dict()` and `load_state_dict()`, random generators, and plain values. Each is an
    attribute. Every rank makes one State, with the same names.

    `save_every` is a number of steps, or a duration such as "5m". `on_resize` says what becomes of a value that differs
    among ranks when their number changes: by name, a function of the old ranks' values, the new rank and the new size.
    """

    _is_made = False

    def __init__(
        self,
        *,
        save_every: int | str | timedelta | None = None,
        on_resize: Mapping[str, ResizeRule] | None = None,
        **objects: Any,
    ) -> None:
        every, launcher = save_interval(save_every), launcher_connection.current
        own = {name: one for name, one in objects.items() if generators.is_generator(one)}
        kept = {
            name: _savable(name, one) for name, one in accelerated.without_wrappers(objects).items() if name not in own
        }
        self._given = objects
        self._contents = StateContents(kept, own, _rules(on_resize, kept))
        self._world = Collectives()
        self._loops: LoopRunner | UnsavedLoops
        if not launcher:
            self._loops = UnsavedLoops(self._world, self._contents)
            if not self._world.rank:
                say("covey: nothing is saved, since this script was not started by `covey launch`")
            return
        if launcher.no_room_to_save:
            raise UsageError(launcher.no_room_to_save)
        if State._is_made:
            raise UsageError("a script has one elastic.State; give it all the objects")
        _check_not_rebound([name for name, one in kept.items() if isinstance(one, PlainValue)])
        refusals.check_objects(kept, self._world.size)
        plan = SnapshotPlan(self._contents.capture().states)  # what cannot be saved is refused now, and not an hour on
        if self._contents.is_sharded:
            refusals.check_nodes(launcher)
        relay_snapshot(launcher, self._world)
        loops = LoopRunner(self._contents, self._world, launcher, every)
        self._world.check_same("elastic.State", {"the names": sorted(objects), "save_every": every})
        refusals.check_agreement(plan.shards, self._world, compares_replicas=launcher.snapshot is None)
        State._is_made = True
        for wrapper in ddp.wrappers(objects.values()) if self._world.size > 2 else ():
            ddp.fix_buckets(wrapper)
        self._loops = loops
        loops.start()

    @property
    def step(self) -> int:
        """How many steps the job has completed."""
        self._loops.note_read()
        return self._loops.step

    def steps(self, count: int) -> Iterator[int]:
        """The numbers below `count` that are left, for a loop that has no data set."""
        count = as_count(count, "count", 0)
        return self._loops.begin(lambda _: CountSource(count))

    def loader(self, loader: Any, epochs: int = 1) -> Iterator[Any]:
        """The batches that are left of `epochs` passes over the script's own DataLoader."""
        epochs, is_saved = as_count(epochs, "epochs", 0), isinstance(self._loops, LoopRunner)
        return self._loops.begin(lambda _: source_of(loader, epochs, self._world, is_saved=is_saved))

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        epochs: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        prefetch_factor: int | None = None,
        pin_memory: bool = False,
    ) -> Iterator[Batch]:
        """The steps that are left of `epochs` passes over a dataset, over just a length, or over a stream.

        `batch_size` is the global batch. A step is complete when the next one is asked for, or when the script
        leaves the loop by `break`, `return` or `sys.exit(0)`.
        """
        size, epochs = as_count(batch_size, "batch_size"), as_count(epochs, "epochs", 0)
        seed, drop_last, is_saved = as_count(seed, "seed", 0), bool(drop_last), isinstance(self._loops, LoopRunner)
        workers = as_count(num_workers, "num_workers", 0)
        loading = {"num_workers": workers, "prefetch_factor": prefetch_factor, "pin_memory": pin_memory}

        def make_source(loop: int) -> LoopSource:
            key, world = f"{seed} {loop}", self._world
            if is_stream(dataset):
                return BatchStreamSource(
                    dataset, size, epochs, key, collate_fn, world, loading, drop_last=drop_last, is_saved=is_saved
                )
            indexed, length = length_of(dataset, "batches")
            order = SampleOrder(length, size, epochs, key if shuffle else None, drop_last)
            return BatchSource(indexed, order, key, collate_fn, world, loading, self._contents.generators)

        return self._loops.begin(make_source)

    def save(self) -> None:
        """Save now, in a loop or outside one. Every rank has to call this."""
        self._loops.save()

    def log(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record metrics for the step in hand, as `log(loss=loss)` or `log({"train/loss": loss})`.

        They go to `metrics.jsonl`, and from there to the dashboard, TensorBoard and MLflow. Any rank may call this,
        and none waits for another. Where several log the same name in a step, the lowest rank's value counts.
        """
        if not isinstance(metrics, Mapping | None):
            raise UsageError("state.log takes metrics by name, as in state.log(loss=loss)")
        given = as_metrics({**metrics, **named} if metrics else named)
        if given:
            self._loops.log(given)

    def __getattr__(self, name: str) -> Any:
        """Return what the State was given under this name, or a plain value as it is now."""
        if name.startswith("_") or name not in self._given:
            raise AttributeError(f"the State has no {name!r}")
        kept = self._contents.objects.get(name)
        if not isinstance(kept, PlainValue):
            return self._given[name]
        self._loops.note_read()
        return kept.value

    def __setattr__(self, name: str, value: Any) -> None:
        """Set a plain value. Anything else is refused, since it would not be saved."""
        if name.startswith("_"):
            return super().__setattr__(name, value)
        kept = self._contents.objects.get(name)
        if not isinstance(kept, PlainValue):
            advice = "" if name in self._given or hasattr(State, name) else f"; make it with State(..., {name}=...)"
            raise UsageError(f"state.{name} cannot be set, since it is not one of the State's plain values{advice}")
        if value is not kept.value and not isinstance(value, int | float | str):
            SnapshotPlan({name: value})  # which refuses what cannot be saved
        kept.value = value
        return None


def _savable(name: str, thing: Any) -> Any:
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return ddp.unwrapped(thing)
    if hasattr(State, name) or name.startswith("_"):
        counts = ", which counts the completed steps" if name == "step" else ""
        raise UsageError(f"a plain value cannot be called {name}: State has its own{counts}")
    SnapshotPlan({name: thing})
    return PlainValue(thing)


def _check_not_rebound(plain: list[str]) -> None:
    """The State has the value, not the variable, and would go on saving the first one."""
    rebound = call_sites.rebound_arguments(plain) if plain else []
    if rebound:
        raise UsageError(
            f"the script gives {sample(rebound)} to the State and then sets the variable anew, which the State does "
            "not see; read and set it as an attribute of the State, as in `state.best = loss`"
        )


def _rules(given: Any, objects: Mapping[str, Any]) -> dict[str, ResizeRule]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(map(callable, given.values())):
        raise UsageError('on_resize takes functions by name, as {"total": lambda values, rank, size: ...}')
    unknown = sorted(given.keys() - objects.keys())
    if unknown:
        raise UsageError(f"on_resize names {sample(unknown)}, which is no object or plain value of this State")
    return dict(given)


def save_interval(given: Any) -> SaveInterval:
    """Check a script's `save_every`."""
    if given is None:
        return SaveInterval()
    if not isinstance(given, str | timedelta):
        return SaveInterval(steps=as_count(given, "save_every"))
    if str(given).strip().isdecimal():
        raise UsageError(f'save_every takes steps as a number, or a duration with its unit, such as "{given}s"')
    return SaveInterval(seconds=max(units.seconds(given), 1e-9))
