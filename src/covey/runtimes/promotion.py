"""Moving a tested build through the stages of a registry, and back. The ledger is asked first, and told last."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Literal

from covey.core.errors import CoveyError, UsageError
from covey.protocol.runtimes import REVISION, Build, Promotion, Rollback
from covey.protocol.states import Check, PromotionStage
from covey.runtimes.execution.containers import registry
from covey.runtimes.history import RuntimeHistory
from covey.runtimes.ledger import RuntimeLedger

Target = Literal[PromotionStage.GAMMA, PromotionStage.PRODUCTION]
Waiver = Check | Literal[PromotionStage.GAMMA]

_MOST_TAKEN = 1000  # revisions that the registry has and the ledger does not


def promote(
    ledger: RuntimeLedger, name: str, selector: str, stage: Target, waived: Collection[Waiver], reason: str | None
) -> tuple[Build, list[str]]:
    """Promote a build to a stage. Return it, and the images that now name it.

    Repeating this is harmless, and finishes a promotion that was cut short.
    """
    history, skips_gamma = ledger.history(name), stage is PromotionStage.GAMMA or PromotionStage.GAMMA in waived
    build = history.select(selector, *([] if skips_gamma else [PromotionStage.GAMMA]), PromotionStage.DEV)
    if build.runtime.image and not build.registry:
        raise UsageError(f"{build.runtime} is on this machine alone; to promote it, build it with --registry")
    needed = history.hindrances(build, stage, datetime.now(UTC))
    used = [one for one in waived if one in needed]
    promotion = Promotion(digest=build.digest, stage=stage, waived=used, reason=reason)
    ledger.add(name, promotion, dry_run=True)
    images = []
    if build.registry:
        # The layers may take minutes, in which another promotion could take the revision. So they go first, untagged.
        arrived = str(history.as_of(build, stage).image)
        _copy(str(history.as_of(build).image), arrived, build.digest)
        history = ledger.history(name)
        promotion.tags, promotion.revision = build.tags, _revision(history, build)
        ledger.add(name, promotion, dry_run=True)
        images = [_image(build, stage, tag, promotion.revision) for tag in sorted(promotion.tags, key=_moves)]
        for image in images:
            _copy(arrived, image, build.digest)
    standing = history.promotions(stage)
    if not standing or standing[-1].digest != build.digest or promotion.waived:
        ledger.add(name, promotion)
    return build, images


def roll_back(ledger: RuntimeLedger, name: str, stage: Target, reason: str | None) -> tuple[Build, list[str]]:
    """Withdraw a stage's current build. Return the one that it names again, and the images that have moved back."""
    history = ledger.history(name)
    withdrawn = history.select(stage)
    rollback = Rollback(digest=withdrawn.digest, stage=stage, reason=reason)
    ledger.add(name, rollback, dry_run=True)
    *earlier, last = history.promotions(stage)
    moved = []
    for tag in filter(_moves, last.tags):
        holder = next((history.select(one.digest) for one in reversed(earlier) if tag in one.tags), None)
        if holder:
            image = _image(withdrawn, stage, tag, 0)
            moved.append(image)
            _copy(str(history.as_of(holder, stage).image), image, holder.digest)
    ledger.add(name, rollback)
    return history.select(earlier[-1].digest), moved


def _revision(history: RuntimeHistory, build: Build) -> int:
    """The revision that the build has had before, or else the first whose tags are free in both stages."""
    fixed = {tag for tag in build.tags if not _moves(tag)}
    related = [one for one in history.entries if isinstance(one, Promotion) and fixed & {*one.tags}]
    own = [one.revision for one in related if one.digest == build.digest][-1:]
    first = max((one.revision for one in related), default=0) + 1
    for revision in own or range(first, first + _MOST_TAKEN):
        images = (
            _image(build, stage, tag, revision)
            for stage in (PromotionStage.GAMMA, PromotionStage.PRODUCTION)
            for tag in fixed
        )
        taken = next((one for one in images if registry.digest_of(one) not in (None, build.digest)), None)
        if not taken:
            return revision
    raise CoveyError(f"{taken} names another image, and a fully versioned tag never moves")


def _moves(tag: str) -> bool:
    return REVISION not in tag


def _image(build: Build, stage: PromotionStage, tag: str, revision: int) -> str:
    return f"{build.registry}/{stage}/{build.runtime.name}:{tag.replace(REVISION, str(revision))}"


def _copy(source: str, image: str, digest: str) -> None:
    if registry.digest_of(image) != digest:
        registry.copy(source, image)
        found = registry.digest_of(image)
        if found != digest:
            raise CoveyError(f"the registry has made {image} {found}, and not {digest}")
