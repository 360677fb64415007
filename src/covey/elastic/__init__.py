"""Data-parallel PyTorch training that goes on after any failure, at any world size. Run it with `covey launch`.

state = elastic.State(model=model, optimizer=optimizer)
for batch in state.batches(dataset, batch_size=256, epochs=3):
    ...

`training/` runs inside the workers, and `launcher/` runs around them. `messages/` has all that they say to each other.
`integrations/` ties other people's trainers to `training/`.
`parallel/` chooses how to train a large model. `embedding/` has the table that grows.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.elastic.embedding.clipping import clip_grad_norm_
    from covey.elastic.embedding.table import GrowingEmbedding
    from covey.elastic.integrations.attaching import attach
    from covey.elastic.loading import load
    from covey.elastic.parallel.plan import parallelize
    from covey.elastic.training.shards import shards
    from covey.elastic.training.state import State

__all__ = ["GrowingEmbedding", "State", "attach", "clip_grad_norm_", "load", "parallelize", "shards"]

_HOMES = {
    "GrowingEmbedding": "embedding.table",
    "attach": "integrations.attaching",
    "clip_grad_norm_": "embedding.clipping",
    "State": "training.state",
    "load": "loading",
    "parallelize": "parallel.plan",
    "shards": "training.shards",
}


def __getattr__(name: str) -> Any:
    """Import each public name at first use, since the launcher is in this package too and needs no torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
