"""The coordinator's parts, put together for the routes to use."""

import asyncio
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from covey.coordinator.devices.attestation import Attestor, DeviceRules
from covey.coordinator.devices.dispatch import DeviceDispatcher
from covey.coordinator.federated.open_exchanges import OpenExchanges
from covey.coordinator.home import CoordinatorFolder
from covey.coordinator.instances import Instances
from covey.coordinator.job_files.archive import Archive
from covey.coordinator.job_files.inbox import Inbox
from covey.coordinator.presence import Presence
from covey.coordinator.provisioning.provisioner import CoordinatorAddress, Provisioner
from covey.coordinator.scheduler import Scheduler
from covey.coordinator.stack_requests import StackRequests
from covey.coordinator.store import access
from covey.coordinator.store.database import Database
from covey.coordinator.timeouts import DEFAULT_TIMEOUTS, Timeouts
from covey.coordinator.tls import CertificateAuthority
from covey.core.clock import Clock
from covey.core.errors import Damaged
from covey.core.storage import files
from covey.engines.engine import Engine
from covey.protocol import tokens
from covey.protocol.states import EngineName, Role

_SWEEP_SECONDS = 600.0


@dataclass(frozen=True)
class Caller:
    """Who has sent a request, as its token shows."""

    role: Role
    id: str  # of its token, or of a server process's job
    name: str
    hash: str

    @property
    def actor(self) -> str:
        """How events name the caller. Names need not be unique, so the id goes with it."""
        return f"{self.name} ({self.id})"


class Coordinator:
    """The parts of a running coordinator. Making one takes up the jobs that were under way when the last stopped."""

    def __init__(
        self,
        home: CoordinatorFolder,
        db: Database,
        authority: CertificateAuthority,
        server_process_url: str,
        max_upload: int,
        rules: DeviceRules,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        self.home = home
        self.db = db
        self.authority = authority
        self.max_upload = max_upload
        self.timeouts = timeouts
        self.clock = Clock()
        self.open_exchanges = OpenExchanges()
        self.presence = Presence(self.clock, timeouts)
        self.inbox = Inbox(home.inbox)
        self.archive = Archive(home)
        self.stack_requests = StackRequests()
        self.dispatch = DeviceDispatcher(db, self.clock, rules.check_in_rate, timeouts)
        self.attestor = Attestor(rules, self.dispatch.registry)
        self.scheduler = Scheduler(
            home,
            db,
            self.open_exchanges,
            self.dispatch,
            self.presence,
            self.clock,
            self.archive,
            server_process_url,
            timeouts,
        )
        self.server_processes = self.scheduler.server_processes
        self.provisioners: dict[EngineName, Provisioner] = {}
        self.counters: Counter[str] = Counter()
        self._callers: dict[str, Caller] = {}

        self._ensure_admin_token()
        self.instances = Instances(self.dispatch.batch_writer, self.clock, db.run_now(access.held_instances), timeouts)
        self.presence.know(db.run_now(access.all_nodes))
        self.scheduler.recover()

    def use(self, name: EngineName, engine: Engine, callback: CoordinatorAddress) -> None:
        """Attach an engine, on which jobs can then ask to run."""
        self.provisioners[name] = Provisioner(
            name, engine, callback, self.scheduler, self.presence, self.db, self.reload_access, self.timeouts
        )

    async def run(self) -> None:
        """Run the scheduler and the provisioners, and delete old uploads, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self.scheduler.run())
            for provisioner in self.provisioners.values():
                group.create_task(provisioner.run())
            while True:
                await asyncio.to_thread(self.inbox.sweep)
                await asyncio.sleep(_SWEEP_SECONDS)

    async def identify(self, token: str) -> Caller | None:
        """Find whose token this is. Return None if it is unknown or revoked."""
        hash = tokens.hashed(token)
        active = self.server_processes.leases.get(hash)
        if active:
            return Caller(Role.LEADER, active.job.id, "leader", hash)
        device = self.dispatch.registry.by_hash.get(hash)
        if device:
            return Caller(Role.DEVICE, device.token, device.name, hash)
        if hash not in self._callers:
            found = await self.db.run(access.find_token, hash)
            if found and not found.revoked:
                self._callers[hash] = Caller(found.role, found.id, found.name, hash)
        return self._callers.get(hash)

    async def reload_access(self, names: Collection[str]) -> None:
        """Read the tokens and nodes of these names from the database again. Call it after they have changed."""
        self._callers = {hash: caller for hash, caller in self._callers.items() if caller.name not in names}
        found = await self.db.run(access.all_nodes, names)
        self.presence.know(found, instead_of=names)
        self.scheduler.wake()
        for gone in {*names} - {node.name for node in found}:  # so that it hears of that at once
            notifier = self.open_exchanges.notifiers.pop(gone, None)
            if notifier:
                notifier.notify_all()
            if gone not in self.dispatch.registry.by_name:
                self.instances.release(gone)

    def has_job_for(self, name: str) -> bool:
        """Whether a node or device has a part in a job that is under way."""
        return (
            bool(self.scheduler.assignments.of_node(name))
            or any(name in active.job.nodes for active in self.server_processes.active.values())
            or any(name in one.population.members.by_name for one in self.dispatch.device_jobs.values())
        )

    def _ensure_admin_token(self) -> None:
        """Make the admin token if its file is missing, so that deleting the file gets a new one.

        The file is written before the database, so that a crash cannot leave a token that nobody knows.
        """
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
