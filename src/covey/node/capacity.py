"""What this machine can offer to replicas."""

import psutil

from covey.core import linux
from covey.core.errors import UsageError, sample
from covey.core.process.hardware import accelerators
from covey.protocol.replicas import Capacity
from covey.runtimes.execution.containers.engine import ContainerEngine


def measure(
    cpu: float | None, memory: int | None, engine: ContainerEngine | None, only: list[str] | None = None
) -> Capacity:
    """The CPUs, memory and accelerators to offer. None stands for all, and `only` names some of the accelerators."""
    accelerator, gpus = accelerators()
    unknown = sorted(set(only or ()) - set(gpus))
    if unknown:
        raise UsageError(f"--gpus names {sample(unknown)}, and this machine shows {sample(gpus) or 'no accelerator'}")
    gpus = [gpu for gpu in gpus if only is None or gpu in only]
    cpu, memory = cpu or linux.usable_cores(), memory or psutil.virtual_memory().total
    containers = engine.name if engine else None
    return Capacity(cpu=cpu, memory=memory, gpus=gpus, accelerator=accelerator, containers=containers)
