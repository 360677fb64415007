"""Markers to plant in private places, and a search for them that sees through the ways in which bytes travel."""

import base64
import hashlib
import re
import struct
import zlib
from contextlib import suppress
from urllib.parse import unquote_to_bytes

_PIECE = 8  # so many characters of a marker count as a leak, as when a text was cut before it was masked
_ODD = "+é'/"  # which URLs, JSON and Python each spell in their own way
_DEPTH = 3
_BASE64 = re.compile(rb"[A-Za-z0-9+/_-]{12,}")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_JSON_ESCAPE = re.compile(rb"\\u00([0-7][0-9a-fA-F])|\\(/)")
_COMPRESSED = re.compile(rb"PK\x03\x04|\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda]")
_TOKEN = re.compile(rb"covey_[0-9a-f]{40}")
_LETTERS = str.maketrans("0123456789abcdef", "ghjkmnpqrstvwxyz")  # unlike the digests that are everywhere
_RUN = re.compile(rb"[ghjkmnpqrstvwxyz]{%d,}" % _PIECE)


class Markers:
    """Makes one marker for each name, and finds them again."""

    def __init__(self):
        self.names = set()
        self._by_piece = {}

    def word(self, name):
        """A marker of letters alone."""
        word = hashlib.sha256(name.encode()).hexdigest()[:32].translate(_LETTERS)
        self.names.add(name)
        self._by_piece |= {word[at : at + _PIECE].encode(): name for at in range(len(word) - _PIECE + 1)}
        return word

    def odd(self, name):
        """The same with characters in its middle that have to be escaped."""
        word = self.word(name)
        return word[:16] + _ODD + word[16:]

    def found_in(self, data):
        """The names of the markers of which `data` holds a piece, in any of its readings. "a token" is Covey's."""
        everything = b"\n".join(set(_readings(data)))
        runs = set(_RUN.findall(everything))
        pieces = {run[at : at + _PIECE] for run in runs for at in range(len(run) - _PIECE + 1)}
        names = {self._by_piece[piece] for piece in pieces & self._by_piece.keys()}
        return names | {"a token"} if _TOKEN.search(everything) else names


def _readings(data, depth=_DEPTH):
    """The bytes, and what they hold in zips, gzip and zlib, in base64, in URLs' and JSON's escapes, and as UTF-32."""
    yield data
    if not depth:
        return
    plain = _JSON_ESCAPE.sub(lambda escape: escape[2] or bytes.fromhex(escape[1].decode()), unquote_to_bytes(data))
    yield plain.replace(b"\0", b"")
    for inner in (*_inflated(data), _from_base64(plain)):
        if inner:
            yield from _readings(inner, depth - 1)


def _inflated(data):
    """By their headers, since a zip may lie in the middle of a connection's bytes."""
    for header in _COMPRESSED.finditer(data):
        start, bits = header.start(), zlib.MAX_WBITS | 32
        with suppress(zlib.error, struct.error):
            if header[0].startswith(b"PK"):
                start, bits = start + 30 + sum(struct.unpack_from("<HH", data, start + 26)), -zlib.MAX_WBITS
            yield zlib.decompressobj(bits).decompress(memoryview(data)[start:])


def _from_base64(data):
    """Each run of its letters is read from four places, since the text before it may be of the same letters."""
    runs = [run[start:].translate(_URL_SAFE) for run in set(_BASE64.findall(data)) for start in range(4)]
    return b"\n".join(base64.b64decode(run + b"A" * (-len(run) % 4)) for run in runs)
