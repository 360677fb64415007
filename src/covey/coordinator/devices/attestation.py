"""Challenges, the records that answer them, and the tokens that follow.

A token is a MAC under a key that lives as long as this process, so nothing is stored for it, and
none outlasts a change of the rules. It is worth nothing without a signature by the device's own key.
"""

import hashlib
import hmac
import secrets
import time
from base64 import b64encode
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from covey.coordinator.devices.registry import DeviceRegistry, EnrolledDevice
from covey.coordinator.devices.tpm import TpmRules, UntrustedEvidence
from covey.protocol.devices.messages import (
    AttestationRecord,
    Challenge,
    Grant,
    quoted_for_record,
    signed_for_record,
    signed_for_request,
)
from covey.protocol.states import ATTESTATION_SECONDS, CHECK_IN_RATE

_CHALLENGE_SECONDS = 300.0  # a real TPM may take a minute to make a key


@dataclass(frozen=True)
class DeviceRules:
    """The coordinator's settings for devices: how often they may check in, and what they must prove."""

    check_in_rate: float = CHECK_IN_RATE
    token_seconds: float = ATTESTATION_SECONDS
    tpm: TpmRules | None = None


class Unattested(Exception):
    """A request lacks proof that it comes from the device. The device is to answer `challenge`."""

    def __init__(self, challenge: Challenge) -> None:
        self.challenge = challenge


class Attestor:
    """Checks devices' answers to challenges, gives them tokens, and checks those on later requests."""

    def __init__(self, rules: DeviceRules, registry: DeviceRegistry) -> None:
        self._rules, self._registry = rules, registry
        self._key = secrets.token_bytes(32)

    def check(self, device: EnrolledDevice, token: str, signature: str, path: str, body: bytes) -> None:
        """Raise `Unattested`, with a new challenge, unless the request is proven."""
        claims, _, mac = token.rpartition(".")
        expiry, _, endorsement = claims.partition(".")
        is_ours = hmac.compare_digest(mac.encode(), self._mac(device, claims).hex().encode())
        is_live = is_ours and time.time() * 1000 < int(expiry)
        is_free = not (endorsement and self._registry.objection_to_tpm(device, endorsement))
        if not (is_live and is_free and _is_signed(device, signature, signed_for_request(token, path, body))):
            device.challenge = secrets.token_hex(32), time.monotonic() + _CHALLENGE_SECONDS
            tpm = self._rules.tpm
            raise Unattested(Challenge(nonce=device.challenge[0], tpm=bool(tpm), pcrs=tpm.quoted if tpm else []))
        if endorsement:  # only now: anybody can show a certificate, but only its TPM could read this token
            self._registry.pin(device, endorsement)
        device.trouble = None

    def grant(self, device: EnrolledDevice, record: AttestationRecord) -> Grant:
        """Raise `UntrustedEvidence`, or give a token. Either way the challenge is spent."""
        (nonce, until), device.challenge = device.challenge or ("", 0), None
        if record.nonce != nonce or time.monotonic() > until:
            raise UntrustedEvidence("its record answers no open challenge")
        if not _is_signed(device, record.signature, signed_for_record(nonce)):
            raise UntrustedEvidence("its record is not signed by the key that it enrolled with")
        expiry = round((time.time() + self._rules.token_seconds) * 1000)
        if not self._rules.tpm:
            return Grant(token=f"{expiry}..{self._mac(device, f'{expiry}.').hex()}")
        if not record.tpm:
            raise UntrustedEvidence("this coordinator takes only devices with a TPM")
        proven = self._rules.tpm.verify(record.tpm, quoted_for_record(nonce, device.key))
        objection = self._registry.objection_to_tpm(device, proven.endorsement)
        if objection:
            raise UntrustedEvidence(objection)
        claims = f"{expiry}.{proven.endorsement}"
        return Grant(token=f"{claims}.", credential=b64encode(proven.seal(self._mac(device, claims))))

    def _mac(self, device: EnrolledDevice, claims: str) -> bytes:
        return hashlib.blake2s(f"{device.token} {device.key} {claims}".encode(), key=self._key).digest()


def _is_signed(device: EnrolledDevice, signature: str, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(device.key)).verify(bytes.fromhex(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True
