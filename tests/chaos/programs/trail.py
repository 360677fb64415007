"""What the chaos run's programs leave in their job's folder, behind Covey's back."""

import functools
import json
import subprocess
import time
from pathlib import Path


def note(folder, who, event, step, detail=None, at=None):
    with Path(folder, "trail").open("a") as file:
        file.write(json.dumps([at or time.monotonic(), who, event, step, detail]) + "\n")


@functools.cache
def leave_strays(folder):
    """Once in each process, if this job is to."""
    if (script := Path(folder, "strays/start.sh")).exists():
        subprocess.run(["sh", script], check=False)
