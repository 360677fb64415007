"""A pilot is a node that an engine starts for one job. This is all that it is told."""

from pydantic import BaseModel

from covey.core.process.hardware import Accelerator
from covey.protocol.states import EngineName, JobKind

TICKET = "COVEY_TICKET"
OUT_OF_TIME = 124  # the exit status of one that has left ahead of its time limit


class ReplicaResources(BaseModel, frozen=True):
    """The processors, memory and GPUs for one replica."""

    cpu: float
    memory: int
    gpus: int
    accelerator: Accelerator | None


class PilotBinding(BaseModel):
    """The job and the claim that a pilot belongs to. `berth` is the key under which its resources are stored."""

    job: str
    engine: EngineName
    claim: str  # the Slurm job or the pod that it is to run in
    berth: ReplicaResources


class Ticket(BaseModel):
    """What an engine gives the pilots of one claim, in the variable `TICKET`.

    `pledge` is their binding's stored key.
    """

    server: str
    kind: JobKind
    pledge: PilotBinding
    credentials: dict[str, str]  # by name, for each of the claim's pilots
    has_image: bool
    patience: float | None  # with a coordinator that is silent, if nobody would start it again
