"""A job's spec as anybody may read it, and the secrets that are taken out of it."""

from collections.abc import Iterable
from typing import Any, TypeVar

from covey.core.secrets.redaction import HIDDEN, Redactor
from covey.core.secrets.secret_finder import SecretFinder
from covey.protocol.specs import CustomSpec, ElasticSpec, FederatedSpec

AnySpec = FederatedSpec | CustomSpec | ElasticSpec
S = TypeVar("S", bound=AnySpec)


def masked_spec(spec: S, known: Iterable[str] = ()) -> S:
    """The spec with `***` for each variable's value and each secret. `known` are secrets that it may repeat."""
    if spec.masked:
        return spec
    finder = SecretFinder(known)
    fields = _without_secrets(spec, finder)
    redactor = Redactor(finder.found)
    fields = {name: _without_repeats(value, redactor, name) for name, value in fields.items()}
    if isinstance(spec, CustomSpec):
        same = {name for name, value in spec.hyperparameters.items() if value == fields["hyperparameters"][name]}
        fields["spellings"] = {name: text for name, text in spec.spellings.items() if name in same}
        fields["program"] = spec.program.model_copy(update=fields["program"])
    if all(getattr(spec, name) == value for name, value in fields.items()):
        return spec
    return spec.model_copy(update={**fields, "masked": True})  # type: ignore[return-value]


def secrets_of_spec(spec: AnySpec) -> set[str]:
    """The values to mask in the job's logs. Those of plain variables, such as DEBUG=1, are not among them."""
    finder = SecretFinder()
    if not spec.masked:
        _without_secrets(spec, finder)
    return finder.found


def _without_secrets(spec: AnySpec, finder: SecretFinder) -> dict[str, Any]:
    """The fields that hold users' own text."""
    if isinstance(spec, FederatedSpec):
        return {"settings": finder.settings(spec.settings)}
    fields: dict[str, Any] = {
        "env": dict.fromkeys(finder.settings(spec.env), HIDDEN),
        "args": finder.arguments(spec.args),
        "requirements": [finder.urls(line) for line in spec.requirements],
        "inputs": {name: finder.urls(folder) for name, folder in spec.inputs.items()},
        "out": spec.out and finder.urls(spec.out),
    }
    if isinstance(spec, ElasticSpec):
        folders = {"code": spec.code, "checkpoints": spec.checkpoints}
        return fields | {name: folder and finder.urls(folder) for name, folder in folders.items()}
    fields["hyperparameters"] = finder.settings(spec.hyperparameters)
    if spec.program.type == "container":
        return fields | {"program": {"command": finder.arguments(spec.program.command)}}
    return fields | {"program": {"code": finder.urls(spec.program.code)}}


def _without_repeats(value: Any, redactor: Redactor, field: str) -> Any:
    """A secret may also stand where nothing shows it to be one. A folder stays a digest or a URL."""
    if field == "program":
        return {name: _without_repeats(item, redactor, name) for name, item in value.items()}
    if field == "inputs":
        return {name: _without_repeats(folder, redactor, "out") for name, folder in value.items()}
    if value and field in ("out", "code", "checkpoints"):
        scheme, separator, rest = value.partition("://")
        return scheme + separator + redactor.whole(rest)
    return redactor.within(value)
