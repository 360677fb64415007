"""A device's own key, and requests that are proven with it."""

from collections.abc import Callable
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import BaseModel

from covey.node.attestation.tpm import Tpm
from covey.protocol.client.link import Link, Rejected
from covey.protocol.devices import messages
from covey.protocol.devices.messages import Challenge, Grant
from covey.protocol.phases import PhaseOutcome


class DeviceKey:
    """A device's Ed25519 key. Keys and signatures are in hex."""

    def __init__(self, private: str) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(private))
        self.public = self._key.public_key().public_bytes_raw().hex()

    def sign(self, message: bytes) -> str:
        """Return the signature of a message."""
        return self._key.sign(message).hex()


class Prover:
    """Signs a device's requests, and attests the device when the coordinator challenges it.

    Its token is kept in memory alone, so a copy of the device's folder holds none.
    """

    def __init__(self, key: DeviceKey) -> None:
        self._key = key
        self._token: str | None = None

    def post(self, link: Link, path: str, message: BaseModel, tell: Callable[[PhaseOutcome, str | None], None]) -> Any:
        """Send a request. If a challenge comes, answer it and try again. `tell` is given the events of that."""
        try:
            return link.call("POST", path, message, sign=self._sign)
        except Rejected as error:
            if not error.challenge:
                raise
            challenge = Challenge.model_validate(error.challenge)
        tell(PhaseOutcome.STARTED, None)
        tell(PhaseOutcome.UNAUTHORISED, None)
        try:
            self._token = self._attest(link, challenge, tell)
        except Rejected as error:
            tell(PhaseOutcome.UNAUTHORISED, str(error))
            raise
        tell(PhaseOutcome.AUTHORISED, None)
        tell(PhaseOutcome.SUCCEEDED, None)
        return link.call("POST", path, message, sign=self._sign)

    def _attest(self, link: Link, challenge: Challenge, tell: Callable[[PhaseOutcome, str | None], None]) -> str:
        nonce = challenge.nonce
        record: dict[str, Any] = {"nonce": nonce, "signature": self._key.sign(messages.signed_for_record(nonce))}
        with Tpm() as tpm:
            if challenge.tpm:
                binding = messages.quoted_for_record(nonce, self._key.public)
                record["tpm"] = tpm.evidence(binding, challenge.pcrs)
            tell(PhaseOutcome.RECORD_MADE, None)
            grant = Grant.model_validate(link.call("POST", "/v1/device/attestations", record))
            return grant.token + (tpm.activate(grant.credential).hex() if grant.credential else "")

    def _sign(self, path: str, body: bytes) -> dict[str, str]:
        if not self._token:
            return {}
        signature = self._key.sign(messages.signed_for_request(self._token, path, body))
        return {messages.TOKEN_HEADER: self._token, messages.SIGNATURE_HEADER: signature}
