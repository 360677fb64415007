"""The sanity check: whether a build is what its record says, and holds nothing that it should not."""

import re
from collections.abc import Iterator
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from covey.core.errors import sample
from covey.runtimes.building.lock import framework_mismatch
from covey.runtimes.checking.subject import BuildUnderTest, CheckFailed, CheckPassed
from covey.runtimes.execution import tools

# Not TOKENIZERS_PARALLELISM, TIKTOKEN_CACHE_DIR or HF_HUB_DISABLE_IMPLICIT_TOKEN=1, which are common in bases.
_SECRET = re.compile(
    r"[^=]*(TOKEN|PASSW(OR)?D|SECRETS?|API_?KEYS?|ACCESS_KEY)(?![A-Z])[^=]*(?<!_DIR)(?<!_FILE)(?<!_PATH)"
    r"=(?!(0|1|true|false)$).+|.*://[^/\s:@]+:[^/\s@]+@.*",
    re.IGNORECASE,
)


def sanity(subject: BuildUnderTest) -> CheckPassed:
    """Check the build's Python, packages, labels and user, and that no credentials or caches are left in it."""
    found = subject.inventory
    versions = installed(subject)
    problems = [*_of_image(subject), *_of_versions(subject, versions), *_of_dependencies(found, versions)]
    problems += [
        f"{kind} are left in it: {sample(found[kind], 4)}" for kind in ("credentials", "caches") if found[kind]
    ]
    if problems:
        raise CheckFailed("; ".join(problems))
    return CheckPassed(f"Python {found['python']} and {len(versions)} packages, as locked")


def installed(subject: BuildUnderTest) -> dict[str, str]:
    """The version of each package that the build really holds, by its canonical name."""
    return {canonicalize_name(one["name"]): one["version"] for one in subject.inventory["packages"]}


def _of_image(subject: BuildUnderTest) -> Iterator[str]:
    engine = subject.execution().engine
    if engine:
        said = tools.ask(engine.program, "image", "inspect", "--format={{json .Config}}", str(subject.runtime.image))
        config = tools.json_in(said)
        labels = config.get("Labels") or {}
        wrong = [name for name, value in subject.build.labels.items() if labels.get(name) != value]
        if wrong:
            yield f"labels are missing or wrong: {sample(wrong)}"
        if (config.get("User") or "0").partition(":")[0] in ("0", "root"):
            yield "it runs as root"
        secrets = [line.partition("=")[0] for line in config.get("Env") or () if _SECRET.fullmatch(line)]
        if secrets:
            yield f"its variables hold credentials: {sample(secrets)}"


def _of_versions(subject: BuildUnderTest, versions: dict[str, str]) -> Iterator[str]:
    locked, python = subject.runtime.versions(), subject.inventory["python"]
    if not python.startswith(f"{subject.runtime.python}."):
        yield f"its Python is {python}, and not {subject.runtime.python}"
    odd = sorted({name for name, _ in locked.items() ^ versions.items()})
    if odd:
        pairs = [f"{name} {versions.get(name, 'missing')} for {locked.get(name, 'none')}" for name in odd]
        yield f"packages differ from the lock: {sample(pairs, 4)}"
    mismatch = framework_mismatch(subject.recipe, versions) if subject.build.recipe == subject.recipe.digest else None
    if mismatch:
        yield mismatch
    if subject.runtime.image and subject.inventory["bill"] != locked:  # an environment travels as its lock alone
        yield "its bill of materials is missing, or is not of its lock"


def _of_dependencies(found: Any, versions: dict[str, str]) -> Iterator[str]:
    unmet, markers = [], {"extra": "", "python_full_version": found["python"]}
    markers["python_version"] = found["python"].rpartition(".")[0]
    for package in found["packages"]:
        for line in package["requires"]:
            try:
                need = Requirement(line)
            except InvalidRequirement:  # old metadata, which installers mend as they can
                continue
            name = canonicalize_name(need.name)
            applies = name != "covey" and (not need.marker or need.marker.evaluate(markers))
            if applies and not (name in versions and need.specifier.contains(versions[name], prereleases=True)):
                unmet.append(f"{package['name']} needs {name}{need.specifier}")
    if unmet:
        yield f"dependencies are not consistent: {sample(unmet, 4)}"
