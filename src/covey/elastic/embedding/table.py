"""The table that scripts use."""

import copy
import itertools
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from covey.core.errors import UsageError
from covey.core.text import units
from covey.core.text.checks import number, whole_number
from covey.elastic.embedding import discarding, files, misuse
from covey.elastic.embedding.exchange import ALONE, TableCall, current_exchange, watch_standstills, world_size
from covey.elastic.embedding.gradients import PendingStep
from covey.elastic.embedding.inputs import LookUpRequest
from covey.elastic.embedding.keys import RowKeys
from covey.elastic.embedding.settings import TableSettings, optimizer_from
from covey.elastic.embedding.shard import TableShard
from covey.elastic.embedding.spread import SpreadRows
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
        memory: The most that one rank's rows may take, as "4G". By default they may take what the job has left.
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
        settings = TableSettings(dim, rule, admit_after, evict_after, seed, names, mode, init_std, candidates)
        self._set_up(settings, memory, next(_numbers))
        self.lr = lr
        if world_size() > 1:
            watch_standstills()

    def _set_up(self, settings: TableSettings, memory: Any, table_number: int = -1) -> None:
        super().__init__()
        self._settings, self._lr, self._number = settings, 0.0, table_number
        self._memory = None if memory is None else whole_number("memory", units.size(memory), least=1)
        self._shard = TableShard(settings, self._memory)
        self._pending, self._check = PendingStep(settings), misuse.StepCheck()
        self._spread = SpreadRows(settings, self._shard, table_number)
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
        rows = torch.from_numpy(self._spread.look_up(keys, is_training=is_training))
        look_up = self._pending.note_look_up(keys, inverse) if is_training else None
        if torch.is_grad_enabled() and not self._is_frozen:
            take = partial(self._take_gradient, keys, look_up) if is_learning else self._drop_gradient
            rows.requires_grad_().register_post_accumulate_grad_hook(take)
        return request.answer(rows, inverse, self._dtype)

    def _take_gradient(self, keys: RowKeys, look_up: int | None, rows: Any) -> None:
        gradient, rows.grad = rows.grad, None
        self._pending.add_gradient(keys, gradient.detach().contiguous().numpy(), look_up)
        self._shard.rows.note_backward()
        self._check.note_gradient(self._shard.steps)
        discarding.note_gradient(self)

    def _keep_batch(self) -> None:
        self._pending.keep_batch()

    def _discard_batch(self) -> None:
        self._pending.discard_batch()
        if not self._pending.has_gradients:
            self._shard.rows.note_zero_grad()
            self._check.note_discard()

    def _gradient_norm(self, scaler: Any) -> float:
        if self._is_frozen:
            return 0.0
        self._check.check_scaler(scaler)
        return self._spread.norm(self._pending.summed_gradients()) / (_loss_scale(scaler) or 1)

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
        has_gradients = self._pending.has_gradients
        self._check.note_step(scaler, has_gradients=has_gradients)
        gradients, sightings = self._pending.take()
        self._note_no_gradients()
        self._spread.update(gradients, self._lr, _loss_scale(scaler), has_gradients=has_gradients)
        if self._settings.admit_after > 1:
            self._spread.admit(sightings)
        self._shard.end_step()
        self._shard.rows.note_update()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop this rank's gradients since the last step, and their sightings. A step does so itself."""
        self._pending.discard_all()
        self._note_no_gradients()
        self._check.note_zero_grad()

    def _note_no_gradients(self) -> None:
        self._shard.rows.note_zero_grad()
        discarding.note_no_gradients(self)

    def _forget_look_ups(self) -> None:
        self._pending.take()
        self._check.note_reset()
        self._note_no_gradients()

    def requires_grad_(self, requires_grad: bool = True) -> "GrowingEmbedding":
        """Freeze the table, or thaw it. While it is frozen, look-ups and `step()` change nothing."""
        self._is_frozen = self._is_loaded or not requires_grad
        if self._is_frozen:
            self._forget_look_ups()
        return self

    def count(self) -> int:
        """Return how many rows there are, on all ranks together."""
        return int(self._spread.counts(TableCall.COUNT).sum())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the ids and their rows to a safetensors file. Every rank has to call this, and rank 0 writes."""
        self._check.check_trained("the table is exported")
        counts = self._spread.counts(TableCall.EXPORT)
        files.export(Path(path).expanduser(), self._settings, self._shard.rows, self._spread.exchange(), counts)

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
        if current_exchange():  # a restarted script may destroy its process group before it next calls the table
            self._spread.exchange()
        is_copy = isinstance(saved[f"{prefix}rows"], RowStore) and not saved[f"{prefix}rows"].is_whole
        exchange = ALONE if is_copy else self._spread.exchange()  # a copy's rows are this rank's already
        self._forget_look_ups()
        for name, store in self._shard.stores.items():
            store.load(saved[prefix + name], prefix + name, exchange.rank, exchange.size)
        self._shard.resume({name: saved[prefix + name] for name in self._shard.counters()})
        self.lr = saved[f"{prefix}hyperparameters"]["lr"]

    def __getstate__(self) -> dict[str, Any]:
        """For `torch.save(model)` and `copy.deepcopy`. Gradients are left out, as those of parameters are."""
        state = {name: one for name, one in super().__getstate__().items() if name not in _REBUILT}
        return state | {"_saved": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_up(state["_settings"], state["_memory"], state["_number"])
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
        twin._spread.follow(self._spread)
        return twin


_REBUILT = ("_shard", "_pending", "_check", "_spread")
_uncompiled = torch._disable_dynamo(GrowingEmbedding._look_up)


def _loss_scale(scaler: Any) -> float | None:
    return scaler.get_scale() if scaler is not None and scaler.is_enabled() else None


class _TableHyperparameters(Hyperparameters):
    """In `torch.save` it becomes a dict, which `torch.load` reads without Covey."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> "_TableHyperparameters":
        return _TableHyperparameters(self)
