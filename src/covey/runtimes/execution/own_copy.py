"""This machine's copy of Covey, as it is put into an image or lent to a container."""

import hashlib
import shutil
from pathlib import Path

import covey
from covey.charts.page import ASSETS

PACKAGE = Path(covey.__file__).parent
IMAGE_ROOT = Path("/opt/covey-runtime")
IMAGE_SOURCE = IMAGE_ROOT / "source"  # the Python of a runtime's image imports Covey from here


def digest() -> str:
    """The SHA-256 of all that `copy_to` copies."""
    each = [f"{name} {hashlib.sha256((PACKAGE / name).read_bytes()).hexdigest()}" for name in _files()]
    return hashlib.sha256("\n".join(each).encode()).hexdigest()


def copy_to(source: Path) -> None:
    """Make the folder `source`, with the package in it. Any user can read it, whatever our umask."""
    for name in _files():
        copy = source / "covey" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(PACKAGE / name, copy)
    for path in (source, *source.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def inside_image(path: Path) -> Path:
    """Where a container of a runtime finds a path of this machine. Only Covey's own files are elsewhere."""
    return IMAGE_SOURCE / "covey" / path.relative_to(PACKAGE) if path.is_relative_to(PACKAGE) else path


def _files() -> list[Path]:
    """Covey's code, less the templates and probes, a change to which should not have every runtime built anew."""
    names = (path.relative_to(PACKAGE) for path in (*PACKAGE.rglob("*.py"), *ASSETS.rglob("*.*")))
    return sorted(name for name in names if not {"templates", "probes"} & {*name.parts})
