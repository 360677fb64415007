"""Estimates of the memory and the time that a choice takes."""

import heapq
import math
from functools import lru_cache

from covey.elastic.parallel.deciding.facts import Choice, ModelProfile, NetworkSpeed, RankBudget, RankHardware

BUCKET_BYTES = 1 << 20  # smaller gradients are averaged together
MOST_HEAP_BYTES: float = 32 << 20  # glibc takes any larger tensor fresh from the kernel
_RESERVE_BYTES, _RESERVE_SHARE = 12 << 20, 0.03  # for kernels' workspaces, code that is yet to load, and the State
_CHECKPOINT_SECONDS = 5e-4  # Python's own time, for each block
_FSDP_BLOCK_SECONDS, _FSDP_WEIGHT_SECONDS = 1e-3, 1.5e-4
_ALLOCATED_OVER_SAVED = 3  # all that a forward and a backward pass allocate


def working_memory(model: ModelProfile, choice: Choice) -> float:
    """Estimate the peak of a forward and a backward pass: activations, and gradients on their way to the weights."""
    profile, size = model.passes[choice.precision], choice.micro_batch
    recomputed, kept = profile.blocks[: choice.checkpointing], profile.blocks[choice.checkpointing :]
    inputs = sum(min(block.inputs.at(size), block.saved.at(size)) for block in recomputed)
    at_loss = profile.saved_outside.at(size) + sum(block.saved.at(size) for block in kept)
    in_block = max((block.saved.at(size) for block in recomputed), default=0)
    passing = 3 * profile.largest.at(size) + 2 * max(model.trained)
    return model.correction * (inputs + max(at_loss, in_block) + passing)


def lasting_memory(model: ModelProfile, hardware: RankHardware, choice: Choice) -> float:
    """Estimate what a rank holds beside its working memory: weights, gradients, the optimiser's state and buffers."""
    held = (model.weights + sum(model.trained)) / choice.shards + model.buffers + _state(model, hardware, choice)
    if choice.shards == 1:
        return held + sum(size for size in model.trained if size < BUCKET_BYTES) * (hardware.ranks > 1)
    # The root's weights and gradients are whole throughout. A block's are there with the next block's, and with the
    # buffers of two reductions. gloo copies what it gathers or reduces once more.
    root, block = model.weights - sum(model.blocks), max(model.blocks, default=0)
    copies = 0 if hardware.is_gpu else 1
    return held + 2 * root + max((4 + copies) * block, copies * root + 2 * block)


def peak_memory(model: ModelProfile, hardware: RankHardware, choice: Choice, working: float | None = None) -> int:
    """Estimate the most that a rank needs for the model. `working` replaces the estimate of its working memory."""
    working = working_memory(model, choice) if working is None else working
    # On a GPU, torch's optimisers update all weights at once.
    update = _updated(model, hardware, choice) if hardware.is_gpu else 3 * max(model.trained) / choice.shards
    peak = max(lasting_memory(model, hardware, choice), model.resident) + max(working, update)
    if hardware.is_gpu:
        peak += 0.1 * working  # the allocator's blocks that are too small to use
    elif not choice.fixes_mmap_threshold:  # freed tensors leave holes in the heap, which FSDP's buffers fit badly
        peak += working + (8 * model.weights if choice.shards > 1 else 1.5 * sum(model.trained))
    return math.ceil(peak * (1 + _RESERVE_SHARE)) + _RESERVE_BYTES


def snapshot_memory(model: ModelProfile, hardware: RankHardware, budget: RankBudget, choice: Choice) -> int:
    """Estimate a rank's part of the shared memory that a State saves into."""
    state = _state(model, hardware, choice)
    own = {"ddp": 0, "zero": state}.get(choice.sharding, (model.weights / choice.shards + state))
    common = {"ddp": model.weights + state, "zero": model.weights}.get(choice.sharding, 0) + model.buffers
    return math.ceil(budget.snapshot_copies * own + 2 * common / budget.snapshot_sharers)


def fits(
    model: ModelProfile, hardware: RankHardware, budget: RankBudget, choice: Choice, working: float | None = None
) -> bool:
    """Whether a choice stays within the budget."""
    peak = budget.in_use + peak_memory(model, hardware, choice, working)
    if peak > budget.limit or budget.with_snapshots is None:
        return peak <= budget.limit
    return peak + snapshot_memory(model, hardware, budget, choice) <= budget.with_snapshots


def step_seconds(model: ModelProfile, hardware: RankHardware, choice: Choice, share: int, passes: float) -> float:
    """Estimate a step in which a rank trains on `share` samples, in so many passes that each average the gradients."""
    profile, size = model.passes[choice.precision], share / passes
    recomputed, gradients = profile.blocks[: choice.checkpointing], sum(model.trained)
    one = profile.seconds.at(size) * (3 + sum(block.share_of_time for block in recomputed))
    one += len(recomputed) * _CHECKPOINT_SECONDS + 2 * gradients * hardware.copy_seconds
    one += _exchange_seconds(model, hardware, choice)
    updated = _updated(model, hardware, choice)
    update = updated * model.update_seconds
    if choice.sharding == "zero":
        update += _sending(hardware.network, len(model.trained) / 2, gradients / 2)
    if choice.fixes_mmap_threshold or profile.largest.at(size) > MOST_HEAP_BYTES:
        saved = profile.saved_outside.at(size) + sum(block.saved.at(size) for block in profile.blocks + recomputed)
        one += _ALLOCATED_OVER_SAVED * saved * hardware.fault_seconds
    if choice.fixes_mmap_threshold:
        one += (gradients + 7 * model.weights * (choice.shards > 1)) * hardware.fault_seconds
        update += model.state_ratio * updated * hardware.fault_seconds
    return passes * one + update


def _exchange_seconds(model: ModelProfile, hardware: RankHardware, choice: Choice) -> float:
    gradients = sum(model.trained)
    if hardware.ranks == 1:
        return 0
    if choice.shards == 1:
        return _sending(hardware.network, 2 + sum(size >= BUCKET_BYTES for size in model.trained), gradients)
    # Two gatherings, each half an all-reduce, and a reduce-scatter, which gloo does as a whole one.
    units, volume = len(model.blocks) + 1, model.weights + gradients / (2 if hardware.is_gpu else 1)
    seconds = units * _FSDP_BLOCK_SECONDS + len(model.trained) * _FSDP_WEIGHT_SECONDS
    seconds += 7 * model.weights * hardware.copy_seconds
    seconds += (2 * units + 3) * hardware.network.latency  # to check that the ranks are in step
    if choice.sharding == "fsdp":
        return seconds + _sending(hardware.network, 3 * units, volume)
    across = _sending(hardware.network, units, gradients / choice.shards)
    return seconds + _sending(hardware.within_node, 3 * units, volume) + across


def _sending(speed: NetworkSpeed, messages: float, size: float) -> float:
    return messages * speed.latency + size * speed.per_byte


def _state(model: ModelProfile, hardware: RankHardware, choice: Choice) -> float:
    return model.state_ratio * _updated(model, hardware, choice)


def _updated(model: ModelProfile, hardware: RankHardware, choice: Choice) -> float:
    """The weights that the busiest rank's optimiser updates."""
    if choice.sharding == "zero":
        return _greatest_share(model.trained, hardware.ranks)
    return sum(model.trained) / choice.shards


@lru_cache(maxsize=16)
def _greatest_share(sizes: tuple[int, ...], ranks: int) -> int:
    """ZeRO gives whole weights, from the largest down, each to the rank that has least."""
    shares = [0] * ranks
    for size in sorted(sizes, reverse=True):
        heapq.heapreplace(shares, shares[0] + size)
    return max(shares)
