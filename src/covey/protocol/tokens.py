"""Bearer tokens: `covey_SECRET.FINGERPRINT`, where the second part names the coordinator's own CA."""

import base64
import hashlib
import os
import secrets

_VARIABLE = "COVEY_TOKEN"
_taken: dict[str, str] = {}


def given() -> str | None:
    """The user's token. It comes from the environment only, since other users can read a command line."""
    return os.environ.get(_VARIABLE, _taken.get(_VARIABLE, "")).strip() or None


def take_from_environment() -> None:
    """Keep the token from an app that this process loads, and from all that it starts. `given` still returns it."""
    _taken[_VARIABLE] = os.environ.pop(_VARIABLE, "")


def new(fingerprint: str | None = None) -> str:
    """Make a token, which names the CA with this fingerprint if one is given."""
    return f"covey_{secrets.token_hex(20)}" + (f".{fingerprint}" if fingerprint else "")


def hashed(token: str) -> str:
    """The hash under which a token is stored. The secret is random and long, so a quick hash is enough."""
    return hashlib.sha256(token.partition(".")[0].encode()).hexdigest()


def fingerprint_in(token: str) -> str | None:
    """The CA's fingerprint that a token holds, if it holds one."""
    return token.partition(".")[2] or None


def fingerprint_of(certificate_der: bytes) -> str:
    """A certificate's SHA-256, as tokens spell it."""
    return base64.urlsafe_b64encode(hashlib.sha256(certificate_der).digest()).decode().rstrip("=")
