"""Where and how the nodes meet, from torchrun's flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from covey.core.errors import UsageError
from covey.core.text import units
from covey.elastic.messages.rendezvous import JobTerms
from covey.protocol.versions import NODE_PROTOCOL

# torchrun's defaults.
_STATIC_PORT, _C10D_PORT = 29500, 29400
_JOIN_SECONDS, _LAST_CALL_SECONDS = 600.0, 30.0

_ENDPOINT = re.compile(r"(?:\[(?P<bracketed>[\w.:%-]+)\]|(?P<plain>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
_TRUTH = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(("0", "false", "f", "no", "n"), False)
MEETING_FLAGS = ("node_rank", "master_addr", "master_port", "rdzv_endpoint", "rdzv_backend")


@dataclass(frozen=True)
class RendezvousSettings:
    """One node's way to the others."""

    host: str
    port: int
    terms: JobTerms
    rank: int | None  # None if the rendezvous gives out the ranks
    is_host: bool | None  # None if that depends on whether `host` is this machine
    local_address: str | None
    join_timeout: float
    last_call: float  # how long the first generation waits for more nodes, once it has the fewest
    checks_checkpoints: bool  # that the script writes by itself, for whether all nodes see them

    @property
    def endpoint(self) -> str:
        """The host and the port, as a user writes them."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def read_rendezvous(given: Mapping[str, Any], nodes: tuple[int, int]) -> RendezvousSettings | None:
    """Read the flags that were given, by their parameters' names. Return None if this node has nobody to meet."""
    least, most = nodes
    backend = given.get("rdzv_backend", "static")
    rank = given.get("node_rank") if backend == "static" else None
    if rank is not None and not 0 <= rank < most:
        raise UsageError(f"--node-rank {rank} does not fit --nnodes: with {most} at most, it takes 0 to {most - 1}")
    has_address = rank or given.keys() & {"master_addr", "rdzv_endpoint"}
    if most == 1 or not (has_address or (least > 1 and given.keys() & MEETING_FLAGS)):
        return None
    if backend not in ("static", "c10d"):
        raise UsageError(
            f"--rdzv-backend takes c10d or static, not {backend[:40]!r}; use c10d, with a node as the endpoint"
        )
    if "rdzv_endpoint" in given:
        host, port = _endpoint(given["rdzv_endpoint"], "--rdzv-endpoint")
    else:
        host, port = _endpoint(given.get("master_addr", "127.0.0.1"), "--master-addr")
        rank = rank or (0 if backend == "static" else None)
    if port is None:
        port = given.get("master_port") or (_STATIC_PORT if backend == "static" else _C10D_PORT)
    if not port and least == 1:  # torchrun's way to run several jobs on one machine
        return None
    if not port:
        raise UsageError("the other nodes cannot find port 0; give the endpoint a port, such as 29400")
    conf = _conf(given.get("rdzv_conf", ""))
    local = given.get("local_addr")
    return RendezvousSettings(
        host=host,
        port=port,
        terms=JobTerms(NODE_PROTOCOL, given.get("rdzv_id", "none"), least, most),
        rank=rank,
        is_host=_truth(conf, "is_host") if rank is None else rank == 0,
        local_address=_endpoint(local, "--local-addr")[0] if local else None,
        join_timeout=_seconds(conf, "join_timeout", _seconds(conf, "timeout", _JOIN_SECONDS)),
        last_call=_seconds(conf, "last_call_timeout", _LAST_CALL_SECONDS),
        checks_checkpoints=_truth(conf, "check_checkpoints") is not False,
    )


def _endpoint(text: str, flag: str) -> tuple[str, int | None]:
    text = text.strip()
    is_bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
    match = _ENDPOINT.fullmatch(f"[{text}]" if is_bare_ipv6 else text)
    host = (match["bracketed"] or match["plain"]) if match else ""
    is_name = all(0 < len(label) < 64 for label in host.removesuffix(".").split("."))
    if not (match and is_name and int(match["port"] or 0) < 2**16):
        raise UsageError(f"{flag} takes a host's name or address, as in node1 or 10.0.0.1:29400, not {text[:80]!r}")
    return host, int(match["port"]) if match["port"] else None


def _conf(text: str) -> dict[str, str]:
    pairs = [[part.strip() for part in pair.split("=", 1)] for pair in text.split(",") if pair.strip()]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise UsageError("--rdzv-conf takes NAME=VALUE,NAME=VALUE, as in join_timeout=900")
    conf = {pair[0]: pair[1] for pair in pairs}
    if conf.get("store_type", "tcp").lower() != "tcp":
        raise UsageError("--rdzv-conf: store_type has to be tcp, with one of the nodes as the endpoint")
    return conf


def _truth(conf: Mapping[str, str], name: str) -> bool | None:
    if name not in conf:
        return None
    if conf[name].lower() not in _TRUTH:
        raise UsageError(f"--rdzv-conf: {name} takes true or false, not {conf[name][:40]!r}")
    return _TRUTH[conf[name].lower()]


def _seconds(conf: Mapping[str, str], name: str, default: float) -> float:
    try:
        return units.seconds(conf[name]) if name in conf else default
    except UsageError as error:
        raise UsageError(f"--rdzv-conf: {name}: {error}") from None
