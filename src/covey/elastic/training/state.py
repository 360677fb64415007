"""All that a script needs in order to go on where it was: its objects, and its place in the data."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from covey.core import units
from covey.core.errors import UsageError
from covey.core.terminal import StepLines, say
from covey.elastic import tether
from covey.elastic.tether import Board, Dial, Success
from covey.elastic.training import ddp, generators, hyperparameters
from covey.elastic.training.batches import Batch, batch_of, fetched, splitter_for
from covey.elastic.training.capture import Capture
from covey.elastic.training.checks import as_count, length_of
from covey.elastic.training.coverage import Coverage
from covey.elastic.training.leaving import BatchIterator, Departure, exception_in_flight
from covey.elastic.training.order import Order, Position, Share
from covey.elastic.training.restoring import Place, Restorer
from covey.elastic.training.saver import Every, Saver
from covey.elastic.training.snapshot import Draft, Snapshot
from covey.elastic.training.splitting import Splitter
from covey.elastic.training.stopping import Stopping
from covey.elastic.training.world import World


class _InHand(NamedTuple):
    """The batch that the script is working on."""

    share: Share
    stopping: Stopping
    is_first: bool  # of its loop, since the workers started
    thread: int


class State:
    """Keeps objects that have `state_dict()` and `load_state_dict()`, and random generators. Restores them if saved.

    Every rank makes one, with the same objects. `save_every` is a number of steps, or a duration such as "5m".
    """

    _is_made = False

    def __init__(self, *, save_every: int | str | timedelta | None = None, **objects: Any) -> None:
        every, ties = _every(save_every), tether.current
        self._generators = {name: one for name, one in objects.items() if generators.is_generator(one)}
        self._objects = {name: _savable(name, one) for name, one in objects.items() if name not in self._generators}
        self._world, self._step, self._position = World(), 0, Position()
        self._loop, self._shape = -1, [0, ""]  # of the latest call of `batches`
        self._dials = (ties.board if ties else Board()).dials
        self._counted_to: float | None = None
        self._in_hand: _InHand | None = None
        self._departure: Departure | None = None
        self._ties = ties
        self._saver: Saver | None = None
        self._coverage: Coverage | None = None
        self._restorer: Restorer | None = None  # until the loop that its snapshot was taken in has begun
        if not ties:
            if not self._world.rank:
                say("covey: nothing is saved, since this script was not started by `covey launch`")
            return
        if State._is_made:
            raise UsageError("a script has one elastic.State; give it all the objects")
        Draft(self._capture().states)  # what cannot be saved is refused now, and not an hour on
        self._coverage = Coverage(self._objects)
        self._hyperparameters = hyperparameters.of(self._objects)
        State._is_made = True
        for wrapper in ddp.wrappers(objects.values()) if self._world.size > 2 else ():
            ddp.fix_buckets(wrapper)
        self._saver = Saver(ties, self._world, every, self._capture, self._place)
        if ties.snapshot is not None:
            self._restorer = Restorer(Snapshot(ties.snapshot), self._objects, self._world, ties.invocation)
            self._restorer.load()
            self._step = self._restorer.place["step"]
        self._coverage.watch()
        ties.note_stateful(on_success=self._finish)

    @property
    def step(self) -> int:
        """How many steps the job has completed."""
        return self._departure.step if self._departure else self._step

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
        """The steps that are left of `epochs` passes over a dataset, or over just a length.

        `batch_size` is the global batch. A step is complete when the next one is asked for, or when the script
        leaves the loop by `break`, `return` or `sys.exit(0)`.
        """
        dataset, length = length_of(dataset, "batches")
        key = f"{as_count(seed, 'seed', 0)} {self._loop + 1}"
        size, epochs = as_count(batch_size, "batch_size"), as_count(epochs, "epochs", 0)
        if length < (size if drop_last else 1):
            raise UsageError(f"the dataset has {length} samples, which make no batch" + " with drop_last" * drop_last)
        order = Order(length, size, epochs, key if shuffle else None, bool(drop_last))
        loading = {"num_workers": as_count(num_workers, "num_workers", 0), "prefetch_factor": prefetch_factor}
        self._leave(self._loop, is_now=False)
        self._step, departure, self._departure = self.step, self._departure, None
        left_at = departure and self._saver and self._place(departure)
        self._loop, self._shape, self._position = self._loop + 1, [length, order.key or ""], Position()
        if self._coverage:
            self._coverage.note_loop()
        if departure and left_at:
            self._save_between_loops(departure, left_at)
        if self._restorer and not self._catch_up(self._restorer):
            return iter(())
        shares = partial(order.shares, self._position, self._world.rank, self._world.size)
        fetch = partial(fetched, dataset, shares, key, collate_fn, pin_memory=pin_memory, **loading)
        lines = StepLines(self._step + order.steps_from(self._position))
        steps = self._steps(fetch, self._loop, lines, splitter_for(dataset, collate_fn, self._generators))
        return BatchIterator(steps, partial(self._leave, self._loop))

    def _steps(
        self, fetch: Callable[[], Iterator[tuple[Share, Any]]], loop: int, lines: StepLines, splitter: Splitter
    ) -> Generator[Batch, None, None]:
        dials, first = self._dials, self._step
        self._counted_to = self._counted_to or time.monotonic()
        with ExitStack() as stack:
            stopping = stack.enter_context(Stopping())
            stack.enter_context(ddp.timing_waits(self._objects.values() if self._world.size > 1 else (), self._waited))
            stack.callback(dials.__setitem__, Dial.WATCHED, 0)
            dials[Dial.WATCHED], dials[Dial.STEP] = 1, self._step
            for share, data in fetch():
                self._hold(_InHand(share, stopping, self._step == first, threading.get_ident()))
                try:
                    yield batch_of(share, data, self._step, self._world.size, splitter)
                except GeneratorExit:
                    self._leave(loop)
                    raise
                if loop != self._loop:
                    raise UsageError("state.batches was called inside its own loop; evaluate with a plain DataLoader")
                self._hold(None)
                self._step, self._position, self._departure = self._step + 1, share.end, None
                dials[Dial.WORKED] += time.monotonic() - self._counted_to
                dials[Dial.SAMPLES] += len(share.indices)
                dials[Dial.WATCHED], dials[Dial.STEP] = 1, self._step
                dials[Dial.BEATS] += 1
                if self._saver:
                    self._saver.after_step(self._step, stopping)
                    if not self._world.rank:
                        lines.commit(self._step)
                self._counted_to = time.monotonic()
            if self._saver and self._step > first:
                self._saver.end_loop(stopping)
                self._counted_to = time.monotonic()

    def _hold(self, in_hand: _InHand | None) -> None:
        self._in_hand = in_hand
        if self._coverage:
            self._coverage.note_step(self._step if in_hand else None)

    def _leave(self, loop: int, *, is_now: bool = True) -> None:
        """The script is leaving a loop in one of its steps or, unless `is_now`, has left it unnoticed."""
        if loop != self._loop or not (in_hand := self._in_hand):
            return
        self._hold(None)
        is_done = not self._coverage or self._coverage.has_trained_in(self._step, is_first=in_hand.is_first)
        position = in_hand.share.end if is_done else in_hand.share.start
        raised_at = exception_in_flight() if is_now and self._saver else set()
        self._departure = Departure(self._step + is_done, position, in_hand.stopping, raised_at)
        self._dials[Dial.WATCHED] = 0
        if self._saver and is_now and not raised_at:
            self._dials[Dial.STEP] = self._departure.step
            with suppress(UsageError):  # the save will say so
                self._departure.capture = self._capture().set_aside()

    def _save_between_loops(self, departure: Departure, left_at: Place) -> None:
        """A restart loads this at the start of the new loop, and so undoes what the code before that does again."""
        assert self._saver
        stopping = departure.stopping
        has_failed, must_stop, was_warned, last, minus_first = self._world.greatest(
            [departure.is_failure(), stopping.asked, stopping.was_warned, departure.step, -departure.step]
        )
        if not has_failed and last == -minus_first:
            if must_stop and was_warned:  # the script has broken off because of the signal, and is not done
                self._saver.save(departure.capture, left_at, is_last=True)
            else:
                self._saver.save(is_last=True)
        if must_stop:
            stopping.leave()

    def _finish(self, success: Success) -> None:
        """The script is about to exit with 0. Save the loop that it has left, if every other rank does the same."""
        assert self._ties and self._saver and self._coverage  # noqa: PT018
        self._coverage.check_at_exit()
        exit, left_abruptly = success.exit, self._in_hand if success.is_abrupt else None
        if left_abruptly and left_abruptly.thread != threading.get_ident():  # the step goes on meanwhile
            return
        self._leave(self._loop, is_now=False)
        if not (departure := self._departure) or departure.is_failure(exit):
            return
        if departure.capture and departure.capture.has_changed():
            say("covey: the last steps are not saved: the state has changed since, and a copy did not fit in memory")
        elif self._ties.may_save_at_exit([self._loop, departure.step]):
            world, place = self._world.over_store(), self._place(departure)
            (is_pause,) = world.greatest(
                [bool(left_abruptly) or departure.is_by(exit) or departure.stopping.was_warned]
            )
            place["is_over"] = not is_pause
            self._saver.save(departure.capture, place, is_last=True, world=world)
            world.close()
            self._dials[Dial.STEP] = departure.step

    def _waited(self, seconds: float) -> None:
        self._dials[Dial.WAITED] += seconds

    def _capture(self) -> Capture:
        states = {name: one.state_dict() for name, one in self._objects.items()}
        return Capture(states, generators.capture(self._generators))

    def _place(self, departure: Departure | None = None) -> Place:
        assert self._ties
        return Place(
            loop=self._loop,
            shape=self._shape,
            step=departure.step if departure else self._step,
            position=list(departure.position if departure else self._position),
            is_over=False,
            job=self._ties.invocation.job,
            hyperparameters=self._hyperparameters,
        )

    def _catch_up(self, restorer: Restorer) -> bool:
        """Return whether this loop has steps left. Those before the one that the snapshot was taken in have none."""
        if self._loop < restorer.place["loop"]:
            return False
        self._restorer = None
        position = restorer.enter_loop(self._shape, self._generators)
        self._position = position or Position()
        return position is not None


def _savable(name: str, thing: Any) -> Any:
    if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
        raise UsageError(
            f"State keeps random generators, and objects with state_dict() and load_state_dict(); {name} is "
            f"{'None' if thing is None else f'a {type(thing).__name__}'}"
        )
    return ddp.unwrapped(thing)


def _every(given: Any) -> Every:
    if given is None:
        return Every()
    if not isinstance(given, str | timedelta):
        return Every(steps=as_count(given, "save_every"))
    if str(given).strip().isdecimal():
        raise UsageError(f'save_every takes steps as a number, or a duration with its unit, such as "{given}s"')
    return Every(seconds=max(units.seconds(given), 1e-9))
