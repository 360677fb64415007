"""Finding the small configuration files that a script opens beside itself, so that they can be sent with it."""

import ast
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from covey.core.terminal import say
from covey.core.units import show_size
from covey.protocol import packing

MAX_BYTES = 256 << 10
MAX_FILES = 200

_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".properties")
_DATA_SUFFIXES = (".json", ".json5", ".txt", ".xml")  # configuration only where a name says so
_NAME = re.compile(r"conf|cfg|setting|option|param|hyper|args|defaults", re.IGNORECASE)
_FOLDER = re.compile(r"(conf|config|cfg|configuration|setting|hparam|param)s?", re.IGNORECASE)
_SECRET_NAME = re.compile(r"secret|credential|passw|tokens?\b|(\b|_)keys?\b|service.?account|auth\b", re.IGNORECASE)
_SECRET_CONTENT = re.compile(
    rb"""
    (secret|passw(or)?d|passphrase|pwd|credentials?|authorization|(api|access|private|account|secret|wandb)[_-]?key
        |(?<![a-z_-])token|(api|auth|access|refresh|bearer|session|hf|hub|github|slack|bot)[_-]?token)
    ["']? [ \t]* [:=>] [ \t]* ["']? (?!null\b|none\b|true\b|false\b|\$\{) [^\s"',}\#]
    | PRIVATE[ ]KEY | ://[^/\s:@]{1,200}:[^/\s@]{1,200}@
    """,
    re.IGNORECASE | re.VERBOSE,
)


def config_files(sources: Collection[Path], root: Path, words: Iterable[str] = ()) -> set[Path]:
    """The configuration files below `root` that the sources or the job's arguments name, if they are fit to send.

    It says which it leaves out, since a script may pass over a missing one and go on with its defaults.
    """
    root = root.resolve()
    chosen: set[Path] = set()
    for path in sorted(named_files(sources, root, words)):
        if not _is_config(path.relative_to(root)):
            continue
        if objection := _objection(path, root, len(chosen)):
            say(f"{path.relative_to(root)} is not sent: {objection}")
        else:
            chosen.add(path)
    return chosen


def named_files(sources: Collection[Path], root: Path, words: Iterable[str] = ()) -> set[Path]:
    """The files below `root` that the sources or the words name.

    A path may be joined from a folder's name and a file's. A folder such as `conf` is taken whole, as by Hydra.
    """
    root = root.resolve()
    texts = {text for source in sources for text in _texts_in(source)}
    texts |= {part for word in words for part in (word, word.partition("=")[2])}
    texts = {text for text in texts if 0 < len(text) < 1000 and text.isprintable() and not text.startswith("/")}
    bases = {root, *(source.resolve().parent for source in sources)}
    folders = {Path(os.path.normpath(base / text)) for base in bases for text in texts}
    # Unlike Path's methods, os.path's take a text that is too long to be a name.
    folders = {folder for folder in folders if folder.is_relative_to(root) and os.path.isdir(folder)}  # noqa: PTH112
    names = [text for text in texts if Path(text).suffix[1:].isalnum()]
    found = {Path(os.path.normpath(folder / name)) for folder in (*bases, *folders) for name in names}
    for folder in folders - {root}:
        found.update(folder.rglob("*") if _FOLDER.fullmatch(folder.name) else ())
    return {path for path in filter(os.path.isfile, found) if path.is_relative_to(root)}


def _texts_in(source: Path) -> Iterator[str]:
    """A Python file's string literals, or a shell script's words."""
    if source.suffix == ".sh":
        yield from (word.lstrip("/") for word in re.findall(r"[\w./-]+", source.read_text(errors="replace")))
        return
    with suppress(SyntaxError, ValueError, OSError):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value.removeprefix("/")  # as in f"{here}/config.yaml"


def _is_config(name: Path) -> bool:
    if name.suffix.lower() in _DATA_SUFFIXES:
        return bool(_NAME.search(name.stem) or any(map(_FOLDER.fullmatch, name.parts[:-1])))
    return name.suffix.lower() in _SUFFIXES and name.name != "sites.toml"  # which tells where sites keep their data


def _objection(path: Path, root: Path, count: int) -> str | None:
    if not (path.resolve().is_relative_to(root) and os.access(path, os.R_OK)):
        return "it cannot be read, or is a link that leads outside the script's folder"
    if (size := path.stat().st_size) > MAX_BYTES:
        return f"at {show_size(size)} it is too large for configuration; send its whole folder, or make it an input"
    parts = [part for one in (path, path.resolve()) for part in one.relative_to(root).parts]
    has_secret_name = any(packing.is_secret(part) or _SECRET_NAME.search(part) for part in parts)
    if has_secret_name or _SECRET_CONTENT.search(path.read_bytes()):
        return "it may hold a secret; take that out of it, and pass it to the job in a variable"
    if packing.is_ignored(path, root):
        return "a .gitignore names it"
    return f"a script takes at most {MAX_FILES} such files; send its whole folder" if count >= MAX_FILES else None
