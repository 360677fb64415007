"""The coordinator's own certificate authority, which tokens name by its fingerprint."""

import ipaddress
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from covey.core.errors import UsageError
from covey.core.storage import files
from covey.protocol import tokens

_CA_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Covey coordinator CA")])
_LIFE = timedelta(days=30 * 365)
_CLOCK_SLACK = timedelta(days=365)  # an edge box's clock may be far behind
_PEM = serialization.Encoding.PEM


class CertificateAuthority:
    """The CA whose key is in `folder`. It is made there on first use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        secret = folder / "ca.key"  # with its certificate, so that the two can never be apart
        if not secret.exists():
            folder.mkdir(0o700, exist_ok=True)
            key = ec.generate_private_key(ec.SECP256R1())
            usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # signs certificates
            builder = _builder(_CA_NAME, key, key).add_extension(x509.BasicConstraints(True, 0), critical=True)
            files.write_secret(secret, _pem(key, builder.add_extension(usage, True).sign(key, hashes.SHA256())))
        try:
            loaded = serialization.load_pem_private_key(secret.read_bytes(), None)
            self._certificate = x509.load_pem_x509_certificate(secret.read_bytes())
            self._certificate.verify_directly_issued_by(self._certificate)
            if not (isinstance(loaded, ec.EllipticCurvePrivateKey) and _is_consistent(loaded)):
                raise ValueError
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            raise UsageError(f"{secret} is damaged; restore it from a copy") from None
        self._key = loaded
        self.der = self._certificate.public_bytes(serialization.Encoding.DER)
        self.fingerprint = tokens.fingerprint_of(self.der)

    def issue(self, host: str) -> Path:
        """Write a key and certificate for the server. Our clients ignore its names; curl and browsers do not."""
        names = {host, "localhost", "127.0.0.1", socket.gethostname()}
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _builder(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Covey coordinator")]), key, self._key)
            .add_extension(x509.SubjectAlternativeName(map(_general_name, filter(str.isascii, names))), False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .sign(self._key, hashes.SHA256())
        )
        (self._folder / "ca.pem").write_bytes(self._certificate.public_bytes(_PEM))
        files.write_secret(self._folder / "server.key", _pem(key, certificate))
        return self._folder / "server.key"


def _is_consistent(key: ec.EllipticCurvePrivateKey) -> bool:
    """A key is stored with its public half, which serves as its checksum."""
    return ec.derive_private_key(key.private_numbers().private_value, key.curve).public_key() == key.public_key()


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(_CA_NAME, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SLACK)
        .not_valid_after(now + _LIFE)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
    )


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> str:
    secret = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (secret + certificate.public_bytes(_PEM)).decode()
