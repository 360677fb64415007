"""Reads a Flower app's pyproject.toml. This needs no Flower, so a machine without it can submit the app."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.specifiers import SpecifierSet
from pathspec import GitIgnoreSpec

from covey.core.errors import UsageError, sample
from covey.core.storage import places
from covey.core.text import toml
from covey.runtimes.execution import requirements
from covey.runtimes.execution.requirements import read_toml

if TYPE_CHECKING:
    from covey.federated.lifecycle.source import AppFile

TESTED = ">=1.40,<1.43"  # as in the extra `flower`. The adapter stands on private classes, which move
_FAB_SUFFIXES = (".py", ".toml", ".md", ".yaml", ".yml", ".json", ".jsonl")
_PAIR = re.compile(r"""\s*([^\s=]+)\s*=\s*('[^']*'|"(?:[^"\\]|\\.)*"|\S+)""")
_ENTRY = """\
# /// script
# dependencies = {dependencies}
# ///
from pathlib import Path

from covey.flower import adapt

app = adapt(Path(__file__).parent)
"""


@dataclass(frozen=True)
class FlowerProject:
    """A Flower app's folder, with the components, run config and options that its pyproject.toml declares."""

    folder: Path
    server: str  # as in "package.module:name"
    client: str
    config: dict[str, Any]
    supernodes: int | None
    min_clients: int | None  # that must have a part in the run. Without it, all that are asked must
    include: Sequence[str] = ()  # as for `App`
    fab_include: Sequence[str] = ()
    fab_exclude: Sequence[str] = ()

    @classmethod
    def find(cls, given: Path) -> "FlowerProject | None":
        """Read the project if `given` is a Flower app's folder, and return None otherwise.

        A folder that also has an app.py for Covey has been ported, and gives None too.
        """
        path, ours = given / "pyproject.toml", given / "app.py"
        if not path.is_file() or (ours.is_file() and b"covey" in ours.read_bytes()):
            return None
        return (
            cls.read(given) if b"flwr" in path.read_bytes() and _table(read_toml(path), "tool", "flwr", "app") else None
        )

    @classmethod
    def read(cls, folder: Path) -> "FlowerProject":
        """Read the folder's pyproject.toml. Raise `UsageError` if it does not describe a Flower app."""
        path = folder / "pyproject.toml"
        tools = _table(read_toml(path), "tool")
        flwr = _table(tools, "flwr")
        server, client = (_table(flwr, "app", "components").get(name) for name in ("serverapp", "clientapp"))
        if not all(isinstance(name, str) and re.fullmatch(r"[\w.]+:[\w.]+", name) for name in (server, client)):
            raise UsageError(
                f'{path} must name a serverapp and a clientapp under [tool.flwr.app.components], each as "module:name"'
            )
        federation = str(_table(flwr, "federations").get("default", ""))
        supernodes = _table(flwr, "federations", federation, "options").get("num-supernodes")
        config = dict(_flattened(_table(flwr, "app", "config"), str(path)))
        patterns = [
            _patterns(_table(tools, "covey"), "include", path),
            _patterns(_table(flwr, "app"), "fab-include", path),
            _patterns(_table(flwr, "app"), "fab-exclude", path),
        ]
        return cls(folder.resolve(), str(server), str(client), config, supernodes, _min_clients(tools, path), *patterns)

    def offers(self, name: str) -> bool | None:
        """Whether `fab-include` and `fab-exclude` send a file. None if they do not say."""
        wanted, unwanted = self._fab_specs
        if name == "pyproject.toml":
            return None
        if unwanted.match_file(name):
            return False
        if not self.fab_include:
            return None
        # Flower sends no other kind of file, even from a folder that is listed.
        return wanted.match_file(name) and (name.endswith(_FAB_SUFFIXES) or None)

    @cached_property
    def _fab_specs(self) -> tuple[GitIgnoreSpec, GitIgnoreSpec]:
        try:
            return GitIgnoreSpec.from_lines(self.fab_include), GitIgnoreSpec.from_lines(self.fab_exclude)
        except (ValueError, re.error) as error:
            raise UsageError(f"fab-include or fab-exclude in {self.folder / 'pyproject.toml'}: {error}") from None

    def entry(self) -> "AppFile":
        """Return a generated Covey app file that adapts this project. It exists only in memory and in bundles.

        It depends on a tested Flower in place of the app's own pin, and so on no Ray.
        """
        # This imports NumPy, which `covey run` does only after its fork.
        from covey.federated.lifecycle.source import AppFile

        declared = requirements.of_project(self.folder / "pyproject.toml")
        needs = [line for line in declared if requirements.name_of(line) != "flwr"] + [f"flwr{TESTED}"]
        return AppFile(self.folder / "covey_flower_entry.py", _ENTRY.format(dependencies=json.dumps(needs)).encode())

    def overrides(self, run_config: Iterable[str], settings: Mapping[str, str]) -> dict[str, Any]:
        """Parse the user's changes to the run config.

        `--run-config` has Flower's syntax; in `--set`, text needs no quotes.
        """
        found: dict[str, Any] = {}
        for given in run_config:
            is_file = given.endswith(".toml") and "=" not in given
            found |= _flattened(read_toml(places.expanded(given)) if is_file else _parse_pairs(given), "--run-config")
        for name, text in settings.items():
            is_text = isinstance(self.config.get(name, ""), str)
            found |= {name: text} if is_text else _flattened(_parse_pairs(f"{name}={text}"), "--set")
        unknown = sorted(found.keys() - self.config.keys())
        if unknown:
            raise UsageError(
                f"unknown setting {unknown[0]!r}; this app takes: {sample(list(self.config), 40) or 'none'}"
            )
        return found


def check_installed() -> None:
    """Raise `UsageError` unless a tested version of Flower is installed."""
    try:
        found = metadata.version("flwr")
    except metadata.PackageNotFoundError:
        found = None
    if found is None or found not in SpecifierSet(TESTED):
        here = f"flwr {found}" if found else "no flwr"
        raise UsageError(f"this is a Flower app, and there is {here} here. Run: {requirements.pip([f'flwr{TESTED}'])}")


def _min_clients(tools: Mapping[str, Any], path: Path) -> int | None:
    ours = _table(tools, "covey")
    unknown = sorted(ours.keys() - {"min-clients", "include"})
    if unknown:
        raise UsageError(f"[tool.covey] in {path} takes only min-clients and include, not {unknown[0]!r}")
    if "min-clients" not in ours:
        return None
    given = ours["min-clients"]
    if type(given) is not int or given < 1:
        raise UsageError(f"min-clients in {path} must be a whole number of at least 1, not {given!r}")
    return given


def _patterns(table: Mapping[str, Any], key: str, path: Path) -> list[str]:
    patterns = table.get(key, [])
    if not (isinstance(patterns, list) and all(isinstance(pattern, str) for pattern in patterns)):
        raise UsageError(f'{key} in {path} takes a list of patterns, such as ["labels.json"]')
    return patterns


def _parse_pairs(text: str) -> dict[str, Any]:
    try:
        if not _PAIR.sub("", text).strip():
            return toml.parse("\n".join(f"{name} = {value}" for name, value in _PAIR.findall(text)))
    except toml.BadToml:
        pass
    raise UsageError(f"""cannot read {text!r}; write numbers, true, false and quoted text, as in 'lr=0.1 name="a"'""")


def _table(document: Any, *path: str) -> dict[str, Any]:
    for name in path:
        document = document.get(name) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _flattened(table: Mapping[str, Any], where: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, where, f"{prefix}{name}.")
        elif isinstance(value, int | float | str):
            yield prefix + name, value
        else:
            raise UsageError(f"{prefix + name!r} in {where} must be a number, text, true or false, as Flower demands")
