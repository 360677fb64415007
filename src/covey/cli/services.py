"""The verbs that run until they are stopped: `server`, `node`, `worker`, `pilot` and `up`."""

import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import covey
from covey.cli import flags
from covey.cli.output import Server
from covey.core.console.reporting import interrupt_once, reported
from covey.core.console.terminal import say
from covey.core.errors import UsageError
from covey.core.process import variables
from covey.core.storage import places
from covey.core.text import units
from covey.core.text.pairs import guess, split_pairs
from covey.protocol import tokens
from covey.protocol.states import (
    ATTESTATION_SECONDS,
    CHECK_IN_RATE,
    DEFAULT_PORT,
    EngineName,
    JobKind,
    PromotionStage,
    Requirement,
)

Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="Where it keeps all that it must not lose.")]
Port = Annotated[
    int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes a free one; DIR/address says which.")
]
PublicSeeding = Annotated[
    bool, typer.Option("--public-seeding", help="Seed tasks as a simulation does. Their noise is then no secret.")
]


class _Proof(StrEnum):
    key = "key"
    tpm = "tpm"


def server(
    folder: Folder,
    host: Annotated[str, typer.Option(metavar="HOST", help="Off loopback, it speaks TLS.")] = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    database: Annotated[
        str | None, typer.Option(envvar="COVEY_DATABASE", metavar="URL", help="postgresql://...; SQLite by default.")
    ] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Speak TLS on loopback too.")] = False,
    certificate: Annotated[Path | None, typer.Option(metavar="FILE", help="Yours, in place of Covey's own CA.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's key.")] = None,
    max_upload: Annotated[str, flags.option("SIZE", "The largest result or bundle.")] = "64G",
    check_in_rate: Annotated[
        float, typer.Option(min=0.01, max=1e6, metavar="N", help="Devices are paced to so many check-ins a second.")
    ] = CHECK_IN_RATE,
    require_attestation: Annotated[
        _Proof, typer.Option(case_sensitive=False, help="What a device must prove: its own key, or a TPM 2.0 too.")
    ] = _Proof.key,
    tpm_root: Annotated[
        list[Path] | None, flags.option("PATH", "Certificates that issue endorsement certificates. Repeatable.")
    ] = None,
    tpm_pcr: Annotated[
        list[str] | None, flags.option("N=HEX", "An allowed SHA-256 value of a PCR. Repeatable.")
    ] = None,
    attestation_lifetime: Annotated[
        str, flags.option("TIME", "Until a device must attest again.")
    ] = f"{ATTESTATION_SECONDS}s",
    engines: Annotated[
        list[EngineName] | None,
        typer.Option("--engine", case_sensitive=False, help="Let jobs ask for it, under this user's name. Repeatable."),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(envvar="COVEY_ADVERTISE", metavar="HOST", help="Or URL, at which its machines reach us."),
    ] = None,
    kubernetes_image: Annotated[
        str | None, typer.Option(envvar="COVEY_KUBERNETES_IMAGE", metavar="IMAGE", help="Covey's own, for the pods.")
    ] = None,
    kubernetes_namespace: Annotated[
        str | None,
        typer.Option(envvar="COVEY_KUBERNETES_NAMESPACE", metavar="NAME", help="The credentials' by default."),
    ] = None,
    pass_env: flags.PassEnv = None,
) -> None:
    """Run the coordinator. Its first start writes DIR/admin.token.

    Example: covey server --dir coordinator --host 0.0.0.0
    """
    with _service():
        most = flags.read("--max-upload", units.size, max_upload)
        if most < 1 << 20:
            raise UsageError("--max-upload is at least 1M")
        gc.disable()  # the imports make no garbage, and `serve` enables it again
        from covey.coordinator.devices.attestation import DeviceRules
        from covey.coordinator.devices.tpm import TpmRules
        from covey.coordinator.server import ServerOptions, serve
        from covey.engines.settings import EngineSettings

        if (tpm_root or tpm_pcr) and require_attestation is not _Proof.tpm:
            raise UsageError("--tpm-root and --tpm-pcr go with --require-attestation tpm")
        tpm = TpmRules.read(tpm_root or (), tpm_pcr or ()) if require_attestation is _Proof.tpm else None
        if tpm and not tpm.allowed:
            say("no --tpm-pcr is given, so a device may have booted anything")
        lifetime = flags.read("--attestation-lifetime", units.seconds, attestation_lifetime)
        if not 1 <= lifetime <= 1e9:
            raise UsageError("--attestation-lifetime is from a second to 30 years")
        rules = DeviceRules(check_in_rate, lifetime, tpm)
        engine_settings = EngineSettings(
            tuple(dict.fromkeys(engines or ())), advertise, kubernetes_image, kubernetes_namespace
        )
        variables.restrict(pass_env or ())
        serve(ServerOptions(folder, host, port, database, tls, certificate, key, most, rules, engine_settings))


def node(
    folder: Folder,
    name: Annotated[str | None, typer.Option(metavar="NAME", help="Fixed when it joins; HOST-DIR by default.")] = None,
    config: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For client.config. Repeatable.")
    ] = None,
    accept: Annotated[
        list[JobKind] | None,
        typer.Option(case_sensitive=False, help="A kind of job to run besides federated. Repeatable."),
    ] = None,
    trust: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Run only bundles signed by these public keys. Repeatable."),
    ] = None,
    share_logs: Annotated[bool, typer.Option("--share-logs", help="Send tasks' output and error messages.")] = False,
    public_seeding: PublicSeeding = False,
    task_socket: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Start no workers; serve your own `covey worker` here.")
    ] = None,
    cpu: Annotated[float | None, typer.Option(metavar="N", help="CPUs to offer to replicas; all by default.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Memory to offer; all by default.")] = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="IDS", help="Accelerators to offer, as 0,1; all by default.")
    ] = None,
    containers: flags.Containers = None,
    require_runtime: Annotated[
        PromotionStage | None,
        typer.Option(case_sensitive=False, help="Run jobs only in runtimes that have reached this stage."),
    ] = None,
    mounts: flags.Mounts = None,
    pass_env: flags.PassEnv = None,
    address: Annotated[
        str | None, typer.Option(metavar="HOST", help="At which other nodes reach its replicas.")
    ] = None,
    collection: Annotated[
        list[str] | None,
        flags.option("NAME=SOURCE", "For client.examples: a folder, FILE.db[#TABLE] or MODULE:FUNCTION. Repeatable."),
    ] = None,
    device: Annotated[
        bool, typer.Option("--device", help="Hold no connection: check in for work now and then.")
    ] = False,
    once: Annotated[bool, typer.Option("--once", help="A device makes one pass, and exits.")] = False,
    require: Annotated[
        list[Requirement] | None, typer.Option(case_sensitive=False, help="A device works only then. Repeatable.")
    ] = None,
    min_battery: Annotated[
        int | None, typer.Option(min=0, max=100, metavar="PERCENT", help="A device off the mains needs so much.")
    ] = None,
    min_free_disk: Annotated[str | None, flags.option("SIZE", "A device needs so much free, in DIR.")] = None,
    hours: Annotated[list[str] | None, flags.option("FROM-TO", "A device's, as 22:00-06:00. Repeatable.")] = None,
    server: Server = None,
) -> None:
    """Run a node, or a device. To join, it needs a node's token in COVEY_TOKEN, the first time only.

    Example: covey node --dir north --server example.org --config data=a.csv
    """
    with _service():
        from covey.core.examples import Collections
        from covey.node import capacity
        from covey.node.owner import OwnerSettings
        from covey.protocol.bundles.signing import read_public_keys
        from covey.protocol.messages import NodeTerms
        from covey.protocol.reading import explained
        from covey.protocol.replicas import Address
        from covey.protocol.specs import ReplicaPool
        from covey.runtimes.execution.containers.engine import find

        if device and accept and set(accept) != {JobKind.FEDERATED}:
            raise UsageError("a device runs federated tasks alone; run a node beside it to --accept other jobs")
        if not device and (once or require or min_battery is not None or min_free_disk or hours):
            raise UsageError("--once, --require, --min-battery, --min-free-disk and --hours go with --device")
        keys = [key for path in trust or () for key in read_public_keys(path)]
        if len(keys) > 100:
            raise UsageError("a node trusts at most 100 keys")
        terms = NodeTerms(accept=sorted({JobKind.FEDERATED, *(accept or ())}), trust=keys, version=covey.__version__)
        terms.runtimes, engine = require_runtime, find(containers) if containers else None
        if task_socket and (containers or mounts or pass_env):
            raise UsageError("with --task-socket, give --containers, --mount and --pass-env to `covey worker`")
        if terms.accept != [JobKind.FEDERATED]:
            if task_socket:
                raise UsageError(
                    "--task-socket isolates federated tasks alone; run a second node to --accept other jobs"
                )
            with explained("--address"):
                Address(host=address or "unset", port=1)
            with explained():
                offer = ReplicaPool.model_validate({"cpu": 1 if cpu is None else cpu, "memory": memory})
            engine, only = engine or find(), None if gpus is None else gpus.replace(",", " ").split()
            terms.capacity = capacity.measure(cpu, offer.memory, engine, only)
        elif (cpu, memory, gpus, address) != (None,) * 4:
            raise UsageError("--cpu, --memory, --gpus and --address go with --accept custom or elastic")
        settings = {name: guess(text) for name, text in split_pairs(config or (), "--config").items()}
        sources = split_pairs(collection or (), "--collection")
        blank = [name for name, source in sources.items() if not source.strip()]
        if blank:
            raise UsageError(f"--collection {blank[0]}= names no folder, file or function")
        collections, shown = Collections(sources) if sources else None, [path.absolute() for path in mounts or ()]
        owner = OwnerSettings(
            terms,
            settings,
            share_logs,
            address,
            engine,
            collections=collections,
            mounts=shown,
            public_seeding=public_seeding,
        )
        variables.restrict(pass_env or ())
        if device:
            from covey.node.device.conditions import Conditions, Hours
            from covey.node.device.device import Device

            folder, space = places.expanded(folder).absolute(), flags.read("--min-free-disk", units.size, min_free_disk)
            conditions = Conditions(
                folder, require or (), min_battery or 0, space or 0, [*map(Hours.read, hours or ())]
            )
            Device(folder, owner, conditions, once).run(server, tokens.given(), name, task_socket)
        else:
            from covey.core.process.supervisor import outlive_user_signals
            from covey.node.agent import Agent

            outlive_user_signals()
            for problem in owner.collections.problems() if owner.collections else ():
                say(problem)
            Agent(folder, owner).run(server, tokens.given(), name, task_socket)


def worker(
    folder: Folder,
    task_socket: Annotated[Path | None, flags.option("PATH", "The same as the node's. Required.")] = None,
    containers: flags.Containers = None,
    mounts: flags.Mounts = None,
    pass_env: flags.PassEnv = None,
) -> None:
    """Run a node's tasks as another user or in a container. COVEY_TOKEN is the node's DIR/worker.token.

    Example: covey worker --dir work --task-socket /run/covey/tasks
    """
    with _service():
        if not task_socket:
            raise UsageError("name the node's socket with --task-socket PATH")
        from covey.node import home
        from covey.node.tasks.worker_host import WorkerHost
        from covey.protocol.client.link import Rejected
        from covey.runtimes.execution.containers.engine import find

        variables.restrict(pass_env or ())
        engine, shown = find(containers) if containers else None, [path.absolute() for path in mounts or ()]
        try:
            with home.occupied(folder, "another worker or node"):
                host = WorkerHost(
                    folder.absolute(), f"unix:{task_socket.absolute()}", tokens.given() or "none", engine, shown
                )
                try:
                    host.run()
                finally:
                    host.close()
        except Rejected:
            raise UsageError("COVEY_TOKEN must hold the content of worker.token in the node's folder") from None
        except OSError as error:
            raise UsageError(f"cannot use {folder}: {error.strerror}") from None


def pilot() -> None:
    """Run the node that an engine has started for a job."""
    with _service():
        from covey.node.pilot import run_pilot

        run_pilot()


def up(
    folder: Folder,
    nodes: Annotated[int, typer.Option(min=0, max=256, metavar="N", help="How many nodes.")],
    port: Port = DEFAULT_PORT,
    pass_env: flags.PassEnv = None,
    public_seeding: PublicSeeding = False,
) -> None:
    """Run a coordinator and N nodes on this machine. They take every kind of job.

    Example: covey up --dir cluster --nodes 4
    """
    with _service():
        from covey.local.cluster import run_cluster

        run_cluster(places.expanded(folder).absolute(), nodes, port, pass_env or [], public_seeding)


@contextmanager
def _service() -> Iterator[None]:
    """Run a service until SIGINT or SIGTERM, which is how it ends well: the exit code is then 0."""
    stops = (signal.SIGINT, signal.SIGTERM)
    for number in stops:
        signal.signal(number, interrupt_once(stops))
    with reported(timed=True), suppress(KeyboardInterrupt):
        yield
