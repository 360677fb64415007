"""`state.loader` over a DataLoader whose data set is a stream."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from covey.core.console.terminal import say
from covey.elastic.training import generators
from covey.elastic.training.data.stream_reader import StreamChunk, StreamReading
from covey.elastic.training.data.streams import StreamSource, StreamTurn
from covey.elastic.training.world import Collectives

LOADING_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "worker_init_fn"),
)


class LoaderStreamSource(StreamSource):
    """A script's own DataLoader over a stream. Each rank gets all that its loader gives, as in a plain loop."""

    kind = "loader"

    def __init__(self, loader: Any, epochs: int, world: Collectives, *, is_saved: bool) -> None:
        loading = {name: getattr(loader, name) for name in LOADING_OPTIONS}
        super().__init__(loader.dataset, epochs, world, loading, is_saved=is_saved)
        self._loader = loader
        self.terms = {"epochs": epochs}

    def _seeds(self, epoch: int) -> list[int]:
        return generators.draw_seeds()

    def _layout(self) -> list[Any]:
        return [self._loader.batch_size, self._readers, self._world.size]

    def _reading(self, seeds: Sequence[int]) -> StreamReading:
        loader = self._loader
        prepare = loader.collate_fn if loader.batch_size else partial(_converted, loader.collate_fn)
        size = loader.batch_size or 1
        return StreamReading(self._stream, size, prepare, seeds, drop_last=loader.drop_last, loading=self._loading)

    def _has_step(self, has_data: Sequence[int]) -> bool:
        return all(has_data)

    def _item(
        self,
        chunk: StreamChunk | None,
        round: StreamTurn,
        cursor: dict[str, Any],
        step: int,
        epoch: int,
        ends_epoch: bool,
    ) -> tuple[Any, int, int]:
        assert chunk
        if ends_epoch and any(round.goes_on) and not self._world.rank:
            say(
                f"covey: epoch {epoch} ends with the stream of rank {round.goes_on.index(False)}, and the rest of the "
                "other ranks' streams is left out; state.batches trains on all of it"
            )
        return chunk.data, chunk.size, sum(round.sizes)


def _converted(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])
