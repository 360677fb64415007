"""Signatures on bundles: Ed25519, with the key files that `ssh-keygen -t ed25519` writes."""

import base64
import re
from pathlib import Path
from typing import TYPE_CHECKING

from covey.core.errors import UsageError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

_KEY_TYPE = "ssh-ed25519"
_MAKE_ONE = "make one with: ssh-keygen -t ed25519 -N '' -f FILE"
# A key's type and body, after the options that a line of authorized_keys may begin with.
_KEY_LINE = re.compile(r'(?:(?:[^\s"]|"(?:\\.|[^"\\])*")+\s+)??((?:ssh|ecdsa|sk)-[\w@.-]+)\s+(\S+)')


def sign(digest: str, key_file: Path) -> tuple[str, str]:
    """Sign a bundle's hex digest. Return the public key, without its comment, and the signature in base64."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_ssh_private_key

    text = _read(key_file)
    if _KEY_LINE.match(text):
        raise UsageError(f"{key_file} is a public key; signing needs the private one, usually the file without .pub")
    try:
        key = load_ssh_private_key(text.encode(), password=None)
    except (TypeError, ValueError, UnsupportedAlgorithm) as error:
        if isinstance(error, TypeError) or "password" in str(error):  # its type differs between releases
            raise UsageError(
                f"{key_file} is protected by a passphrase, which Covey cannot ask for; "
                f"use a key without one for signing bundles ({_MAKE_ONE})"
            ) from None
        raise UsageError(f"{key_file} is not an OpenSSH Ed25519 private key; {_MAKE_ONE}") from None
    if not isinstance(key, Ed25519PrivateKey):
        raise UsageError(f"{key_file} is not an Ed25519 key; {_MAKE_ONE}")
    return _spell(key.public_key()), base64.b64encode(key.sign(_message(digest))).decode()


def read_public_keys(path: Path) -> list[str]:
    """The keys in a .pub or authorized_keys file, spelled as `sign` spells them. There is at least one."""
    text = _read(path)
    if "PRIVATE KEY-----" in text:
        raise UsageError(f"{path} is a private key, which should stay with its owner; give the .pub file beside it")
    keys = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        match = _KEY_LINE.match(line)
        if match and match[1] != _KEY_TYPE:
            raise UsageError(f"{path}, line {number}: the key is {match[1]}, and Covey takes {_KEY_TYPE}; {_MAKE_ONE}")
        key = _load(f"{match[1]} {match[2]}") if match else None
        if not key:
            raise UsageError(f"{path}, line {number}: not a public key; copy the whole line from the signer's .pub")
        keys.append(_spell(key))
    if not keys:  # an empty list must never pass for "trust anyone"
        raise UsageError(f"{path} holds no keys; add the line from each signer's .pub file")
    return list(dict.fromkeys(keys))


def verify(digest: str, signer: str, signature: str) -> bool:
    """Whether `signer` signed this digest. Whether `signer` is trusted is for the caller to check."""
    from cryptography.exceptions import InvalidSignature

    key = _load(signer)
    if not key:
        return False
    try:
        key.verify(base64.b64decode(signature, validate=True), _message(digest))
    except (InvalidSignature, TypeError, ValueError):
        return False
    return True


def _message(digest: str) -> bytes:
    # The prefix keeps a signature made for a bundle from meaning anything to SSH, and the reverse.
    return f"covey bundle signature 1\0{digest}".encode()


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot read the key file {path}: {error.strerror}; check its path and permissions") from None


def _load(line: str) -> "Ed25519PublicKey | None":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_ssh_public_key

    if not isinstance(line, str) or not line.startswith(f"{_KEY_TYPE} "):
        return None
    try:
        key = load_ssh_public_key(line.encode())
    except (ValueError, UnsupportedAlgorithm):
        return None
    return key if isinstance(key, Ed25519PublicKey) else None


def _spell(key: "Ed25519PublicKey") -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
