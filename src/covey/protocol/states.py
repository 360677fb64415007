"""The words that every part agrees on: kinds of job, their states, roles, and the protocol's limits."""

import os
from enum import StrEnum

from covey.core.errors import UsageError

DEFAULT_PORT = 8642

# What a federated run leaves.
MODEL = "model.safetensors"
METRICS = "metrics.jsonl"
EPSILON, NO_EPSILON = "epsilon", "no_epsilon"  # a private run's metrics: what it has spent, or why there is no bound
JOURNAL = "journal"
SIGNS_OF_A_RUN = (MODEL, METRICS, JOURNAL)
TIMELINE = "timeline.jsonl"
REPORT = "report.html"
REPLACED = "replaced"  # the models that resuming has replaced
# What a Flower app's model may be called instead.
BESIDE_THE_APPS = "global_model.safetensors"  # where the app has written a model.safetensors of its own
LAST_SENT = "last_sent.safetensors"
# What a custom job leaves.
MODEL_FOLDER, CHECKPOINTS, TENSORBOARD, DATA = OUTPUT_FOLDERS = ("model", "checkpoints", "logs", "data")
WORK = "work"  # what it has made or changed in its working folder
REPLICAS_FOLDER = "replicas"  # replicas/NAME/... is that replica's version of a file that another has written too
KEPT_FOLDERS = (*OUTPUT_FOLDERS, WORK, REPLICAS_FOLDER)
PULLED_MARK = ".covey-job"  # in a folder of outputs, with the id of the job that they came from
AWAITED_MARK = ".covey-awaits"  # with the id of a job on a coordinator whose last outputs are yet to be fetched there

# A payload up to this size travels inside its message, which spares a request and a sync.
INLINE_BYTES = 32 << 10
MAX_MESSAGE_BYTES = 8 << 20
MAX_LEADER_MESSAGE_BYTES = 128 << 20  # a secure exchange has a parcel for each client
MAX_LOG_CHARACTERS = 64 << 10
MAX_LOG_BYTES = 1 << 30  # of one replica
MAX_OUTPUT_FILES = 100_000
MAX_LEFT_OUT = 1000  # clients that a job names; its report has them all
RESUMABLE_DAYS = 14  # after a federated job has ended. So long nodes keep its client.state
MAX_GOAL = 50_000  # devices in one round

POLL_SECONDS = 3.0  # the longest that a node's poll is held, and so its heartbeat
OFFLINE_SECONDS = 8.0
COME_BACK_SECONDS = 15.0  # how long a round waits for a silent node that it can do without
MAX_ATTEMPTS = 3  # of a task whose worker is lost
CHECK_IN_RATE = 500.0  # a second, to which devices are paced
ATTESTATION_SECONDS = 3600

GRACE_SECONDS = 10.0  # a job's, from SIGTERM to SIGKILL

OUT_OF_MEMORY = "ran out of memory"


class JobKind(StrEnum):
    """The three kinds of job."""

    FEDERATED = "federated"
    ELASTIC = "elastic"
    CUSTOM = "custom"


class JobState(StrEnum):
    """Where a job stands. Those not in `UNFINISHED` are final, unless an elastic job is resumed."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    EXPIRED = "expired"


UNFINISHED = (JobState.QUEUED, JobState.STARTING, JobState.RUNNING)


class ReplicaRole(StrEnum):
    """What a replica is in its job. Ranks follow this order."""

    PRIMARY = "primary"
    WORKER = "worker"
    PARAMETER_SERVER = "parameter_server"
    EVALUATOR = "evaluator"


class ExitCause(StrEnum):
    """Why a replica has ended."""

    FINISHED = "finished"  # it exited with 0, unasked
    STOPPED = "stopped"
    SETUP = "setup"  # its code, packages, image, inputs or outputs could not be put in place
    EXCEPTION = "exception"
    EXIT = "exit"
    SIGNAL = "signal"
    MEMORY = "out_of_memory"
    HANG = "hang"
    LOST = "lost"


class Notice(StrEnum):
    """What a replica may be told while it runs: a signal for its program, that it has outlasted the primary, or that
    somebody wants its workers' stacks.
    """

    SIGUSR1 = "SIGUSR1"
    SIGUSR2 = "SIGUSR2"
    PRIMARY_FINISHED = "primary_finished"
    STACKS_WANTED = "stacks_wanted"


class Requirement(StrEnum):
    """What a device's owner may ask of it before it works."""

    IDLE = "idle"
    MAINS = "mains"
    UNMETERED = "unmetered"


class EngineName(StrEnum):
    """Who places a job's replicas, if not Covey on its own nodes."""

    SLURM = "slurm"
    KUBERNETES = "kubernetes"


class PromotionStage(StrEnum):
    """How far a runtime's build has been promoted, in order."""

    DEV = "dev"
    GAMMA = "gamma"
    PRODUCTION = "production"

    def reaches(self, other: "PromotionStage") -> bool:
        """Whether this is the stage `other`, or a later one."""
        return list(PromotionStage).index(self) >= list(PromotionStage).index(other)


class Check(StrEnum):
    """What a runtime can be put through, in the order in which it is."""

    SANITY = "sanity"
    UNIT = "unit"
    SECURITY = "security"
    TELEMETRY = "telemetry"
    CONTRACT = "contract"
    GPU = "gpu"
    ALL_REDUCE = "all-reduce"


class Role(StrEnum):
    """What a token may do."""

    ADMIN = "admin"
    SUBMITTER = "submitter"
    VIEWER = "viewer"
    NODE = "node"  # may do nothing but join
    AGENT = "agent"  # the credential that a node gets by joining
    DEVICE = "device"  # and the one that a device gets
    LEADER = "leader"  # the lease of a federated job's server process


def new_id() -> str:
    """A random id for a job, a run or a token."""
    return os.urandom(5).hex()


def checked_id(id: str) -> str:
    """An id that a user has typed, in lower case. Raises `UsageError` if it cannot be one."""
    if not (id.isascii() and id.strip().replace("-", "").isalnum() and len(id) <= 64):
        raise UsageError(f"{id!r} is not an id; ids look like 3f9c2a71be")
    return id.strip().lower()
