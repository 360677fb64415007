"""What one replica of a job is to be told, whatever the convention that tells it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from covey.protocol.states import DATA, MODEL_FOLDER, ReplicaRole


class ReplicaAddress(NamedTuple):
    """A replica's role, and where its peers reach it."""

    part: ReplicaRole
    node: str
    host: str  # where the job's other replicas reach it
    port: int  # free there, and its own


@dataclass(frozen=True)
class ReplicaContext:
    """All that a replica needs to know as it starts: its peers, resources, hyperparameters and folders."""

    job: str
    members: Sequence[ReplicaAddress]  # by rank
    rank: int
    entry: str | None  # the script's file name or the module; None in a container
    cpu: float
    gpus: int
    hyperparameters: Mapping[str, Any]  # JSON values
    inputs: Mapping[str, Path]
    out: Path  # holds the OUTPUT_FOLDERS, which this job's replicas on this node share
    scratch: Path  # empty, and for this start of this replica alone
    spellings: Mapping[str, str] = field(default_factory=dict)  # of hyperparameters, as they were typed
    working_folder: Path | None = None  # where a program starts that has no folder of code
    working_top: Path | None = None  # the highest folder above that one in which the program may write
    own_folders: Mapping[str, Path] = field(default_factory=dict)  # in place of those in `out`

    @property
    def data(self) -> Path:
        """The folder for outputs other than the model, checkpoints and logs."""
        return self.own_folders.get(DATA, self.out / DATA)

    @property
    def model(self) -> Path:
        """The folder for the model."""
        return self.own_folders.get(MODEL_FOLDER, self.out / MODEL_FOLDER)


class Mount(NamedTuple):
    """A file or folder of this machine, and the path at which a container sees it."""

    source: Path
    target: str
    writable: bool


@dataclass
class ConventionSetup:
    """The variables, arguments, mounts and host names that tell a program its `ReplicaContext`."""

    variables: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)  # to follow the job's own
    mounts: list[Mount] = field(default_factory=list)  # for a container, outer ones first
    hosts: dict[str, str] = field(default_factory=dict)  # for a container: names, and their addresses
