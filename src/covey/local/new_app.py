"""`covey new`: copying a template into a folder of the user's."""

import shlex
import shutil
from pathlib import Path

import covey
from covey.core.errors import UsageError

_TEMPLATES = Path(covey.__file__).with_name("templates")
TEMPLATE_NAMES = sorted(app.parent.name for app in _TEMPLATES.glob("*/app.py"))


def write_app(template: str, folder: Path) -> None:
    """Copy a template into a folder that is new or empty."""
    if template not in TEMPLATE_NAMES:
        raise UsageError(f"there is no template {template!r}; choose one of: {', '.join(TEMPLATE_NAMES)}")
    try:
        _require_room(folder)
        _copy(_TEMPLATES / template, folder)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}; choose another folder") from None


def _require_room(folder: Path) -> None:
    if folder.is_dir():
        if any(path.name not in (".git", ".venv") for path in folder.iterdir()):  # as a new project begins
            raise UsageError(f"{folder} is not empty; name a new or empty folder")
    elif folder.exists():
        raise UsageError(f"{folder} is a file; name a new or empty folder")


def _copy(source: Path, target: Path) -> None:
    """Contents only: an installed Covey may be read-only, and the copy is there to be edited."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.name == "__pycache__":  # pip compiles all that it installs
            continue
        if path.is_dir():
            _copy(path, target / path.name)
        else:
            with path.open("rb") as original, (target / path.name).open("xb") as copy:
                shutil.copyfileobj(original, copy)


def next_commands(folder: Path) -> list[str]:
    """The commands that run a new app, after installing the packages that it lacks."""
    from covey.runtimes.execution.requirements import declared, missing, pip

    run = shlex.join(["covey", "run", str(folder), "--clients", "4"])
    needed = missing(declared(folder / "app.py"))
    return [pip(needed), run] if needed else [run]
