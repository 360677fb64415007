"""An owner's named collections of examples, and the selector through which a task reads them."""

import itertools
import numbers
import os
import pkgutil
import re
import runpy
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, date, datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from covey.core.errors import CoveyError, UsageError, sample
from covey.core.text import units

Example: TypeAlias = dict[str, Any]

_TIME_KEYS = ("time", "timestamp")
_ENTRY_POINT = re.compile(r"(.+\.py|[\w.]+):(\w+)")
_FINER_ABOVE = 1e11  # as seconds, that is the year 5138


class SelectorError(CoveyError):
    """The examples that a task asks for cannot be read."""


class Selector(NamedTuple):
    """Which examples a task asks for: a collection, a window of time, and how many at most."""

    collection: str
    since: float | None = None  # Unix time
    until: float | None = None
    limit: int | None = None

    @classmethod
    def of(cls, collection: object, since: object, until: object, limit: object) -> "Selector":
        """Check a task's arguments, and turn its dates and durations into Unix times."""
        if not isinstance(collection, str):
            raise SelectorError(f"a collection is named by text, not by {collection!r}")
        if not (limit is None or (isinstance(limit, numbers.Integral) and int(limit) >= 0)):
            raise SelectorError(f"limit is a whole number, 0 or more, not {limit!r}")
        return cls(collection, _bound("since", since), _bound("until", until), None if limit is None else int(limit))


class ExampleSource(Protocol):
    """Where a client's examples come from: the collections themselves, or the node that reads them."""

    def select(self, selector: Selector) -> list[Example]:
        """The examples that match."""

    def count(self, collection: str | None, within: float | None, enough: int) -> int | None:
        """The examples of the last so many seconds, in one collection or in all. None if there is no collection."""


class Collections:
    """An owner's collections, by name.

    Each source is a folder, `FILE[#TABLE]` of SQLite, `MODULE:FUNCTION` or `FILE.py:FUNCTION`.
    """

    def __init__(self, sources: Mapping[str, str | os.PathLike[str]]) -> None:
        if not (isinstance(sources, Mapping) and all(isinstance(one, str | os.PathLike) for one in sources.values())):
            raise SelectorError("the setting `collections` maps each name to a folder, a SQLite file or a function")
        self._sources = {name: os.path.expanduser(source) for name, source in sources.items()}  # noqa: PTH111

    def select(self, selector: Selector) -> list[Example]:
        with self._reading(selector.collection):
            found = list(self._matches(selector))
            return [one | {"data": one["data"].read_bytes()} if isinstance(one, _ExampleFile) else one for one in found]

    def count(self, collection: str | None, within: float | None, enough: int) -> int | None:
        if collection is None and not self._sources:
            return None
        since, total = None if within is None else time.time() - within, 0
        for name in self._sources if collection is None else self._sources.keys() & {collection}:
            with self._reading(name):
                total += sum(1 for _ in self._matches(Selector(name, since, None, enough)))
        return total

    def problems(self) -> list[str]:
        """A message for each collection that cannot be read."""
        found = []
        for name in self._sources:
            try:
                self.count(name, None, 1)
            except SelectorError as error:
                found.append(str(error))
        return found

    def _matches(self, selector: Selector) -> Iterator[Example]:
        name, since, until, limit = selector
        if name not in self._sources:
            raise SelectorError(
                f"there is no collection {name!r}; this client has {sample([*self._sources]) or 'none'}"
            )

        def is_within(example: Example) -> bool:
            at = _time_of(example)
            return at is not None and (since is None or since <= at) and (until is None or at < until)

        examples = _open(self._sources[name])
        return itertools.islice(examples if (since, until) == (None, None) else filter(is_within, examples), limit)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except SelectorError:
            raise
        except Exception as error:  # an owner's function may raise anything
            cause = error if isinstance(error, UsageError | OSError | sqlite3.Error) else repr(error)
            raise SelectorError(f"cannot read the collection {name!r}: {cause}") from None


class _ExampleFile(Example):
    """Its data is still a path, so that only the files that are selected are read."""


def _open(source: str) -> Iterable[Example]:
    path, (file, _, table) = Path(source), source.rpartition("#")
    if path.is_dir():
        return _files(path, "")
    if path.is_file() or (file and Path(file).is_file()):
        return _rows(path, None) if path.is_file() else _rows(Path(file), table)
    if _ENTRY_POINT.fullmatch(source):
        return (dict(one) if isinstance(one, Mapping) else {"data": one} for one in _function(source)())
    raise UsageError(f"{source} is no folder, file or MODULE:FUNCTION")


@cache
def _function(source: str) -> Any:
    file, _, name = source.rpartition(":")
    if not file.endswith(".py"):
        return pkgutil.resolve_name(source)
    defined = runpy.run_path(file)
    if name not in defined:
        raise UsageError(f"{file} has no function {name}")
    return defined[name]


def _files(folder: Path, prefix: str) -> Iterator[Example]:
    """Links are not followed, so nothing outside the folder is offered."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.is_symlink():
            continue
        if path.is_dir():
            yield from _files(path, f"{prefix}{path.name}/")
        elif path.is_file():
            yield _ExampleFile(name=prefix + path.name, time=path.stat().st_mtime, data=path)


def _rows(path: Path, table: str | None) -> Iterator[Example]:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        if table is None:
            query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"
            tables = [name for (name,) in db.execute(query)]
            if len(tables) != 1:
                raise UsageError(f"name one table, as in {path}#TABLE; it has {sample(tables) or 'none'}")
            table = tables[0]
        db.row_factory = sqlite3.Row
        yield from map(dict, db.execute('SELECT * FROM "{}"'.format(table.replace('"', '""'))))


def _time_of(example: Example) -> float | None:
    times = {str(key).strip().lower(): value for key, value in example.items()}
    key = next((key for key in _TIME_KEYS if key in times), None)
    if not key:
        raise UsageError("a time window needs a column named time or timestamp")
    given = times[key]
    if given in (None, ""):
        return None
    with suppress(ValueError, TypeError):
        return _unix(float(given))
    try:
        at = datetime.fromisoformat(str(given).strip())
    except ValueError:
        raise UsageError(f"{given!r} is neither Unix time nor the like of 2027-01-31 22:00") from None
    return at.replace(tzinfo=at.tzinfo or UTC).timestamp()  # as SQLite's own functions write it


def _unix(number: float) -> float:
    """From seconds, or from the milli-, micro- or nanoseconds that many programs store."""
    return number / next((unit for unit in (1, 1e3, 1e6) if number / unit <= _FINER_ABOVE), 1e9)


def _bound(name: str, given: object) -> float | None:
    if given is None or (isinstance(given, numbers.Real) and not isinstance(given, bool)):
        return None if given is None else _unix(float(given))
    if isinstance(given, str) and re.fullmatch(r"\d{10,}(\.\d*)?", given.strip()):  # nobody means over 30 years ago
        return _unix(float(given.strip()))
    if isinstance(given, str | date):
        with suppress(ValueError):
            at = datetime.fromisoformat(str(given).strip())
            return at.replace(tzinfo=at.tzinfo or UTC).timestamp()
    with suppress(UsageError):
        ago = units.seconds(given)
        if isinstance(ago, int | float) and not isinstance(given, bool):
            return time.time() - ago
    raise SelectorError(f'{name} takes a time, or how long ago, such as "2027-01-31" or "7d", not {given!r}')
