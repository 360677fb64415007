"""Look-ups and Adagrad updates on Zipf-distributed ids, in one process. Prints its figures as JSON.

`covey` times Covey's table at two sizes and torch's `nn.Embedding`, in turn. `torchrec` times TorchRec's. Each has a
row for every id before it is timed, and is checked afterwards. The second argument is the number of torch's threads.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch

DIM, BATCH, LR, EXPONENT = 16, 65_536, 0.05, 1.1
SMALL, LARGE = 1_000_000, 10_000_000
WARM_UP = 5
RARELY = 100  # steps from one of TorchRec's remappings to the next, in its quicker setting
GRADIENT = torch.randn(BATCH, DIM, generator=torch.Generator().manual_seed(0))

Step = Callable[[torch.Tensor], torch.Tensor]  # looks ids up, updates their rows, and returns the vectors


def zipf(rows: int, steps: int) -> list[torch.Tensor]:
    """Batches of numbers below `rows`. The popular ones lie anywhere among the others."""
    rng = np.random.default_rng(0)
    ranks = (1 + rng.random((steps, BATCH)) * ((rows + 1) ** (1 - EXPONENT) - 1)) ** (1 / (1 - EXPONENT))
    return list(torch.from_numpy(ranks.astype(np.int64) * 7_368_787 % rows))


def raw(numbers: torch.Tensor) -> torch.Tensor:
    """The ids that these numbers stand for, which are spread over 62 bits."""
    return numbers * 0x2545F4914F6CDD1D & (2**62 - 1)


def fill(step: Step, rows: int, steps: int = 0) -> None:
    """Show a table each id, in at least so many steps."""
    for start in range(0, max(rows, steps * BATCH), BATCH):
        step(raw(torch.arange(start, start + BATCH) % rows))


def check(name: str, step: Step, ids: torch.Tensor) -> None:
    """Refuse a contender whose ids share rows, or whose rows do not move against their gradients."""
    distinct, places = ids.unique(return_inverse=True)
    before = step(ids).detach()
    moved = step(ids).detach() - before
    gradients = torch.zeros(len(distinct), DIM).index_add_(0, places, GRADIENT)[places]
    own, learning = len(before.unique(dim=0)) / len(distinct), ((moved * gradients).sum(1) < 0).float().mean().item()
    if min(own, learning) < 0.99:
        sys.exit(f"{name} has not done the work: {own:.0%} of ids have a row of their own, and {learning:.0%} learn")


def resident() -> dict[str, int]:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) << 10 for words in lines if words[0] in ("VmRSS:", "VmHWM:")}


def growing(rows: int) -> Step:
    from covey import elastic

    table = elastic.GrowingEmbedding(DIM, optimizer="adagrad", lr=LR)

    def step(ids: torch.Tensor) -> torch.Tensor:
        vectors = table(ids)
        vectors.backward(GRADIENT)
        table.step()
        return vectors

    fill(step, rows)
    assert table.count() == rows
    return step


def plain(rows: int) -> Step:
    table = torch.nn.Embedding(rows, DIM, sparse=True)
    optimizer = torch.optim.Adagrad(table.parameters(), LR)

    def step(numbers: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        vectors = table(numbers)
        vectors.backward(GRADIENT)
        optimizer.step()
        return vectors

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

    def step(ids: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        vectors = table(KeyedJaggedTensor(["id"], ids, lengths=lengths))[0]["id"].values()
        vectors.backward(GRADIENT)
        optimizer.step()
        return vectors

    fill(step, rows, eviction_interval)
    return step


def timed(contenders: dict[str, tuple[Step, list[torch.Tensor]]]) -> dict[str, list[float]]:
    """The seconds of each step. They take turns of ten steps, so that a noisy machine treats all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for start in range(0, min(len(batches) for _, batches in contenders.values()), 10):
        for name, (step, batches) in contenders.items():
            for batch in batches[start : start + 10]:
                began = time.perf_counter()
                step(batch)
                seconds[name].append(time.perf_counter() - began)
    for name, (step, batches) in contenders.items():
        check(name, step, batches[0])
    return {name: times[WARM_UP:] for name, times in seconds.items()}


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
    return {"memory": memory, **{name: median(times) for name, times in timed(contenders).items()}}


def theirs(steps: int = 30) -> dict[str, float]:
    # At an interval of 1 a new id has its own row at first sight, as in Covey's table. At a longer one, new ids share
    # a row until the next remapping, whose cost only a mean over a whole interval shows.
    batches = list(map(raw, zipf(SMALL, WARM_UP + RARELY)))
    always = timed({"torchrec": (managed(SMALL, eviction_interval=1), batches[:steps])})
    rarely = timed({"rarely": (managed(SMALL, eviction_interval=RARELY), batches)})
    return {"torchrec": median(always["torchrec"]), "rarely": mean(rarely["rarely"])}


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    torch.sparse.check_sparse_tensor_invariants.disable()
    print(json.dumps({"batch": BATCH, **{"covey": ours, "torchrec": theirs}[sys.argv[1]]()}))
