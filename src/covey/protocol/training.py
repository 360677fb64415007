"""An elastic job's options, and its record. Launchers run where there is no pydantic, so these are dataclasses."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, ClassVar, Literal

from covey.core.errors import UsageError, counted
from covey.protocol import rank_output

MAX_WORKERS_ON_A_NODE = 256
MAX_CAUSES = 20
_MAX_PLANS = 8

# Some moments of a job: the time, the samples so far with those that were done again, and the workers.
Course = list[tuple[float, float, int]]


@dataclass(frozen=True)
class LaunchOptions:
    """How a launcher runs its workers: the flags of `covey launch` that travel with a job."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}

    nproc_per_node: int | Literal["auto", "cpu", "gpu"] = 1
    run_as: Literal["script", "module", "program"] = "script"
    max_restarts: int = 0
    hang_timeout: float | None = None  # None learns it, and 0 sets none
    cold_start: bool = False
    node_check: bool = False
    keep_checkpoints: int = 2
    shared_memory: int | None = None
    master_port: int = 0
    role: str = "default"
    run_id: str | None = None
    force: bool = False  # go on from checkpoints of a run with other arguments
    log_dir: str | None = None
    redirects: str = "0"
    tee: str = "0"
    local_ranks_filter: str = ""

    def __post_init__(self) -> None:
        ranges = {
            "nproc_per_node": (1, MAX_WORKERS_ON_A_NODE),
            "max_restarts": (0, 10**9),
            "hang_timeout": (0, 10**9),
            "keep_checkpoints": (1, 10_000),
            "shared_memory": (0, 2**50),
            "master_port": (0, 65535),
        }
        for name, (least, most) in ranges.items():
            value = getattr(self, name)
            if isinstance(value, int | float) and not least <= value <= most:
                raise UsageError(f"--{name.replace('_', '-')} takes {least} to {most:,}, not {value}")
        rank_output.route(rank_output.STDOUT, 0, self.redirects, self.tee, self.local_ranks_filter)  # to check them
        if not (self.log_dir or "").isprintable():
            raise UsageError("--log-dir takes a path of printable text")
        if not all(text.isprintable() and len(text) <= 200 for text in (self.role, self.run_id or "")):
            raise UsageError("--role and --rdzv-id take printable text of up to 200 characters")

    def name_of(self, entry: str) -> str:
        """The default name of a job that starts at `entry`."""
        return entry if self.run_as == "module" else PurePath(entry).stem


def _check_numbers(record: Any) -> None:
    """Refuse numbers that are out of range. They come from a node or a file, and are multiplied and divided."""
    for name, kind in type(record).__annotations__.items():
        value = getattr(record, name, None)
        is_number = kind in (int, float) or (kind == float | None and value is not None)
        if is_number and not (isinstance(value, int | float) and abs(value) < 2**50):
            raise ValueError(f"{name} takes a number below 2^50")


@dataclass
class Throughput:
    """The samples and seconds of steady training with one number of workers."""

    __pydantic_config__: ClassVar[Any] = {"allow_inf_nan": False}

    nodes: int
    workers: int
    samples: float = 0
    seconds: float = 0

    def __post_init__(self) -> None:
        _check_numbers(self)


@dataclass
class TrainingRecord:
    """How an elastic job has fared. It is stored, so a field may be added, with a default, and none may change."""

    __pydantic_config__: ClassVar[Any] = {"allow_inf_nan": False}

    revision: int = 0
    attempts: int = 0  # starts of the workers, for any reason
    restarts: int = 0  # those that followed a failure, which max_restarts limits
    earlier_restarts: int = 0  # those before the job was last resumed, which max_restarts no longer counts
    causes: list[str] = field(default_factory=list)  # of the latest restarts
    workers: int = 0
    stateful: bool = False  # the script has a State or shards
    step: int = 0
    step_seconds: float = 0
    longest_pause: float = 0
    began: float = 0  # seconds since the epoch
    elapsed: float = 0
    useful: float = 0
    goodput: float | None = None
    peak_memory: int = 0  # on any one node
    throughput: list[Throughput] = field(default_factory=list)
    stragglers: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)  # the launchers that have passed the node check
    course: Course = field(default_factory=list)
    plans: list[str] = field(
        default_factory=list
    )  # one for each call of `elastic.parallelize`, as the workers wrote it
    failed_plans: list[int] = field(default_factory=list)  # those under which the job has run out of memory

    def __post_init__(self) -> None:
        _check_numbers(self)
        for name in ("causes", "stragglers", "checked", "plans"):  # no store takes text that is not Unicode
            setattr(self, name, [text.encode(errors="replace").decode() for text in getattr(self, name)])

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "TrainingRecord":
        """Make a record from its JSON, ignoring fields that this version does not know."""
        known = {name: value for name, value in fields.items() if name in cls.__dataclass_fields__}
        return cls(**{**known, "throughput": [Throughput(**one) for one in fields.get("throughput", ())]})

    def is_later_than(self, other: "TrainingRecord") -> bool:
        """Whether this is the newer record. A leader that was cut off revises its own, but starts no workers."""
        return (self.attempts, self.revision) > (other.attempts, other.revision)

    def note_plan(self, number: int, text: str) -> None:
        """Keep the plan that a script has made in its call of `elastic.parallelize` with this number."""
        if 0 <= number <= min(len(self.plans), _MAX_PLANS - 1):
            self.plans = [*self.plans[:number], text, *self.plans[number + 1 :]]
            self.failed_plans = [one for one in self.failed_plans if one != number]
            self.revision += 1

    def note_out_of_memory(self) -> None:
        """Note that the plans so far have taken too much memory."""
        self.failed_plans = list(range(len(self.plans)))
        self.revision += bool(self.plans)

    def restarts_used(self) -> int:
        """How many restarts count against `max_restarts`."""
        return self.restarts - self.earlier_restarts

    def summary(self) -> str:
        """The steps, restarts and goodput in a few words."""
        counts = [(self.step, "step")] * bool(self.step) + [(self.restarts, "restart")]
        parts = [counted(count, noun) for count, noun in counts]
        return ", ".join([*parts, *([] if self.goodput is None else [f"goodput {self.goodput:.1%}"])])
