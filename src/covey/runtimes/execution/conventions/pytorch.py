"""The variables from which `torch.distributed.init_process_group()` finds its peers."""

import re
from collections.abc import Mapping
from pathlib import Path

from covey.core.sources import local_sources
from covey.protocol.states import ReplicaRole
from covey.runtimes.execution.replica_context import ReplicaContext

# A collective waits for the whole world, and parameter servers and evaluators take no training steps.
_IN_WORLD = (ReplicaRole.PRIMARY, ReplicaRole.WORKER)
_IMPORTS_LIGHTNING = re.compile(rb"^\s*(import|from)\s+(lightning|pytorch_lightning|lightning_fabric)\b", re.MULTILINE)
_READS_LOCAL_RANK = re.compile(rb"LOCAL_RANK|\bAccelerator\(|TrainingArguments")
_KNOWS_ITS_REPLICA = re.compile(rb"RANK|CLUSTER_SPEC|TF_CONFIG|SM_CURRENT_HOST|COVEY_REPLICA")


def variables(context: ReplicaContext) -> dict[str, str]:
    """A replica's rank and its primary's address. Parameter servers and evaluators get none."""
    if context.members[context.rank].part not in _IN_WORLD:
        return {}
    primary = context.members[0]
    return {
        "RANK": str(context.rank),
        "NODE_RANK": str(context.rank),  # Lightning computes its ranks from this, and not from RANK
        "GROUP_RANK": str(context.rank),
        "WORLD_SIZE": str(sum(member.part in _IN_WORLD for member in context.members)),
        "MASTER_ADDR": primary.host,
        "MASTER_PORT": str(primary.port),
        # Code picks its GPU by local rank, and a replica sees only its own GPUs, numbered from 0.
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
    }


def for_lightning(arranged: Mapping[str, str], code: Path, entry: str) -> dict[str, str]:
    """Change a replica's variables for a script that leaves its ranks to Lightning."""
    found = dict(arranged)
    paths = local_sources(code / entry, code) if entry.endswith(".py") else ()
    source = b"\n".join(path.read_bytes() for path in paths)
    if "RANK" not in found or not _IMPORTS_LIGHTNING.search(source):
        return found
    if not _READS_LOCAL_RANK.search(source):
        del found["LOCAL_RANK"]  # or Lightning would start no processes for its other devices, and wait for them
    if not _KNOWS_ITS_REPLICA.search(source):  # one that does may mean its replicas to train apart
        found["PL_TRAINER_NUM_NODES"] = found["LT_NUM_NODES"] = found["WORLD_SIZE"]
    return found
