"""A client's keys for one secure exchange. Each is bound to the call, so none serves in another."""

from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from covey.federated.keystream import derive
from covey.federated.secure.shamir import SHARE_BYTES

NOTE_BYTES = 2 * SHARE_BYTES + 16  # a share of each secret, and GCM's tag


class PublicKeys(NamedTuple):
    channel: bytes  # to encrypt the shares that the server passes on
    pairing: bytes  # to agree on masks that cancel
    commitment: bytes  # to the seed, so that wrong shares of it are noticed


class Keys(NamedTuple):
    channel: bytes
    pairing: bytes  # recovered by the server if this client drops out
    seed: bytes  # of its own mask; recovered by the server if it does not

    @classmethod
    def of(cls, secret: bytes, call: bytes) -> "Keys":
        return cls(*(derive(secret, call, name) for name in cls._fields))

    def public(self) -> PublicKeys:
        return PublicKeys(public_key(self.channel), public_key(self.pairing), commitment(self.seed))


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def commitment(seed: bytes) -> bytes:
    return derive(seed, "commitment")


def own_mask(seed: bytes, call: bytes) -> bytes:
    return derive(seed, call, "own mask")


class Agreement:
    """One client's side of key agreements. Raises ValueError for a public key that is not fit for one."""

    def __init__(self, client: int, private: bytes, call: bytes) -> None:
        self._client, self._call = client, call
        self._private = X25519PrivateKey.from_private_bytes(private)

    def mask(self, peer: int, public: bytes) -> tuple[bytes, int]:
        """The key of the mask that two clients share, and our sign for it."""
        key = derive(self._shared(public), self._call, "mask", sorted((self._client, peer)))
        return key, 1 if self._client < peer else -1

    # Each direction has its own key, and that encrypts one note only, so the nonce can be fixed.

    def encrypt(self, peer: int, public: bytes, note: bytes) -> bytes:
        return self._cipher(public, self._client, peer).encrypt(bytes(12), note, None)

    def decrypt(self, peer: int, public: bytes, note: bytes) -> bytes:
        return self._cipher(public, peer, self._client).decrypt(bytes(12), note, None)

    def _cipher(self, public: bytes, sender: int, receiver: int) -> AESGCM:
        return AESGCM(derive(self._shared(public), self._call, "note", sender, receiver))

    def _shared(self, public: bytes) -> bytes:
        return self._private.exchange(X25519PublicKey.from_public_bytes(public))
