"""The variables of a Vertex AI custom job, TensorFlow's TF_CONFIG among them."""

import json
from collections.abc import Mapping
from typing import Any

from covey.protocol.states import ReplicaRole
from covey.runtimes.execution.conventions.layout import Folders
from covey.runtimes.execution.replica_context import ReplicaAddress, ReplicaContext

_POOLS = {part: f"workerpool{position}" for position, part in enumerate(ReplicaRole)}
_TASKS = {
    ReplicaRole.PRIMARY: "chief",
    ReplicaRole.WORKER: "worker",
    ReplicaRole.PARAMETER_SERVER: "ps",
    ReplicaRole.EVALUATOR: "evaluator",
}


def variables(context: ReplicaContext, folders: Folders) -> dict[str, str]:
    """A replica's `AIP_*` folders, and the description of its cluster."""
    found = {
        # Vertex AI ends these with a slash, and code that appends a file name relies on it.
        "AIP_MODEL_DIR": f"{folders.model}/",
        "AIP_CHECKPOINT_DIR": f"{folders.checkpoints}/",
        "AIP_TENSORBOARD_LOG_DIR": f"{folders.tensorboard}/",
        "CLOUD_ML_JOB_ID": context.job,
        "CLUSTER_SPEC": json.dumps(_describe(context, _POOLS)),
    }
    if len(context.members) > 1:
        config = _describe(context, _TASKS)
        config["cluster"].pop("evaluator", None)  # it reads checkpoints, and nobody is to wait for it
        found["TF_CONFIG"] = json.dumps(config)
    return found


def _describe(context: ReplicaContext, names: Mapping[ReplicaRole, str]) -> dict[str, Any]:
    cluster: dict[str, list[str]] = {}
    for member in context.members:
        cluster.setdefault(names[member.part], []).append(_address(member))
    part = context.members[context.rank].part
    index = sum(member.part == part for member in context.members[: context.rank])
    return {"cluster": cluster, "task": {"type": names[part], "index": index}, "environment": "cloud"}


def _address(member: ReplicaAddress) -> str:
    return f"[{member.host}]:{member.port}" if ":" in member.host else f"{member.host}:{member.port}"
