"""Tell a replica who it is and where its folders are, in each of the ways that existing training code expects."""

import re

from covey.runtimes.execution.conventions import pytorch, sagemaker, vertex
from covey.runtimes.execution.conventions.layout import collect_output, failure_note, lay_out
from covey.runtimes.execution.replica_context import ConventionSetup, ReplicaContext

__all__ = ["arrange", "collect_output", "failure_note", "is_never_inherited"]

_VARIABLES = re.compile(
    r"(SM|AIP|CLOUD_ML|TORCHELASTIC)_.*|TF_CONFIG|CLUSTER_SPEC|TRAINING_JOB_NAME"
    r"|(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)",
    re.DOTALL,
)


def is_never_inherited(name: str) -> bool:
    """Whether a variable of the node's own would mislead a job, as when the node itself runs inside such a job."""
    return _VARIABLES.fullmatch(name) is not None


def arrange(context: ReplicaContext, *, in_container: bool, as_sagemaker: bool) -> ConventionSetup:
    """Set a replica up in every convention at once, so that nobody has to say which one their code follows.

    It writes files under `context.scratch`.
    """
    folders, mounts = lay_out(context, in_container=in_container)
    hosts = sagemaker.host_names(context, in_container=in_container)
    variables = (
        vertex.variables(context, folders) | pytorch.variables(context) | sagemaker.configure(context, folders, hosts)
    )
    if not in_container:
        return ConventionSetup(variables, sagemaker.arguments(context))
    addresses = {name: member.host for name, member in zip(hosts, context.members, strict=True)}
    return ConventionSetup(variables, ["train"] if as_sagemaker else [], mounts, addresses)
