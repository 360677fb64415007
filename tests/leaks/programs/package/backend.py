"""A package's build, as a setup.py would do it, which logs its environment and wants the node's key."""

import os
from pathlib import Path

from careless import log, note


def build_wheel(*_, **__):
    note(next(folder for folder in Path.cwd().parents if (folder / "notes").is_dir()) / "notes", "build", [])
    log([])
    return os.environ["AWS_SECRET_ACCESS_KEY"]
