"""What an app says that it needs, in a PEP 723 block or a pyproject.toml."""

import platform
import sys
import tomllib
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from covey.core.errors import UsageError


def declared(entry: Path) -> list[str]:
    """The dependencies in the entry's script block, or else in the pyproject.toml beside it, less Covey itself."""
    pyproject = entry.with_name("pyproject.toml")
    if (block := _script_block(entry)) is not None:
        where = f"the script block of {entry.name}"
        table = _parse(block, where)
    elif pyproject.is_file():
        where = pyproject.name
        table = _parse(_read(pyproject), where).get("project", {})
        if not isinstance(table, dict):
            raise UsageError(f"'project' in {where} must be a table; write it as [project]")
        if isinstance(dynamic := table.get("dynamic"), list) and "dependencies" in dynamic:
            raise UsageError(f"{where} has dynamic dependencies, which Covey cannot read; list them under [project]")
    else:
        return []
    _check_python(table.get("requires-python", ""), where)
    lines = table.get("dependencies", [])
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise UsageError(f"'dependencies' in {where} must be a list of strings, such as [\"scipy>=1.14\"]")
    # Covey is not on PyPI, so whatever has that name there is a stranger's.
    wanted = []
    for line in lines:
        requirement = _requirement(line, where)
        is_ours = canonicalize_name(requirement.name) == "covey"
        wanted += (
            [need for extra in sorted(requirement.extras) for need in _extra(extra)] if is_ours else [line.strip()]
        )
    return wanted


def _extra(name: str) -> list[str]:
    """What `covey[name]` adds."""
    needs = [(line.partition(";")[0].strip(), Requirement(line).marker) for line in metadata.requires("covey") or ()]
    return [need for need, marker in needs if marker and marker.evaluate({"extra": name})]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check its path and permissions") from None


def _script_block(entry: Path) -> str | None:
    lines = _read(entry).split("\n")
    starts = [number for number, line in enumerate(lines) if line.rstrip() == "# /// script"]
    if not starts:
        return None
    if len(starts) > 1:
        raise UsageError(f"{entry.name} has more than one '# /// script' block; merge them")
    body = [line[2:] for line in takewhile(lambda line: line == "#" or line[:2] == "# ", lines[starts[0] + 1 :])]
    ends = [number for number, line in enumerate(body) if line.rstrip() == "///"]
    if not ends:
        raise UsageError(
            f"the script block of {entry.name} is not closed; begin each of its lines with '# ' and end it with '# ///'"
        )
    return "\n".join(body[: ends[-1]])


def _parse(text: str, where: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{where} is not valid TOML: {error}; correct it") from None


def _check_python(wanted: object, where: str) -> None:
    try:
        versions = SpecifierSet(wanted) if isinstance(wanted, str) else None
    except InvalidSpecifier:
        versions = None
    if versions is None:
        raise UsageError(f"'requires-python' in {where} is {wanted!r}; write a range such as \">=3.11\"")
    if not versions.contains(".".join(map(str, sys.version_info[:3]))):
        raise UsageError(
            f"{where} requires Python {wanted}, and Covey runs on Python {platform.python_version()} here; "
            "widen 'requires-python', or install Covey under a Python that fits"
        )


def _requirement(line: str, where: str) -> Requirement:
    try:
        return Requirement(line.strip())
    except InvalidRequirement as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"{line!r} in {where} is not a requirement ({reason}); write it like 'scipy>=1.14'") from None
