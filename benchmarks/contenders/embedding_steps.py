"""Look-ups and Adagrad updates on Zipf-distributed ids, in one process. Prints its figures as JSON.

`covey` times Covey's table at two sizes and torch's `nn.Embedding`, step by step in turn. `torchrec` times TorchRec's.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch

DIM, BATCH, LR, EXPONENT = 16, 65_536, 0.05, 1.1
SMALL, LARGE = 1_000_000, 10_000_000
WARM_UP = 5

Step = Callable[[torch.Tensor], None]


def zipf(rows: int, steps: int) -> list[torch.Tensor]:
    """Batches of numbers below `rows`. The popular ones lie anywhere among the others."""
    rng = np.random.default_rng(0)
    ranks = (1 + rng.random((steps, BATCH)) * ((rows + 1) ** (1 - EXPONENT) - 1)) ** (1 / (1 - EXPONENT))
    return list(torch.from_numpy(ranks.astype(np.int64) * 7_368_787 % rows))


def raw(numbers: torch.Tensor) -> torch.Tensor:
    """The ids that these numbers stand for, which are spread over 62 bits."""
    return numbers * 0x2545F4914F6CDD1D & (2**62 - 1)


def backward(vectors: torch.Tensor, gradient: torch.Tensor = torch.randn(BATCH, DIM)) -> None:  # noqa: B008
    vectors.backward(gradient)


def resident() -> dict[str, int]:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) << 10 for words in lines if words[0] in ("VmRSS:", "VmHWM:")}


def growing(rows: int) -> Step:
    from covey import elastic

    table = elastic.GrowingEmbedding(DIM, optimizer="adagrad", lr=LR)

    def step(ids: torch.Tensor) -> None:
        backward(table(ids))
        table.step()

    for start in range(0, rows, BATCH):
        step(raw(torch.arange(start, start + BATCH) % rows))
    assert table.count() == rows
    return step


def plain(rows: int) -> Step:
    table = torch.nn.Embedding(rows, DIM, sparse=True)
    optimizer = torch.optim.Adagrad(table.parameters(), LR)

    def step(numbers: torch.Tensor) -> None:
        optimizer.zero_grad()
        backward(table(numbers))
        optimizer.step()

    return step


def managed(rows: int, eviction_interval: int) -> Step:
    from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
    from torchrec.modules import mc_modules
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection

    cpu = torch.device("cpu")
    configs = [EmbeddingConfig(name="table", embedding_dim=DIM, num_embeddings=rows, feature_names=["id"])]
    mapping = mc_modules.MCHManagedCollisionModule(rows, cpu, mc_modules.LFU_EvictionPolicy(), eviction_interval)
    embeddings = EmbeddingCollection(configs, cpu)
    embeddings.embeddings["table"].sparse = True  # or each step would update the whole table
    mappings = mc_modules.ManagedCollisionCollection({"table": mapping}, configs)
    table = ManagedCollisionEmbeddingCollection(embeddings, mappings)
    optimizer, lengths = torch.optim.Adagrad(table.parameters(), LR), torch.ones(BATCH, dtype=torch.int64)

    def step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        vectors, _ = table(KeyedJaggedTensor(["id"], ids, lengths=lengths))
        backward(vectors["id"].values())
        optimizer.step()

    return step


def timed(contenders: dict[str, tuple[Step, list[torch.Tensor]]]) -> dict[str, float]:
    """The median seconds of a step. They take turns of ten steps, so that a noisy machine treats all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for start in range(0, min(len(batches) for _, batches in contenders.values()), 10):
        for name, (step, batches) in contenders.items():
            for batch in batches[start : start + 10]:
                began = time.perf_counter()
                step(batch)
                seconds[name].append(time.perf_counter() - began)
    return {name: median(times[WARM_UP:]) for name, times in seconds.items()}


def ours(steps: int = 200) -> dict[str, float]:
    growing(BATCH)  # so that imports and the allocator's first growth are not counted
    before = resident()["VmRSS"]
    large = growing(LARGE)
    memory = (resident()["VmHWM"] - before) / (LARGE * DIM * 4 * 2)
    few, many = zipf(SMALL, steps), zipf(LARGE, steps)
    contenders = {
        "small": (growing(SMALL), list(map(raw, few))),
        "large": (large, list(map(raw, many))),
        "plain": (plain(SMALL), few),
    }
    return {"memory": memory, **timed(contenders)}


def theirs(steps: int = 30) -> dict[str, float]:
    # At an interval of 1 a new id has its own row at first sight, as in Covey's table.
    return timed({"torchrec": (managed(SMALL, eviction_interval=1), list(map(raw, zipf(SMALL, steps))))})


if __name__ == "__main__":
    torch.sparse.check_sparse_tensor_invariants.disable()
    print(json.dumps({"batch": BATCH, **{"covey": ours, "torchrec": theirs}[sys.argv[1]]()}))
