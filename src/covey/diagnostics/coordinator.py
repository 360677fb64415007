"""Checking the link to a coordinator, step by step. What follows a broken step would only repeat it."""

import ssl
import statistics
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import covey
from covey.core.errors import CoveyError, UsageError, sample
from covey.core.text.units import show_seconds
from covey.diagnostics import Diagnosis
from covey.protocol import tokens
from covey.protocol.client.link import Link, Rejected, Unavailable, normal_url
from covey.protocol.states import Role
from covey.protocol.versions import is_older

_PINGS = 5
_SLOW_SECONDS, _SKEW_SECONDS = 0.5, 5.0
_NEW_TOKEN = "put one in COVEY_TOKEN: admin.token in the coordinator's folder, or one from `covey token create`"
_ADDRESS = "check COVEY_SERVER against the file `address` in the coordinator's folder, that it runs, and the firewall"


def findings(server: str | None) -> Iterator[Diagnosis]:
    """Check the address, TLS, the token, the version, the clock and the nodes, and yield each finding."""
    if not server:
        yield Diagnosis("coordinator", "absent", "none is named", "to check one, set COVEY_SERVER and COVEY_TOKEN")
        return
    try:
        url = normal_url(server)
    except UsageError as error:
        yield Diagnosis("coordinator", "broken", str(error), "mend COVEY_SERVER or --server")
        return
    try:
        link = Link(url, tokens.given() or "none")
    except UsageError as error:
        yield Diagnosis("token", "broken", str(error), _NEW_TOKEN)
        return
    with link:
        try:
            yield from _connection(link)
            yield from _access(link)
        except (CoveyError, LookupError, TypeError, ValueError) as error:
            if isinstance(error.__context__, ssl.SSLCertVerificationError):
                advice = "use a whole token that this coordinator issued, or name its CA in SSL_CERT_FILE"
                yield Diagnosis("tls", "broken", str(error), advice)
            else:
                detail = str(error) if isinstance(error, Unavailable) else f"{url} is not a Covey coordinator"
                yield Diagnosis("coordinator", "broken", detail, _ADDRESS)


def _connection(link: Link) -> Iterator[Diagnosis]:
    trips = []
    for _ in range(_PINGS):
        began = time.monotonic()
        link.call("GET", "/healthz", timeout=10)
        trips.append(time.monotonic() - began)
    trip = statistics.median(trips)
    detail = f"{link.url} answers in {trip * 1000:,.1f} ms"
    if trip > _SLOW_SECONDS:
        yield Diagnosis("coordinator", "warning", detail, "rounds will be slow; look at its load, and at any proxy")
    else:
        yield Diagnosis("coordinator", "ok", detail)
    vouched = "the CA that the token pins" if link.is_pinned else "a CA of this system"
    is_plain = link.url.startswith("http:")
    yield Diagnosis("tls", "ok", "none is needed on loopback" if is_plain else f"its certificate is from {vouched}")


def _access(link: Link) -> Iterator[Diagnosis]:
    if not tokens.given():
        yield Diagnosis("token", "broken", "there is none", _NEW_TOKEN)
        return
    try:
        asked, me, answered = time.time(), link.call("GET", "/v1/me"), time.time()
    except Rejected as error:
        if error.status == 404:
            yield Diagnosis("version", "warning", "the coordinator is too old to say", "upgrade Covey there")
        else:
            yield Diagnosis("token", "broken", str(error), _NEW_TOKEN)
        return
    yield Diagnosis("token", "ok", f"{me['name']!r} has the role {me['role']}")
    if me["version"] == covey.__version__ and is_older(me):
        yield Diagnosis("version", "warning", f"an older build of {covey.__version__} there", "upgrade Covey there")
    elif me["version"] == covey.__version__:
        yield Diagnosis("version", "ok", f"{covey.__version__} here and there")
    else:
        detail = f"{covey.__version__} here, {me['version']} there"
        yield Diagnosis("version", "warning", detail, "install the same on both, upgrading the coordinator first")
    if "time" in me:
        yield _clock(asked, datetime.fromisoformat(me["time"]).timestamp(), answered)
    if me["role"] in (Role.ADMIN, Role.SUBMITTER, Role.VIEWER):
        yield from _nodes(link.call("GET", "/v1/nodes"), me["version"])


def _clock(asked: float, there: float, answered: float) -> Diagnosis:
    skew = min(max(there, asked), answered) - there  # beyond what the trip can explain
    if abs(skew) <= _SKEW_SECONDS:
        return Diagnosis("clock", "ok", f"within {_SKEW_SECONDS:g} s of the coordinator's")
    detail = f"ours is {show_seconds(round(abs(skew)))} {'ahead of' if skew > 0 else 'behind'} the coordinator's"
    return Diagnosis("clock", "warning", detail, "start times and goodput will be off; turn on NTP on both machines")


def _nodes(nodes: list[Any], version: str) -> Iterator[Diagnosis]:
    offline = [node["name"] for node in nodes if not node["online"]]
    detail = f"{len(nodes) - len(offline)} of {len(nodes)} online"
    if not nodes:
        yield Diagnosis(
            "nodes", "absent", "none has joined", "unless jobs go to devices or an engine, run `covey node`"
        )
    elif offline:
        detail = f"{detail}; not {sample(offline)}"
        yield Diagnosis("nodes", "warning", detail, "start `covey node` there, or see its log")
    else:
        yield Diagnosis("nodes", "ok", detail)
    troubled = [f"{node['name']} ({node['trouble']})" for node in nodes if node["trouble"]]
    if troubled:
        yield Diagnosis("nodes", "warning", f"in trouble: {sample(troubled, 3)}", "run `covey doctor` there")
    unlike = [node["name"] for node in nodes if node["online"] and node["version"] != version]
    if unlike:
        yield Diagnosis("nodes", "warning", f"on another version: {sample(unlike)}", f"install Covey {version} there")
