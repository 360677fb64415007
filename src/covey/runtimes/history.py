"""The state that one runtime's ledger entries add up to, and the rules for the next entry. No I/O, and no clock."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from covey.core.errors import UsageError
from covey.protocol.runtimes import Build, BuildStatus, CheckResult, CheckVerdict, Entry, Promotion, Rollback, Runtime
from covey.protocol.states import Check, PromotionStage

NOT_RUN = "not run"


@dataclass(frozen=True)
class RuntimeHistory:
    """One runtime's builds, check results, promotions and rollbacks, oldest first."""

    name: str
    entries: list[Entry]

    def builds(self) -> Iterator[Build]:
        """All builds, newest first."""
        return (entry for entry in reversed(self.entries) if isinstance(entry, Build))

    def build(self, digest: str = "") -> Build | None:
        """The latest build whose digest starts with `digest`."""
        return next((build for build in self.builds() if build.digest.startswith(digest)), None)

    def result(self, digest: str, check: Check, now: datetime) -> CheckResult | None:
        """A check's latest result that has not expired. A skip does not undo a pass or a failure on another machine."""
        results = [
            one for one in self.entries if isinstance(one, CheckResult) and (one.digest, one.check) == (digest, check)
        ]
        decided = [one for one in results if one.verdict is not CheckVerdict.SKIPPED]
        if decided and not (decided[-1].until and decided[-1].until <= now):
            return decided[-1]
        return results[-1] if results and results[-1].verdict is CheckVerdict.SKIPPED else None

    def verdicts(self, build: Build, now: datetime) -> dict[Check, str]:
        """The verdict of each required check of a build, and of any other that it has failed.

        Dropping a check does not undo its failure.
        """
        results = {check: self.result(build.digest, check, now) for check in Check}
        verdicts = {check: result.verdict if result else NOT_RUN for check, result in results.items()}
        return {check: one for check, one in verdicts.items() if check in build.checks or one == CheckVerdict.FAILED}

    def promotions(self, stage: PromotionStage) -> list[Promotion]:
        """The promotions to a stage that have not been rolled back. The last is the stage's current build."""
        standing: list[Promotion] = []
        for entry in self.entries:
            if isinstance(entry, Promotion | Rollback) and entry.stage is stage:
                standing = [one for one in standing if one.digest != entry.digest]
                standing += [entry] if isinstance(entry, Promotion) else []
        return standing

    def current(self, stage: PromotionStage) -> Build | None:
        """The build that a stage names. For `dev`, that is the latest."""
        if stage is PromotionStage.DEV:
            return self.build()
        standing = self.promotions(stage)
        return self.build(standing[-1].digest) if standing else None

    def is_in(self, stage: PromotionStage, digest: str) -> bool:
        """Whether a build has reached a stage, and has not been rolled back from it."""
        return stage is PromotionStage.DEV or any(one.digest == digest for one in self.promotions(stage))

    def status(self, build: Build, now: datetime) -> BuildStatus:
        """A summary of a build, for listings: its stages, check results and waivers."""
        standing = [one for stage in PromotionStage for one in self.promotions(stage) if one.digest == build.digest]
        return BuildStatus(
            digest=build.digest,
            built=build.time,
            actor=build.actor,
            python=build.runtime.python,
            stages=[
                stage for stage in PromotionStage if (named := self.current(stage)) and named.digest == build.digest
            ],
            checks={check: self.result(build.digest, check, now) for check in self.verdicts(build, now)},
            waivers=[promotion for promotion in standing if promotion.waived],
        )

    def promoted(self, digest: str, stage: PromotionStage) -> Runtime | None:
        """The build with this digest as it is pulled from a stage, or None if it is not in that stage."""
        build = self.build(digest)
        return self.as_of(build, stage) if build and self.is_in(stage, digest) else None

    def as_of(self, build: Build, stage: PromotionStage | None = None) -> Runtime:
        """A build as it is pulled from `stage`, or else from the furthest stage that it has reached."""
        stage = stage or next(one for one in reversed(PromotionStage) if self.is_in(one, build.digest))
        image = f"{build.registry}/{stage}/{self.name}@{build.digest}" if build.registry else build.runtime.image
        return build.runtime.model_copy(update={"stage": stage, "image": image})

    def select(self, selector: str, *by_default: PromotionStage) -> Build:
        """The build that a stage or the start of a digest names. With no selector, the first that `by_default` has."""
        if not self.build():
            raise UsageError(f"the runtime {self.name} has not been built; run: covey runtime build {self.name}")
        if selector in list(PromotionStage) or not selector:
            stages = [PromotionStage(selector)] if selector else by_default
            build = next(filter(None, map(self.current, stages)), None)
            if build:
                return build
            raise UsageError(f"no build of {self.name} is in {stages[0]}")
        start = f"sha256:{selector.removeprefix('sha256:')}"
        found = {build.digest: build for build in self.builds() if build.digest.startswith(start)}
        if len(found) != 1:
            problem = "more than one build" if found else "no stage or build"
            raise UsageError(f"{self.name} has {problem} {selector[:80]!r}; see `covey runtime history {self.name}`")
        return self.build(start) or found.popitem()[1]

    def objection(self, entry: Entry, now: datetime) -> str | None:
        """Why this entry may not be added, or None if it may."""
        if isinstance(entry, Build):
            if (entry.runtime.name, entry.runtime.stage) != (self.name, PromotionStage.DEV):
                return f"a build is recorded under its own name, and in {PromotionStage.DEV}"
            earlier = self.build(entry.digest)  # or a new entry could swap what a promoted digest stands for
            is_same = not earlier or (earlier.runtime, earlier.registry) == (entry.runtime, entry.registry)
            return None if is_same else f"{entry.runtime} has been recorded with another lock or registry"
        build = self.build(entry.digest)
        if not build:
            return f"{self.name} has no build {entry.digest}"
        if isinstance(entry, Rollback):
            standing = self.promotions(entry.stage)
            if not standing or standing[-1].digest != entry.digest:
                return f"{build.runtime} is not the latest in {entry.stage}"
            return None if len(standing) > 1 else f"{entry.stage} has no earlier build of {self.name} to go back to"
        return self._objection_to_promotion(entry, build, now) if isinstance(entry, Promotion) else None

    def hindrances(self, build: Build, stage: PromotionStage, now: datetime) -> dict[Check | PromotionStage, str]:
        """What would have to be waived to promote a build to a stage, each with its reason."""
        found: dict[Check | PromotionStage, str] = {
            check: f"{check} {'has not been run, or not lately' if verdict == NOT_RUN else verdict}"
            for check, verdict in self.verdicts(build, now).items()
            if verdict != CheckVerdict.PASSED
        }
        if stage is PromotionStage.PRODUCTION and not self.is_in(PromotionStage.GAMMA, build.digest):
            found[PromotionStage.GAMMA] = f"it has not been promoted to {PromotionStage.GAMMA}"
        return found

    def _objection_to_promotion(self, promotion: Promotion, build: Build, now: datetime) -> str | None:
        if promotion.waived and not (promotion.reason or "").strip():
            return "a waiver needs a --reason, which is recorded with it"
        others = (one for one in self.entries if isinstance(one, Promotion) and one.digest != build.digest)
        fixed = {tag for one in others for tag in one.names(fixed=True)}
        taken = fixed & {*promotion.names(fixed=True), *promotion.names(fixed=False)}
        if taken:
            return f"{min(taken)} names another build of {self.name}, and a fully versioned tag never moves"
        hindrances = self.hindrances(build, promotion.stage, now)
        left = {what: why for what, why in hindrances.items() if what not in promotion.waived}
        if left:
            flags = " ".join(f"--waive {what}" for what in left)
            return (
                f"{build.runtime} cannot go to {promotion.stage}: {'; '.join(left.values())}. "
                f"Mend that, or overrule it with {flags} --reason TEXT"
            )
        return None
