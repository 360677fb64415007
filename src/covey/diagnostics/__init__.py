"""What `covey doctor` looks at. Each check tries the real thing, through the code that jobs use.

Start at `findings` in `machine.py` for this machine, and in `coordinator.py` for the link to a coordinator.
"""

from typing import Literal, NamedTuple


class Diagnosis(NamedTuple):
    """What one check has found, and what to do about it unless it is ok."""

    check: str
    status: Literal["ok", "absent", "warning", "broken"]  # absent is for what only some jobs need
    detail: str
    advice: str | None = None
