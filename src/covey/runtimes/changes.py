"""Which runtimes a change in git touches."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import covey
from covey.core.errors import CoveyError, UsageError
from covey.runtimes.catalogue import DEFAULT_FOLDER, SHIPPED, TRAINERS, Recipe
from covey.runtimes.execution import tools


def touched(recipes: Mapping[Path, Recipe], reference: str, folder: Path | None) -> list[Recipe]:
    """The recipes affected by changes, committed or not, since this branch left `reference`.

    Covey's own code is in every runtime, so a change to it affects them all.
    """
    changed, package = _changed(reference, folder or Path()), Path(covey.__file__).resolve().parent
    particular = (SHIPPED.resolve(), TRAINERS.resolve())
    if any(path.is_relative_to(package) and path.parent not in particular for path in changed):
        return list(recipes.values())
    # By name too, since a shipped runtime comes back when the file that took its place is deleted.
    names = {path.name.lower() for path in changed if path.parent == (folder or DEFAULT_FOLDER).resolve()}
    return [
        one
        for path, one in recipes.items()
        if f"{one.name}.toml" in names or changed & {path.resolve(), one.trainer_file.resolve()}
    ]


def _changed(reference: str, folder: Path) -> set[Path]:
    if not shutil.which("git"):
        raise UsageError("--changed-since needs git; install it")
    try:
        root = tools.ask("git", "-C", str(folder), "rev-parse", "--show-toplevel").removesuffix("\n")
        git = ("git", "-C", root, "-c", "core.safecrlf=false", "-c", "core.warnAmbiguousRefs=false")
        if tools.call([*git, "rev-parse", "--verify", "--end-of-options", f"{reference}^{{commit}}"]).status:
            raise CoveyError(f"git knows no commit {reference[:100]!r}; a shallow clone may have to fetch it")
        edited = tools.ask(*git, "diff", "--name-only", "--no-renames", "-z", "--merge-base", reference, "--")
        new = tools.ask(*git, "ls-files", "--others", "--exclude-standard", "-z")
    except CoveyError as error:
        raise UsageError(f"--changed-since: {error}") from None
    return {Path(root, name).resolve() for name in (edited + new).split("\0") if name}
