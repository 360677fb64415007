"""The one HTTP client.

It stands on `http.client` because workers must speak it from an app's own environment, and because
that can read into a buffer and send from a file, which large models need.
"""

import base64
import http.client
import ipaddress
import json
import random
import socket
import ssl
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self, TypeVar

from covey.core.errors import CoveyError, UsageError
from covey.core.storage.blobs import PIECE_BYTES, DamagedBlob
from covey.protocol import tokens
from covey.protocol.states import DEFAULT_PORT
from covey.protocol.versions import OWN_VERSION, VERSION_HEADER, is_older

T = TypeVar("T")

_SILENCE_SECONDS = 20.0
_LONGEST_BACK_OFF_SECONDS = 4.0  # well inside the time that a round waits for a silent node
_JSON = "application/json"
_NETWORK_ERRORS = (OSError, http.client.HTTPException)


class Unavailable(CoveyError):
    """The coordinator cannot be reached, or cannot answer at present. Trying again may work."""


class Garbled(Unavailable):
    """What arrived is not what was promised."""


class VersionMismatch(Unavailable):
    """A node and its peer speak different protocols. Trying again works once the older one is upgraded."""


class Rejected(CoveyError):
    """The coordinator has refused a request. Trying again will not help."""

    def __init__(self, message: str, status: int, challenge: Any = None) -> None:
        super().__init__(message)
        self.status = status
        self.challenge = challenge  # which a device is to answer


class Abandoned(CoveyError):
    """A request or a transfer was given up, because its `stop` event was set."""


class Body(NamedTuple):
    """A request's body: its length, and a function that writes it to the socket."""

    size: int
    send: Callable[[socket.socket], object]
    type: str = "application/octet-stream"


def is_loopback(host: str) -> bool:
    """Whether a host's name or address stands for this machine alone."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def normal_url(given: str) -> str:
    """Check a coordinator's address, and fill in the scheme and port that people leave out."""
    try:
        parts = urllib.parse.urlsplit(given.strip() if "://" in given else f"//{given.strip()}")
        host, port = parts.hostname or "", parts.port
        valid = host.encode("idna") and parts.scheme in ("", "http", "https") and not parts.username
    except ValueError:
        valid = False
    if not valid or not parts.geturl().isascii() or " " in parts.geturl():
        raise UsageError(f"{given!r} is not a coordinator's address, such as https://example.org:{DEFAULT_PORT}")
    scheme = parts.scheme or ("http" if is_loopback(host) else "https")
    if scheme == "http" and not is_loopback(host):
        raise UsageError(f"{given} would carry tokens in the clear; off this machine a coordinator speaks https")
    return f"{scheme}://{parts.netloc}{'' if port or parts.scheme else f':{DEFAULT_PORT}'}{parts.path.rstrip('/')}"


class Link:
    """One kept-alive connection, for one thread at a time. `url` may also be `unix:PATH`."""

    def __init__(self, url: str, token: str, headers: Mapping[str, str] | None = None) -> None:
        """`headers` go with every request."""
        if not (token.isascii() and token.isprintable() and token):
            raise UsageError("that is not a token: a token is one line that starts with covey_")
        self.url = url
        self.token = token
        self._headers = {VERSION_HEADER: str(OWN_VERSION), **(headers or {})}
        self._parts = urllib.parse.urlsplit(url)
        self._prefix = "" if self._parts.scheme == "unix" else self._parts.path
        self._is_cut = False
        self._pinned: ssl.SSLContext | None = None
        self._connection: http.client.HTTPConnection | None = None

    @property
    def is_pinned(self) -> bool:
        """Whether it has found the CA that its token names."""
        return self._pinned is not None

    def call(
        self,
        method: str,
        path: str,
        message: Any = None,
        *,
        timeout: float | None = _SILENCE_SECONDS,
        sign: Callable[[str, bytes], Mapping[str, str]] | None = None,
    ) -> Any:
        """Send and receive JSON. `message` may be a pydantic model. `sign` makes headers of the path and body."""
        body, data = None, b""
        if message is not None:
            data = (message.model_dump_json() if hasattr(message, "model_dump_json") else json.dumps(message)).encode()
            body = Body(len(data), lambda stream: stream.sendall(data), _JSON)
        with self.request(method, path, body, sign(path, data) if sign else None, timeout) as response:
            answer = b"".join(map(bytes, self.pieces(response)))
        try:
            return json.loads(answer or "null")
        except ValueError:
            raise Garbled(f"{self.url} does not answer as a coordinator does") from None

    @contextmanager
    def request(
        self,
        method: str,
        path: str,
        body: Body | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = _SILENCE_SECONDS,
    ) -> Iterator[http.client.HTTPResponse]:
        """Send a request, and give its response to read. Raises `Unavailable` or `Rejected` unless it has succeeded."""
        try:
            with self._network():
                was_open = self._connection is not None and self._connection.sock is not None
                try:
                    response = self._send(method, path, body, headers or {}, timeout)
                except (ConnectionError, ssl.SSLEOFError):
                    if not was_open or (body and body.type != _JSON):  # a transfer first asks where it stands
                        raise
                    self.close()  # it was closed while idle. All our messages are safe to repeat
                    response = self._send(method, path, body, headers or {}, timeout)
                if response.status >= 300:
                    raise self._error(response)
            yield response
        except BaseException:
            self.close()
            raise
        if not response.isclosed():
            self.close()

    def pieces(self, response: http.client.HTTPResponse) -> Iterator[memoryview]:
        """The body, in pieces that are each good until the next."""
        buffer = memoryview(bytearray(min(PIECE_BYTES, PIECE_BYTES if response.length is None else response.length)))
        while size := self.read_into(response, buffer):
            yield buffer[:size]

    def read_into(self, response: http.client.HTTPResponse, buffer: memoryview) -> int:
        """Fill the buffer, or give what has arrived if the connection breaks first. The next call then raises."""
        with self._network():
            size = _read_what_arrives(response, buffer) if response.length else response.readinto(buffer)
            if not size and response.length:
                raise ConnectionResetError("the connection was cut")
            return size

    def local_host(self) -> str:
        """This machine's address on the way to the coordinator."""
        with self.request("GET", "/healthz") as response:
            assert self._connection
            host = str(self._connection.sock.getsockname()[0]) if self._connection.sock else socket.gethostname()
            list(self.pieces(response))
        return host

    def cut(self) -> None:
        """From another thread: fail the request under way, and all later ones."""
        self._is_cut = True
        connection = self._connection
        stream = connection.sock if connection else None
        if stream:
            with suppress(OSError):
                socket.socket.shutdown(stream, socket.SHUT_RDWR)  # beneath TLS, whose state is the other thread's

    def close(self) -> None:
        """Close the connection. The next request opens another."""
        if self._connection:
            self._connection.close()
            self._connection = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(
        self, method: str, path: str, body: Body | None, headers: Mapping[str, str], timeout: float | None
    ) -> http.client.HTTPResponse:
        if self._connection is None or self._connection.sock is None:
            self._connection = self._connect(self._trust())
        if self._is_cut:
            raise InterruptedError("interrupted")
        connection = self._connection
        connection.sock.settimeout(timeout)
        connection.putrequest(method, self._prefix + path, skip_accept_encoding=True)
        described = {"Content-Type": body.type} if body else {}
        sized = {"Authorization": f"Bearer {self.token}", "Content-Length": str(body.size if body else 0)}
        for name, value in {**self._headers, **headers, **described, **sized}.items():
            connection.putheader(name, value)
        connection.endheaders()
        if body:
            with suppress(ConnectionError):  # a refusal may have come early, and then it can still be read
                body.send(connection.sock)
        return connection.getresponse()

    def _connect(self, context: ssl.SSLContext | None) -> http.client.HTTPConnection:
        if self._parts.scheme == "unix":
            connection = http.client.HTTPConnection("localhost")
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, PIECE_BYTES)  # unlike TCP's, it never grows
            connection.sock.connect(self.url.removeprefix("unix:").replace("@", "\0", self.url[5] == "@"))
            return connection
        host, port = self._parts.hostname or "", self._parts.port or (443 if context else 80)
        if context is None:  # loopback, which no proxy can reach
            connection = http.client.HTTPConnection(host, port, _SILENCE_SECONDS)
        else:
            proxy = _proxy_for(self._parts.netloc)
            via = (proxy.hostname or "", proxy.port or 80) if proxy else (host, port)
            connection = http.client.HTTPSConnection(*via, timeout=_SILENCE_SECONDS, context=context)
            if proxy:
                connection.set_tunnel(host, port, _proxy_login(proxy))
        connection.connect()
        return connection

    def _trust(self) -> ssl.SSLContext | None:
        """Trust the CA that the token names if the coordinator offers it, and otherwise the system's CAs."""
        if self._parts.scheme != "https" or self._pinned:
            return self._pinned
        fingerprint = tokens.fingerprint_in(self.token)
        if fingerprint:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            stranger = self._connect(context)  # gets no token
            try:
                stranger.request("GET", f"{self._prefix}/ca.der")
                offered = stranger.getresponse().read(1 << 16)
            finally:
                stranger.close()
            if tokens.fingerprint_of(offered) == fingerprint:
                self._pinned = ssl.create_default_context(cadata=offered)
                self._pinned.check_hostname = False  # it signs for one server, at whatever address
                return self._pinned
        return ssl.create_default_context()

    def _error(self, response: http.client.HTTPResponse) -> CoveyError:
        try:
            answer = json.loads(response.read(1 << 16))
            detail, challenge = str(answer["detail"]), answer.get("challenge")
            if answer.get("damaged"):
                return DamagedBlob(detail)
            if answer.get("version_mismatch"):
                return VersionMismatch(detail)
        except (ValueError, KeyError, TypeError):
            detail, challenge = f"{self.url} answered {response.status} {response.reason}", None
        passing = response.status >= 500 or response.status in (408, 429)
        return Unavailable(detail) if passing else Rejected(detail, response.status, challenge)

    @contextmanager
    def _network(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLCertVerificationError as error:
            raise Unavailable(
                f"{self.url} is not the coordinator that issued this token, and no CA of this system vouches for it "
                f"({error.verify_message})"
            ) from None
        except _NETWORK_ERRORS as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            hint = "; does it speak the other of http and https?" if _is_wrong_scheme(error, self.url) else ""
            raise Unavailable(f"cannot reach {self.url}: {cause}{hint}") from None


@contextmanager
def linked(server: str | None) -> Iterator[Link]:
    """Open a link for a user's command, with the token from the environment. A refusal becomes a `UsageError`."""
    if not server:
        raise UsageError("name a coordinator with COVEY_SERVER or --server; `covey up` starts one on this machine")
    secret = tokens.given()
    if not secret:
        raise UsageError("put a token in COVEY_TOKEN; the first one is in admin.token in the coordinator's folder")
    with Link(normal_url(server), secret) as link:
        try:
            yield link
        except Rejected as error:
            raise UsageError(_explained(link, error)) from None


def _explained(link: Link, error: Rejected) -> str:
    """A refusal's words. An older coordinator takes the fields and methods that it does not know for mistakes."""
    with suppress(CoveyError, LookupError, TypeError, AttributeError):
        if error.status in (405, 422) and is_older(link.call("GET", "/v1/me")):
            return (
                "the coordinator's Covey is older than this one, and has refused the request; "
                f"upgrade Covey on the coordinator\nit said: {error}"
            )
    return str(error)


def persist(attempt: Callable[[], T], stop: threading.Event, on_failure: Callable[[Unavailable], None]) -> T:
    """Try until it works or `stop` is set. Waits are random, so that a fleet does not come back all at once."""
    longest = 0.2
    while not stop.is_set():
        try:
            return attempt()
        except Unavailable as error:
            on_failure(error)
            stop.wait(random.uniform(longest / 4, longest))
            longest = min(2 * longest, _LONGEST_BACK_OFF_SECONDS)
    raise Abandoned("stopped")


def _read_what_arrives(response: http.client.HTTPResponse, buffer: memoryview) -> int:
    """`response.readinto` drops what it has read when the connection is reset or falls silent."""
    assert response.length
    size, wanted = 0, min(len(buffer), response.length)
    try:
        while size < wanted and (more := response.fp.readinto1(buffer[size:wanted])):
            size += more
    except OSError:
        if not size:
            raise
    response.length -= size
    if not response.length:
        response.read()  # which frees the connection for the next request
    return size


def _is_wrong_scheme(error: Exception, url: str) -> bool:
    hung_up = isinstance(error, http.client.BadStatusLine) and url.startswith("http:")
    return hung_up or getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


def _proxy_for(netloc: str) -> urllib.parse.SplitResult | None:
    import urllib.request

    proxy = None if urllib.request.proxy_bypass(netloc) else urllib.request.getproxies().get("https")
    return urllib.parse.urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None


def _proxy_login(proxy: urllib.parse.SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    login = urllib.parse.unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}
