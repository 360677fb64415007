"""Finding the files that a program's code or arguments name, without running it."""

import ast
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from covey.protocol.bundles.configs import is_config_folder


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
        found.update(folder.rglob("*") if is_config_folder(folder.name) else ())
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
