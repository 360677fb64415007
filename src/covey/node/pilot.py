"""A node that an engine has started for one job, and that ends with it."""

import math
import os
import re
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import covey
from covey.core.errors import CoveyError, UsageError
from covey.core.process.hardware import Accelerator, accelerators
from covey.core.process.supervisor import outlive_user_signals
from covey.core.storage import places
from covey.node.agent import Agent
from covey.node.identity import NodeIdentity, TurnedAway, write
from covey.node.owner import OwnerSettings
from covey.protocol.messages import NodeTerms
from covey.protocol.pilots import OUT_OF_TIME, TICKET, Ticket
from covey.protocol.replicas import Capacity
from covey.protocol.states import EngineName
from covey.runtimes.execution.containers import pod_container
from covey.runtimes.execution.containers.apptainer import Apptainer
from covey.runtimes.execution.containers.engine import ContainerEngine, find

# Lightning, JAX and others would take Slurm's count of the pilots for that of their own processes.
_RANKS = re.compile("SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NTASKS.*|TASKS_PER_NODE|STEP_.*)")


def run_pilot() -> None:
    """Run as a node with the ticket in the environment, until the coordinator dismisses it."""
    if TICKET not in os.environ:
        raise UsageError("a pilot is started by an engine; to start a node yourself, use `covey node`")
    ticket, warned = Ticket.model_validate_json(os.environ.pop(TICKET)), list[int]()
    in_pod = ticket.pledge.engine is EngineName.KUBERNETES
    name, credential = list(ticket.credentials.items())[0 if in_pod else int(os.environ["SLURM_PROCID"])]
    for variable in list(filter(_RANKS.fullmatch, os.environ)):
        del os.environ[variable]

    def leave_in_time(number: int, _: object) -> None:
        warned.append(number)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGURG, leave_in_time)
    outlive_user_signals()
    with ExitStack() as stack, suppress(KeyboardInterrupt, TurnedAway):  # the latter is how it is dismissed
        if in_pod:
            folder = pod_container.SHARED / "node"
            folder.mkdir()
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="covey-", ignore_cleanup_errors=True)))
        me = NodeIdentity(server=ticket.server, name=name, credential=credential, joined=True)
        write(folder / "node.json", me)
        Agent(folder, _owner(ticket, folder, in_pod), in_pod).run(None, None, None, None)
    sys.exit(OUT_OF_TIME if warned else 0)


def _owner(ticket: Ticket, folder: Path, in_pod: bool) -> OwnerSettings:
    need, engine = ticket.pledge.berth, _engine(folder, in_pod) if ticket.has_image else None
    if ticket.has_image and in_pod:  # they are in the other container, and are all that it has
        accelerator, gpus = need.accelerator or Accelerator.NVIDIA, [str(number) for number in range(need.gpus)]
    else:
        kind, found = accelerators()
        if len(found) < need.gpus:
            raise CoveyError(f"the job asks for {need.gpus} GPUs, and has been given {len(found)}")
        accelerator, gpus = kind or Accelerator.NVIDIA, found[: need.gpus]
    # With no container engine it says so when the replica starts, which fails the job, and does not leave it waiting.
    containers = engine.name if engine else "none"
    offer = Capacity(cpu=need.cpu, memory=need.memory, gpus=gpus, accelerator=accelerator, containers=containers)
    return OwnerSettings(
        NodeTerms(accept=[ticket.kind], version=covey.__version__, capacity=offer),
        {},
        shares_logs=True,
        engine=engine,
        environments=folder / "environments" if in_pod else places.environments(),
        patience=ticket.patience or math.inf,
        out=pod_container.OUT if in_pod and engine else None,
    )


def _engine(folder: Path, in_pod: bool) -> ContainerEngine | None:
    return pod_container.PodContainer() if in_pod else Apptainer.find(folder) or find()
