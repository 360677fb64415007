"""A custom job as one table of fields: from a job.toml, from flags, or from both."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.core.errors import UsageError
from covey.core.storage import places
from covey.core.text import toml
from covey.core.text.pairs import SpeltFloat
from covey.jobs.kinds.custom import ContainerJob, PackageJob, ScriptJob
from covey.jobs.options import SubmitOptions
from covey.protocol.reading import refuse_unknown, spelt
from covey.protocol.submission import Scheduling
from covey.runtimes.execution.requirements import read_text

_KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "script": (ScriptJob, ("requirements", "source", "include")),
    "package": (PackageJob, ("module", "requirements", "include")),
    "image": (ContainerJob, ("command", "sagemaker")),
}
_OF_PROGRAMS = {*_KINDS, *(field for _, fields in _KINDS.values() for field in fields)}
_PATHS = ("script", "package", "source", "out", "sign")


def read(path: Path) -> dict[str, Any]:
    """Read a job.toml. Its paths start from its own folder, and the scheduling fields may be in `[scheduling]`."""
    try:
        fields = spelt(toml.parse(read_text(path), SpeltFloat), path)
    except toml.BadToml as error:
        raise UsageError(f"{path.name} is not valid TOML: {error}; correct it") from None
    scheduling = fields.pop("scheduling", {})
    if not isinstance(scheduling, dict):
        raise UsageError(f"'scheduling' in {path} must be a table; write it as [scheduling]")
    scheduling = spelt(scheduling, path)
    refuse_unknown(scheduling, Scheduling.model_fields, f"[scheduling] in {path}")
    # In upper case, a field that is given in both places replaces nothing, and `spelt` refuses it.
    fields = spelt({**fields, **{name.upper(): value for name, value in scheduling.items()}}, path)
    # A file that came with somebody's code must not be able to send the user's token elsewhere.
    refuse_unknown(fields, sorted({*_OF_PROGRAMS, *SubmitOptions.__annotations__} - {"server"}), str(path))
    if isinstance(fields.get("secrets"), dict):
        raise UsageError(
            f'{path} would hold the secrets\' values; list the variables that do, as in secrets = ["TOKEN"]'
        )

    def located(place: Any) -> Any:
        return str(path.parent / places.expanded(place)) if isinstance(place, str) and "://" not in place else place

    fields |= {name: located(fields[name]) for name in _PATHS if name in fields}
    script, inputs = fields.get("script"), fields.get("inputs")
    if "source" in fields and isinstance(script, str) and not Path(script).exists():
        fields["script"] = (
            str(Path(script).relative_to(path.parent)) if Path(script).is_relative_to(path.parent) else script
        )
    if isinstance(inputs, dict):
        fields["inputs"] = {name: located(place) for name, place in inputs.items()}
    if "requirements" in fields:
        lines = fields["requirements"] if isinstance(fields["requirements"], list) else [fields["requirements"]]
        fields["requirements"] = [
            located(line) if str(line).lower().endswith((".txt", ".in")) else line for line in lines
        ]
    return fields


def merged(file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Lay the flags over a file's fields.

    A flag replaces the file's field, but adds to a table, the secrets, the requirements and `include`.
    """
    fields = dict(file)
    for name, value in flags.items():
        if isinstance(value, Mapping) and isinstance(fields.get(name), Mapping):
            value = merged(fields[name], value)
        elif name in ("secrets", "requirements", "include") and isinstance(fields.get(name), list):
            value = [*fields[name], *value]
        fields[name] = value
    return fields


def split(fields: Mapping[str, Any]) -> tuple[ScriptJob | PackageJob | ContainerJob, dict[str, Any]]:
    """Turn the fields into a job, and the arguments of its `submit()`."""
    named = [name for name in _KINDS if name in fields]
    if len(named) != 1:
        raise UsageError("give one of these: a script, a package with its module, or an image")
    kind = named[0]
    job_class, own = _KINDS[kind]
    odd = sorted(fields.keys() & _OF_PROGRAMS - {kind, *own})
    if odd:
        raise UsageError(f"{odd[0]} does not go with {'an' if kind == 'image' else 'a'} {kind}")
    if kind == "package" and "module" not in fields:
        raise UsageError("a package needs a module to run, such as --module trainer.task")
    job = job_class(fields[kind], **{name: fields[name] for name in own if name in fields})
    return job, {name: value for name, value in fields.items() if name not in _OF_PROGRAMS}
