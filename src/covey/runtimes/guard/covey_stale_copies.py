"""Keeps a rank from loading an old copy of a checkpoint that a rank on another node has since written anew.

A node has such copies after a retry. Ranks note what they write in their process group's store, where readers look.
The guard loads this file by its path, so it uses the standard library alone.
"""

from __future__ import annotations

import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_CHECKPOINT = re.compile(r"checkpoint|ckpt|snapshot|best|\.(pt|pth|bin|pkl|safetensors|distcp)$", re.IGNORECASE)
_ADVICE = (
    "While a job runs, replicas on different nodes do not see each other's files. Start the script with "
    "`covey launch --nnodes N`, which shares them at each barrier, or keep them on a shared file system"
)


class StaleCopyGuard:
    """`folders` are prefixes of paths, by names that are the same on all nodes. The first that matches counts."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders, self._pid, self._began = folders, os.getpid(), time.time()

    def before_open(self, given: Any, flags: int) -> None:
        """Note a write. Exit at a read of an outdated copy, and say why a file is missing that another rank has."""
        distributed = sys.modules.get("torch.distributed.distributed_c10d")
        if not distributed or os.getpid() != self._pid:  # a fork must not use its parent's connection
            return
        path, writer = Path(os.fsdecode(given)), None
        with suppress(AttributeError, OSError, RuntimeError, ValueError):  # there is no group yet, or any more
            name = self._name_of(os.path.abspath(path))  # noqa: PTH100
            if not (_CHECKPOINT.search(name) and distributed.is_initialized()):
                return
            store, key = distributed._get_default_store(), f"covey/wrote/{name}"
            rank = str(distributed.get_rank())
            if flags & os.O_TRUNC:
                store.set(key, rank)
            elif not flags & os.O_CREAT and not self._is_fresh(path) and store.check([key]):
                found = store.get(key).decode()
                writer = None if found == rank else found
        if writer and path.exists():
            raise SystemExit(
                f"covey: rank {writer} has written {path} anew, and this node has an older copy. {_ADVICE}"
            )
        if writer:
            sys.stderr.write(f"covey: rank {writer} wrote {path}, but it is not here. {_ADVICE}\n")

    def _is_fresh(self, path: Path) -> bool:
        return path.exists() and path.stat().st_ctime > self._began

    def _name_of(self, path: str) -> str:
        for name, prefix in self._folders.items():
            if path.startswith(prefix):
                return f"{name}/{path[len(prefix) :]}"
        return ""
