"""podman, Docker and buildah, as builders of images."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from covey.core.errors import CoveyError, UsageError
from covey.core.secrets.secret_finder import hide_urls
from covey.runtimes.execution import tools
from covey.runtimes.execution.containers import engine as containers
from covey.runtimes.execution.containers import registry


@dataclass(frozen=True)
class Builder:
    """One of these programs, and the commands that a build gives it."""

    name: str
    program: str

    @classmethod
    def find(cls, preferred: str | None) -> Self:
        """The preferred builder, or else the first that works.

        The order is that in which a node looks for an engine, so that this machine's node sees what is built.
        """
        engine = containers.find(preferred) if preferred != "buildah" else None
        if engine:
            return cls(engine.name, engine.program)
        program = shutil.which("buildah")
        if program:
            return cls("buildah", program)
        lacking = preferred or "podman, Docker or buildah"
        raise UsageError(f"there is no working {lacking} here; install it, or build with --builder venv")

    def id_of(self, image: str) -> str | None:
        """An image's id, or None unless it is on this machine."""
        if self.name == "buildah":
            argv = ["inspect", "--type=image", "--format={{.FromImageID}}"]
        else:
            argv = ["image", "inspect", "--format={{.Id}}"]
        answer = tools.call([self.program, *argv, "--", image])
        found = re.search(r"^(?:sha256:)?([0-9a-f]{64})$", answer.text, re.MULTILINE)
        return f"sha256:{found[1]}" if found and not answer.status else None

    def fetch(self, image: str, *, afresh: bool) -> str:
        """Pull an image, unless it is here and `afresh` is false. Return its id."""
        if afresh or not self.id_of(image):
            answer = tools.call([self.program, "pull", *self._insecure(image), "--", image])
            if answer.status and not (image.startswith("localhost/") and self.id_of(image)):  # which none could pull
                raise registry.error_from(answer.cause, f"{self.name} could not pull the base image {image}")
        return self.id_of(image) or ""

    def build(self, context: Path, base: str, labels: Mapping[str, str]) -> str:
        """Build the `Containerfile` in `context` on this base, and return the image's id. It gets no tag."""
        options = [f"--file={context}/Containerfile", f"--iidfile={context}/id", "--force-rm", "--network=host"]
        options += [f"--label={name}={value}" for name, value in labels.items()]
        if self.name == "docker":
            answer = tools.call([self.program, "build", *options, f"--build-arg=BASE={base}", str(context)])
        else:
            # Stopped, these leave their working container, which is named after its base and may hold gigabytes.
            alias = f"covey-build-{os.urandom(6).hex()}"
            options += ["--layers=false", "--pull-never", "--http-proxy=false", f"--build-arg=BASE=localhost/{alias}"]
            script = '"$0" tag "$1" "localhost/$2" && shift 2 && exec "$0" build "$@"'
            sweep = f'"$0" rm {"--force" * (self.name == "podman")} "$1-working-container"; "$0" rmi "localhost/$1"'
            argv = ["sh", "-c", script, self.program, base, alias, *options, str(context)]
            answer = tools.call(argv, cleanup=["sh", "-c", sweep, self.program, alias])
        if answer.status:
            lines = "\n".join(hide_urls(line)[:200] for line in tools.last_lines(answer.text, 6).splitlines())
            raise CoveyError(f"{self.name} could not build the image:\n{lines}")
        return (context / "id").read_text().strip()

    def tag(self, id: str, image: str) -> None:
        """Give the image with this id a name on this machine."""
        tools.ask(self.program, "tag", id, image)

    def push(self, id: str, image: str) -> None:
        """Push the image with this id. A registry takes the tag last, so a push that is cut short leaves none."""
        if self.name == "docker":  # which pushes only what it has a tag for
            script = '"$0" tag "$1" "$2" && exec "$0" push --quiet "$2"'
            untag = [self.program, "rmi", "--no-prune", image]
            answer = tools.call(["sh", "-c", script, self.program, id, image], cleanup=untag)
        else:
            answer = tools.call([self.program, "push", "--quiet", *self._insecure(image), id, f"docker://{image}"])
        if answer.status:
            raise registry.error_from(answer.cause, f"{self.name} could not push {image}")

    def _insecure(self, image: str) -> list[str]:
        return ["--tls-verify=false"] * (self.name != "docker" and registry.is_plain_http(image))
