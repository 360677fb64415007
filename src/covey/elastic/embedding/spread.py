"""A table's rows on all ranks together: each call that the ranks have to make at once."""

import zlib
from collections.abc import Sequence

import numpy as np

from covey.core.errors import CoveyError, UsageError
from covey.elastic.embedding import misuse
from covey.elastic.embedding.exchange import ALONE, CallHeaders, TableCall, TableExchange, current_exchange, world_size
from covey.elastic.embedding.gradients import KeyedValues, packed, sizes_by_rank, unpacked
from covey.elastic.embedding.keys import Array, RowKeys
from covey.elastic.embedding.settings import TableSettings
from covey.elastic.embedding.shard import TableShard


class SpreadRows:
    """Takes keys and gradients to the shards that own them. `number` tells this table from the script's others."""

    def __init__(self, settings: TableSettings, shard: TableShard, number: int) -> None:
        self._settings, self._shard = settings, shard
        self._identity = number, zlib.crc32(repr(settings).encode())
        self._exchange: TableExchange | None = None

    def exchange(self) -> TableExchange:
        """The exchange among the ranks that have the rows. It outlasts the script's process group."""
        self._shard.check_process()
        if self._shard.rows.is_whole:
            return ALONE
        exchange, before = current_exchange() or self._exchange, self._exchange
        if not exchange and world_size() > 1:
            raise UsageError("call torch.distributed.init_process_group() before a GrowingEmbedding is first used")
        exchange = exchange or ALONE
        if before and (before.rank, before.size) != (exchange.rank, exchange.size) and self._shard.rows.length:
            raise UsageError(
                f"a GrowingEmbedding got its rows at a world size of {before.size}, and that is now {exchange.size}; "
                "call torch.distributed.init_process_group() before it is first used"
            )
        self._exchange = exchange
        self._shard.rows.is_shared = exchange.size > 1
        return exchange

    def follow(self, original: "SpreadRows") -> None:
        """Be spread over the same ranks as the rows that these are a copy of."""
        self._exchange, self._shard.rows.is_shared = original._exchange, original._shard.rows.is_shared

    def counts(self, call: TableCall) -> Array:
        """How many rows each rank has."""
        return self._begin(call, sizes=self._shard.rows.count()).sizes

    def look_up(self, keys: RowKeys, *, is_training: bool) -> Array:
        """The rows of these distinct keys."""
        exchange = self.exchange()
        sent = sizes_by_rank(keys, exchange.size)
        received = self._begin(TableCall.TRAIN if is_training else TableCall.READ, sizes=sent).sizes
        if exchange.size == 1:
            return self._shard.look_up(keys, is_training=is_training)
        ours, inverse = unpacked(exchange.all_to_all(packed(keys), sent, received)).distinct()
        rows = self._shard.look_up(ours, is_training=is_training)
        return exchange.all_to_all(rows.take(inverse, axis=0), received, sent)

    def norm(self, gradients: KeyedValues) -> float:
        """The Euclidean norm of the mean of the ranks' gradients."""
        ours = self._sent(TableCall.CLIP, gradients).values
        squares = np.einsum("ij,ij->", ours, ours, dtype=np.float64)
        by_rank = self._begin(TableCall.CLIP, [_as_word(squares)]).words[:, 0].view(np.float64)
        return float(np.sqrt(by_rank.sum()) / len(by_rank))

    def update(self, gradients: KeyedValues, lr: float, loss_scale: float | None, *, has_gradients: bool) -> None:
        """Apply the mean of the ranks' gradients. Unusable ones are refused, unless the loss has been scaled."""
        exchange = self.exchange()
        gradients.scale(1 / exchange.size / (loss_scale or 1))
        words = [_as_word(lr), has_gradients, gradients.is_usable()]
        said = self._begin(TableCall.STEP, words, gradients.sizes(exchange.size))
        rates, have_gradients, are_usable = said.words.T[:3]
        for rank in np.flatnonzero(rates != rates[0])[:1]:
            first, other = rates.view(np.float64)[[0, rank]]
            raise UsageError(f"table.lr is {first} on rank 0, and {other} on rank {rank}; set it alike on all ranks")
        if not are_usable.all() and loss_scale is None:
            raise CoveyError(
                f"a GrowingEmbedding's gradients on rank {are_usable.argmin()} are NaN, infinite or above 1e15, and "
                "were dropped, so its rows are as they were; lower the learning rate, or check the loss and its inputs"
            )
        if have_gradients.any() and are_usable.all():
            ours = gradients.sent(exchange, said.sizes)
            self._shard.update(ours.keys, ours.values, lr)

    def admit(self, sightings: KeyedValues) -> None:
        """Count all ranks' sightings, and make the rows of the keys that have had enough."""
        ours = self._sent(TableCall.STEP, sightings)
        self._shard.admit(ours.keys, ours.values)

    def _sent(self, call: TableCall, values: KeyedValues) -> KeyedValues:
        exchange = self.exchange()
        return values.sent(exchange, self._begin(call, sizes=values.sizes(exchange.size)).sizes)

    def _begin(self, call: TableCall, words: Sequence[int] = (), sizes: Array | int = 0) -> CallHeaders:
        """Begin a call on all ranks, and refuse it if their tables differ."""
        exchange = self.exchange()
        said = exchange.begin(call, [*self._identity, self._shard.steps, *words], sizes)
        if exchange.size > 1:
            misuse.check_same_table(said.words[:, :3], self._settings)
        return said._replace(words=said.words[:, 3:])


def _as_word(value: float) -> int:
    return int(np.float64(value).view(np.int64))
