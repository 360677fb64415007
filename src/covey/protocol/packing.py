"""Which files of an app's folder go into its bundle."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import translate
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from covey.core.errors import UsageError
from covey.protocol.states import PULLED_MARK

_log = logging.getLogger("covey")

_VERSION_CONTROL = (".git", ".hg", ".svn", ".bzr", ".jj", "_darcs")
_CACHES = (
    *("__pycache__", "*.pyc", ".cache", ".*_cache", ".hypothesis", ".ipynb_checkpoints"),
    *(".tox", ".nox", ".venv", ".DS_Store"),
)
_SECRETS = (
    *(".env", ".env.*", "*.env", ".envrc", "*.pem", "*.key", "*.token", "*.p12", "*.pfx", "*.ppk"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".netrc", ".pypirc", ".npmrc", ".pgpass", ".git-credentials"),
    *(".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker"),
)
# What libraries fetch into a working folder, beside those.
_DOWNLOADS = ("models--*", "datasets--*", ".locks", "node_modules")
_CACHE_NAME = re.compile("|".join(map(translate, (*_VERSION_CONTROL, *_CACHES, *_DOWNLOADS))), re.IGNORECASE)
_SECRET_NAME = re.compile("|".join(map(translate, _SECRETS)), re.IGNORECASE)
_NEVER_SENT = re.compile("|".join(map(translate, (*_VERSION_CONTROL, *_CACHES, *_SECRETS))), re.IGNORECASE)
# What marks a folder, whatever its name, as a virtual environment, a cache, or Covey's own.
_CACHE_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_MARKS = (*_CACHE_MARKS, "journal/journal.db", "admin.token", "node.json", PULLED_MARK)
# pathspec lets a pattern match all below a folder too, where git judges each level by itself.
# Ending both pattern and path with a part that no file can have makes the match exact.
_END = "/\0"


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


def is_secret(name: str) -> bool:
    """Whether files or folders of this name usually hold credentials."""
    return bool(_SECRET_NAME.match(name))


def choose(folder: Path) -> list[Path]:
    """The files to send, sorted: what git would not ignore, less environments, caches and secrets."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; give the folder that holds the app")
    root = folder.resolve()
    try:
        return sorted(folder / path.relative_to(root) for path in _walk(root, root, _inherited_rules(root)))
    except PermissionError as error:
        raise UsageError(f"cannot read {error.filename}; change its permissions or list it in .gitignore") from None


def _walk(folder: Path, root: Path, inherited: list[_Rule]) -> Iterator[Path]:
    rules = inherited + _read_rules(folder)
    for path in folder.iterdir():
        is_link = path.is_symlink()
        is_folder = not is_link and path.is_dir()
        if _is_ignored(rules, path, is_folder) or _is_never_sent(path, root):
            continue
        if is_folder:
            yield from _walk(path, root, rules)
        elif fault := _link_fault(path, root) if is_link else None:
            _log.warning("%s is not sent: it is a link %s", path, fault)
        elif not path.is_file():
            _log.warning("%s is not sent: it is not a regular file", path)
        elif _is_private_key(path):
            _log.warning("%s is not sent: it is a private key", path)
        else:
            yield path


def _is_private_key(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"\W*BEGIN [A-Z ]*PRIVATE KEY", file.read(100)))


def _is_never_sent(path: Path, root: Path) -> bool:
    if _NEVER_SENT.match(path.name):
        return True
    # The app's folder cannot be left out when it bears a mark itself, but what made the mark can.
    if path.parent == root and any(mark.split("/")[0] == path.name and (root / mark).exists() for mark in _MARKS):
        return True
    return not path.is_symlink() and path.is_dir() and any((path / mark).exists() for mark in _MARKS)


def _link_fault(link: Path, root: Path) -> str | None:
    target = Path(os.path.realpath(link))
    if not target.is_relative_to(root):
        return "that leads outside the app's folder"
    if not target.is_file():
        return "to a folder" if target.is_dir() else "that leads to no regular file"
    if any(_is_never_sent(path, root) for path in (target, *target.parents) if root in path.parents):
        return f"to {target.relative_to(root)}, which is never sent"
    return None


def _inherited_rules(folder: Path) -> list[_Rule]:
    """The rules from the repository's root down to `folder`, less those that would ignore `folder` itself."""
    chain = [folder, *folder.parents]
    top = next((index for index, path in enumerate(chain) if (path / ".git").exists()), 0)
    rules: list[_Rule] = []
    for path in reversed(chain[:top]):
        rules += _read_rules(path.parent)
        while (rule := _deciding_rule(rules, path, is_folder=True)) and rule.ignores:
            rules.remove(rule)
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
