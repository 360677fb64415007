"""Coming to a plan together: recall it, or else measure, choose and try until a choice has passed its trial."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from covey.core import linux
from covey.core.console.terminal import say
from covey.core.errors import CoveyError, UsageError
from covey.core.text.units import show_size
from covey.elastic import launcher_connection
from covey.elastic.parallel import remembering
from covey.elastic.parallel.applying.blocks import find_blocks, size_of
from covey.elastic.parallel.deciding import costs
from covey.elastic.parallel.deciding.choosing import NothingFits, PlanChooser
from covey.elastic.parallel.deciding.facts import FULL, HALF, Choice, Pins, RankBudget
from covey.elastic.parallel.measuring import hardware, memory, profiling
from covey.elastic.parallel.measuring.stand_ins import TrialRunner
from covey.elastic.parallel.measuring.trial import try_choice
from covey.elastic.parallel.remembering import RememberedPlan
from covey.elastic.training import generators
from covey.elastic.training.world import Collectives

_MOST_TRIALS = 12
_MOST_GROWTH = 4  # of the micro-batch from one trial to the next, so that a wrong estimate shows while it is harmless


class Planner:
    """Finds the plan for one call of `parallelize`. Every rank has one, and all come to the same plan."""

    def __init__(self, runner: TrialRunner, world: Collectives, pins: Pins, limit: int | None, number: int) -> None:
        self._runner, self._world, self._pins, self._limit, self._number = runner, world, pins, limit, number
        self._model, self._device, self._blocks = runner.model, runner.device, find_blocks(runner.model)
        weights = [(name, [*one.shape], str(one.dtype)) for name, one in self._model.named_parameters()]
        kinds = [(one.requires_grad, one.is_meta) for one in self._model.parameters()]
        self._digest, buffers = _digest(weights), [[*one.shape] for one in self._model.buffers()]
        terms = {"the model's digest": _digest([weights, kinds, buffers]), "memory": limit, **asdict(pins)}
        world.check_same("elastic.parallelize", terms | {"the device": self._device.type})
        self._nodes = hardware.ranks_by_node(world)
        launcher = launcher_connection.current
        arguments = self._on_all(lambda: _digest(launcher and launcher.invocation.arguments))[0]
        self._setting = _digest([terms, self._device.type, self._nodes, arguments, len(self._blocks)])

    def plan(self, make_optimizer: Callable[[Any], Any]) -> RememberedPlan:
        """Return the remembered plan if it still holds, and otherwise a new one."""
        before, has_failed = remembering.recall(self._number), remembering.has_failed(self._number)
        budget, ceiling = self._budget(), None
        if before and before.model == self._digest:
            if not has_failed and before.holds(self._setting, budget.limit, budget.in_use):
                return replace(before, reasons=[*before.reasons, "remembered: this start has made no trial"])
            self._keep_precision(before.choice.precision)
            ceiling = before.next_ceiling(self._setting, budget.limit, has_failed=has_failed)
        chooser, numbers = self._measure(make_optimizer, budget)
        plan = self._try_until_fit(chooser, numbers, ceiling)
        self._remember(plan)
        if not self._world.rank:
            say("\n  ".join(["covey: the plan", *plan.reasons]))
        return plan

    def _keep_precision(self, began_in: str) -> None:
        launcher, pinned = launcher_connection.current, self._pins.precision
        is_under_way = any(self._on_all(lambda: bool(launcher and launcher.snapshot is not None)))
        if is_under_way and pinned not in (None, began_in) and not (launcher and launcher.invocation.force):
            raise UsageError(f"the job has trained in {began_in}, and {pinned} is pinned now; --force changes over")
        if is_under_way and not pinned:
            self._pins = replace(self._pins, precision=began_in)

    def _budget(self) -> RankBudget:
        """Return the budget of the rank that has least room."""
        tensors = (*self._model.parameters(), *self._model.buffers())
        held = size_of(tensor for tensor in tensors if tensor.device == self._device)
        on_node = next(len(ranks) for ranks in self._nodes if self._world.rank in ranks)
        find = partial(memory.find_budget, self._limit, self._device, held, on_node, len(self._nodes))
        budgets = [RankBudget(**one) for one in self._on_all(lambda: asdict(find()))]
        return min(budgets, key=lambda one: one.limit - one.in_use)

    def _measure(self, make_optimizer: Callable[[Any], Any], budget: RankBudget) -> tuple[PlanChooser, list[int]]:
        model, device, pins = self._model, self._device, self._pins
        may_halve = all(self._on_all(partial(hardware.has_fast_bfloat16, device)))
        may_halve &= all(str(one.dtype) == "torch.float32" for one in model.parameters() if one.requires_grad)
        precisions = [pins.precision] if pins.precision else [FULL, HALF] if may_halve else [FULL]
        room = budget.limit - budget.in_use - size_of(one for one in model.parameters() if one.device == device)
        if device.type == "cpu" and room > 64 * size_of(model.parameters()) + (1 << 30):
            linux.keep_freed_memory()
        elif device.type == "cpu":
            linux.fix_mmap_threshold()
        most = pins.micro_batch or (pins.batch_size and -(-pins.batch_size // self._world.size))

        def measure() -> list[Any]:
            with generators.kept():
                optimizer = profiling.measure_optimizer(model, make_optimizer, device)
            return [optimizer, profiling.measure_model(self._runner, self._blocks, precisions, room, most)]

        by_rank = self._on_all(measure)
        if None in by_rank:
            raise NothingFits(
                f"no plan fits: rank {by_rank.index(None)} ran out of memory in a forward pass of a few samples that "
                f"kept no activations. It would take more than its {show_size(budget.limit)}; more ranks would not do"
            )
        optimizers, passes = map(list, zip(*by_rank, strict=True))
        profile, numbers = profiling.joined(model, self._blocks, device, passes, optimizers)
        speeds = hardware.measure_hardware(self._world, self._nodes, device)
        return PlanChooser(profile, speeds, self._budget(), pins), numbers

    def _try_until_fit(self, chooser: PlanChooser, numbers: list[int], ceiling: int | None) -> RememberedPlan:
        """Each trial corrects the estimate of the working memory, and the choice is made again with that."""
        tried: dict[Choice, int] = {}
        largest = 1
        for trials_left in range(_MOST_TRIALS, -1, -1):
            limited, choice, no_room = _choose(chooser, ceiling)
            need = costs.peak_memory(chooser.model, chooser.hardware, choice)
            plan = RememberedPlan(self._digest, self._setting, choice, numbers, [], need, chooser.budget.limit, ceiling)
            key = _as_tried(choice)
            if key in tried and need >= costs.peak_memory(chooser.model, chooser.hardware, choice, tried[key]):
                reasons = limited.reasons(choice)
                reasons += ["snapshots: no plan leaves room for them, so a State would be refused"] * bool(no_room)
                reasons.append(f"trial: a forward and a backward pass took {show_size(tried[key])}")
                return replace(plan, reasons=reasons, no_room_to_save=no_room)
            if not trials_left:
                break
            attempt = replace(choice, micro_batch=min(choice.micro_batch, largest * _MOST_GROWTH))
            self._remember(replace(plan, is_tried=False))
            by_rank = self._try(chooser, attempt, numbers)
            if None in by_rank:
                failed = costs.peak_memory(chooser.model, chooser.hardware, attempt)
                if attempt == chooser.leanest():
                    raise NothingFits(
                        f"no plan fits: rank {by_rank.index(None)} ran out of memory in the trial of the leanest. It "
                        f"would take at least {show_size(chooser.peak(attempt))} a rank, or more ranks"
                    )
                ceiling = int(failed * remembering.LESS_AFTER_FAILURE)
                continue
            working, largest = max(by_rank), max(largest, attempt.micro_batch)
            tried[_as_tried(attempt)] = working
            correction = 1.02 * working / costs.working_memory(replace(chooser.model, correction=1), attempt)
            if attempt == choice and len(tried) > 2:  # from now on it only grows, so that the trials come to an end
                correction = max(correction, chooser.model.correction)
            chooser = replace(chooser, model=replace(chooser.model, correction=max(correction, 0.5)))
        raise CoveyError(f"no plan has passed in {_MOST_TRIALS} trials; make trial= take the same memory each time")

    def _try(self, chooser: PlanChooser, choice: Choice, numbers: list[int]) -> list[Any]:
        if self._device.type == "cpu":
            linux.fix_mmap_threshold()
        model = chooser.model
        ballast = int(costs.lasting_memory(model, chooser.hardware, choice)) - (model.resident or max(model.trained))
        blocks = [self._blocks[number] for number in numbers]
        return self._on_all(partial(try_choice, self._runner, blocks, choice, ballast))

    def _remember(self, plan: RememberedPlan) -> None:
        if not self._world.rank:
            remembering.remember(self._number, plan)

    def _on_all(self, work: Callable[[], Any]) -> list[Any]:
        """Return each rank's result, or None for one that ran out of memory. Any other error is raised on all ranks."""
        failure = None
        try:
            said = {"result": work()}
        except Exception as error:
            failure = None if memory.is_out_of_memory(error) else error
            why = str(error) if isinstance(error, CoveyError) else f"{type(error).__name__}: {error}"
            said = {"error": why[:1000], "is_usage": isinstance(error, UsageError)} if failure else {"result": None}
        by_rank = [json.loads(one) for one in self._world.gathered_once(json.dumps(said).encode())]
        if failure:
            raise failure
        for rank, one in enumerate(by_rank):
            if "error" in one:
                kind = UsageError if one["is_usage"] else CoveyError
                raise kind(f"rank {rank} could not measure the model: {one['error']}")
        return [one["result"] for one in by_rank]


def _choose(chooser: PlanChooser, ceiling: int | None) -> tuple[PlanChooser, Choice, str]:
    """Choose under the ceiling if there is one.

    Return the chooser that has done so, the choice, and what to tell a State if only a script without one fits.
    """
    budget = chooser.budget
    if ceiling is not None:  # which is a guess, and so never rules out the leanest plan
        limit = min(budget.limit, max(budget.in_use + ceiling, chooser.peak(chooser.leanest())))
        budget = replace(budget, limit=limit, source="lowered, since memory has run out")
    no_room = ""
    for one in (budget, chooser.budget) if budget.with_snapshots is not None else ():
        limited = replace(chooser, budget=one)
        try:
            return limited, limited.choose(), ""
        except NothingFits as error:
            no_room = f"with room for a State's snapshots, {error}"
    limited = replace(chooser, budget=replace(budget, with_snapshots=None))
    return limited, limited.choose(), no_room


def _as_tried(choice: Choice) -> Choice:
    """A trial is the same whatever the heap will be."""
    return replace(choice, fixes_mmap_threshold=True)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:16]
