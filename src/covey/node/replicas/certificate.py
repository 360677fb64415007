"""The certificate by which the launchers of one elastic job know each other.

The node makes it, since a launcher's environment may have no `cryptography`.
"""

import hashlib
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Covey elastic job")])
_ALWAYS = (datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC))  # so that no node's clock matters


def certificate_from(job_key: str) -> str:
    """A private key and its self-signed certificate, in PEM. Every node makes the same from the job's key."""
    key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(f"launchers' TLS {job_key}".encode()).digest())
    certificate = x509.CertificateBuilder(_NAME, _NAME, key.public_key(), 1, *_ALWAYS).sign(key, None)
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (secret + certificate.public_bytes(Encoding.PEM)).decode()
