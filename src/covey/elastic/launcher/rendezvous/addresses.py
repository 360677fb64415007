"""Which addresses are this machine's, and listening at the endpoint."""

import asyncio
import ipaddress
import socket
from contextlib import suppress

import psutil


def is_loopback(host: str) -> bool:
    """Whether a name or an address means this machine wherever it is used. No name is looked up."""
    with suppress(ValueError):
        return ipaddress.ip_address(plain(host)).is_loopback
    return host == "localhost"


def plain(address: str) -> str:
    """Return an IPv4 address without the prefix that a socket for both families gives it."""
    return address.removeprefix("::ffff:")


async def resolve(host: str) -> list[str]:
    """Return a host's addresses, those of IPv4 first. There are none while its name is unknown, as a new pod's is."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=lambda address: ":" in address)


def is_ours(address: str) -> bool:
    """Whether one of this machine's interfaces has this address."""
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return True
    return False


def outward_address() -> str | None:
    """Return the IPv4 address of the first interface that is up and is no loopback."""
    states = psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries if name in states and states[name].isup else ():
            if entry.family == socket.AF_INET and not is_loopback(entry.address):
                return entry.address
    return None


def listen_at(address: str | None, port: int) -> socket.socket:
    """Listen at one address, or with None on all interfaces."""
    if address is None and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    family = socket.AF_INET6 if ":" in (address or "") else socket.AF_INET
    return socket.create_server((address or "", port), family=family, backlog=4096)


async def is_reachable(host: str, port: int, seconds: float) -> bool:
    """Whether something takes a connection there within so long."""
    with suppress(OSError, ValueError):
        async with asyncio.timeout(seconds):
            _, writer = await asyncio.open_connection(host, port)
        writer.close()
        return True
    return False
