"""Running a coordinator: its folder, its sockets, and TLS."""

import asyncio
import gc
import hashlib
import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import uvicorn
import uvloop

from covey.coordinator.api import application
from covey.coordinator.api.connection import HttpProtocol
from covey.coordinator.coordinator import Coordinator
from covey.coordinator.devices.attestation import DeviceRules
from covey.coordinator.home import CONTENTS, CoordinatorFolder, CoordinatorJobFolder
from covey.coordinator.provisioning.provisioner import CoordinatorAddress
from covey.coordinator.store import jobs
from covey.coordinator.store.database import RESTORE, Database
from covey.coordinator.timeouts import Timeouts
from covey.coordinator.tls import CertificateAuthority
from covey.core import linux
from covey.core.errors import Damaged, UsageError, sample
from covey.core.storage import files, logfile, places, private_files
from covey.engines.settings import EngineSettings
from covey.protocol.client.link import is_loopback, normal_url
from covey.protocol.states import EngineName

logger = logging.getLogger("covey")

_EXTERNAL = "external-database"
_ACCEPTORS = 32  # libuv takes one connection from a socket in each turn, and a busy turn would leave the rest waiting


@dataclass(frozen=True)
class ServerOptions:
    """What `covey server` has been given."""

    folder: Path
    host: str
    port: int
    database: str | None
    tls: bool
    certificate: Path | None
    key: Path | None
    max_upload: int
    devices: DeviceRules = field(default_factory=DeviceRules)
    engines: EngineSettings = field(default_factory=EngineSettings)
    timeouts: Timeouts = field(default_factory=Timeouts.from_environment)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # there are two of these, and they stop together


def serve(options: ServerOptions) -> None:
    """Run a coordinator until it gets SIGINT or SIGTERM."""
    if options.key and not options.certificate:
        raise UsageError("--key goes with --certificate")
    logfile.guard_output()
    linux.keep_freed_memory()
    linux.share_one_heap()
    home = CoordinatorFolder(places.expanded(options.folder).absolute())
    with ExitStack() as stack:
        with files.using(home.path):
            stack.enter_context(private_files.occupied(home.path, "another coordinator", CONTENTS))
            public = _listen(options.host, options.port)
            database = _open_database(home, options.database)
            authority = CertificateAuthority(home.path / "tls")
            own_ca = not options.certificate and (options.tls or not is_loopback(options.host))
            certificate = authority.issue(options.host) if own_ca else options.certificate
            # Server processs come in by a socket of their own, whatever address and certificate the public one has.
            private, name = socket.socket(socket.AF_UNIX), f"covey-{os.urandom(8).hex()}"
            private.bind(f"\0{name}")
            private.listen()
            coordinator = Coordinator(
                home, database, authority, f"unix:@{name}", options.max_upload, options.devices, options.timeouts
            )
            _attach_engines(coordinator, options, "https" if certificate else "http", public.getsockname()[1])
            app = application.build(coordinator, own_ca)
            servers = {public: _server(app, certificate, options.key), private: _server(app, None, None)}
            host = f"[{options.host}]" if ":" in options.host else options.host
            address = f"{'https' if certificate else 'http'}://{host}:{public.getsockname()[1]}"
            with files.replacing(home.address) as draft:
                draft.write_text(f"{address}\n")
        logger.info("listening on %s; the admin token is in %s", address, home.admin_token)
        logger.info("the dashboard is at %s/", address)
        database.on_damage = _stop_at_once
        gc.freeze()  # or the objects of requests under way would have the collector walk all that is imported, often
        gc.set_threshold(20_000)
        gc.enable()
        uvloop.run(_run(coordinator, servers))


def _attach_engines(coordinator: Coordinator, options: ServerOptions, scheme: str, port: int) -> None:
    settings, fingerprint = options.engines, coordinator.authority.fingerprint
    for name in settings.names:
        engine = settings.open(name, owner_of(fingerprint))
        engine.check_ready()
        host = settings.advertise or (engine.own_host() if options.host in ("0.0.0.0", "::") else options.host)
        host = f"[{host}]" if host.count(":") > 1 and "[" not in host else host
        has_port = re.search(r":\d+$", host)
        url = normal_url(host if "://" in host else f"{scheme}://{host}" + ("" if has_port else f":{port}"))
        if name is EngineName.KUBERNETES and is_loopback(urlsplit(url).hostname or ""):
            raise UsageError(f"pods cannot reach {url}; listen with --host, and name our address in COVEY_ADVERTISE")
        coordinator.use(name, engine, CoordinatorAddress(url, fingerprint, settings.patience))


def owner_of(fingerprint: str) -> str:
    """The mark on a coordinator's claims on an engine. It stays the same for as long as the folder lasts."""
    return hashlib.sha256(fingerprint.encode()).hexdigest()[:8]


async def _run(coordinator: Coordinator, servers: dict[socket.socket, _Server]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with asyncio.TaskGroup() as group:
        for listener, server in servers.items():
            group.create_task(server.serve([listener.dup() for _ in range(_ACCEPTORS)]))
        work = group.create_task(coordinator.run())
        await stop.wait()
        work.cancel()
        await coordinator.server_processes.close()
        coordinator.db.close()
        os._exit(0)  # nothing is drained: whoever was being served tries again, as after a crash


def _open_database(home: CoordinatorFolder, given: str | None) -> Database:
    """Refuse a database that has lost what the folder shows it had. The blobs of a forgotten job would be deleted."""
    has_keys = home.admin_token.exists() and (home.path / "tls").exists()
    is_used = has_keys or home.address.exists() or any(home.path.glob("jobs/*"))
    database = Database(_database_url(home, given), is_expected=is_used)
    # A submission that a crash has cut short leaves blobs too, but no sign that its job has run.
    under_way = [id for id in home.untidy_jobs() if _has_run(home.job(id))]
    unknown = sorted(id for id in under_way if not database.run_now(jobs.find, id))
    if unknown:
        raise Damaged(
            f"the database is damaged, or older than {home.path}: it lacks the jobs {sample(unknown)}, which were "
            f"running. To give those up, move their folders out of {home.path / 'jobs'}. Otherwise, {RESTORE}"
        )
    if given:
        (home.path / _EXTERNAL).touch()
    return database


def _has_run(folder: CoordinatorJobFolder) -> bool:
    return any(path.exists() for path in (folder.run, folder.log, folder.files))


def _stop_at_once(damage: Damaged) -> NoReturn:
    """Exit as in a crash, since closing the database would write its log into the damaged file."""
    logger.error("%s", damage)
    os._exit(1)


def _database_url(home: CoordinatorFolder, given: str | None) -> str:
    """A folder keeps to one kind of database: an empty one would take its jobs for ended."""
    marker, default = home.path / _EXTERNAL, home.path / "covey.db"
    if given is None and marker.exists():
        raise UsageError(f"{home.path} was used with --database; give it again")
    if given is not None and default.exists() and not marker.exists():
        raise UsageError(f"{home.path} keeps its jobs in {default.name}; use a new folder with --database")
    return given or home.sqlite_url


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise UsageError(f"cannot listen on {host} port {port}: {cause}") from None


def _server(app: Any, certificate: Path | None, key: Path | None) -> _Server:
    config = uvicorn.Config(
        app,
        http=HttpProtocol,
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=120,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except OSError as error:
        raise UsageError(f"cannot use the certificate {certificate} and its key, both in PEM: {error}") from None
    return _Server(config)
