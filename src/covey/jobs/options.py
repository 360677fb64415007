"""The arguments of `submit()`, which are also the flags of `covey submit` and the fields of a job.toml."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal, TypeAlias, TypedDict

from covey.core.errors import UsageError
from covey.core.text import units
from covey.core.text.nesting import is_too_deep
from covey.core.text.pairs import SpeltFloat
from covey.protocol.reading import explained, refuse_unknown, spelling
from covey.protocol.specs import ReplicaPool
from covey.protocol.states import EngineName, ReplicaRole
from covey.protocol.submission import Scheduling
from covey.runtimes.execution.conventions.sagemaker import argument_for

Place: TypeAlias = str | os.PathLike[str]
Duration: TypeAlias = float | str | timedelta

# A NAME=VALUE that is text, because as a number in the JSON of SM_HPS, version 3.10 would be read as 3.1.
_VERSION = re.compile(r".*=[1-9]\d*\.10|.*version.*=\d+\.\d+0", re.IGNORECASE)
_ROLES = {
    **{name: part for part in ReplicaRole for name in (part.value, f"{part}s")},
    "chief": ReplicaRole.PRIMARY,
    "ps": ReplicaRole.PARAMETER_SERVER,
}


class SubmitOptions(TypedDict, total=False):
    """The keyword arguments of `submit()`. docs/jobs.md describes each."""

    name: str
    args: Sequence[object]
    env: Mapping[str, object]
    secrets: Mapping[str, str] | Sequence[str]  # values, or the names of this process's variables
    hyperparameters: Mapping[str, object]
    inputs: Mapping[str, Place]
    runtime: str
    out: Place
    resume: bool
    force: bool

    replicas: int
    cpu: float
    memory: int | str
    gpus: int
    accelerator: Literal["nvidia", "amd", "ascend"]
    pools: Mapping[str, Mapping[str, object]]

    timeout: Duration
    restart_job_on_worker_restart: bool
    retries: int
    disable_retries: bool
    max_wait_duration: Duration
    start_time: datetime | str
    priority: int
    strategy: Literal["standard", "spot"]
    grace: Duration
    group: str
    cancel_in_progress: bool
    engine: Literal["nodes", "slurm", "kubernetes"]
    partition: str
    account: str

    server: str
    sign: Place


def scheduling_of(options: Mapping[str, Any]) -> Scheduling:
    """Read and check the options that say when and where a job runs."""
    given = {name: options[name] for name in Scheduling.model_fields if options.get(name) is not None}
    if "start_time" in given:
        given["start_time"] = _start_time(given["start_time"])
    if "strategy" in given:
        given["strategy"] = str(given["strategy"]).lower()
    if "engine" in given:
        engine = str(given["engine"]).strip().lower()
        if engine == "ray":
            raise UsageError("the engine ray is for `covey run`; this job takes nodes, slurm or kubernetes")
        given["engine"] = {"nodes": None, "k8s": EngineName.KUBERNETES}.get(engine, engine)
    with explained():
        return Scheduling(**given)


def pools_of(options: Mapping[str, Any]) -> dict[ReplicaRole, ReplicaPool]:
    """Read a job's pools of replicas, by role.

    `cpu`, `memory`, `gpus` and `accelerator` hold for every pool that does not say otherwise.
    """
    shared = {name: options[name] for name in ReplicaPool.model_fields if name in options}
    count = _pool(shared, "").replicas
    shared.pop("replicas", None)
    pools = {ReplicaRole.PRIMARY: _pool(shared, "")}
    if count > 1:
        pools[ReplicaRole.WORKER] = _pool({**shared, "replicas": count - 1}, "")
    named: set[ReplicaRole] = set()
    for name, fields in table(options, "pools").items():
        key = spelling(name)
        refuse_unknown([key], _ROLES if key in _ROLES else list(map(str, ReplicaRole)), "pools")
        if _ROLES[key] in named:
            raise UsageError(f"pools gives {_ROLES[key]} twice")
        named.add(_ROLES[key])
        if not isinstance(fields, Mapping):
            raise UsageError(f'pools.{name} takes a table, such as {{"replicas": 2, "cpu": 4}}')
        if "replicas" in options and _ROLES[key] is ReplicaRole.WORKER:
            raise UsageError("replicas is short for a pool of workers; give one or the other")
        fields = {spelling(field): value for field, value in fields.items()}
        refuse_unknown(fields, ReplicaPool.model_fields, f"pools.{name}")
        inherited = {key: value for key, value in shared.items() if key != "accelerator" or fields.get("gpus") != 0}
        pools[_ROLES[key]] = _pool(inherited | fields, f"pools.{name}")
    return pools


def hyperparameter_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's `hyperparameters`, and the `spellings` of those with a number that Python would write another way."""
    values, spellings = dict(given), {}
    for name, value in given.items():
        if isinstance(value, SpeltFloat) and (_VERSION.fullmatch(f"{name}={value}") or _overflows(value)):
            values[name] = str(value)
        elif not is_too_deep({name: value}):
            with suppress(TypeError, ValueError):  # the spec names what is not JSON
                spelt = argument_for(value)
                if spelt != argument_for(json.loads(json.dumps(value))):
                    spellings[name] = spelt
    return {"hyperparameters": values, "spellings": spellings}


def _overflows(number: SpeltFloat) -> bool:
    """Whether text was read as a number that is too large, as a commit's hash such as 12e4567 is."""
    return math.isinf(number) and "inf" not in str(number)


def secrets_of(options: Mapping[str, Any]) -> dict[str, str]:
    """The secrets' values by name. One that is only named is read from this process's variable."""
    given = options.get("secrets", ())
    if isinstance(given, Mapping):
        return dict(given)
    names = words([given] if isinstance(given, str) else given, "secrets")
    for name in names:
        if "=" in name:
            raise UsageError(f"give the secret {name.partition('=')[0]} by name alone, and its value in that variable")
        if name not in os.environ:
            raise UsageError(f"the secret {name} is read from the variable of that name, which is not set")
    return {name: os.environ[name] for name in names}


def is_forced(options: Mapping[str, Any]) -> bool:
    """Whether the job is to resume although its arguments or data have changed."""
    force = options.get("force", False)
    if not isinstance(force, bool):
        raise UsageError("force takes true or false")
    if force and not options.get("resume"):
        raise UsageError("--force goes with --resume; a run is never overwritten")
    return force


def table(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Read an option that maps names to values."""
    given = options.get(name, {})
    if not isinstance(given, Mapping):
        raise UsageError(f'{name} takes a table of names and values, such as {{"NAME": "value"}}')
    return dict(given)


def words(given: object, name: str) -> list[str]:
    """Read a list as text, item by item. `name` is the option, for errors."""
    if not isinstance(given, list | tuple):
        raise UsageError(f'{name} takes a list with an item for each word, such as ["--epochs", "3"]')
    return [word(item, name) for item in given]


def word(given: object, name: str) -> str:
    """Read one value as text. `name` is the option, for errors."""
    if isinstance(given, bool):
        return str(given).lower()
    if not isinstance(given, str | int | float | os.PathLike):
        raise UsageError(f"{name} takes text and numbers, not {type(given).__name__}")
    return os.fspath(given) if isinstance(given, os.PathLike) else str(given)


def _pool(fields: Mapping[str, Any], where: str) -> ReplicaPool:
    lowered = {"accelerator": str(fields["accelerator"]).lower()} if fields.get("accelerator") else {}
    with explained(where):
        return ReplicaPool(**{**fields, **lowered})


def _start_time(given: object) -> datetime:
    """Read a date and time, or a delay such as +2h. A time with no zone is this machine's."""
    try:
        if isinstance(given, str) and given.strip().startswith("+"):
            return datetime.now(UTC) + timedelta(seconds=units.seconds(given.strip()[1:]))
        if isinstance(given, str | date):
            return datetime.fromisoformat(
                str(given).strip().upper().replace(" UTC", "Z").replace("/", "-")
            ).astimezone()
    except (ValueError, OverflowError):
        pass
    raise UsageError(f'start_time: {str(given)[:100]!r} is not a time; write the like of "2027-01-31 22:00", or "+2h"')
