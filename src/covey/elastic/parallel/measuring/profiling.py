"""Measuring a model on one rank, and joining all ranks' measurements into one profile."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed.fsdp

from covey.core.errors import sample
from covey.elastic.parallel.applying.batch_norm import batch_norms
from covey.elastic.parallel.applying.blocks import size_of
from covey.elastic.parallel.applying.distributing import optimizer_for
from covey.elastic.parallel.applying.first_values import replaced_tensors
from covey.elastic.parallel.deciding.facts import BlockProfile, Growth, ModelProfile, PassProfile
from covey.elastic.parallel.measuring.activations import ActivationCounter, clock, time_forward
from covey.elastic.parallel.measuring.memory import is_out_of_memory
from covey.elastic.parallel.measuring.stand_ins import TrialRunner
from covey.elastic.training.sharding.optimizers import parameters_of

_LONG_ENOUGH_SECONDS = 0.1
_MOST_TIMED = 32
_PROBE_SHAPE = (512, 512)


def measure_model(
    runner: TrialRunner, blocks: list[Any], precisions: Sequence[str], room: int, most: int | None
) -> dict[str, Any]:
    """Measure forward passes, of at most `most` samples, that need less than `room` bytes. The result is for JSON."""
    least = 2 if batch_norms(runner.model) else 1
    found: dict[str, Any] = {"passes": {}, "calls": [], "unfit": [], "used_outside": []}
    with runner.standing_in():
        for precision in precisions:
            counters: list[ActivationCounter] = []
            for size in (least, 2 * least):
                counters.append(ActivationCounter(runner, blocks))
                counters[-1].run(size, precision)
                found["calls"].append(counters[-1].calls)
                found["unfit"] += counters[-1].unfit
                found["used_outside"] += counters[-1].used_outside
            sizes = [[*one.saved, *one.inputs, one.largest] for one in counters]
            lines = [_line(least, small, 2 * least, large) for small, large in zip(*sizes, strict=True)]
            limit = min(most or _MOST_TIMED, _MOST_TIMED, room / max(8 * lines[-1].per_sample, 1))
            seconds, shares = _time(runner, blocks, precision, least, limit)
            found["passes"][precision] = {"sizes": lines, "seconds": seconds, "shares": shares}
    return found


def measure_optimizer(model: Any, make_optimizer: Callable[[Any], Any], device: Any) -> dict[str, Any]:
    """Step an optimiser like the script's on one small weight, for the size of its state and the time that it takes."""
    with replaced_tensors(list(model.modules()), lambda tensor: torch.empty_like(tensor, device="meta")):
        try:
            scripts = optimizer_for(model, make_optimizer)
        except RuntimeError:  # a fused one may refuse the meta device
            scripts = None
    weight = torch.nn.Parameter(torch.ones(_PROBE_SHAPE, device=device))
    weight.grad = torch.ones_like(weight)
    try:
        optimizer = _like(scripts, weight) if scripts else make_optimizer([weight])
        times = []
        for _ in range(3 * (parameters_of(optimizer)[0] is weight)):
            began = clock(device)
            type(optimizer).step.__wrapped__(optimizer)  # without the hooks on all optimisers, which count steps
            times.append(clock(device) - began)
        state = size_of(one for one in optimizer.state[weight].values() if isinstance(one, torch.Tensor))
        return {"ratio": state / weight.nbytes, "seconds": min(times) / weight.nbytes, "is_known": True}
    except (TypeError, ValueError, RuntimeError, LookupError, AttributeError):  # as LBFGS, which needs a closure
        return {"ratio": 2, "seconds": 0, "is_known": False}


def joined(
    model: Any, blocks: list[Any], device: Any, by_rank: list[dict[str, Any]], optimizers: list[dict[str, Any]]
) -> tuple[ModelProfile, list[int]]:
    """Return the profile, with the worst that any rank has measured, and the numbers of the blocks that it counts.

    A block is left to the rest of the model unless every pass on every rank has called it equally often.
    """
    calls = zip(*(one for found in by_rank for one in found["calls"]), strict=True)
    unfit = {number for found in by_rank for number in found["unfit"]}
    numbers = [at for at, counts in enumerate(calls) if min(counts) == max(counts) > 0 and at not in unfit]
    passes = {
        name: _pass_profile([found["passes"][name] for found in by_rank], numbers) for name in by_rank[0]["passes"]
    }
    weights = list(model.parameters())
    outside = sorted({name for found in by_rank for name in found["used_outside"]})
    profile = ModelProfile(
        weights=size_of(weights),
        trained=tuple(size_of([weight]) for weight in weights if weight.requires_grad),
        blocks=tuple(size_of(blocks[number].parameters()) for number in numbers),
        passes=passes,
        buffers=size_of(model.buffers()),
        resident=size_of(weight for weight in weights if weight.device == device),
        state_ratio=max(one["ratio"] for one in optimizers),
        update_seconds=max(one["seconds"] for one in optimizers),
        has_batch_norm=any(layer.training or not model.training for layer in batch_norms(model)),
        obstacles=_obstacles(model, outside, all(one["is_known"] for one in optimizers)),
    )
    return profile, numbers


def _like(optimizer: Any, weight: Any) -> Any:
    taken = inspect.signature(type(optimizer)).parameters
    settings = {key: one for key, one in optimizer.param_groups[0].items() if key not in ("params", "param_names")}
    given = {key: one for key, one in optimizer.defaults.items() if key in taken}
    return type(optimizer)([{**settings, "params": [weight]}], **given)


def _line(small: int, at_small: float, large: int, at_large: float) -> Growth:
    per_sample = min(max((at_large - at_small) / (large - small), 0), at_large / large)
    return Growth(max(at_large, at_small) - per_sample * large, per_sample)


def _time(
    runner: TrialRunner, blocks: list[Any], precision: str, least: int, limit: float
) -> tuple[Growth, list[float]]:
    def best(size: int) -> tuple[float, list[float]]:
        return min(time_forward(runner, blocks, size, precision) for _ in range(2))

    (at_least, _), size = best(least), 2 * least
    while 2 * size <= limit and at_least * size / least < 2 * _LONG_ENOUGH_SECONDS:
        size *= 2
    timed = None
    try:
        timed = best(size)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        size = 2 * least
    seconds, by_block = timed or best(size)  # only now has a failed pass let go of its tensors
    return _line(least, at_least, size, seconds), [one / max(seconds, 1e-9) for one in by_block]


def _pass_profile(by_rank: list[dict[str, Any]], numbers: list[int]) -> PassProfile:
    def worst(lines: Sequence[Sequence[float]]) -> Growth:
        return Growth(*map(max, zip(*lines, strict=True)))

    shares = by_rank[0]["shares"]
    *sizes, largest = map(worst, zip(*(found["sizes"] for found in by_rank), strict=True))
    saved, inputs = sizes[: len(shares) + 1], sizes[len(shares) + 1 :]
    outside = Growth(*map(sum, zip(*(one for at, one in enumerate(saved) if at not in numbers), strict=True)))
    blocks = tuple(BlockProfile(saved[at], inputs[at], shares[at]) for at in numbers)
    return PassProfile(blocks, outside, largest, worst([found["seconds"] for found in by_rank]))


def _obstacles(model: Any, used_outside: list[str], is_optimizer_known: bool) -> dict[str, str]:
    weights = dict(model.named_parameters())
    unshardable = [name for name, weight in weights.items() if not (weight.dim() and weight.is_contiguous())]
    to_zero = {
        "the optimiser cannot step one weight by itself": not is_optimizer_known,
        "the weights differ in their types": len({weight.dtype for weight in weights.values()}) > 1,
    }
    to_fsdp = {
        "this version of torch has no FSDP2": not hasattr(torch.distributed.fsdp, "fully_shard"),
        f"the trial uses {sample(used_outside)} outside model(...)": bool(used_outside),
        f"FSDP2 takes no weight that is a scalar or not contiguous, as {sample(unshardable)}": bool(unshardable),
        "some gradients are sparse": any(getattr(module, "sparse", False) is True for module in model.modules()),
        "the optimiser cannot step one weight by itself": not is_optimizer_known,
        "the trained weights differ in their types": len({w.dtype for w in weights.values() if w.requires_grad}) > 1,
    }
    found = {"zero": to_zero, "hybrid": to_fsdp, "fsdp": to_fsdp}
    return {name: why for name, checks in found.items() for why, holds in checks.items() if holds}
