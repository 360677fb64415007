"""Who a node is: the name and credential in its folder, and how it comes by them."""

import hashlib
import json
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from covey.core.errors import CoveyError, UsageError
from covey.core.storage import files
from covey.node.storage import add_checksums
from covey.protocol import tokens
from covey.protocol.client.link import Link, Rejected, normal_url
from covey.protocol.instance import COPY_STATUS, INSTANCE_HEADER, Instance
from covey.protocol.messages import Enrolment

FORMAT = 2  # of the whole folder
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class NodeIdentity(BaseModel):
    """What `node.json` holds."""

    format: int = FORMAT
    server: str
    name: str
    credential: str
    joined: bool = False
    key: str | None = None  # a device's private Ed25519 key, in hex
    place: str | None = None  # where a device was last let in, and its generation there: see `Instance`
    generation: int = 0


class Credentials:
    """What this process shows the coordinator: the folder's credential, and which instance of the node it is."""

    def __init__(self, folder: Path, identity: NodeIdentity) -> None:
        self._folder, self._identity = folder, identity
        place = _place_of(folder)
        has_moved = identity.key is not None and place != identity.place
        self._instance = Instance(place, time.monotonic_ns(), identity.generation + has_moved)

    def connect(self) -> Link:
        """A new link to the coordinator."""
        return Link(self._identity.server, self._identity.credential, {INSTANCE_HEADER: str(self._instance)})

    def settle(self) -> None:
        """Record that a device has been let in, so that the copies that its folder has left behind are refused."""
        if self._instance.generation % 2:
            settled = self._instance._replace(generation=self._instance.generation + 1)
            changes = {"place": settled.place, "generation": settled.generation}
            with suppress(OSError):  # a later pass tries again
                self._identity = write(self._folder / "node.json", self._identity.model_copy(update=changes))
                self._instance = settled


def establish(
    folder: Path,
    server: str | None,
    token: str | None,
    name: str | None,
    persist: Callable[[Callable[[], object]], object],
    as_device: bool = False,
) -> NodeIdentity:
    """Read the folder's identity, or join with `token` to get one. The join token is not kept."""
    path = folder / "node.json"
    saved = _read(path)
    if saved and saved.format < FORMAT:
        add_checksums(folder / "jobs")
        saved = write(path, saved.model_copy(update={"format": FORMAT}))
    if saved and saved.joined:
        if name not in (None, saved.name):
            raise UsageError(f"{folder} belongs to the node {saved.name!r}; use another --dir for {name!r}")
        if bool(saved.key) != as_device:
            kind, advice = ("device", "add") if saved.key else ("node", "leave out")
            raise UsageError(f"{folder} has joined as a {kind}; {advice} --device, or use another --dir")
        # The coordinator may have moved.
        return saved if server is None else write(path, saved.model_copy(update={"server": normal_url(server)}))
    if not (server and token):
        raise UsageError(
            "to join, a node needs COVEY_SERVER, and in COVEY_TOKEN one from `covey token create --role node`"
        )

    name = name or f"{socket.gethostname().partition('.')[0]}-{folder.name}"[:60]
    try:
        Enrolment(name=name, credential_hash=tokens.hashed(""))
    except ValidationError:
        raise UsageError(f"a node's name is printable text of at most 80 bytes, not {name!r}") from None
    # Saved before it is sent, so that a crash in between cannot leave the name taken by a lost credential.
    is_retry = saved and saved.name == name and tokens.fingerprint_in(saved.credential) == tokens.fingerprint_in(token)
    if saved and is_retry and bool(saved.key) == as_device:
        credential, key = saved.credential, saved.key
    else:
        credential, key = tokens.new(tokens.fingerprint_in(token)), os.urandom(32).hex() if as_device else None
    identity = write(path, NodeIdentity(server=normal_url(server), name=name, credential=credential, key=key))
    enrolment = {"name": name, "credential_hash": tokens.hashed(credential)}
    if key:
        from covey.node.attestation.proof import DeviceKey

        enrolment["key"] = DeviceKey(key).public
    with Link(identity.server, token) as link:
        try:
            persist(lambda: link.call("POST", "/v1/devices" if key else "/v1/nodes", enrolment))
        except Rejected as error:
            raise UsageError(f"cannot join: {error}") from None
    return write(path, identity.model_copy(update={"joined": True}))


class TurnedAway(CoveyError):
    """The coordinator refuses this node for good: it has been revoked, or is a copy."""


def turned_away(folder: Path, error: Rejected) -> TurnedAway:
    """The error for a refusal by the coordinator, with what the node's owner can do about it."""
    if error.status == COPY_STATUS:
        return TurnedAway(f"{folder} is refused: {error}. For a further site, join with a new --dir and --name")
    return TurnedAway(f"the coordinator has turned this node away: {error}. To join anew, delete {folder}/node.json")


def _read(path: Path) -> NodeIdentity | None:
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        identity = NodeIdentity.model_validate(stored)
        if (identity.format <= FORMAT or "checksum" in stored) and not files.is_whole_json(stored, since=2):
            raise ValueError
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is damaged, or from a newer Covey; restore it, or delete it to join anew") from None
    if identity.format > FORMAT:
        raise UsageError(f"{path.parent} has format {identity.format}, which needs a newer Covey than this one")
    return identity


def write(path: Path, identity: NodeIdentity) -> NodeIdentity:
    """Store an identity with its checksum, unless the file holds it already."""
    if _read(path) != identity:
        record = files.with_json_checksum(identity.model_dump(exclude_none=True))
        files.write_secret(path, json.dumps(record, indent=2))
    return identity


def _place_of(folder: Path) -> str:
    """The same for two processes only if the folder's lock keeps them apart. A cloned machine has its own boot id."""
    status = folder.stat()
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else os.urandom(16).hex()
    return hashlib.sha256(f"{boot} {status.st_dev} {status.st_ino}".encode()).hexdigest()[:16]
