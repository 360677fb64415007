"""The key that the nodes of a job may share, and the certificate that each of them makes from it.

A key that the owner gives guards the rendezvous too. With none, the nodes meet in the open, and find out there whether
they have the same home key, which Covey keeps in the owner's home folder. They do if they share that folder.
"""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import NameOID

from covey.core.errors import UsageError
from covey.core.storage import files, places

KEY_VARIABLE = "COVEY_RENDEZVOUS_KEY"
_SHORTEST_KEY = 16
_HOME_KEY_BYTES = 32
_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Covey rendezvous")])
_VALID = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


def key_file() -> Path:
    """Return the path of the file that holds the key if the variable does not."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "covey" / "rendezvous.key"


def take_key() -> str | None:
    """Return the owner's key, or None if there is none. The variable is removed, so that no worker inherits it."""
    path = key_file()
    if KEY_VARIABLE in os.environ:
        key, source = os.environ.pop(KEY_VARIABLE).strip(), KEY_VARIABLE
    elif os.path.lexists(path):
        key, source = _read_private(path), str(path)
    else:
        return None
    if len(key) < _SHORTEST_KEY:
        raise UsageError(f"{source} needs at least {_SHORTEST_KEY} characters; `openssl rand -hex 32` makes a key")
    return key


def home_key() -> str | None:
    """Return the home key, which is made at first use. There is none where it cannot be kept from other users."""
    path = places.state() / "rendezvous.key"
    with suppress(OSError, UsageError, RuntimeError):
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                draft.write(os.urandom(_HOME_KEY_BYTES).hex())
                draft.flush()
                os.fsync(draft.fileno())
                path.hardlink_to(draft.name)  # of nodes that do this at once, the first wins
        key = _read_private(path)
        return key if len(key) == 2 * _HOME_KEY_BYTES else None
    return None


def fingerprint(key: str | None) -> str:
    """Return a public name for a home key, which is too long to guess from that. No key has the empty name."""
    return hashlib.sha256(f"fingerprint {key}".encode()).hexdigest()[:32] if key else ""


def certificate_from(key: str | None) -> str:
    """Return a private key and its certificate, which are the same for all who have this key.

    With no key, anyone can make them, so they prove nothing.
    """
    # Whoever connects sees the certificate, and could try guesses against it.
    seed = hashlib.scrypt(os.fsencode(key), salt=b"covey", n=2**14, r=8, p=1, dklen=32) if key else bytes(32)
    private = Ed25519PrivateKey.from_private_bytes(seed)
    certificate = x509.CertificateBuilder(_NAME, _NAME, private.public_key(), 1, *_VALID).sign(private, None)
    pem = serialization.Encoding.PEM
    secret = private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (secret + certificate.public_bytes(pem)).decode()


def _read_private(path: Path) -> str:
    with files.using(path), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise UsageError(f"{path} is open to other users; make a new key, in a file of your own with mode 600")
        return file.read(4096).decode(errors="replace").replace("\0", "").strip()
