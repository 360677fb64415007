"""Checking a TPM 2.0's evidence. The structures are those of parts 1 and 2 of the TPM 2.0 Library specification."""

import hashlib
import hmac
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.kbkdf import KBKDFHMAC, CounterLocation, Mode

from covey.core.errors import UsageError
from covey.protocol.devices.messages import TpmEvidence

try:
    from cryptography.hazmat.decrepit.ciphers.modes import CFB
except ImportError:  # before cryptography 47
    from cryptography.hazmat.primitives.ciphers.modes import CFB  # type: ignore[no-redef,unused-ignore]

_SHA256, _NULL, _ECC, _ECDSA, _P256 = 0x000B, 0x0010, 0x0023, 0x0018, 0x0003
_QUOTE = bytes.fromhex("ff5443478018")  # made by the TPM itself, and a quote
_FIXED_TPM, _FIXED_PARENT, _MADE_INSIDE, _RESTRICTED, _DECRYPT, _SIGN = (1 << bit for bit in (1, 4, 5, 16, 17, 18))
_NEEDED = _FIXED_TPM | _FIXED_PARENT | _MADE_INSIDE | _RESTRICTED | _SIGN
_TOOLS_HEADER = bytes.fromhex("badcc0de00000001")  # of the file that tpm2_activatecredential reads


class UntrustedEvidence(Exception):
    """A device's attestation record is refused. The message says why."""


class VerifiedEvidence(NamedTuple):
    """Evidence that holds, if the attestation key is in the same TPM as the endorsement key. `seal` tests that."""

    endorsement_key: rsa.RSAPublicKey
    key_name: bytes

    @property
    def endorsement(self) -> str:
        """The hash of the endorsement key, which identifies the TPM."""
        der = self.endorsement_key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.PKCS1)
        return hashlib.sha256(der).hexdigest()

    def seal(self, secret: bytes) -> bytes:
        """Encrypt a secret as TPM2_MakeCredential does, so that only a TPM that holds both keys can read it."""
        seed, sha256 = os.urandom(32), hashes.SHA256()
        hidden_seed = self.endorsement_key.encrypt(seed, padding.OAEP(padding.MGF1(sha256), sha256, b"IDENTITY\0"))
        cipher = Cipher(algorithms.AES(_derive(seed, b"STORAGE", self.key_name, 16)), CFB(bytes(16))).encryptor()
        hidden = cipher.update(_sized(secret)) + cipher.finalize()
        mac = hmac.digest(_derive(seed, b"INTEGRITY", b"", 32), hidden + self.key_name, "sha256")
        return _TOOLS_HEADER + _sized(_sized(mac) + hidden) + _sized(hidden_seed)


@dataclass(frozen=True)
class TpmRules:
    """Which TPMs the coordinator trusts, and what their machines may have booted."""

    issuers: Sequence[x509.Certificate]
    allowed: Mapping[int, set[str]]  # the SHA-256 values of each PCR that matters

    @classmethod
    def read(cls, roots: Iterable[Path], pcrs: Iterable[str]) -> "TpmRules":
        """Make the rules from the values of `--tpm-root` and `--tpm-pcr`."""
        allowed: dict[int, set[str]] = {}
        for pair in pcrs:
            match = re.fullmatch(r"(1?\d|2[0-3])[=:](?:0x)?([0-9a-f]{64})", "".join(pair.lower().split()))
            if not match:
                raise UsageError(f"--tpm-pcr takes N=HEX, a PCR from 0 to 23 and its SHA-256 value, not {pair!r}")
            allowed.setdefault(int(match[1]), set()).add(match[2])
        issuers = [certificate for root in roots for certificate in _certificates(root)]
        if not issuers:
            raise UsageError("--require-attestation tpm needs --tpm-root, with the certificates of the TPMs' makers")
        return cls(issuers, allowed)

    @property
    def quoted(self) -> list[int]:
        """The PCRs that a quote must cover."""
        return sorted(self.allowed) or [0]

    def verify(self, evidence: TpmEvidence, binding: bytes) -> VerifiedEvidence:
        """Check a TPM's certificate, key and quote, which must be over `binding`. Raises `UntrustedEvidence`."""
        try:
            endorsement_key = self._endorsement_key(x509.load_der_x509_certificate(evidence.certificate))
            public = _StructureReader(evidence.key).sized()
            _attestation_key(public).verify(evidence.signature, evidence.quote, ec.ECDSA(hashes.SHA256()))
            self._check_quote(_StructureReader(evidence.quote), binding, evidence.pcrs)
        except InvalidSignature:
            raise UntrustedEvidence("its quote is not signed by its attestation key") from None
        except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm):
            raise UntrustedEvidence("its TPM's evidence is malformed") from None
        return VerifiedEvidence(endorsement_key, _SHA256.to_bytes(2) + hashlib.sha256(public).digest())

    def _endorsement_key(self, certificate: x509.Certificate) -> rsa.RSAPublicKey:
        for issuer in self.issuers:
            with suppress(ValueError, TypeError, InvalidSignature):
                certificate.verify_directly_issued_by(issuer)
                break
        else:
            by = certificate.issuer.rfc4514_string()[:80]
            raise UntrustedEvidence(f"its endorsement certificate is from {by}, which is not among the trusted roots")
        if not certificate.not_valid_before_utc <= datetime.now(UTC) <= certificate.not_valid_after_utc:
            raise UntrustedEvidence("its endorsement certificate is not valid at this date")
        key = certificate.public_key()
        if not (isinstance(key, rsa.RSAPublicKey) and key.key_size == 2048):
            raise UntrustedEvidence("its endorsement key is not RSA 2048")
        return key

    def _check_quote(self, quote: "_StructureReader", binding: bytes, values: Mapping[int, str]) -> None:
        if quote.take(len(_QUOTE)) != _QUOTE:
            raise UntrustedEvidence("what its TPM has signed is no quote")
        quote.sized()  # the signer
        if quote.sized() != binding:
            raise UntrustedEvidence("its quote is not over this challenge")
        quote.take(25)  # the clock and the firmware's version
        banks, algorithm, selected = quote.number(4), quote.number(2), quote.take(quote.number(1))
        if (banks, algorithm, int.from_bytes(selected, "little")) != (1, _SHA256, sum(1 << n for n in self.quoted)):
            raise UntrustedEvidence("its quote is not of the PCRs that were asked for")
        if quote.sized() != hashlib.sha256(bytes.fromhex("".join(values.get(n, "") for n in self.quoted))).digest():
            raise UntrustedEvidence("its PCR values are not those that its TPM has quoted")
        for number, allowed in self.allowed.items():
            if values.get(number) not in allowed:
                raise UntrustedEvidence(f"its PCR {number} is {values.get(number)}, which is not allowed")


class _StructureReader(io.BytesIO):
    def take(self, size: int) -> bytes:
        data = self.read(size)
        if len(data) < size:
            raise ValueError("cut short")
        return data

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def sized(self) -> bytes:
        return self.take(self.number(2))


def _attestation_key(public: bytes) -> ec.EllipticCurvePublicKey:
    """A key that is not restricted would sign anything, and so a quote that its TPM has never made."""
    area = _StructureReader(public)
    kind, naming, attributes, _ = area.number(2), area.number(2), area.number(4), area.sized()
    if attributes & (_NEEDED | _DECRYPT) != _NEEDED:
        raise UntrustedEvidence("its attestation key is not a restricted signing key that cannot leave the TPM")
    if (kind, naming, *(area.number(2) for _ in range(5))) != (_ECC, _SHA256, _NULL, _ECDSA, _SHA256, _P256, _NULL):
        raise UntrustedEvidence("its attestation key is not ECDSA on P-256 with SHA-256")
    x, y = int.from_bytes(area.sized()), int.from_bytes(area.sized())
    return ec.EllipticCurvePublicNumbers(x, y, ec.SECP256R1()).public_key()


def _derive(seed: bytes, label: bytes, context: bytes, size: int) -> bytes:
    """The specification's KDFa."""
    before = CounterLocation.BeforeFixed
    return KBKDFHMAC(hashes.SHA256(), Mode.CounterMode, size, 4, 4, before, label, context, None).derive(seed)


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


def _certificates(root: Path) -> list[x509.Certificate]:
    def found() -> Iterator[x509.Certificate]:
        for path in filter(Path.is_file, sorted(root.rglob("*"))) if root.is_dir() else [root]:
            data = path.read_bytes()
            with suppress(ValueError):  # a folder may hold other things too
                is_pem = b"-----BEGIN" in data
                yield from x509.load_pem_x509_certificates(data) if is_pem else [x509.load_der_x509_certificate(data)]

    try:
        certificates = list(found())
    except OSError as error:
        raise UsageError(f"cannot read --tpm-root {error.filename}: {error.strerror}") from None
    if not certificates:
        raise UsageError(f"--tpm-root {root} holds no certificate, in PEM or DER")
    return certificates
