"""Moving blobs: streamed, checked against their hash, and going on from where the last try was cut."""

import socket
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from covey.core.storage.blobs import BlobStore, CorruptTransfer, PartialBlob, verify
from covey.protocol.client.link import Abandoned, Body, Garbled, Link, Rejected, Unavailable

_STRIDE_BYTES = 8 << 20  # how often a transfer looks whether it is still wanted
_SLOW_BYTES_PER_SECOND = 5 << 20  # under a hundredth of the speed of hashing
_VERIFY_SECONDS = 600.0  # for the coordinator to read a large blob
VERIFY_HEADER = "Covey-Verify"  # asks the coordinator to check its own copy before it answers


def download(
    link: Link,
    path: str,
    digest: str,
    target: Path,
    stop: threading.Event | None = None,
    size: int | None = None,
    reuse: bool = False,
) -> None:
    """Fetch a blob into `target`, and go on after a cut for as long as each try gets further.

    `size` is for a file that may grow while it is fetched, and `reuse` for one among blobs. Raises `DamagedBlob` if the
    coordinator's own copy is damaged, and `Unavailable` if another try may work.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with closing(
        PartialBlob(target.with_name(f"{digest}.partial"), BlobStore(target.parent) if reuse else None)
    ) as draft:
        is_cut, began = draft.digest != digest, time.monotonic()
        while is_cut:
            is_cut = _fetch_rest(link, path, draft, size, stop)
        if draft.size < (time.monotonic() - began) * _SLOW_BYTES_PER_SECOND:
            draft.forget_hash()  # its first bytes have lain on the disk for long, and a second pass adds little
        try:
            draft.finish(target, digest)
        except CorruptTransfer as error:
            _ask_to_verify(link, path)
            raise Garbled(str(error)) from None


def _fetch_rest(link: Link, path: str, draft: PartialBlob, size: int | None, stop: threading.Event | None) -> bool:
    """Returns whether the link was cut after it had brought something, which is worth another try at once."""
    start = draft.size
    try:
        with link.request(
            "GET", path, headers={"Range": f"bytes={start}-{'' if size is None else size - 1}"}
        ) as response:
            for piece in link.pieces(response):
                _check(stop)
                draft.write(piece)
    except Rejected as error:
        if error.status not in (400, 416):  # or else we have it all, and it is wrong
            raise
    except Unavailable:
        if draft.size == start:
            raise
        return True
    return False


def _ask_to_verify(link: Link, path: str) -> None:
    """The coordinator reads its copy only when asked, which keeps that work out of the downloads that go well."""
    headers = {VERIFY_HEADER: "1", "Range": "bytes=0-0"}
    with suppress(Rejected), link.request("GET", path, headers=headers, timeout=_VERIFY_SECONDS) as response:
        list(link.pieces(response))


def upload(link: Link, source: Path, digest: str, stop: threading.Event | None = None) -> None:
    """Send a blob, and go on after a cut for as long as each try gets further.

    Raises `DamagedBlob` if `source` no longer has this digest.
    """
    status = link.call("GET", f"/v1/uploads/{digest}")
    while not status["complete"]:
        offset = status["received"]
        try:
            return _send_rest(link, source, digest, offset, stop)
        except Unavailable:
            _check(stop)
            status = link.call("GET", f"/v1/uploads/{digest}")
            if status["received"] <= offset and not status["complete"]:
                raise
    return None


def _send_rest(link: Link, source: Path, digest: str, offset: int, stop: threading.Event | None) -> None:
    size = source.stat().st_size
    if offset > size:  # either has the wrong length. If it is the coordinator's part, an empty request has it dropped
        verify(source, digest)
        size = offset
    with source.open("rb") as file:

        def send(stream: socket.socket) -> None:
            for at in range(offset, size, _STRIDE_BYTES):
                _check(stop)
                stream.sendfile(file, at, min(_STRIDE_BYTES, size - at))

        try:
            with link.request("PUT", f"/v1/uploads/{digest}?offset={offset}", Body(size - offset, send)) as response:
                list(link.pieces(response))
        except Rejected as error:
            if error.status != 409:
                raise
            verify(source, digest)
            raise Unavailable(str(error)) from None


def _check(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise Abandoned("stopped")
