"""The copy of an elastic job's `metrics.jsonl` that lies among its checkpoints, and so goes wherever they go.

It is called `metrics-0000001200-WRITER.jsonl`, and lacks no line up to that step. It has the writer's name since
several launchers may write one at once, when they have lost their leader.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from covey.protocol.states import CHECKPOINTS

_NAME = re.compile(r"metrics-(\d{10,20})-[0-9a-f]{8}\.jsonl")


def name_for(step: int, writer: str) -> str:
    """Return the name of a copy that is complete up to this step. `writer` has eight hexadecimal digits."""
    return f"metrics-{step:010}-{writer}.jsonl"


def step_of(name: str) -> int:
    """Return the step up to which the copy of this name is complete, or -1 if that is no copy's name."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else -1


def listed(*folders: Path) -> list[Path]:
    """List the copies in these folders of checkpoints, the newest first."""
    paths = [path for folder in folders for path in folder.glob("metrics-*") if step_of(path.name) >= 0]
    return sorted(paths, key=lambda path: step_of(path.name), reverse=True)


def newest_among(outputs: Iterable[str]) -> str | None:
    """Return the newest copy among the names of a job's outputs. Of two with one step, it is the first."""
    steps = {name: step_of(name.removeprefix(f"{CHECKPOINTS}/")) for name in outputs}
    return max((name for name in steps if steps[name] >= 0), key=steps.__getitem__, default=None)
