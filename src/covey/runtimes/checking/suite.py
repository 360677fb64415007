"""Running a build's checks, and reusing what they have found before."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from covey.core.console.terminal import clipped, say
from covey.protocol.runtimes import CheckResult, CheckVerdict
from covey.protocol.states import Check
from covey.runtimes.checking import contracts, sanity, security, training
from covey.runtimes.checking.subject import PROBES, BuildUnderTest, CheckFailed, CheckPassed, CheckSkipped
from covey.runtimes.ledger import RuntimeLedger

_CHECKS: dict[Check, tuple[Callable[[BuildUnderTest], CheckPassed], list[str]]] = {  # with the probes that each uses
    Check.SANITY: (sanity.sanity, ["inventory"]),
    Check.UNIT: (training.unit, ["train"]),
    Check.SECURITY: (security.security, ["inventory"]),
    Check.TELEMETRY: (training.telemetry, ["listen", "train"]),
    Check.CONTRACT: (contracts.contract, ["conventions", "federated"]),
    Check.GPU: (training.gpu, ["train"]),
    Check.ALL_REDUCE: (contracts.all_reduce, ["reduce"]),
}


class CheckFinding(NamedTuple):
    """A check's result, and whether it comes from an earlier run."""

    result: CheckResult
    is_reused: bool


def run(
    subject: BuildUnderTest, checks: Sequence[Check], ledger: RuntimeLedger, *, again: bool
) -> Iterator[CheckFinding]:
    """Run these checks, or reuse their results unless `again`.

    Each result is recorded as it comes. A skip is never reused.
    """
    name, digest = subject.runtime.name, subject.runtime.digest
    history = ledger.history(name)
    for check in checks:
        earlier, key = history.result(digest, check, datetime.now(UTC)), _key(subject, check)
        if earlier and earlier.key == key and earlier.verdict is not CheckVerdict.SKIPPED and not again:
            yield CheckFinding(earlier, True)
            continue
        say(f"checking {check}")
        began, until = time.monotonic(), None
        try:
            verdict, (detail, until) = CheckVerdict.PASSED, _CHECKS[check][0](subject)
        except (CheckFailed, CheckSkipped) as error:
            verdict = CheckVerdict.FAILED if isinstance(error, CheckFailed) else CheckVerdict.SKIPPED
            detail = str(error)
        seconds, detail = round(time.monotonic() - began, 2), clipped(detail, 2000)
        result = CheckResult(
            digest=digest, check=check, key=key, verdict=verdict, detail=detail, seconds=seconds, until=until
        )
        ledger.add(name, result)
        yield CheckFinding(result, False)


def _key(subject: BuildUnderTest, check: Check) -> str:
    """A hash of a check's code, trainer and allow-list. A result is reused only while that stays the same."""
    function, probes = _CHECKS[check]
    paths = [Path(function.__code__.co_filename), *(PROBES / f"{probe}.py" for probe in probes)]
    paths += [subject.recipe.trainer_file] * bool({"train", "reduce"} & {*probes})
    settings = repr([subject.recipe.allow, subject.advisories]) if check is Check.SECURITY else ""
    return hashlib.sha256(b"\0".join([settings.encode(), *map(Path.read_bytes, paths)])).hexdigest()
