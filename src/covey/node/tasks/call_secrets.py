"""The secret of each call, from which a worker fills the global generators.

Noise that is drawn twice for one result can be averaged away, and noise that two results share can be subtracted. So
the secret follows from all that a task is given: a retry has the same one, and no other call does.
"""

import hmac
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.core.errors import UsageError
from covey.core.storage import files, places
from covey.node.storage import state_tag
from covey.protocol.messages import Assignment

_KEY_FILE = "noise.key"
_KEY_CHARACTERS = 64


class CallSecrets:
    """Derives each call's secret from a key in the node's folder.

    The node's credential would not do: the coordinator sees it.
    """

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        path = folder / _KEY_FILE
        if not path.exists() or path.stat().st_size < _KEY_CHARACTERS:
            files.write_secret(path, os.urandom(_KEY_CHARACTERS // 2).hex())
        self._key = path.read_bytes()
        self._config = config

    def of(self, task: Assignment, code: str) -> bytes:
        """The secret of a task's call.

        `code` is the digest of the bundle that runs. Large arguments and the state count by their digests too.
        """
        call = task.call
        inputs = {
            "run": task.run or task.job,
            "code": [code, task.bundle.runtime and task.bundle.runtime.model_dump(mode="json")],
            "task": call.task,
            "moment": call.moment,
            "client": [task.index, task.count, self._config],
            "data": _version(self._config.get("data")),
            "arguments": [call.arguments.inline, call.arguments.blob, call.parcels.get(task.index)],
            "state": task.state and state_tag(task.state),
        }
        return hmac.digest(self._key, json.dumps(inputs, sort_keys=True).encode(), "sha256")


def _version(data: object) -> tuple[int, int] | None:
    """The size and time of the node's data, if its config names a file. It may be edited before a run is resumed."""
    if not (isinstance(data, str) and data):
        return None
    try:
        status = places.expanded(data).stat()
    except (OSError, UsageError):
        return None
    return status.st_size, status.st_mtime_ns
