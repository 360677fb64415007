"""Reading an app's requirements from a PEP 723 block, a pyproject.toml or a requirements.txt, and checking them."""

import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from covey.core.errors import UsageError
from covey.core.secrets.secret_finder import hide_urls
from covey.core.text import toml

_URL = re.compile(r"(?:git\+(?:https?|ssh|file|git)|https?|file)://[!-~]+")
_EDITABLE = re.compile(r"^(?:-e|--editable[= ])\s*")  # nobody edits a node's copy


class _Dynamic(UsageError):
    pass


def declared(entry: Path, *, may_be_dynamic: bool = False) -> list[str]:
    """The dependencies in the entry's script block, or else in the pyproject.toml beside it, less Covey itself."""
    try:
        return declared_in(entry, _read(entry))
    except _Dynamic:
        if may_be_dynamic:
            return []
        raise


def declared_in(entry: Path, text: str) -> list[str]:
    """As `declared`, for an entry whose text has been read."""
    block = _script_block(entry, text)
    if block is not None:
        where = f"the script block of {entry.name}"
        return _dependencies(_parse(block, where), where)
    pyproject = entry.with_name("pyproject.toml")
    return of_project(pyproject) if pyproject.is_file() else []


def of_project(pyproject: Path) -> list[str]:
    """The dependencies in a pyproject.toml."""
    where, table = pyproject.name, read_toml(pyproject).get("project", {})
    if not isinstance(table, dict):
        raise UsageError(f"'project' in {where} must be a table; write it as [project]")
    dynamic = table.get("dynamic")
    if isinstance(dynamic, list) and "dependencies" in dynamic:
        raise _Dynamic(f"{where} has dynamic dependencies, which Covey cannot read; list them under [project]")
    return _dependencies(table, where)


def of_file(path: Path) -> list[str]:
    """The requirements in a requirements.txt and the files that it includes. Pip's other options are refused."""
    wanted, queue, seen = list[str](), [path], set[Path]()
    while queue:
        path = queue.pop()
        place = Path(os.path.realpath(path))
        if place in seen:
            continue
        seen.add(place)
        for line in "\n".join(read_text(path).splitlines()).replace("\\\n", " ").split("\n"):
            line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", line).strip()
            if not line.expandtabs().replace("\xa0", " ").isprintable():
                shown = hide_urls(line)[:60]
                raise UsageError(f"{path.name} has the unreadable line {shown!r}; save it with the encoding UTF-8")
            included = re.fullmatch(r"(?:-r|--requirement[= ])\s*(.+)", line)
            if included:
                queue.append(path.parent / included[1].strip("'\""))
            elif line.startswith("-") and not _EDITABLE.match(line):
                raise UsageError(
                    f"{path.name} has the option {line.split()[0]}; list packages alone, and set indexes on the nodes"
                )
            elif line:
                wanted += checked([_EDITABLE.sub("", line)], path.name)
    return wanted


def of_installed(folder: Path) -> list[str]:
    """What the packages in a folder depend on, with no extra."""
    lines = [line for found in metadata.distributions(path=[str(folder)]) for line in found.requires or ()]
    return checked([line for line in lines if _applies(Requirement(line), "")], "the package")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, or raise `UsageError`."""
    return _parse(_read(path), path.name)


def read_text(path: Path) -> str:
    """Read a text file as editors and shells save it, which for Windows PowerShell is UTF-16."""
    import webencodings

    with _reading(path):
        return str(webencodings.decode(path.read_bytes(), "utf-8")[0])


def name_of(line: str) -> str:
    """The package's name, or its URL if the line gives no other."""
    return line if _URL.fullmatch(line) else canonicalize_name(Requirement(line).name)


def missing(lines: Iterable[str]) -> list[str]:
    """The requirements that this process's environment does not meet."""
    return [line for line in lines if _URL.fullmatch(line) or not _is_met(Requirement(line), "")]


def unmet(lines: Iterable[str], versions: Mapping[str, str], python: str) -> list[str]:
    """The requirements that a lock with these versions does not meet. Their extras are not checked."""

    def is_met(need: Requirement) -> bool:
        if not _applies(need, "", python_version=python):
            return True
        name = canonicalize_name(need.name)
        version = versions.get(name) or versions.get(f"{name}-cpu")  # as tensorflow-cpu stands for tensorflow
        return bool(version and not need.url and need.specifier.contains(version, prereleases=True))

    return [line for line in lines if _URL.fullmatch(line) or not is_met(Requirement(line))]


def pip(lines: Iterable[str]) -> str:
    """The command that installs these requirements, to show to a user."""
    return shlex.join(["pip", "install", *lines])


def _applies(requirement: Requirement, extra: str, **environment: str) -> bool:
    try:
        return not requirement.marker or requirement.marker.evaluate({"extra": extra, **environment})
    except (ValueError, KeyError) as error:
        raise UsageError(f"the condition in {str(requirement)!r} cannot be decided: {error}") from None


def _is_met(requirement: Requirement, extra: str) -> bool:
    if not _applies(requirement, extra):
        return True
    try:
        found = metadata.distribution(requirement.name)
    except metadata.PackageNotFoundError:
        return False
    if requirement.url or not requirement.specifier.contains(found.version, prereleases=True):
        return False
    optional = [Requirement(line) for line in found.requires or () if requirement.extras and "extra" in line]
    return all(_is_met(need, extra) for need in optional for extra in requirement.extras)


def _dependencies(table: dict[str, Any], where: str) -> list[str]:
    _check_python(table.get("requires-python", ""), where)
    lines = table.get("dependencies", [])
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise UsageError(f"'dependencies' in {where} must be a list of strings, such as [\"scipy>=1.14\"]")
    return checked(lines, where)


def checked(lines: Iterable[str], where: str) -> list[str]:
    """Validate requirements, and put in place of Covey itself what its extras add. `where` names them in an error."""
    # Covey is not on PyPI, so whatever has that name there is a stranger's.
    wanted = []
    for line in map(_with_name_first, lines):
        if _URL.fullmatch(line):
            wanted.append(line)
            continue
        requirement = _requirement(line, where)
        is_ours = canonicalize_name(requirement.name) == "covey"
        wanted += (
            [need for extra in sorted(requirement.extras) for need in _extra(extra)] if is_ours else [line.strip()]
        )
    return wanted


def _with_name_first(line: str) -> str:
    """Turn pip's older `URL#egg=name` into `name @ URL`."""
    line = line.strip()
    found = _URL.match(line)
    address, _, fragment = found[0].removesuffix(";").partition("#") if found else ("", "", "")
    fields = fragment.split("&")
    egg = next((field for field in fields if field.startswith("egg=")), None)
    if not (found and egg):
        return line
    name = re.split(r"==|-(?=\d+\.\d)", unquote(egg.removeprefix("egg=")))[0]  # some add a version
    others = "&".join(field for field in fields if field != egg)
    marker = line[found.end() :].strip(" ;")
    return f"{name} @ {address}" + f"#{others}" * bool(others) + f" ; {marker}" * bool(marker)


def of_covey() -> list[str]:
    """Covey's own requirements. In a runtime there are none, since Covey is copied there and not installed."""
    return [line for found in metadata.distributions(name="covey") for line in found.requires or ()]


def _extra(name: str) -> list[str]:
    """What `covey[name]` adds."""
    needs = [(line.partition(";")[0].strip(), Requirement(line).marker) for line in of_covey()]
    return [need for need, marker in needs if marker and marker.evaluate({"extra": name})]


def _read(path: Path) -> str:
    with _reading(path):
        return path.read_text(encoding="utf-8-sig", errors="replace")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check its path and permissions") from None


def _script_block(entry: Path, text: str) -> str | None:
    lines = text.split("\n")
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
        return toml.parse(text)
    except toml.BadToml as error:
        raise UsageError(f"{where} is not valid TOML: {error}; correct it, or save it as UTF-8") from None


def _check_python(wanted: object, where: str) -> None:
    try:
        running = ".".join(map(str, sys.version_info[:3]))
        fits = SpecifierSet(wanted).contains(running) if isinstance(wanted, str) else None
    except ValueError:  # some numbers are read only when they are compared
        fits = None
    if fits is None:
        raise UsageError(f"'requires-python' in {where} is {wanted!r}; write a range such as \">=3.11\"")
    if not fits:
        raise UsageError(
            f"{where} requires Python {wanted}, and Covey runs on Python {platform.python_version()} here; "
            "widen 'requires-python', or install Covey under a Python that fits"
        )


def _requirement(line: str, where: str) -> Requirement:
    try:
        requirement = Requirement(line.strip())
        for specifier in requirement.specifier:
            specifier.contains("1")  # which reads its numbers
        return requirement
    except (ValueError, SyntaxError, RecursionError) as error:  # packaging lets all these out of a marker
        if line.startswith((".", "/", "~")) or re.fullmatch(r"[^@]*\.whl", line):
            raise UsageError(
                f"{line!r} in {where} is a path, which the nodes may not have; send a project with --package or "
                "--source, or write 'name @ file:///path' for what they do have"
            ) from None
        reason = str(error).partition("\n")[0]
        example = "name @ git+https://host/repository" if "://" in line or "git@" in line else "scipy>=1.14"
        raise UsageError(f"{line!r} in {where} is not a requirement ({reason}); write it like {example!r}") from None
