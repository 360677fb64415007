"""Finding the packages that a custom or an elastic job requires."""

from pathlib import Path

from covey.jobs import options as read
from covey.protocol.bundles.credentials import credential_line
from covey.runtimes.execution import requirements as needs


def implied_requirements(given: object, source: Path | None) -> list[Path]:
    """The source folder's requirements.txt, if it has one and no requirements are given."""
    return [source / "requirements.txt"] if source and not given and (source / "requirements.txt").is_file() else []


def project_with_credential(script: Path) -> list[Path]:
    """The pyproject.toml beside a script, if a dependency there has a credential: that would go in the job's spec."""
    project = script.with_name("pyproject.toml")
    declared = "\n".join(needs.declared(script, may_be_dynamic=True))
    return [project] if project.is_file() and credential_line(declared, is_code=False) else []


def requirements_of(given: object, source: Path | None = None) -> list[str]:
    """The requirements that are given, as packages or files, or else those in the source's requirements.txt."""
    given = implied_requirements(given, source) or given
    found = []
    for line in read.words(given if isinstance(given, list | tuple) else [given], "requirements"):
        if line.lower().endswith((".txt", ".in")):
            found += needs.of_file(Path(line))
        else:
            found += needs.checked([line], "requirements")
    return found
