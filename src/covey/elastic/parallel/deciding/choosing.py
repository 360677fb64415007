"""Choosing the fastest way to train that fits, and saying why."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from covey.core.errors import UsageError, counted
from covey.core.text.units import show_size
from covey.elastic.parallel.deciding import costs
from covey.elastic.parallel.deciding.facts import (
    FULL,
    HALF,
    SHARDINGS,
    Choice,
    ModelProfile,
    Pins,
    RankBudget,
    RankHardware,
)

ASSUMED_SHARE = 32  # samples for a rank in a step, if the script has not given its batch size
MOST_MICRO_BATCH = 1024  # in that case
_LONG_PASS_SECONDS = 0.2  # of a forward pass. A longer one gains nothing, and would only lengthen the trial
_HALF_MUST_GAIN = 1.1
_CHECKPOINTING_LEVELS = 8
_MOST_RANKS = 4096
_NAMES = {
    "ddp": "DDP, with the whole model on each rank",
    "zero": "DDP with a sharded optimiser",
    "hybrid": "hybrid sharding",
    "fsdp": "FSDP2",
}


class NothingFits(UsageError):
    """No way to train stays within the budget. The message says what it would take."""


@dataclass(frozen=True)
class PlanChooser:
    """The decision, as a pure function of these four."""

    model: ModelProfile
    hardware: RankHardware
    budget: RankBudget
    pins: Pins

    def choose(self) -> Choice:
        """Return the fastest choice that fits, or raise `NothingFits`."""
        fitting = self._fitting()
        if not fitting:
            raise NothingFits(self._what_it_takes())
        return min(fitting, key=self._preference)

    def leanest(self) -> Choice:
        """Return the choice that needs least memory, whether it fits or not."""
        return min(self._smallest(), key=lambda choice: (self.peak(choice), self.seconds(choice)))

    def peak(self, choice: Choice) -> int:
        """Estimate all the memory of a rank."""
        return self.budget.in_use + costs.peak_memory(self.model, self.hardware, choice)

    def seconds(self, choice: Choice) -> float:
        """Estimate the time of a step."""
        return costs.step_seconds(self.model, self.hardware, choice, self._share, self._passes(choice))

    def reasons(self, choice: Choice) -> list[str]:
        """Say why this choice has been made, in a sentence for each part of it."""
        model, budget = self.model, self.budget
        state = round(model.state_ratio * sum(model.trained))
        reasons = [
            f"memory: a rank needs about {show_size(self.peak(choice))} of its {show_size(budget.limit)} "
            f"({budget.source}). {show_size(budget.in_use)} was in use already, the weights take "
            f"{show_size(model.weights)}, and the optimiser's state {show_size(state)}",
            f"sharding: {self._why_sharding(choice)}",
            f"precision: {choice.precision}, {self._why_precision(choice)}",
            f"checkpointing: {choice.checkpointing} of {counted(len(model.blocks), 'block')}, "
            + self._why_checkpointing(choice),
            f"micro-batch: {choice.micro_batch}, {self._why_micro_batch(choice)}",
        ]
        if budget.with_snapshots is not None:
            snapshots = costs.snapshot_memory(model, self.hardware, budget, choice)
            reasons.append(f"snapshots: {show_size(snapshots)} more is left for a State's saves")
        if choice.fixes_mmap_threshold:
            cost = self.seconds(choice) / self.seconds(replace(choice, fixes_mmap_threshold=False)) - 1
            reasons.append(f"heap: glibc's mmap threshold is fixed to save memory, for about {cost:.0%} more time")
        if model.has_batch_norm:
            reasons.append(
                "batch normalisation: its statistics are those of all ranks' micro-batches together, and so those of "
                f"the global batch if that has at most {choice.micro_batch * self.hardware.ranks:,} samples"
            )
        return reasons

    @property
    def _share(self) -> int:
        return math.ceil(self.pins.batch_size / self.hardware.ranks) if self.pins.batch_size else ASSUMED_SHARE

    def _passes(self, choice: Choice) -> float:
        passes = self._share / choice.micro_batch
        return math.ceil(passes) if self.pins.batch_size else max(passes, 1)

    def _preference(self, choice: Choice) -> tuple[float, float]:
        """Splitting a batch changes what batch normalisation computes, so avoiding that comes before speed."""
        return self._passes(choice) if self.model.has_batch_norm else 0, self.seconds(choice)

    def _fits(self, choice: Choice) -> bool:
        return costs.fits(self.model, self.hardware, self.budget, choice)

    def _fitting(self) -> list[Choice]:
        return [one for choice in self._smallest() if self._fits(choice) for one in self._grown(choice)]

    def _smallest(self) -> Iterator[Choice]:
        """Every choice that the pins allow, at its least micro-batch. The plainest come first, and so win a tie."""
        size = self.pins.micro_batch or 1
        if self.model.has_batch_norm and not self.pins.micro_batch:
            size = self._share if self.pins.batch_size else 2
        heaps = [False] if self.hardware.is_gpu else [False, True]
        parts = itertools.product(self._shardings(), self._precisions(), self._checkpointings(), heaps)
        for (sharding, shards), precision, blocks, is_fixed in parts:
            yield Choice(sharding, shards, precision, blocks, size, is_fixed)

    def _grown(self, choice: Choice) -> list[Choice]:
        """Give a choice that fits its largest useful micro-batch, and the largest whose tensors glibc would reuse."""
        if self.pins.micro_batch:
            return [choice]
        sizes = range(choice.micro_batch, self._most_micro_batch(choice) + 1)
        size = sizes[bisect.bisect(sizes, False, key=lambda one: not self._fits(replace(choice, micro_batch=one))) - 1]
        in_heap = bisect.bisect(sizes, costs.MOST_HEAP_BYTES, key=self.model.passes[choice.precision].largest.at)
        found = [size, min(size, sizes[in_heap - 1])] if in_heap and not self.hardware.is_gpu else [size]
        if self.pins.batch_size:  # as many passes, of even sizes
            found = [math.ceil(self._share / math.ceil(self._share / one)) for one in found]
        return [replace(choice, micro_batch=one) for one in dict.fromkeys(found)]

    def _most_micro_batch(self, choice: Choice) -> int:
        if self.pins.batch_size:
            return self._share
        size, seconds = ASSUMED_SHARE, self.model.passes[choice.precision].seconds
        while size < MOST_MICRO_BATCH and (self.model.has_batch_norm or seconds.at(2 * size) < _LONG_PASS_SECONDS):
            size *= 2
        return size

    def _shardings(self) -> list[tuple[str, int]]:
        ranks, on_node, pinned = self.hardware.ranks, self.hardware.ranks_on_node, self.pins.sharding
        if ranks == 1:
            return [("ddp", 1)]
        group = on_node if 1 < on_node < ranks else None
        if pinned and pinned in self.model.obstacles:
            raise UsageError(f'sharding="{pinned}" cannot be used, since {self.model.obstacles[pinned]}')
        if pinned == "hybrid" and not group:
            group = max((size for size in range(2, ranks) if not ranks % size), default=None)
            pinned = "hybrid" if group else "fsdp"
        shards = {"ddp": 1, "zero": 1, "hybrid": group, "fsdp": ranks}
        allowed = (name for name in SHARDINGS if pinned in (None, name) and name not in self.model.obstacles)
        return [(name, count) for name in allowed if (count := shards[name])]

    def _precisions(self) -> list[str]:
        if self.pins.precision:
            return [self.pins.precision]
        return [FULL, HALF] if self._gain_of_half() > _HALF_MUST_GAIN else [FULL]

    def _gain_of_half(self) -> float:
        if not self.model.passes.keys() >= {FULL, HALF}:
            return 0
        full, half = (self.model.passes[name].seconds.at(self._share) for name in (FULL, HALF))
        return full / max(half, 1e-9)

    def _checkpointings(self) -> list[int]:
        blocks, pinned = len(self.model.blocks), self.pins.checkpointing
        if pinned is not None:
            return [blocks if pinned is True else min(int(pinned), blocks)]
        return sorted({math.ceil(blocks * level / _CHECKPOINTING_LEVELS) for level in range(_CHECKPOINTING_LEVELS + 1)})

    def _why_sharding(self, choice: Choice) -> str:
        ranks, name = self.hardware.ranks, _NAMES[choice.sharding]
        if ranks == 1:
            return "none, since there is one rank"
        name += f" in groups of {choice.shards}" * (choice.sharding == "hybrid") + f", on {ranks} ranks"
        if self.pins.sharding == choice.sharding:
            return f"{name}, as pinned"
        if self.pins.sharding:
            return f"{name}, which cannot be put in equal groups for hybrid sharding"
        others = []
        for other, _ in self._shardings():
            if other != choice.sharding:
                others.append(f"{other} {replace(self, pins=replace(self.pins, sharding=other))._against(choice)}")
        others += [f"{other} cannot be used, since {why}" for other, why in self.model.obstacles.items()]
        return "; ".join([name, *others])

    def _against(self, chosen: Choice) -> str:
        """Compare the best that these pins allow with what has been chosen."""
        fitting = self._fitting()
        if not fitting:
            return f"would need {show_size(self._least_memory())}"
        best = min(fitting, key=self._preference)
        if self._preference(best)[0] > self._preference(chosen)[0]:
            return "would split the batch further"
        return f"would take about {self.seconds(best) / self.seconds(chosen):.2f} times as long"

    def _why_precision(self, choice: Choice) -> str:
        gain = self._gain_of_half()
        if self.pins.precision:
            return "as pinned, or as the job began"
        if choice.precision == HALF:
            return f"by autocast, which is {gain:.1f} times as fast here. Weights and their updates stay as they are"
        return f"since bfloat16 is {gain:.1f} times as fast here" if gain else "since bfloat16 would be no faster here"

    def _why_checkpointing(self, choice: Choice) -> str:
        if self.pins.checkpointing is not None:
            return "as pinned"
        if not choice.checkpointing:
            return "since recomputing would only take time"
        return f"since training with none {replace(self, pins=replace(self.pins, checkpointing=0))._against(choice)}"

    def _why_micro_batch(self, choice: Choice) -> str:
        if self.pins.micro_batch:
            return "as pinned"
        if self.pins.batch_size:
            return f"for {counted(int(self._passes(choice)), 'piece')} of a rank's {counted(self._share, 'sample')}"
        has_room = self._fits(replace(choice, micro_batch=choice.micro_batch + 1))
        why = "a larger one gains little" if has_room else "no more fit"
        return f"since {why}. With no batch_size=, times are for {ASSUMED_SHARE} samples on a rank"

    def _least_memory(self) -> int:
        def needed(choice: Choice) -> int:
            counts = self.budget.with_snapshots is not None
            return self.peak(choice) + counts * costs.snapshot_memory(self.model, self.hardware, self.budget, choice)

        return min(map(needed, self._smallest()))

    def _least_ranks(self, model: ModelProfile) -> int | None:
        def is_enough(ranks: int) -> bool:
            more = replace(self, model=model, hardware=replace(self.hardware, ranks=ranks))
            return any(map(more._fits, more._smallest()))

        counts = range(self.hardware.ranks, _MOST_RANKS + 1)
        at = bisect.bisect(counts, False, key=is_enough)
        return counts[at] if at < len(counts) else None

    def _what_it_takes(self) -> str:
        budget, ranks = self.budget, self.hardware.ranks
        needed = f"{math.ceil(self._least_memory() / 2**20)}M"
        said = (
            f"no plan fits in {show_size(budget.limit)} a rank ({budget.source}), of which {show_size(budget.in_use)} "
            f"is in use already. It would take {needed} a rank on {counted(ranks, 'rank')}"
        )
        enough, on_meta = self._least_ranks(self.model), self._least_ranks(replace(self.model, resident=0))
        if enough or on_meta:
            said += f", or {enough or on_meta} ranks with this much"
            said += "" if enough else " and a model that is made on the meta device"
        else:
            said += "; more ranks would not do"
        said += "".join(f". {name} cannot be used, since {why}" for name, why in self.model.obstacles.items())
        if self.model.has_batch_norm and self.pins.batch_size and not self.pins.micro_batch:
            said += ". Batch normalisation needs the whole batch at once; pin micro_batch= to normalise over less"
        pinned = [name for name in ("sharding", "checkpointing", "micro_batch") if getattr(self.pins, name) is not None]
        return said + f". That is with {' and '.join(pinned)} as pinned" * bool(pinned)
