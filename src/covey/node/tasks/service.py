"""Setting up where a node's or a device's federated tasks run: the slots, the task API, and the workers' host."""

import logging
import os
import threading
from contextlib import ExitStack
from pathlib import Path

from covey.core.storage import files
from covey.node.owner import OwnerSettings
from covey.node.tasks.call_secrets import CallSecrets
from covey.node.tasks.task_api import TaskApi
from covey.node.tasks.worker_host import WorkerHost
from covey.node.tasks.worker_slots import WorkerSlots
from covey.protocol import tokens

logger = logging.getLogger("covey")


def open_task_service(
    stack: ExitStack, folder: Path, owner: OwnerSettings, node: str, task_socket: Path | None
) -> WorkerSlots:
    """Start the task API, and return the slots that take tasks.

    Workers are started by a thread of this process, or with `task_socket` by the owner's `covey worker`.
    """
    slots = WorkerSlots(CallSecrets(folder, owner.config))
    if task_socket is None:
        name, token = f"covey-{os.urandom(8).hex()}", tokens.new()
        api = TaskApi(f"\0{name}", slots, owner, node, token)
        host = WorkerHost(folder, f"unix:@{name}", token, owner.engine, owner.mounts)
        stack.callback(host.close)
        threading.Thread(target=host.run, daemon=True).start()
    else:
        path = folder / "worker.token"
        if not path.exists():
            files.write_secret(path, f"{tokens.new()}\n")
        task_socket.parent.mkdir(parents=True, exist_ok=True)
        if task_socket.is_socket():
            task_socket.unlink()
        api = TaskApi(str(task_socket), slots, owner, node, path.read_text().strip())
        task_socket.chmod(0o666)  # the tokens guard it
        logger.info("waiting for `covey worker --task-socket %s`, with the token in %s", task_socket, path)
    threading.Thread(target=api.serve_forever, args=(None,), daemon=True).start()
    return slots
