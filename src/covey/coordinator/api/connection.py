"""uvicorn's HTTP protocol, changed so that a request whose link is cut keeps all the bytes that arrived."""

from collections.abc import AsyncIterator
from typing import Any, cast

from starlette.requests import ClientDisconnect, Request
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_UNREAD = "unread_body"
_TLS_BUFFER_BYTES = 512 << 10


class HttpProtocol(HttpToolsProtocol):
    """A connection that saves the unread part of a body when it is lost, which uvicorn would drop."""

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        # What TLS holds undecrypted, while reading is paused, is lost in a cut. So pause later than uvicorn would.
        if self.scheme == "https" and len(self.cycle.body) < _TLS_BUFFER_BYTES:
            self.flow.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.cycle and self.cycle.body:
            cast(dict[str, Any], self.cycle.scope)[_UNREAD] = bytes(self.cycle.body)
        super().connection_lost(exc)


async def whole_stream(request: Request) -> AsyncIterator[bytes]:
    """As `request.stream()`, but up to the last byte that arrived before a cut."""
    try:
        async for piece in request.stream():
            yield piece
    except ClientDisconnect:
        yield request.scope.get(_UNREAD, b"")
        raise
