"""A client's keys for one secure exchange. Each is bound to the call, so none serves in another."""

import struct
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from covey.federated.exchange.keystream import derive
from covey.federated.secure.shamir import SHARE_BYTES

NOTE_BYTES = 1 + 2 * SHARE_BYTES + 16  # whether its sender contributes, a share of each secret, and GCM's tag


class PublicKeys(NamedTuple):
    """What a client advertises of its keys."""

    channel: bytes  # to encrypt the shares that the server passes on
    pairing: bytes  # to agree on masks that cancel
    commitment: bytes  # to the seed, so that wrong shares of it are noticed


class Keys(NamedTuple):
    """A client's private keys for one call."""

    channel: bytes
    pairing: bytes  # recovered by the server if this client drops out
    seed: bytes  # of its own mask; recovered by the server if it does not

    @classmethod
    def of(cls, secret: bytes, call: bytes) -> "Keys":
        """Derive the keys from a client's secret and the call's fingerprint."""
        return cls(*(derive(secret, call, name) for name in cls._fields))

    def public(self) -> PublicKeys:
        """The public counterparts of these keys."""
        return PublicKeys(public_key(self.channel), public_key(self.pairing), commitment(self.seed))


def public_key(private: bytes) -> bytes:
    """The X25519 public key of a private one."""
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def commitment(seed: bytes) -> bytes:
    """A value that binds a client to its seed without showing it."""
    return derive(seed, "commitment")


def own_mask(seed: bytes, call: bytes) -> bytes:
    """The key of the mask that a client adds alone, and that the server takes off once it has the seed."""
    return derive(seed, call, "own mask")


class NoteKeys(NamedTuple):
    """The keys of the notes between two clients.

    Each direction has its own key, and that encrypts one note only, so the nonce can be fixed.
    """

    outgoing: bytes
    incoming: bytes


def encrypt(key: bytes, note: bytes) -> bytes:
    """The one note that this key is for, encrypted."""
    return AESGCM(key).encrypt(bytes(12), note, None)


def decrypt(key: bytes, note: bytes) -> bytes:
    """Decrypt a note. Raises `InvalidTag` for one that is damaged, or was encrypted under another key."""
    return AESGCM(key).decrypt(bytes(12), note, None)


class KeyAgreement:
    """One client's side of key agreements. Raises ValueError for a public key that is not fit for one."""

    def __init__(self, client: int, private: bytes, call: bytes) -> None:
        self._client, self._call = client, call
        self._private = X25519PrivateKey.from_private_bytes(private)

    def mask(self, peer: int, public: bytes) -> tuple[bytes, int]:
        """The key of the mask that two clients share, and our sign for it."""
        key = self._key(self._shared(public), b"mask", *sorted((self._client, peer)))
        return key, 1 if self._client < peer else -1

    def note_keys(self, peer: int, public: bytes) -> NoteKeys:
        """The keys of the note to a peer, and of the note from it."""
        shared, us = self._shared(public), self._client
        return NoteKeys(self._key(shared, b"note", us, peer), self._key(shared, b"note", peer, us))

    def _key(self, shared: bytes, purpose: bytes, first: int, second: int) -> bytes:
        """Quicker than `derive`, which counts when there are several for each pair of clients."""
        return HKDF(SHA256(), 32, None, struct.pack("<4sQQ", purpose, first, second) + self._call).derive(shared)

    def _shared(self, public: bytes) -> bytes:
        return self._private.exchange(X25519PublicKey.from_public_bytes(public))
