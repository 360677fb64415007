"""From `--runtime NAME` to the one build that all of a job will run in."""

from collections.abc import Iterable
from datetime import UTC, datetime

from covey.core.console.terminal import say
from covey.core.errors import UsageError, sample
from covey.protocol.runtimes import CheckVerdict, Runtime
from covey.protocol.states import PromotionStage
from covey.runtimes import ledger
from covey.runtimes.execution import requirements


def choose(reference: str, server: str | None) -> Runtime:
    """Find the build that `--runtime` names.

    A name alone means the furthest stage that has a build. One that is not promoted must have been tested.
    """
    name, selector = ledger.split(reference)
    with ledger.opened(server) as opened:
        history = opened.history(name)
    build = history.select(selector, *reversed(PromotionStage))
    runtime, verdicts = history.as_of(build), history.verdicts(build, datetime.now(UTC))
    is_tested = CheckVerdict.PASSED in verdicts.values()  # skips alone tell nothing
    for check, verdict in verdicts.items() if runtime.stage is PromotionStage.DEV else ():
        if verdict != CheckVerdict.PASSED and not (verdict == CheckVerdict.SKIPPED and is_tested):
            problem = f"has failed the check {check}" if verdict == CheckVerdict.FAILED else f"has yet to pass {check}"
            raise UsageError(f"{runtime} {problem}; run: covey runtime test {runtime}")
    notes = [f"runtime {runtime}", f"in {runtime.stage}"]
    # A promoted build may have had a waiver, or have failed since.
    for verdict in (CheckVerdict.FAILED, CheckVerdict.SKIPPED):
        checks = [str(check) for check in verdicts if verdicts[check] == verdict]
        if checks:
            notes.append(f"with checks {verdict}: {sample(checks)}")
    say(", ".join(notes))
    return runtime


def check_holds(runtime: Runtime, needs: Iterable[str]) -> None:
    """Raise `UsageError` unless the runtime's lock meets these requirements.

    Nothing is installed on top of a runtime, as it would no longer be what was tested.
    """
    lacking = requirements.unmet(needs, runtime.versions(), runtime.python)
    if lacking:
        raise UsageError(
            f"the runtime {runtime.name} lacks {sample(lacking)}; add to its `packages`, and build it anew"
        )
