"""The participants of a run: a number of anonymous clients, or sites with names and settings."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, overload

from covey.core.errors import UsageError
from covey.core.text import toml
from covey.core.text.checks import whole_number

MAX_CLIENTS = 10**9
MAX_NAME_BYTES = 80
MAX_FILE_BYTES = 64 << 20
_EXAMPLE = '[north]\ndata = "north.csv"\n\n[south]\ndata = "south.csv"'


class Roster(Sequence[str]):
    """The names of a run's clients, by index: here `client-0`, `client-1` and so on, which take no memory."""

    def __init__(self, count: int) -> None:
        self._count = count

    def config(self, index: int) -> Mapping[str, Any]:
        """The settings that become this client's `client.config`."""
        return {}

    def configs(self) -> Iterable[Mapping[str, Any]]:
        """The settings of all sites that have any."""
        return ()

    def describe(self) -> str:
        """A short text for these clients, which a resumed run has to match."""
        return str(self._count)

    def _name(self, index: int) -> str:
        return f"client-{index}"

    def _find(self, name: str) -> int | None:
        match = re.fullmatch(r"client-(0|[1-9][0-9]{0,9})", name)
        return int(match[1]) if match and int(match[1]) < self._count else None

    @overload
    def __getitem__(self, at: int) -> str: ...
    @overload
    def __getitem__(self, at: slice) -> list[str]: ...
    def __getitem__(self, at: int | slice) -> str | list[str]:
        chosen = range(self._count)[at]
        return self._name(chosen) if isinstance(chosen, int) else [self._name(index) for index in chosen]

    def __len__(self) -> int:
        return self._count

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def index(self, value: Any, start: int = 0, stop: int = MAX_CLIENTS) -> int:
        found = self._find(value) if isinstance(value, str) else None
        if found is None or not start <= found < stop:
            raise ValueError(f"{value!r} is not a client")
        return found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and list(other) == list(self)

    def __repr__(self) -> str:
        return repr(self[:]) if self._count <= 20 else f"[{self[0]!r}, ..., {self[-1]!r}]"


class Sites(Roster):
    """Clients with names and settings. They are numbered in name order, as nodes are, whatever a file's order."""

    are_fixed = True  # the run was started with just these, so its result is meant to be theirs

    def __init__(self, configs: Mapping[str, Mapping[str, Any]], in_name_order: bool = True) -> None:
        super().__init__(len(configs))
        for name, config in configs.items():
            check_name(name)
            if not isinstance(config, Mapping):
                raise UsageError(f"the settings of site {name!r} must be a dict, not {config!r}")
        self._configs = configs
        self._names = sorted(configs) if in_name_order else list(configs)
        self._indices = {name: index for index, name in enumerate(self._names)}

    def config(self, index: int) -> Mapping[str, Any]:
        return self._configs[self._names[index]]

    def configs(self) -> Iterable[Mapping[str, Any]]:
        return self._configs.values()

    def describe(self) -> str:
        text = json.dumps(self._configs, sort_keys=True, default=str)
        return f"{len(self)} sites ({hashlib.sha256(text.encode()).hexdigest()[:12]})"

    def _name(self, index: int) -> str:
        return self._names[index]

    def _find(self, name: str) -> int | None:
        return self._indices.get(name)


class Newcomers(Sites):
    """Clients that join while the run goes on, numbered in the order in which they come."""

    are_fixed = False

    def __init__(self) -> None:
        super().__init__({})

    def extend(self, names: Sequence[str]) -> None:
        """Add clients that have just joined."""
        self._indices |= {name: index for index, name in enumerate(names, self._count)}
        self._names += names
        self._count = len(self._names)


def check_name(name: object) -> None:
    """Raise `UsageError` unless this can be a client's name."""
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise UsageError(f"a client's name must be printable text, not {name!r}")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise UsageError(f"the name {name[:40]!r}... is longer than {MAX_NAME_BYTES} bytes")


def roster_of(clients: int | Iterable[str] | Mapping[str, Mapping[str, Any]]) -> Roster:
    """The roster for a count, a list of names, or each name with its settings."""
    if isinstance(clients, str) or not isinstance(clients, Iterable):
        count = whole_number("clients", clients, least=1)
        if count > MAX_CLIENTS:
            raise UsageError(f"a run has at most {MAX_CLIENTS:,} clients")
        return Roster(count)
    if not isinstance(clients, Mapping):
        names = list(clients)
        clients = {name: {} for name in names}
        if len(clients) < len(names):
            raise UsageError(f"the name {max(names, key=names.count)!r} is given twice")
    if not clients:
        raise UsageError("a run needs at least one client")
    return Sites(dict(clients))


def read_sites(path: Path) -> Sites:
    """Read a TOML file with one table for each site. Settings above the first table hold for all."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB")
        document = toml.parse(text)
    except OSError as error:
        raise UsageError(f"cannot read the sites file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except toml.BadToml as error:
        raise UsageError(f"{path} is not valid TOML: {error}. A sites file looks like this:\n\n{_EXAMPLE}") from None

    shared = _above_first_table(text)
    listed = [name for name in document.keys() - shared if not isinstance(document[name], dict)]
    if listed:
        raise UsageError(f"{path}: [[{listed[0]}]] is a list. Give each site a table of its own:\n\n{_EXAMPLE}")
    sites = {name: shared | table for name, table in document.items() if name not in shared}
    if not sites:
        raise UsageError(f"{path} names no sites. Give each a table of its own:\n\n{_EXAMPLE}")
    for name in sites:
        table = document[name]
        # TOML reads [st.marys] and [sites.north] as a table within a table.
        if table and "collections" not in table and all(type(v) is dict for v in table.values()):
            inner = next(iter(table))
            raise UsageError(
                f'{path}: [{name}.{inner}] is ambiguous. Write ["{name}.{inner}"] or [{inner}] for a site '
                f"of that name, or give the site {name!r} a plain setting too"
            )
    return Sites(sites)


def _above_first_table(text: str) -> dict[str, Any]:
    """The settings that all sites share. Parsed apart, since in the whole file `adam.lr = 0.1` looks like a site."""
    for bracket in re.finditer(r"^[ \t]*\[.*\][ \t]*(#.*)?$", text, re.MULTILINE):
        with suppress(toml.BadToml):  # the bracket was inside an array or a string
            return toml.parse(text[: bracket.start()])
    return toml.parse(text)
