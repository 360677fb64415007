"""The version of the routes between a node and its coordinator, and between a node and its `covey worker`.

Each pair works together only if their versions are equal. The routes of users and devices are public: a coordinator
serves callers that are older than it, but may refuse what a newer one sends. The one exception is Covey's own device of
the first release, which `coordinator/devices/outdated.py` keeps from work.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import covey

# Raise this whenever the routes under /v1/agent or the task API change, or what a node may be relied on to do.
NODE_PROTOCOL = 2
# The first release sends no number. Its nodes seed their noise publicly, so they must never be given work.
FIRST_NODE_PROTOCOL = 1

VERSION_HEADER = "Covey-Version"
_FORM = re.compile(r"([0-9]{1,6}) ([!-~]{1,60})")


class PeerVersion(NamedTuple):
    """What one of Covey's processes runs. In a header it is written `PROTOCOL RELEASE`, as in `2 0.1.0`."""

    protocol: int
    release: str  # only for messages, since two builds of one release may differ in their protocol

    def __str__(self) -> str:
        return f"{self.protocol} {self.release}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read a header's value. Return None if it has another form."""
        match = _FORM.fullmatch(text)
        return cls(int(match[1]), match[2]) if match else None


OWN_VERSION = PeerVersion(NODE_PROTOCOL, covey.__version__)
UNNAMED_VERSION = PeerVersion(FIRST_NODE_PROTOCOL, "an earlier release")  # of a peer that sends none


def describe_mismatch(node: PeerVersion, other: PeerVersion, role: str = "coordinator") -> str:
    """The message for a node and for its peer in that `role`: it names the two versions, and which one to upgrade."""
    older = "node" if node.protocol < other.protocol else role
    return (
        f"upgrade Covey on the {older}: the node has {node.release} (node protocol {node.protocol}), "
        f"and the {role} has {other.release} (node protocol {other.protocol})"
    )


def is_older(me: Mapping[str, Any]) -> bool:
    """Whether the coordinator that has given this answer to `GET /v1/me` is older than we are."""

    def age(protocol: int, release: str) -> tuple[int, list[int]]:
        return protocol, [int(number) for number in re.findall(r"[0-9]+", release)[:3]]

    return age(me.get("protocol", FIRST_NODE_PROTOCOL), me["version"]) < age(*OWN_VERSION)
