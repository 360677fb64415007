"""The table that scripts use."""

import copy
import itertools
import os
import sys
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from covey.core.errors import CoveyError, UsageError
from covey.core.text import units
from covey.core.text.checks import number, whole_number
from covey.elastic.embedding import files, misuse
from covey.elastic.embedding.exchange import (
    ALONE,
    CallHeaders,
    TableCall,
    TableExchange,
    current_exchange,
    watch_standstills,
    world_size,
)
from covey.elastic.embedding.gradients import PendingStep, packed, sizes_by_rank, unpacked
from covey.elastic.embedding.inputs import LookUpRequest
from covey.elastic.embedding.keys import Array, RowKeys
from covey.elastic.embedding.settings import TableSettings, optimizer_from
from covey.elastic.embedding.shard import TableShard
from covey.elastic.embedding.store import RowStore
from covey.elastic.training.sharding.rows import Hyperparameters

_numbers = itertools.count()


class GrowingEmbedding(torch.nn.Module):  # type: ignore[misc]
    """An embedding table with no vocabulary size. Any int64 is an id, and no two ids share a row.

        table = elastic.GrowingEmbedding(16, optimizer="adagrad", lr=0.05)
        loss(table(ids)).backward()
        table.step()

    The rows are spread over the ranks, in the host's memory, so every rank has to make each look-up or other call.
    It has no parameters, and updates its rows itself. Give it to `elastic.State`, alone or inside a module.

    Args:
        dim: The numbers in a row.
        optimizer: "sgd", "adagrad", "adam" or "ftrl".
        lr: The learning rate. It is an attribute too, which may be set at any time.
        admit_after: How often an id has to be seen before it gets a row. Until then it gives zeros.
        evict_after: After so many steps in which it has not been seen, an id loses its row.
        seed: A row's first value follows from this and its key alone.
        features: Names of kinds of ids, such as ["user", "item"]. Equal ids of different kinds have different rows.
        mode: "sum" or "mean", to pool bags of ids as `nn.EmbeddingBag` does.
        init_std: The standard deviation of first values, which are uniform.
        candidates: How many ids with no row are counted at a time for `admit_after`, on all ranks together.
        memory: The most that one rank's rows may take, as "4G". By default they may take what the machine has left.
        **options: The optimiser's own, such as `weight_decay`, `eps`, `betas`, `l1`, `l2` and `group_lasso`.
    """

    def __init__(
        self,
        dim: int,
        *,
        optimizer: str = "adagrad",
        lr: float = 0.05,
        admit_after: int = 1,
        evict_after: int | None = None,
        seed: int = 0,
        features: Sequence[str] | None = None,
        mode: str | None = None,
        init_std: float = 0.01,
        candidates: int = 1 << 22,
        memory: int | str | None = None,
        **options: Any,
    ) -> None:
        names: Any = features
        rule = optimizer_from(optimizer, options)
        self._set_up(
            TableSettings(dim, rule, admit_after, evict_after, seed, names, mode, init_std, candidates), memory
        )
        self.lr, self._number = lr, next(_numbers)
        if world_size() > 1:
            watch_standstills()

    def _set_up(self, settings: TableSettings, memory: Any) -> None:
        super().__init__()
        self._settings, self._lr, self._number = settings, 0.0, -1
        self._memory = None if memory is None else whole_number("memory", units.size(memory), least=1)
        self._fingerprint = zlib.crc32(repr(settings).encode())
        self._shard = TableShard(settings, self._memory)
        self._pending, self._check = PendingStep(settings), misuse.StepCheck()
        self._exchange: TableExchange | None = None  # that its rows are spread by
        self._is_frozen = self._is_loaded = False
        self._dtype = torch.float32

    @property
    def dim(self) -> int:
        """The numbers in a row."""
        return self._settings.dim

    @property
    def lr(self) -> float:
        """The learning rate of the next step. Set it alike on all ranks."""
        return self._lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self._lr = number("lr", rate.item() if isinstance(rate, torch.Tensor) else rate, least=0)

    def forward(self, ids: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """Return a vector for each id, or for each bag if the table has a `mode`.

        With `features`, `ids` is a tensor with a feature in each place of its last dimension, or a dict of tensors by
        name. Then the result is such a dict, and so are the other arguments. Rows are made only in training mode with
        gradients enabled. An id that has none gives zeros.
        """
        is_compilable = "torch._dynamo" in sys.modules
        return (_uncompiled if is_compilable else GrowingEmbedding._look_up)(self, ids, offsets, per_sample_weights)

    def _look_up(self, ids: Any, offsets: Any, weights: Any) -> Any:
        request = LookUpRequest(self._settings, ids, offsets, weights)
        keys, inverse = request.keys.distinct()
        is_learning = self.training and not self._is_frozen
        is_training = is_learning and misuse.is_forward_pass()
        if is_training:
            self._check.note_look_up()
        rows = torch.from_numpy(self._rows_of(keys, is_training=is_training))
        look_up = self._pending.note_look_up(keys, inverse) if is_training else None
        if torch.is_grad_enabled() and not self._is_frozen:
            take = partial(self._take_gradient, keys, look_up) if is_learning else self._drop_gradient
            rows.requires_grad_().register_post_accumulate_grad_hook(take)
        return request.answer(rows, inverse, self._dtype)

    def _rows_of(self, keys: RowKeys, *, is_training: bool) -> Array:
        exchange = self._ranks()
        sent = sizes_by_rank(keys, exchange.size)
        received = self._begin(TableCall.TRAIN if is_training else TableCall.READ, sizes=sent).sizes
        if exchange.size == 1:
            return self._shard.look_up(keys, is_training=is_training)
        ours, inverse = unpacked(exchange.all_to_all(packed(keys), sent, received)).distinct()
        rows = self._shard.look_up(ours, is_training=is_training)
        return exchange.all_to_all(rows.take(inverse, axis=0), received, sent)

    def _take_gradient(self, keys: RowKeys, look_up: int | None, rows: Any) -> None:
        gradient, rows.grad = rows.grad, None
        self._pending.add_gradient(keys, gradient.detach().contiguous().numpy(), look_up)
        self._shard.rows.note_backward()
        self._check.note_gradient(self._shard.steps)

    def _drop_gradient(self, rows: Any) -> None:
        rows.grad = None
        self._check.note_lost_gradient()

    def step(self, scaler: Any = None) -> None:
        """Apply the gradients since the last step, averaged over ranks. Then admit and evict ids.

        Give it the script's `GradScaler`, if there is one, before that is updated. Gradients that are not finite are
        then passed over, and otherwise refused.
        """
        if self._is_loaded:
            raise UsageError("a table from GrowingEmbedding.load is for inference; to train on, resume from a State")
        if self._is_frozen:
            return
        self._check.note_step(scaler)
        exchange, has_gradients = self._ranks(), self._pending.has_gradients
        gradients, sightings = self._pending.take()
        self._shard.rows.note_zero_grad()
        is_scaled = scaler is not None and scaler.is_enabled()
        factor = 1 / exchange.size / (scaler.get_scale() if is_scaled else 1)
        if factor != 1:
            np.multiply(gradients.values, factor, out=gradients.values)
        rate = int(np.float64(self._lr).view(np.int64))
        said = self._begin(TableCall.STEP, [rate, has_gradients, gradients.is_usable()], gradients.sizes(exchange.size))
        rates, have_gradients, are_usable = said.words.T[:3]
        for rank in np.flatnonzero(rates != rates[0])[:1]:
            first, other = rates.view(np.float64)[[0, rank]]
            raise UsageError(f"table.lr is {first} on rank 0, and {other} on rank {rank}; set it alike on all ranks")
        if not (are_usable.all() or is_scaled):
            raise CoveyError(
                f"a GrowingEmbedding's gradients on rank {are_usable.argmin()} are NaN, infinite or above 1e15, and "
                "were dropped, so its rows are as they were; lower the learning rate, or check the loss and its inputs"
            )
        if have_gradients.any() and are_usable.all():
            gradients = gradients.sent(exchange, said.sizes)
            self._shard.update(gradients.keys, gradients.values, self._lr)
        if self._settings.admit_after > 1:
            sightings = sightings.sent(
                exchange, self._begin(TableCall.STEP, sizes=sightings.sizes(exchange.size)).sizes
            )
            self._shard.admit(sightings.keys, sightings.values)
        self._shard.end_step()
        self._shard.rows.note_update()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop this rank's gradients and sightings since the last step. A step does so itself."""
        self._pending.take()
        self._shard.rows.note_zero_grad()
        self._check.note_zero_grad()

    def requires_grad_(self, requires_grad: bool = True) -> "GrowingEmbedding":
        """Freeze the table, or thaw it. While it is frozen, look-ups and `step()` change nothing."""
        self._is_frozen = self._is_loaded or not requires_grad
        if self._is_frozen:
            self.zero_grad()
        return self

    def count(self) -> int:
        """Return how many rows there are, on all ranks together."""
        return int(self._begin(TableCall.COUNT, sizes=self._shard.rows.count()).sizes.sum())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the ids and their rows to a safetensors file. Every rank has to call this, and rank 0 writes."""
        self._check.check_trained("the table is exported")
        counts = self._begin(TableCall.EXPORT, sizes=self._shard.rows.count()).sizes
        files.export(Path(path).expanduser(), self._settings, self._shard.rows, self._ranks(), counts)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, memory: int | str | None = None) -> "GrowingEmbedding":
        """Return an exported table, for inference. It is whole and frozen, and needs no process group."""
        table = cls.__new__(cls)
        with files.ExportedTable(Path(path).expanduser()) as exported:
            table._set_up(exported.settings, memory)
            exported.fill(table._shard.rows)
        table._is_frozen = table._is_loaded = table._shard.rows.is_whole = True
        table.eval()
        return table

    def extra_repr(self) -> str:
        """The table's main settings, for `print(model)`."""
        shown = {name: getattr(self._settings, name) for name in ("features", "mode", "evict_after")}
        shown = {"optimizer": self._settings.optimizer.NAME, "lr": self._lr, **shown}
        return ", ".join([str(self.dim), *(f"{name}={value!r}" for name, value in shown.items() if value is not None)])

    def _ranks(self) -> TableExchange:
        """The exchange among the ranks that have the rows. It outlasts the script's process group."""
        self._shard.check_process()
        if self._is_loaded:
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

    def _begin(self, call: TableCall, words: Sequence[int] = (), sizes: Array | int = 0) -> CallHeaders:
        """Begin a call on all ranks, and refuse it if their tables differ."""
        exchange = self._ranks()
        said = exchange.begin(call, [self._number, self._fingerprint, self._shard.steps, *words], sizes)
        if exchange.size > 1:
            misuse.check_same_table(said.words[:, :3], self._settings)
        return said._replace(words=said.words[:, 3:])

    def _apply(self, convert: Callable[[Any], Any], recurse: bool = True) -> "GrowingEmbedding":
        """Follow `double()`, `to(torch.bfloat16)` and the like in the vectors. The rows stay float32, on the host."""
        converted = convert(torch.empty(1, dtype=self._dtype, device="cpu"))
        if converted.is_cpu and converted.is_shared() and not self._is_loaded:
            raise UsageError("a GrowingEmbedding cannot be trained in shared memory; use ranks of torch.distributed")
        self._dtype = converted.dtype
        return self

    def _entries(self) -> dict[str, Any]:
        rates = _TableHyperparameters(lr=self._lr)
        return {**self._shard.stores, "hyperparameters": rates, **self._shard.counters()}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._shard.check_process()
        destination.update({prefix + name: entry for name, entry in self._entries().items()})

    def _load_from_state_dict(
        self,
        saved: dict[str, Any],
        prefix: str,
        _: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        __: Any,
    ) -> None:
        names = [prefix + name for name in self._entries()]
        given = [name for name in saved if name.startswith(prefix)]
        if self._is_loaded and not given:  # the rest of a model, whose table has come from its own file
            return
        unexpected += [name for name in given if name not in names]
        absent = [name for name in names if name not in saved]
        missing += absent
        if absent:
            return
        is_copy = isinstance(saved[f"{prefix}rows"], RowStore) and not saved[f"{prefix}rows"].is_whole
        exchange = ALONE if is_copy else self._ranks()  # the rows of a table in this process are this rank's already
        self.zero_grad()
        for name, store in self._shard.stores.items():
            store.load(saved[prefix + name], prefix + name, exchange.rank, exchange.size)
        self._shard.resume({name: saved[prefix + name] for name in self._shard.counters()})
        self.lr = saved[f"{prefix}hyperparameters"]["lr"]

    def __getstate__(self) -> dict[str, Any]:
        """For `torch.save(model)` and `copy.deepcopy`. Gradients are left out, as those of parameters are."""
        state = {name: one for name, one in super().__getstate__().items() if name not in _REBUILT}
        return state | {"_saved": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_up(state["_settings"], state["_memory"])
        saved = state.pop("_saved")
        super().__setstate__(state)
        self._shard.rows.is_whole = self._is_loaded
        self.load_state_dict(saved)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GrowingEmbedding":
        misuse.refuse_averaging()
        twin = memo[id(self)] = type(self).__new__(type(self))
        state = self.__getstate__()
        saved = state.pop("_saved")  # whose rows are copied as they are loaded
        twin.__setstate__(copy.deepcopy(state, memo) | {"_saved": saved})
        twin._exchange, twin._shard.rows.is_shared = self._exchange, self._shard.rows.is_shared
        return twin


_REBUILT = ("_shard", "_pending", "_check", "_exchange")
_uncompiled = torch._disable_dynamo(GrowingEmbedding._look_up)


class _TableHyperparameters(Hyperparameters):
    """In `torch.save` it becomes a dict, which `torch.load` reads without Covey."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> "_TableHyperparameters":
        return _TableHyperparameters(self)
