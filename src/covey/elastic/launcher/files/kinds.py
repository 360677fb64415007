"""Telling a script's logs and checkpoints from its other files."""

import re
import zipfile
from typing import BinaryIO

_LOG = re.compile(r"tfevents|\.(log|out|err|csv|tsv|jsonl)$|log[^/]*\.txt$")
_FROM_TORCH = re.compile(r"\.(pt|pth|ckpt|pth\.tar)$")
_CHECKPOINT = re.compile(r"checkpoint|ckpt|snapshot|\.(pt|pth|bin|pkl|safetensors|distcp)$", re.IGNORECASE)


def is_log(name: str) -> bool:
    """Whether each node may well be adding lines of its own to a file of this name."""
    return bool(_LOG.search(name))


def is_checkpoint(name: str) -> bool:
    """Whether a file is, by its name, part of a checkpoint."""
    return bool(_CHECKPOINT.search(name)) and not is_log(name)


def is_torn(name: str, file: BinaryIO) -> bool:
    """Whether `torch.save` has begun this file and not finished it."""
    if not _FROM_TORCH.search(name):
        return False
    head = file.read(4)
    return not head or (head == b"PK\x03\x04" and not zipfile.is_zipfile(file))
