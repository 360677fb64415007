"""A table's options, and their checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from covey.core.errors import UsageError, sample
from covey.core.text.checks import number, whole_number
from covey.elastic.embedding.keys import SHARD_BITS
from covey.elastic.embedding.optimizers import OPTIMIZERS, RowOptimizer

_MOST_FEATURES = 2**15 - 1
_OF_TORCH = {  # options of nn.Embedding, and what to do without each
    "num_embeddings": "it grows as ids come, so give it only the size of a row",
    "padding_idx": "multiply the vectors by `(ids != padding).unsqueeze(-1)`, or leave padding out of bags",
    "sparse": "its updates always are, so leave that out",
}


@dataclass(frozen=True)
class TableSettings:
    """The options of a `GrowingEmbedding` that all ranks have to share, and that never change."""

    dim: int
    optimizer: RowOptimizer
    admit_after: int = 1
    evict_after: int | None = None
    seed: int = 0
    features: tuple[str, ...] | None = None
    mode: str | None = None
    init_std: float = 0.01
    candidates: int = 1 << 22

    def __post_init__(self) -> None:
        checked = {
            "dim": whole_number("dim", self.dim, least=1, most=2**16),
            "admit_after": whole_number("admit_after", self.admit_after, least=1, most=1_000_000),
            "seed": whole_number("seed", self.seed, least=0, most=2**64 - 1),
            "init_std": number("init_std", self.init_std, least=0, most=1e30),
            "candidates": whole_number("candidates", self.candidates, least=8 << SHARD_BITS, most=2**33),
            "features": None if self.features is None else _names(self.features),
        }
        if self.evict_after is not None:
            checked["evict_after"] = whole_number("evict_after", self.evict_after, least=1, most=2**31 - 1)
        if self.mode not in (None, "sum", "mean"):
            raise UsageError(f'mode must be "sum", "mean" or None, not {self.mode!r:.60}')
        vars(self).update(checked)


def _names(features: Any) -> tuple[str, ...]:
    is_list = isinstance(features, Sequence) and not isinstance(features, str)
    if not (is_list and all(isinstance(name, str) for name in features) and 0 < len(set(features)) == len(features)):
        raise UsageError(f'features must be a list of distinct names, such as ["user", "item"], not {features!r:.60}')
    if len(features) > _MOST_FEATURES:
        raise UsageError(f"a table has at most {_MOST_FEATURES:,} features")
    return tuple(features)


def optimizer_from(name: Any, options: Mapping[str, Any]) -> RowOptimizer:
    """Make the optimiser with this name and these options."""
    if not (isinstance(name, str) and name.lower() in OPTIMIZERS):
        raise UsageError(f"optimizer must be one of {', '.join(map(repr, OPTIMIZERS))}, not {name!r:.60}")
    kind = OPTIMIZERS[name.lower()]
    known = [field.name for field in fields(kind)]
    unknown = sorted(options.keys() - known)
    of_torch = min(_OF_TORCH.keys() & unknown, default=None)
    if of_torch:
        raise UsageError(f"GrowingEmbedding has no {of_torch}: {_OF_TORCH[of_torch]}")
    if unknown:
        raise UsageError(f"GrowingEmbedding has no option {sample(unknown)}; those of {name} are {', '.join(known)}")
    return kind(**{option: _checked(option, value) for option, value in options.items()})


def _checked(option: str, value: Any) -> Any:
    if option != "betas":
        return number(option, value, least=1e-30 if option == "eps" else 0)
    if not (isinstance(value, Sequence) and len(value) == 2):
        raise UsageError(f"betas must be two numbers, not {value!r:.60}")
    return tuple(number("each of betas", beta, least=0, below=1) for beta in value)
