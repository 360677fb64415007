"""Finding a script's own modules without running it."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def local_sources(entry: Path, root: Path) -> set[Path]:
    """The file, and those below `root` that it imports at any depth, inside functions too."""
    found, queue = set(), [entry]
    while queue:
        path = queue.pop()
        if path in found or not path.is_file():
            continue
        found.add(path)
        with suppress(SyntaxError, ValueError):
            for base, parts in _imports(path, root):
                queue += files_of(".".join(parts), base)
    return found


def files_of(module: str, root: Path) -> list[Path]:
    """Those below `root` that importing it runs."""
    parts = module.split(".")
    stems = [root.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
    return [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()]


def _imports(path: Path, root: Path) -> Iterator[tuple[Path, list[str]]]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((root, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(path.relative_to(root).parts):
            base = path.parents[node.level - 1] if node.level else root
            parts = node.module.split(".") if node.module else []
            yield from ((base, [*parts, alias.name]) for alias in node.names)
