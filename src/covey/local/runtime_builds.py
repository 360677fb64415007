"""The steps of `covey runtime build` and `covey runtime test`.

They are here, above `covey.runtimes`, because both may have to submit jobs. Each imports only its own half of it.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from covey.core.console.terminal import say
from covey.jobs.kinds.runtime import run_runtime_job
from covey.protocol.runtimes import Build
from covey.protocol.states import Check, PromotionStage
from covey.runtimes.catalogue import Recipe
from covey.runtimes.execution.containers.registry import normal_registry
from covey.runtimes.ledger import RuntimeLedger

if TYPE_CHECKING:
    from covey.runtimes.checking.suite import CheckFinding


def build_runtime(
    ledger: RuntimeLedger,
    recipe: Recipe,
    builder: str | None,
    registry: str | None,
    *,
    upgrade: bool,
    on_coordinator: str | None,
) -> Build:
    """Build a runtime, here or as a job on that coordinator. Record the build unless it repeats the latest one."""
    from covey.runtimes.building import build as building
    from covey.runtimes.building import on_node

    history = ledger.history(recipe.name)
    registry = normal_registry(registry) if registry else None
    request = building.BuildRequest(recipe, builder, registry, upgrade, building.earlier_lock(recipe, history))
    if on_coordinator:
        built = on_node.build_as_job(request, partial(run_runtime_job, on_coordinator))
    else:
        built = building.build(request)
    if not built.repeats(history.build()):
        ledger.add(recipe.name, built)
    return built


def check_runtime(
    ledger: RuntimeLedger,
    recipe: Recipe,
    selector: str,
    checks: Sequence[Check] | None,
    server: str | None,
    advisories: str | None,
    *,
    again: bool,
) -> tuple[Build, list["CheckFinding"]]:
    """Run a build's checks, or only `checks`. Return the build, and what each check has found.

    `selector` is the stage or digest that picks the build. If it is empty, the latest is taken.
    """
    from covey.runtimes.checking import suite
    from covey.runtimes.checking.subject import BuildUnderTest

    history = ledger.history(recipe.name)
    built = history.select(selector, PromotionStage.DEV)
    if built.recipe != recipe.digest:
        say(f"{recipe.name} has changed in the catalogue since this build, {built.runtime}")
    elif (built.checks, built.tags) != (recipe.required, recipe.templates()) and built is history.build():
        built = built.model_copy(update={"checks": recipe.required, "tags": recipe.templates()})
        ledger.add(recipe.name, built)
    wanted = Recipe(**{**dict(recipe), "checks": checks or built.checks}).required
    # A private coordinator knows of no other's promotions, so the build goes by its first stage.
    runtime = history.as_of(built).model_copy(update={"stage": PromotionStage.DEV})
    run_here = partial(run_runtime_job, None)
    run_on_coordinator = partial(run_runtime_job, server) if server else None
    subject = BuildUnderTest(recipe, built, runtime, run_here, run_on_coordinator, advisories)
    return built, list(suite.run(subject, wanted, ledger, again=again))
