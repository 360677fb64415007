"""The folders under `runs/`, for runs that were given no `--out`."""

from contextlib import suppress
from pathlib import Path

_RUNS = Path("runs")


def default_out(name: str, resume: bool) -> Path:
    """The name's next folder, or its latest one to resume."""
    name = name.replace("/", "-")
    suffixes = (path.name.removeprefix(f"{name}-") for path in _RUNS.glob("*") if path.name.startswith(f"{name}-"))
    latest = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    return numbered_out(name, max(latest, 1) if resume else latest + 1)


def numbered_out(name: str, number: int) -> Path:
    """The name's folder with this number."""
    return _RUNS / f"{name.replace('/', '-')}-{number}"


def claim_out(name: str, least: int = 1) -> Path:
    """Make the next folder, with a number from `least` up. Other runs may be doing the same."""
    _RUNS.mkdir(exist_ok=True)
    while True:
        with suppress(FileExistsError):
            free = numbered_out(name, max(number_of(default_out(name, resume=False)), least))
            free.mkdir()
            return free


def number_of(folder: Path) -> int:
    """The N of `runs/NAME-N`."""
    return int(folder.name.rpartition("-")[2])
