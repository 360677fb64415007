"""Looking at a registry's tags and copying between them, with skopeo, and classifying the errors of registries."""

import re
import shutil
from urllib.parse import urlsplit

from covey.core.errors import CoveyError, UsageError
from covey.core.secrets.secret_finder import hide_urls
from covey.protocol.client.link import is_loopback
from covey.runtimes.execution import tools

_HOST = r"(localhost|[\w-]+(\.[\w-]+)+|\[[0-9a-f:]+\]|[\w-]+(?=:))(:\d{1,5})?"
_LOOK_SECONDS = 120.0


class RegistryError(CoveyError):
    """An image could not be pulled, pushed or looked up."""

    advice = "check the image's name, and the registry"


class NotFound(RegistryError):
    """The registry, or this machine, has no such image."""

    advice = "the image was not found; check its name"


class AccessDenied(RegistryError):
    """The registry wants a login, or refuses ours."""

    advice = "the registry refuses us; log in to it on this machine, and check the image's name"


class RegistryDown(RegistryError):
    """The registry cannot be reached, or has failed. Trying later may work."""

    advice = "the registry is down, or cannot be reached from here"


# The tools exit with 1 for all of these. A refusal goes first, as some registries word one with "not exist".
_SIGNS = (
    (
        AccessDenied,
        r"unauthorized|denied|authentication required|basic auth|invalid username|\b40[13] [A-Z(]|forbidden",
    ),
    (
        RegistryDown,
        r"dial tcp|connection re|no such host|timeout|timed out|unreachable|\bEOF|status:? 5\d\d|\b5\d\d [A-Z(]",
    ),
    (NotFound, r"manifest unknown|name unknown|manifest for .* not found|(repository|artifact) .*not found"),
)


def classify(said: str) -> type[RegistryError]:
    """The kind of error that podman, Docker, skopeo, Apptainer or a kubelet has described."""
    message = _message_in(said)
    return next((kind for kind, sign in _SIGNS if re.search(sign, message, re.IGNORECASE)), RegistryError)


def error_from(said: str, attempt: str) -> RegistryError:
    """The error for a failed `attempt`, from what the tool has said."""
    kind = classify(said)
    return kind(f"{attempt}: {kind.advice} ({_message_in(said).strip()})")


def _message_in(said: str) -> str:
    """The message of a line in the form `level=fatal msg="..."`. Other text stays as it is."""
    logged = re.search(r' msg="(.*)"', said)
    return logged[1].replace('\\"', '"') if logged else said


def is_plain_http(image: str) -> bool:
    """Whether the image's registry is reached without TLS.

    As Docker has it, a registry on this machine needs no TLS.
    """
    host, slash, _ = image.partition("/")
    is_named = slash and re.fullmatch(_HOST, host) and host != "localhost"  # alone, that is podman's own store
    return bool(is_named) and is_loopback(urlsplit(f"//{host}").hostname or "")


def normal_registry(given: str) -> str:
    """A registry as a user has written it, in the form `HOST/PATH`. Raises `UsageError` if it is none."""
    registry = re.sub(r"^(https?|docker)://", "", given.strip().lower()).rstrip("/")
    if not re.fullmatch(rf"(?a){_HOST}(/[a-z0-9]+([._-][a-z0-9]+)*){{0,8}}", registry) or len(registry) > 180:
        raise UsageError(
            f"{hide_urls(given)[:200]!r} is not a registry, such as registry.example.org/team or localhost:5000"
        )
    return registry


def digest_of(image: str) -> str | None:
    """An image's digest in its registry, or None if the registry says that it has no such image."""
    try:
        said = _skopeo(
            image, "inspect", "--no-tags", "--format={{.Digest}}", *_insecure(image, ""), f"docker://{image}"
        )
    except NotFound:
        return None
    return str(re.findall(r"^sha256:[0-9a-f]{64}$", said, re.MULTILINE)[-1])


def copy(source: str, target: str) -> None:
    """Copy an image between registries or tags, byte for byte or not at all."""
    options = ["--quiet", "--preserve-digests", *_insecure(source, "src-"), *_insecure(target, "dest-")]
    _skopeo(source, "copy", *options, f"docker://{source}", f"docker://{target}")


def command_of(image: str, arguments: list[str]) -> list[str]:
    """The whole command line that an image would run, given these arguments."""
    try:
        said = _skopeo(image, "inspect", "--config", *_insecure(image, ""), f"docker://{image}")
    except CoveyError as error:
        raise UsageError(
            f"{error}. On Kubernetes an image's entrypoint has to be looked up; or give --command"
        ) from None
    config = tools.json_in(said).get("config", {})
    command = [*(config.get("Entrypoint") or ()), *(arguments or config.get("Cmd") or ())]
    if not command:
        raise UsageError(f"{image} has no entrypoint; give --command")
    return command


def _insecure(image: str, side: str) -> list[str]:
    return [f"--{side}tls-verify=false"] * is_plain_http(image)


def _skopeo(image: str, verb: str, *arguments: str) -> str:
    if not shutil.which("skopeo"):
        raise UsageError("working with a registry needs skopeo; install it")
    try:
        answer = tools.call(["skopeo", verb, *arguments], timeout=_LOOK_SECONDS if verb == "inspect" else None)
    except CoveyError as error:
        raise RegistryDown(f"could not {verb} {image}: {RegistryDown.advice} ({error})") from None
    if answer.status:
        raise error_from(answer.cause, f"could not {verb} {image}")
    return answer.text
