"""Shamir's sharing of 256-bit secrets ("How to Share a Secret", 1979)."""

import math
import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache

PRIME = 2**256 + 297  # the first above every secret
SHARE_BYTES = 33


def split(secret: bytes, holders: Iterable[int], threshold: int) -> list[bytes]:
    """A share for each holder, by its number from 0. Any `threshold` of them give the secret, and fewer nothing."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for holder in holders:
        height = 0
        for coefficient in coefficients:
            height = (height * (holder + 1) + coefficient) % PRIME
        shares.append(height.to_bytes(SHARE_BYTES))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Too few shares, or a wrong one, give a wrong secret: check it."""
    factors = _lagrange(tuple(shares))
    secret = sum(factor * int.from_bytes(share) for factor, share in zip(factors, shares.values(), strict=True))
    return (secret % PRIME).to_bytes(SHARE_BYTES)[1:]


@lru_cache(maxsize=4)
def _lagrange(holders: tuple[int, ...]) -> list[int]:
    return [
        math.prod(other + 1 for other in holders if other != holder)
        * pow(math.prod(other - holder for other in holders if other != holder), -1, PRIME)
        for holder in holders
    ]
