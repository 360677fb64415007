"""A virtual environment for each peer, built on first use from `pins/NAME.txt`."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness.errors import BenchmarkError

_BENCHMARKS = Path(__file__).resolve().parents[1]
_PINS_ONLY = {"torchrec"}  # its pins say why


def covey_program() -> Path:
    """The `covey` command of the environment that runs the benchmarks."""
    return Path(sys.executable).parent / "covey"


def peer_programs(peer: str) -> Path:
    """The `bin` folder of this peer's environment, which is rebuilt whenever its pins change."""
    pins = _BENCHMARKS / "pins" / f"{peer}.txt"
    folder = _BENCHMARKS / ".envs" / peer
    # Written last, so that an interrupted build is never taken for a finished one.
    built_from = folder / "built-from.txt"
    if not built_from.exists() or built_from.read_text() != pins.read_text():
        print(f"building the environment of {peer} in {folder}", file=sys.stderr)
        _uv("venv", "--clear", "--python", sys.executable, folder)
        # uv does not read pip's settings, and without this one it downloads gigabytes of CUDA for torch.
        links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
        alone = ["--no-deps"] if peer in _PINS_ONLY else []
        # Compiling now keeps it out of the peer's start-up time.
        _uv("pip", "install", "--python", folder, "--compile-bytecode", *links, *alone, "--requirement", pins)
        built_from.write_text(pins.read_text())
    return folder / "bin"


def _uv(*arguments: str | Path) -> None:
    done = subprocess.run([sys.executable, "-m", "uv", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"uv could not build a peer's environment:\n{done.stderr}")
