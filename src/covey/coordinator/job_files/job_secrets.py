"""What the coordinator keeps of a job's secrets.

The database has only the masked spec, since it keeps what is deleted, in its log and its backups. The real one lies
with the values of `--secret` in a file that goes when the job ends. Only the job's nodes and its server process are
given it.
"""

import json
from contextlib import suppress

from covey.charts import page
from covey.coordinator.home import CoordinatorJobFolder
from covey.core.errors import Damaged
from covey.core.secrets.redaction import HIDDEN, Redactor
from covey.core.secrets.secret_finder import secrets_in
from covey.core.storage import files
from covey.protocol.masked_specs import AnySpec, S, masked_spec, secrets_of_spec
from covey.protocol.reading import explained
from covey.protocol.specs import FederatedSpec
from covey.protocol.states import REPORT
from covey.protocol.submission import Submission

# Entries in the file of secrets, by names that no variable can have.
_SPEC, _OF_THE_APP = ".spec", ".app"
_OUT_URL = "out.url"  # it outlasts the job, as nobody could fetch the outputs without it


def masked_submission(submission: Submission) -> Submission:
    """The submission with its spec masked, for the database. Raises `UsageError` if a field grows too long."""
    spec = masked_spec(submission.spec, _values(submission).values())
    if spec.masked:
        with explained("the spec with its secrets masked"):
            type(spec).model_validate(spec.model_dump(mode="json"))
    return submission.model_copy(update={"spec": spec})


def keep(folder: CoordinatorJobFolder, submission: Submission, masked: AnySpec) -> None:
    """Store in the job's folder all that the masked spec lacks."""
    secrets, spec = _values(submission), submission.spec
    if masked.masked:
        secrets[_SPEC] = spec.model_dump_json()
    if secrets:
        folder.write_secrets(secrets)
    if not isinstance(spec, FederatedSpec) and spec.out and spec.out != getattr(masked, "out", None):
        files.write_secret(folder.path / _OUT_URL, spec.out)


def real_spec(folder: CoordinatorJobFolder, spec: S) -> S:
    """The spec as it was submitted. Raises `Damaged` if the file of secrets is, or if the job has ended."""
    if not spec.masked:
        return spec
    return type(spec).model_validate_json(folder.read_secrets([_SPEC])[_SPEC])  # type: ignore[return-value]


def real_out(folder: CoordinatorJobFolder, spec: AnySpec) -> str | None:
    """The URL of the job's outputs, with its password."""
    out = None if isinstance(spec, FederatedSpec) else spec.out
    if spec.masked and out and HIDDEN in out:
        with suppress(FileNotFoundError):
            return (folder.path / _OUT_URL).read_text(errors="replace")
    return out


def keep_settings_secrets(folder: CoordinatorJobFolder, spec: AnySpec, secrets: list[str]) -> None:
    """Add the secrets that a server process has found among its settings. Only it knows the app's defaults."""
    kept = folder.read_secrets([_SPEC] if spec.masked else [])
    folder.write_secrets(kept | {_OF_THE_APP: json.dumps(secrets)})


def masked_for(folder: CoordinatorJobFolder, text: str | None) -> str | None:
    """What a client has reported, without the secrets of the job's settings. It is never longer than it was.

    A client cannot do this itself, since it is not told which of its arguments are secrets.
    """
    if not (text and folder.secrets.exists()):
        return text
    with suppress(Damaged):
        return Redactor(json.loads(folder.read_secrets([_OF_THE_APP])[_OF_THE_APP])).whole(text)
    return HIDDEN


def stored_in_the_clear(folder: CoordinatorJobFolder, spec: AnySpec) -> set[str]:
    """The secrets of a job that Covey's first release has run, which its log and report may hold. Of others, none.

    A secret that was a default of the app is only in the report.
    """
    secrets = secrets_of_spec(spec)
    if isinstance(spec, FederatedSpec) and "masked" not in spec.model_fields_set:
        with suppress(OSError, ValueError, KeyError):
            report = page.data_in((folder.run / REPORT).read_text(errors="replace"))
            secrets |= secrets_in(dict(report["settings"]))
    return secrets


def _values(submission: Submission) -> dict[str, str]:
    return {name: secret.get_secret_value() for name, secret in submission.secrets.items()}
