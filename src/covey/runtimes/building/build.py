"""Building a runtime, unless the same has been built."""

import hashlib
import json
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from covey.core.console.terminal import say
from covey.core.errors import CoveyError
from covey.core.process.supervisor import removal_after_us
from covey.core.storage import places
from covey.protocol.runtimes import Build, Runtime
from covey.protocol.states import PromotionStage
from covey.runtimes.building import contents, lock, metadata
from covey.runtimes.building.builders import Builder
from covey.runtimes.catalogue import Recipe
from covey.runtimes.execution import environment, own_copy, requirements
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.containers import registry
from covey.runtimes.history import RuntimeHistory

VENV = "venv"


@dataclass(frozen=True)
class BuildRequest:
    """What to build, with which builder, and where to push it."""

    recipe: Recipe
    builder: str | None
    registry: str | None
    upgrade: bool
    lock: list[str] | None  # of the same recipe's last build


def earlier_lock(recipe: Recipe, history: RuntimeHistory) -> list[str] | None:
    """The lock of this recipe's last build, if it still holds what Covey needs.

    It is kept until the recipe changes or an upgrade is asked for, so that a new release upstream changes nothing.
    """
    runtime = next((build.runtime for build in history.builds() if build.recipe == recipe.digest), None)
    return runtime.lock if runtime and not requirements.unmet(lock.ours(), runtime.versions(), recipe.python) else None


def build(request: BuildRequest) -> Build:
    """Build an image or a virtual environment, and return its record for the ledger."""
    builder = None if request.builder == VENV else Builder.find(request.builder)
    with _scratch() as scratch:
        pins = None if request.upgrade else request.lock
        if not pins:
            say(f"resolving the packages of {request.recipe.name}")
            pins = lock.resolve(request.recipe, scratch)
        return _image(request, builder, pins, scratch) if builder else _environment(request.recipe, pins)


def _environment(recipe: Recipe, pins: list[str]) -> Build:
    """Build a virtual environment. Each machine gives it its own copy of Covey, so that is no part of its digest."""
    fingerprint = _fingerprint(recipe, pins)
    labels = metadata.labels_of(recipe, fingerprint, None)
    installed = environment.locked(recipe.python, pins, places.environments(), CommandRunner())
    (installed.root.parent / metadata.BILL).write_text(json.dumps(metadata.bill_of_materials(labels, pins), indent=1))
    return _record(recipe, pins, f"sha256:{fingerprint}", None, None, labels)


def _image(request: BuildRequest, builder: Builder, pins: list[str], scratch: Path) -> Build:
    recipe, base = request.recipe, builder.fetch(request.recipe.base, afresh=request.upgrade)
    fingerprint = _fingerprint(recipe, pins, recipe.base, base, own_copy.digest())
    labels = metadata.labels_of(recipe, fingerprint, recipe.base)
    repository = (
        f"{request.registry}/{PromotionStage.DEV}/{recipe.name}"
        if request.registry
        else f"localhost/covey-{recipe.name}"
    )
    tag, look_up = f"{repository}:{fingerprint[:24]}", registry.digest_of if request.registry else builder.id_of
    digest = look_up(tag)
    if digest:
        say(f"{recipe.name} is unchanged, and is not built again")
    else:
        say(f"installing {len(pins)} packages")
        context = scratch / "context"
        context.mkdir()
        contents.lay_out(context, recipe.python, pins, labels)
        say(f"building with {builder.name}")
        id = builder.build(context, recipe.base, labels)
        say(f"{'pushing' if request.registry else 'tagging'} {tag}")
        (builder.push if request.registry else builder.tag)(id, tag)
        digest = look_up(tag)
        if not digest:
            raise CoveyError(f"{tag} was gone as soon as it was made")
    image = f"{repository}@{digest}" if request.registry else digest
    return _record(recipe, pins, digest, image, request.registry, labels)


def _record(
    recipe: Recipe, pins: list[str], digest: str, image: str | None, pushed_to: str | None, labels: dict[str, str]
) -> Build:
    return Build(
        runtime=Runtime(
            name=recipe.name, digest=digest, image=image, python=recipe.python, cuda=recipe.cuda, lock=pins
        ),
        recipe=recipe.digest,
        registry=pushed_to,
        labels=labels,
        checks=recipe.required,
        tags=recipe.templates(),
    )


def _fingerprint(recipe: Recipe, *parts: object) -> str:
    return hashlib.sha256(json.dumps([recipe.digest, platform.machine(), *parts]).encode()).hexdigest()


@contextmanager
def _scratch() -> Iterator[Path]:
    """A temporary folder. It holds gigabytes, so a keeper removes it, even if we are killed."""
    folder = Path(tempfile.mkdtemp(prefix="covey-build-"))
    with removal_after_us(folder):
        yield folder
