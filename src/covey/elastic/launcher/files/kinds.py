"""Telling a script's logs and checkpoints from its other files."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_LOG = re.compile(r"tfevents|\.(log|out|err|csv|tsv|jsonl)$|log[^/]*\.txt$")
_FROM_TORCH = re.compile(r"\.(pt|pth|ckpt|pth\.tar)$")
_CHECKPOINT = re.compile(r"checkpoint|ckpt|snapshot|\.(pt|pth|bin|pkl|safetensors|distcp)$", re.IGNORECASE)
_STATE = re.compile(r"checkpoint|ckpt|snapshot", re.IGNORECASE)
_PICKLED_STATE = re.compile(rb"optim|epoch|step|param_groups", re.IGNORECASE)
_OF_ONE_RANK = re.compile(r"(rank|node|shard|rng_state|random_states)[_-]?\d|__\d+_\d+\.distcp", re.IGNORECASE)
_PEEK_BYTES = 1 << 20


def is_log(name: str) -> bool:
    """Whether each node may well be adding lines of its own to a file of this name."""
    return bool(_LOG.search(name))


def is_checkpoint(name: str) -> bool:
    """Whether a file is, by its name, part of a checkpoint."""
    return bool(_CHECKPOINT.search(name)) and not is_log(name)


def is_named_as_state(name: str) -> bool:
    """Whether its name alone says that training goes on from a file, which `train.pt` does not."""
    return bool(_STATE.search(name)) and not is_log(name)


def is_state(name: str, path: Path) -> bool:
    """Whether training goes on from a file: by its name, or as torch has saved an optimiser or a position in it."""
    if _FROM_TORCH.search(name) and not is_named_as_state(name):
        with suppress(OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile), zipfile.ZipFile(path) as saved:
            for member in saved.namelist():
                if member.endswith("/data.pkl"):
                    with saved.open(member) as pickled:
                        return bool(_PICKLED_STATE.search(pickled.read(_PEEK_BYTES)))
    return is_named_as_state(name)


def is_of_one_rank(name: str) -> bool:
    """Whether a file is, by its name, one rank's or node's part."""
    return bool(_OF_ONE_RANK.search("/".join(name.split("/")[-2:])))


def is_torn(name: str, file: BinaryIO) -> bool:
    """Whether `torch.save` has begun this file and not finished it."""
    if not _FROM_TORCH.search(name):
        return False
    head = file.read(4)
    return not head or (head == b"PK\x03\x04" and not zipfile.is_zipfile(file))
