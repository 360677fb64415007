"""The security check: pip-audit on the packages that a build holds. It runs outside, so the build need not carry it."""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, time, timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from covey.core.errors import sample
from covey.runtimes.catalogue import Allowance
from covey.runtimes.checking.sanity import installed
from covey.runtimes.checking.subject import BuildUnderTest, CheckFailed, CheckPassed, CheckSkipped
from covey.runtimes.execution import tools

GOOD_FOR = timedelta(days=7)  # since advisories come out for packages that have not changed


def security(subject: BuildUnderTest) -> CheckPassed:
    """Check that no installed package has an advisory, other than those that the recipe allows."""
    if not find_spec("pip_audit"):
        raise CheckSkipped("pip-audit is missing; run pip install '.[audit]' in Covey's folder")
    return judge(_audit(installed(subject), subject.advisories), subject.recipe.allow, datetime.now(UTC))


def judge(packages: Sequence[Mapping[str, Any]], allowances: Sequence[Allowance], now: datetime) -> CheckPassed:
    """Give the verdict on pip-audit's report. A pass expires with the first allowance that it has used."""
    ends: dict[str, datetime] = {}
    for one in sorted(allowances, key=lambda one: one.until):
        ends[one.id.strip().upper()] = datetime.combine(one.until, time.max, UTC)
    problems, allowed, until = [], list[str](), now + GOOD_FOR
    for package in packages:
        for advisory in package.get("vulns", ()):
            names = {name.upper() for name in (advisory["id"], *advisory.get("aliases", ()))}
            end = max((ends[name] for name in names & ends.keys()), default=None)
            if end and end > now:
                allowed, until = [*allowed, advisory["id"]], min(until, end)
                continue
            fix = f", fixed in {advisory['fix_versions'][0]}" if advisory["fix_versions"] else ""
            lapse = f", allowed only until {end:%F}" if end else ""
            problems.append(f"{package['name']} {package['version']} has {advisory['id']}{fix}{lapse}")
    if problems:
        raise CheckFailed("; ".join(problems))
    passed_over = [package["name"] for package in packages if "skip_reason" in package]
    if passed_over:
        raise CheckSkipped(f"pip-audit could not audit {sample(passed_over)}")
    return CheckPassed(f"{len(packages)} packages audited" + f"; allowed: {sample(allowed)}" * bool(allowed), until)


def _audit(versions: Mapping[str, str], service: str | None) -> Any:
    with tempfile.TemporaryDirectory(prefix="covey-") as scratch:
        # Advisories know torch 2.13.0, and not 2.13.0+cpu.
        pins = "".join(f"{name}=={version.partition('+')[0]}\n" for name, version in versions.items())
        Path(scratch, "pins.txt").write_text(pins)
        options = ["--requirement=pins.txt", "--no-deps", "--disable-pip", "--vulnerability-service=osv"]
        options += ["--format=json", "--output=report.json", "--cache-dir=cache", "--progress-spinner=off"]
        options += [f"--osv-url={service}"] if service else []
        answer = tools.call([sys.executable, "-Pm", "pip_audit", *options], cwd=Path(scratch))
        report = Path(scratch, "report.json")
        if not report.exists():  # its status is 1 for a finding too
            raise CheckSkipped(
                f"the advisory service is unreachable, or gave no report ({answer.cause.partition(':')[0]})"
            )
        return json.loads(report.read_bytes())["dependencies"]
