"""The verbs of `covey runtime`."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli.command import CheckedCommand
from covey.cli.flags import option
from covey.cli.output import AsJson, Server, print_json, print_table
from covey.core.console.reporting import FAILED, interrupt_on_signals, reported
from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.protocol.states import Check, PromotionStage

if TYPE_CHECKING:
    from covey.protocol.runtimes import Build
    from covey.runtimes.ledger import RuntimeLedger
    from covey.runtimes.promotion import Target

cli = typer.Typer(
    no_args_is_help=True,
    help="Build, test and promote the environments that jobs run in.\n\nExample: covey runtime list",
)


class _Builder(StrEnum):
    podman = "podman"
    docker = "docker"
    buildah = "buildah"
    venv = "venv"


class _Target(StrEnum):
    gamma = "gamma"
    production = "production"

    @property
    def stage(self) -> "Target":
        return PromotionStage.GAMMA if self is _Target.gamma else PromotionStage.PRODUCTION


Name = Annotated[str, typer.Argument(metavar="NAME", help="From `covey runtime list`.")]
Reference = Annotated[str, typer.Argument(metavar="NAME", help="Or NAME:STAGE or NAME@DIGEST, for one of its builds.")]
Catalogue = Annotated[
    Path | None, typer.Option(envvar="COVEY_CATALOGUE", metavar="DIR", help="Your own runtimes; ./runtimes by default.")
]
Reason = Annotated[str | None, option("TEXT", "Why, for the record.")]


@contextmanager
def _opened_ledger(server: str | None, if_interrupted: str = "interrupted") -> Iterator["RuntimeLedger"]:
    """Open the coordinator's ledger, or this machine's. An error in the block is printed, and ends the command."""
    interrupt_on_signals()
    with reported(if_interrupted):
        from covey.protocol.reading import explained
        from covey.runtimes.ledger import opened

        try:
            with opened(server) as ledger, explained():
                yield ledger
        except OSError as error:
            raise UsageError(f"cannot use {error.filename}: {error.strerror}") if error.filename else error from None


def _name_alone(reference: str, verb: str) -> str:
    """A runtime's name. One with a stage or a digest is refused."""
    from covey.runtimes.ledger import split

    name, selector = split(reference)
    if selector:
        raise UsageError(f"{verb} takes a name alone; `covey runtime promote` puts a given build in a stage")
    return name


@cli.command("list", cls=CheckedCommand)
def list_runtimes(
    changed_since: Annotated[str | None, option("REF", "Only those that git's changes since then touch.")] = None,
    as_json: AsJson = False,
    catalogue: Catalogue = None,
    server: Server = None,
) -> None:
    """List the catalogue.

    With each runtime's latest build, and what is in each stage.

    Example: covey runtime list --changed-since main
    """
    with _opened_ledger(server) as ledger:
        from covey.runtimes import catalogue as known
        from covey.runtimes.changes import touched

        by_path = {path: known.read(path) for path in known.files(catalogue).values()}
        recipes = by_path.values() if changed_since is None else touched(by_path, changed_since, catalogue)
        described = ("framework", "version", "python", "device", "base")
        rows = {recipe.name: recipe.model_dump(include={*described}) for recipe in recipes}
        if changed_since is None:  # somebody else may have built more
            rows = {**{name: dict.fromkeys(described) for name in ledger.names()}, **rows}
        listed = [{"name": name, **rows[name], **_stages_and_checks(ledger, name, as_json)} for name in sorted(rows)]
        print_table(listed, ("name", *described[:-1], "dev", "checks", "gamma", "production"), as_json)


def _stages_and_checks(ledger: "RuntimeLedger", name: str, as_json: bool) -> dict[str, Any]:
    """The columns of `covey runtime list` that come from the ledger."""
    history = ledger.history(name)
    builds = {stage: history.current(stage) for stage in PromotionStage}
    latest = history.build()
    verdicts = history.verdicts(latest, datetime.now(UTC)) if latest else {}
    counts = [f"{[*verdicts.values()].count(verdict)} {verdict}" for verdict in dict.fromkeys(verdicts.values())]
    digests = {stage: build and (build.digest if as_json else build.digest[7:19]) for stage, build in builds.items()}
    return {**digests, "checks": verdicts if as_json else counts}  # type: ignore[dict-item,unused-ignore]


@cli.command(cls=CheckedCommand)
def build(
    name: Name,
    registry: Annotated[
        str | None, typer.Option(envvar="COVEY_REGISTRY", metavar="HOST/PATH", help="Push it there, under dev/NAME.")
    ] = None,
    builder: Annotated[_Builder | None, typer.Option(case_sensitive=False, help="The first that works.")] = None,
    base: Annotated[str | None, option("IMAGE", "In place of the catalogue's, as from a mirror.")] = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Resolve and pull the base anew.")] = False,
    as_job: Annotated[bool, typer.Option("--as-job", help="On a node; it replaces an older one.")] = False,
    sbom: Annotated[Path | None, option("FILE", "Also write its bill of materials there.")] = None,
    catalogue: Catalogue = None,
    server: Server = None,
) -> None:
    """Build a runtime, and print NAME@DIGEST. One that is unchanged is not built again.

    Example: covey runtime build pytorch --registry registry.example.org/team
    """
    with _opened_ledger(server, "interrupted; nothing is tagged or recorded") as ledger:
        from covey.local.runtime_builds import build_runtime
        from covey.runtimes import catalogue as known
        from covey.runtimes.building import metadata

        recipe = known.find(_name_alone(name, "build"), catalogue)
        recipe = known.Recipe(**{**dict(recipe), "base": base}) if base else recipe
        if as_job and not (server and registry and builder is not _Builder.venv):
            raise UsageError("--as-job builds an image, and needs a coordinator and a --registry to push it to")
        built = build_runtime(
            ledger, recipe, builder, registry, upgrade=upgrade, on_coordinator=server if as_job else None
        )
        if sbom:
            sbom.parent.mkdir(parents=True, exist_ok=True)
            sbom.write_text(json.dumps(metadata.bill_of_materials(built.labels, built.runtime.lock), indent=1) + "\n")
        print(f"{recipe.name}@{built.digest}")


@cli.command("test", cls=CheckedCommand)
def check(
    name: Reference,
    checks: Annotated[
        list[Check] | None, typer.Option("--check", case_sensitive=False, help="Only this one. Repeatable.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Reuse no earlier result.")] = False,
    junit: Annotated[Path | None, option("FILE", "Also write the results there, as JUnit XML.")] = None,
    advisories: Annotated[
        str | None, typer.Option(envvar="COVEY_ADVISORIES", metavar="URL", help="Your mirror of OSV's query API.")
    ] = None,
    as_json: AsJson = False,
    catalogue: Catalogue = None,
    server: Server = None,
) -> None:
    """Check the latest build. It exits with 1 if a check fails; a skip is no pass, and holds up promotion.

    Example: covey runtime test pytorch --junit results.xml
    """
    with _opened_ledger(server) as ledger:
        from covey.local.runtime_builds import check_runtime
        from covey.protocol.runtimes import CheckVerdict
        from covey.runtimes import catalogue as known
        from covey.runtimes.checking.junit import junit as as_junit
        from covey.runtimes.ledger import split

        if advisories and not advisories.lower().startswith(("http://", "https://")):  # which would pass for an outage
            raise UsageError("--advisories takes a URL, such as https://osv.example.org/v1/query")
        recipe = known.find(name, catalogue)
        built, findings = check_runtime(ledger, recipe, split(name)[1], checks, server, advisories, again=again)
        _print_findings(findings, as_json)
        if junit:
            junit.parent.mkdir(parents=True, exist_ok=True)
            junit.write_bytes(as_junit(built.runtime, [result for result, _ in findings]))
    if any(result.verdict is CheckVerdict.FAILED for result, _ in findings):
        sys.exit(FAILED)


def _print_findings(findings: Sequence[Any], as_json: bool) -> None:
    shown = {"digest", "check", "verdict", "detail", "seconds"}
    rows = [{**result.model_dump(mode="json", include=shown), "reused": is_reused} for result, is_reused in findings]
    print_table(rows, ("check", "verdict", "seconds", "reused", "detail"), as_json)


@cli.command(cls=CheckedCommand)
def promote(
    name: Reference,
    to: Annotated[_Target, typer.Option(case_sensitive=False, help="Production takes what is in gamma.")],
    waive: Annotated[list[str] | None, option("CHECK", "Go on without it, or without `gamma`. Repeatable.")] = None,
    reason: Reason = None,
    server: Server = None,
) -> None:
    """Copy a tested build to the next stage, and print its tags.

    Example: covey runtime promote pytorch --to gamma
    """
    with _opened_ledger(server) as ledger:
        from covey.runtimes import promotion
        from covey.runtimes.ledger import split

        waivers: dict[str, Any] = {**{check: check for check in Check}, PromotionStage.GAMMA: PromotionStage.GAMMA}
        words = [word.strip().lower().replace("_", "-") for given in waive or () for word in given.split(",")]
        odd = [word for word in words if word not in waivers]
        if odd:
            raise UsageError(f"--waive takes {', '.join(waivers)}; not {odd[0][:80]!r}")
        waived = [waivers[word] for word in dict.fromkeys(words)]
        _print_stage(to, *promotion.promote(ledger, *split(name), to.stage, waived, reason))


@cli.command(cls=CheckedCommand)
def rollback(
    name: Name,
    stage: Annotated[_Target, typer.Option(case_sensitive=False, help="The stage that goes back.")],
    reason: Reason = None,
    server: Server = None,
) -> None:
    """Withdraw a stage's latest build. Its short tags move back to the one before.

    Example: covey runtime rollback pytorch --stage production
    """
    with _opened_ledger(server) as ledger:
        from covey.runtimes import promotion

        _print_stage(stage, *promotion.roll_back(ledger, _name_alone(name, "rollback"), stage.stage, reason))


def _print_stage(stage: _Target, built: "Build", images: Sequence[str]) -> None:
    say(f"{stage} now has {built.runtime}")
    for image in images:
        print(image)


@cli.command(cls=CheckedCommand)
def history(name: Name, as_json: AsJson = False, server: Server = None) -> None:
    """Show a runtime's builds, results, promotions and waivers. The oldest come first.

    Example: covey runtime history pytorch
    """
    with _opened_ledger(server) as ledger:
        from covey.runtimes.ledger import split

        past = ledger.history(split(name)[0])
        past.select("", PromotionStage.DEV)
        if as_json:
            return print_json([entry.model_dump(mode="json") for entry in past.entries])
        rows = [
            {"time": entry.time.isoformat(), "digest": entry.digest[7:19], "by": entry.actor, "what": str(entry)}
            for entry in past.entries
        ]
        return print_table(rows, ("time", "digest", "by", "what"), False)
