"""The coordinator's parts, put together for the routes to use."""

import asyncio
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from covey.coordinator.archive import Archive
from covey.coordinator.board import Board
from covey.coordinator.devices.attestation import Attestor, DeviceRules
from covey.coordinator.devices.dispatch import Dispatch
from covey.coordinator.home import Home
from covey.coordinator.inbox import Inbox
from covey.coordinator.instances import Instances
from covey.coordinator.placing.harbour import Callback, Harbour
from covey.coordinator.presence import Presence
from covey.coordinator.scheduler import Scheduler
from covey.coordinator.store import access
from covey.coordinator.store.database import Database
from covey.coordinator.tls import Authority
from covey.core import files
from covey.core.clock import Clock
from covey.core.errors import Damaged
from covey.engines.engine import Engine
from covey.protocol import tokens
from covey.protocol.states import EngineName, Role

_SWEEP_SECONDS = 600.0


@dataclass(frozen=True)
class Caller:
    role: Role
    id: str  # of its token, or of a leader's job
    name: str
    hash: str

    @property
    def actor(self) -> str:
        """Names need not be unique, so the id goes with one."""
        return f"{self.name} ({self.id})"


class Coordinator:
    def __init__(
        self, home: Home, db: Database, authority: Authority, leader_url: str, max_upload: int, rules: DeviceRules
    ) -> None:
        self.home = home
        self.db = db
        self.authority = authority
        self.max_upload = max_upload
        self.clock = Clock()
        self.board = Board()
        self.presence = Presence(self.clock)
        self.inbox = Inbox(home.path / "inbox")
        self.archive = Archive(home)
        self.dispatch = Dispatch(db, self.clock, rules.check_in_rate)
        self.attestor = Attestor(rules, self.dispatch.registry)
        self.scheduler = Scheduler(
            home, db, self.board, self.dispatch, self.presence, self.clock, self.archive, leader_url
        )
        self.leaders = self.scheduler.leaders
        self.harbours: dict[EngineName, Harbour] = {}
        self.counters: Counter[str] = Counter()
        self._callers: dict[str, Caller] = {}

        self._ensure_admin_token()
        self.instances = Instances(self.dispatch.clerk, self.clock, db.run_now(access.held_instances))
        self.presence.know(db.run_now(access.all_nodes))
        self.scheduler.recover()

    def use(self, name: EngineName, engine: Engine, callback: Callback) -> None:
        self.harbours[name] = Harbour(
            name, engine, callback, self.scheduler, self.presence, self.db, self.reload_access
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.scheduler.run())
            for harbour in self.harbours.values():
                group.create_task(harbour.run())
            while True:
                await asyncio.to_thread(self.inbox.sweep)
                await asyncio.sleep(_SWEEP_SECONDS)

    async def identify(self, token: str) -> Caller | None:
        hash = tokens.hashed(token)
        if active := self.leaders.leases.get(hash):
            return Caller(Role.LEADER, active.job.id, "leader", hash)
        if device := self.dispatch.registry.by_hash.get(hash):
            return Caller(Role.DEVICE, device.token, device.name, hash)
        if hash not in self._callers and (found := await self.db.run(access.find_token, hash)) and not found.revoked:
            self._callers[hash] = Caller(found.role, found.id, found.name, hash)
        return self._callers.get(hash)

    async def reload_access(self, names: Collection[str]) -> None:
        """Call after the tokens or the nodes of these names have changed."""
        self._callers = {hash: caller for hash, caller in self._callers.items() if caller.name not in names}
        found = await self.db.run(access.all_nodes, names)
        self.presence.know(found, instead_of=names)
        self.scheduler.stir()
        for gone in {*names} - {node.name for node in found}:  # so that it hears of that at once
            if bell := self.board.bells.pop(gone, None):
                bell.ring()
            if gone not in self.dispatch.registry.by_name:
                self.instances.release(gone)

    def has_job_for(self, name: str) -> bool:
        """Whether a node or device has a part in a job that is under way."""
        return (
            bool(self.scheduler.roster.of_node(name))
            or any(name in active.job.nodes for active in self.leaders.active.values())
            or any(name in one.population.members.by_name for one in self.dispatch.campaigns.values())
        )

    def _ensure_admin_token(self) -> None:
        """The file comes first, so a crash cannot leave a token that nobody knows. Deleting it gets a new one."""
        path = source = self.home.admin_token
        if not (path.exists() and path.read_bytes().strip()):
            source = path.with_name(".admin.token")  # until the database has its hash, which then is its checksum
            if not source.exists():
                files.write_secret(source, f"{tokens.new(self.authority.fingerprint)}\n")
        token = source.read_text(errors="replace").strip()
        is_known = bool(self.db.run_now(access.find_token, tokens.hashed(token)))
        is_ours = is_known and tokens.fingerprint_in(token) == self.authority.fingerprint
        if source == path and not is_ours and self.db.run_now(access.has_tokens):
            raise Damaged(f"{path} is damaged, or is another coordinator's. Delete the file to get a new one")
        if not is_known:
            self.db.run_now(access.add_token, tokens.hashed(token), Role.ADMIN, "admin", None)
        source.replace(path)
