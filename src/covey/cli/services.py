"""The verbs that run until they are stopped: `server`, `worker` and `up`."""

import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from covey.cli import flags
from covey.cli.reporting import interrupt_once, reported
from covey.core import places, units
from covey.core.errors import UsageError
from covey.core.terminal import say
from covey.protocol import tokens
from covey.protocol.states import ATTESTATION_SECONDS, CHECK_IN_RATE, DEFAULT_PORT, EngineName

Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="Where it keeps all that it must not lose.")]
Port = Annotated[
    int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes a free one; DIR/address says which.")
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
    max_upload_mb: Annotated[int | None, typer.Option(min=1, hidden=True)] = None,  # the older spelling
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
) -> None:
    """Run the coordinator. Its first start writes DIR/admin.token.

    Example: covey server --dir coordinator --host 0.0.0.0
    """
    with service():
        most = max_upload_mb << 20 if max_upload_mb else flags.read("--max-upload", units.size, max_upload)
        if most < 1 << 20:
            raise UsageError("--max-upload is at least 1M")
        gc.disable()  # the imports make no garbage, and `serve` enables it again
        from covey.coordinator.devices.attestation import DeviceRules
        from covey.coordinator.devices.tpm import TpmRules
        from covey.coordinator.server import Options, serve
        from covey.engines.settings import EngineSettings

        if (tpm_root or tpm_pcr) and require_attestation is not _Proof.tpm:
            raise UsageError("--tpm-root and --tpm-pcr go with --require-attestation tpm")
        tpm = TpmRules.read(tpm_root or (), tpm_pcr or ()) if require_attestation is _Proof.tpm else None
        if tpm and not tpm.allowed:
            say("no --tpm-pcr is given, so a device may have booted anything")
        if not 1 <= (lifetime := flags.read("--attestation-lifetime", units.seconds, attestation_lifetime)) <= 1e9:
            raise UsageError("--attestation-lifetime is from a second to 30 years")
        rules = DeviceRules(check_in_rate, lifetime, tpm)
        placing = EngineSettings(tuple(dict.fromkeys(engines or ())), advertise, kubernetes_image, kubernetes_namespace)
        serve(Options(folder, host, port, database, tls, certificate, key, most, rules, placing))


def worker(
    folder: Folder,
    task_socket: Annotated[Path | None, flags.option("PATH", "The same as the node's. Required.")] = None,
    older_spelling: Annotated[Path | None, typer.Option("--socket", hidden=True)] = None,
    containers: flags.Containers = None,
    mounts: flags.Mounts = None,
) -> None:
    """Run a node's tasks as another user or in a container. COVEY_TOKEN is the node's DIR/worker.token.

    Example: covey worker --dir work --task-socket /run/covey/tasks
    """
    with service():
        if not (socket := task_socket or older_spelling):
            raise UsageError("name the node's socket with --task-socket PATH")
        from covey.core import files
        from covey.node.host import Host
        from covey.protocol.link import Rejected
        from covey.runtimes.containers.engine import find

        engine, shown = find(containers) if containers else None, [path.absolute() for path in mounts or ()]
        try:
            with files.occupied(folder, "another worker or node"):
                host = Host(folder.absolute(), f"unix:{socket.absolute()}", tokens.given() or "none", engine, shown)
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
    with service():
        from covey.node.pilot import fly

        fly()


def up(
    folder: Folder,
    nodes: Annotated[int, typer.Option(min=0, max=256, metavar="N", help="How many nodes.")],
    port: Port = DEFAULT_PORT,
) -> None:
    """Run a coordinator and N nodes on this machine. They take every kind of job.

    Example: covey up --dir cluster --nodes 4
    """
    with service():
        from covey.cli.cluster import run_cluster

        run_cluster(places.expanded(folder).absolute(), nodes, port)


@contextmanager
def service() -> Iterator[None]:
    """Being told to stop is how a service ends well."""
    stops = (signal.SIGINT, signal.SIGTERM)
    for number in stops:
        signal.signal(number, interrupt_once(stops))
    with reported(timed=True), suppress(KeyboardInterrupt):
        yield
