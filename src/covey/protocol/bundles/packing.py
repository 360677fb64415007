"""Looking through a project's folder, past what git ignores, caches, environments and earlier runs."""

import os
import re
from collections.abc import Callable, Sequence
from enum import Enum
from fnmatch import translate
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from covey.protocol.bundles.configs import is_config_folder
from covey.protocol.bundles.credentials import is_credential_file
from covey.protocol.states import PULLED_MARK

_VERSION_CONTROL = (".git", ".hg", ".svn", ".bzr", ".jj", "_darcs")
_CACHES = (
    *("__pycache__", "*.pyc", ".cache", ".*_cache", ".hypothesis", ".ipynb_checkpoints"),
    *(".tox", ".nox", ".venv", ".DS_Store"),
)
# What libraries fetch into a working folder, beside those.
_DOWNLOADS = ("models--*", "datasets--*", ".locks", "node_modules")
_CACHE_NAME = re.compile("|".join(map(translate, (*_VERSION_CONTROL, *_CACHES, *_DOWNLOADS))), re.IGNORECASE)
# What marks a folder, whatever its name, as a virtual environment, a cache, or Covey's own.
_CACHE_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_OUR_MARKS = ("journal/journal.db", "admin.token", "node.json", ".covey-parameters", PULLED_MARK)
_TRACKERS = ("mlruns", "mlartifacts", "wandb", "lightning_logs")
# pathspec lets a pattern match all below a folder too, where git judges each level by itself.
# Ending both pattern and path with a part that no file can have makes the match exact.
_END = "/\0"


class Withheld(Enum):
    """Why a file is not sent. The values are words for the user."""

    DATA = "data, or not known to be code or configuration"
    SITES = "sites' own"
    CREDENTIAL = "credentials"
    RUN = "from earlier runs"
    IGNORED = "named by a .gitignore"
    EXCLUDED = "left out by fab-include or fab-exclude"
    LINK = "links that lead to no file in the folder"
    UNREADABLE = "unreadable"


class _Rule(NamedTuple):
    """One line of a .gitignore."""

    base: str  # the folder of its file, with a closing slash
    matches: Callable[[str], object]
    ignores: bool
    folders_only: bool


class IgnoreRules(NamedTuple):
    """What the .gitignore files say that have been met on the way down to a folder."""

    rules: tuple[_Rule, ...] = ()

    def within(self, folder: Path) -> "IgnoreRules":
        """These rules, and those of a folder's own .gitignore."""
        return IgnoreRules((*self.rules, *_read_rules(folder)))

    def ignore(self, path: str, is_folder: bool) -> bool:
        """Whether they leave out an entry of that folder."""
        return _is_ignored(self.rules, path, is_folder)


def is_ignored(path: Path, root: Path) -> bool:
    """Whether git would ignore a file below `root`, or a folder between the two."""
    rules, folder = IgnoreRules(tuple(_inherited_rules(root))), root
    for part in path.relative_to(root).parts:
        rules = rules.within(folder)
        folder /= part
        if rules.ignore(str(folder), is_folder=folder != path):
            return True
    return False


def is_cache(path: str, is_folder: bool) -> bool:
    """Whether a file or folder is a cache, a virtual environment or a version control system's."""
    if _CACHE_NAME.match(path.rpartition("/")[2]):
        return True
    return is_folder and any(os.path.lexists(f"{path}/{mark}") for mark in _CACHE_MARKS)


class Listing:
    """The files in and below a folder, by their paths from `root`. It opens none of them, and so is quick.

    Attributes:
        files: Regular files, and links to those within `root`. Git may ignore some: see `is_ignored`.
        withheld: What is known to stay without a look inside. A folder's name ends with a slash.
    """

    def __init__(self, root: Path, below: str = "", *, uses_gitignore: bool = True) -> None:
        self.files: list[str] = []
        self.withheld: dict[str, Withheld] = {}
        self._root = root
        self._uses_gitignore = uses_gitignore
        self._rules: dict[str, IgnoreRules] = {}
        self._queue = [(below, IgnoreRules(tuple(_inherited_rules(root / below))))]
        while self._queue:
            name, inherited = self._queue.pop()
            try:
                self._look_through(name, inherited)
            except PermissionError:
                self.withheld[f"{name}/"] = Withheld.UNREADABLE

    def is_ignored(self, name: str) -> bool:
        """Whether git ignores one of the files. That is too slow to ask of every image in a data set."""
        path, rules = self._root / name, self._rules.get(name.rpartition("/")[0])
        return is_ignored(path, self._root) if rules is None else rules.ignore(str(path), is_folder=False)

    def _look_through(self, folder: str, inherited: IgnoreRules) -> None:
        path = self._root / folder
        rules = self._rules[folder] = inherited.within(path) if self._uses_gitignore else IgnoreRules()
        # The folder that was asked for cannot be left out when it bears a mark itself, but what made the mark can.
        marks = {mark.partition("/")[0] for mark in (*_CACHE_MARKS, *_OUR_MARKS) if os.path.lexists(path / mark)}
        with os.scandir(path) as entries:
            for entry in entries:
                name = f"{folder}/{entry.name}" if folder else entry.name
                is_folder = entry.is_dir(follow_symlinks=False)
                if entry.name in marks or is_cache(entry.path, is_folder):
                    continue
                if not is_folder:
                    self._add_file(name, entry)
                elif rules.ignore(entry.path, is_folder=True):
                    self.withheld[f"{name}/"] = Withheld.IGNORED
                else:
                    self._add_folder(name, Path(entry.path), rules)

    def _add_folder(self, name: str, path: Path, rules: IgnoreRules) -> None:
        reason = folder_objection(path)
        if reason:
            self.withheld[f"{name}/"] = reason
        else:
            self._queue.append((name, rules))

    def _add_file(self, name: str, entry: os.DirEntry[str]) -> None:
        if entry.is_symlink() and not is_file_within(Path(entry.path), self._root):
            self.withheld[name] = Withheld.LINK
        elif entry.is_file():
            self.files.append(name)
        else:
            self.withheld[name] = Withheld.UNREADABLE


def is_file_within(path: Path, root: Path) -> bool:
    """Whether a path leads to a regular file below `root`, through whatever links."""
    target = Path(os.path.realpath(path))
    return target.is_relative_to(root) and os.path.isfile(target)  # noqa: PTH113


def _is_of_a_run(folder: Path) -> bool:
    """Whether a folder is Covey's own, or was written by Hydra or an experiment tracker."""
    if any(os.path.lexists(folder / mark) for mark in _OUR_MARKS):
        return True
    if _is_package(folder) or is_config_folder(folder.parent.name):
        return False
    return folder.name.lower() in _TRACKERS or os.path.lexists(folder / ".hydra")


def folder_objection(folder: Path) -> Withheld | None:
    """Why all of a folder stays, if it does."""
    if is_credential_file(folder.name) and not _is_package(folder):
        return Withheld.CREDENTIAL
    return Withheld.RUN if _is_of_a_run(folder) else None


def _is_package(folder: Path) -> bool:
    return os.path.lexists(folder / "__init__.py")


def _inherited_rules(folder: Path) -> list[_Rule]:
    """The rules from the repository's root down to `folder`, less those that would ignore `folder` itself."""
    chain = [folder, *folder.parents]
    top = next((index for index, path in enumerate(chain) if (path / ".git").exists()), 0)
    rules: list[_Rule] = []
    for path in reversed(chain[:top]):
        rules += _read_rules(path.parent)
        rule = _deciding_rule(rules, path, is_folder=True)
        while rule and rule.ignores:
            rules.remove(rule)
            rule = _deciding_rule(rules, path, is_folder=True)
    return rules


def _is_ignored(rules: Sequence[_Rule], path: Path | str, is_folder: bool) -> bool:
    rule = _deciding_rule(rules, path, is_folder)
    return rule is not None and rule.ignores


def _deciding_rule(rules: Sequence[_Rule], path: Path | str, is_folder: bool) -> _Rule | None:
    name = f"{path}{_END}"
    for rule in reversed(rules):
        if (is_folder or not rule.folders_only) and rule.matches(name.removeprefix(rule.base)):
            return rule
    return None


def _read_rules(folder: Path) -> list[_Rule]:
    path = folder / ".gitignore"
    if path.is_symlink() or not path.is_file():  # git follows no link here either
        return []
    lines = path.read_bytes().decode("utf-8-sig", "surrogateescape").split("\n")
    return [rule for line in lines if (rule := _parse_rule(line, f"{str(folder).rstrip('/')}/"))]


@lru_cache(maxsize=4096)  # a node reads the rules each time that it looks through a working folder
def _parse_rule(line: str, base: str) -> _Rule | None:
    from pathspec import GitIgnoreSpec

    line = re.sub(r"(?<!\\) +$", "", line.removesuffix("\r"))
    pattern = line.removeprefix("!").removesuffix("/")
    if not pattern or line.startswith("#"):
        return None
    pattern = "/" + pattern.removeprefix("/") if "/" in pattern else "**/" + pattern
    pattern = re.sub(r"\*{3,}", "**", pattern)  # the same to git, and each star multiplies the time of a mismatch
    if pattern.endswith("/**"):
        pattern += "/*"
    try:
        spec = GitIgnoreSpec.from_lines([pattern + _END])
    except (ValueError, re.error):  # to git, a malformed pattern matches nothing
        return None
    return _Rule(base, spec.match_file, ignores=not line.startswith("!"), folders_only=line.endswith("/"))
