"""What one launcher is to run, and the variables that torchrun would give it."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from covey.core import linux
from covey.core.errors import CoveyError, UsageError
from covey.core.process.hardware import accelerators, without_accelerator
from covey.core.process.variables import without_tokens
from covey.elastic.launcher.timeouts import LauncherTimeouts
from covey.elastic.messages.codec import Message
from covey.elastic.messages.files import FileSharingSetup
from covey.elastic.messages.peers import StartWorkers
from covey.elastic.messages.workers import PER_WORKER
from covey.protocol.states import CHECKPOINTS, MODEL_FOLDER, TENSORBOARD
from covey.protocol.training import LaunchOptions

BARRIER_SOCKET = ".barriers"


@dataclass(frozen=True)
class LauncherSettings(Message):
    """What one launcher is to run, and how. A node sends it to its launcher as the first message."""

    job: str
    entry: str  # a script's path, a module or a program
    args: list[str]
    options: LaunchOptions
    out: Path
    grace: float
    cores: int  # that the job may count on here
    id: str = "here"  # of this launcher, among the job's
    host: str = "127.0.0.1"
    earlier: Path | None = None  # another run's checkpoints, to go on from
    resumes: int = 0  # how often `--resume` has gone on with this job, under its id
    names_ranks: bool = False  # its output says whose each line is, for a coordinator to keep each rank's log
    sharing: FileSharingSetup | None = None
    serves_state: bool = True  # to other launchers. False if anyone could pass for one, as with no key
    checks_arguments: bool = True  # against those of the checkpoint. Each node's command may have its own
    checks_files_since: float | None = None  # no node may lack a checkpoint that the script wrote after this time
    memory: int | None = None  # that the job may use here, if it has asked for an amount
    timeouts: LauncherTimeouts = field(default_factory=LauncherTimeouts.from_environment)

    def listen(self, port: int) -> socket.socket:
        """Listen on a port: on loopback if that is our address, and otherwise on all interfaces.

        Any other address of ours may be a router's, so it cannot be bound.
        """
        host = self.host if self.host.startswith("127.") or self.host == "::1" else ""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            raise CoveyError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None

    def count_workers(self) -> int:
        """Return how many workers `--nproc-per-node` means on this machine."""
        wanted = self.options.nproc_per_node
        if isinstance(wanted, int):
            return wanted
        gpus = len(accelerators()[1])
        if wanted == "gpu" and not gpus:
            raise UsageError("--nproc-per-node is gpu, and the job has none here")
        return min(self.cores, linux.usable_cores()) if wanted == "cpu" or not gpus else gpus

    def variables(self, workers: int) -> dict[str, str]:
        """Return the environment that all workers share."""
        defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        defaults |= {"OMP_NUM_THREADS": "1"} if workers > 1 else {}
        defaults["PL_TRAINER_DEVICES"] = str(workers)  # for a Lightning Trainer that the script gives no `devices`
        on_cpus = {} if accelerators()[1] else without_accelerator()
        defaults |= on_cpus | ({"LT_DEVICES": str(workers)} if on_cpus and workers > 1 else {})
        folders = {"MODEL": MODEL_FOLDER, "CHECKPOINT": CHECKPOINTS, "TENSORBOARD_LOG": TENSORBOARD}
        return {
            **defaults,
            **{name: value for name, value in without_tokens(os.environ).items() if name not in PER_WORKER},
            **{f"AIP_{name}_DIR": f"{self.out / folder}/" for name, folder in folders.items()},
            "LOCAL_WORLD_SIZE": str(workers),
            "ROLE_NAME": self.options.role,
            "TORCHELASTIC_MAX_RESTARTS": str(self.options.max_restarts),
            "TORCHELASTIC_RUN_ID": self.options.run_id or self.job,
        }


def input_variables(inputs: Mapping[str, Path]) -> dict[str, str]:
    """Return the variables that name the input folders, as SageMaker does."""
    return {f"SM_CHANNEL_{name.upper()}": str(folder) for name, folder in inputs.items()}


def worker_variables(start: StartWorkers, local_rank: int) -> dict[str, str]:
    """Return the variables that differ from worker to worker or from start to start."""
    rank = start.first_rank + local_rank
    ranks = (rank, local_rank, start.node_rank, start.node_rank, rank)
    sizes = (start.world, start.nodes, start.world, start.nodes, start.nodes)
    return dict(zip(PER_WORKER, map(str, (*ranks, *sizes, *start.store, start.attempt, start.has_store)), strict=True))
