"""`covey node`."""

from pathlib import Path
from typing import Annotated

import typer

import covey
from covey.cli import flags
from covey.cli.connection import Server
from covey.cli.services import Folder, service
from covey.core import places, units
from covey.core.errors import UsageError
from covey.core.pairs import guess, split_pairs
from covey.core.terminal import say
from covey.protocol import tokens
from covey.protocol.states import Kind, Requirement, Stage


def node(
    folder: Folder,
    name: Annotated[str | None, typer.Option(metavar="NAME", help="Fixed when it joins; HOST-DIR by default.")] = None,
    config: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For client.config. Repeatable.")
    ] = None,
    accept: Annotated[
        list[Kind] | None,
        typer.Option(case_sensitive=False, help="A kind of job to run besides federated. Repeatable."),
    ] = None,
    trust: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Run only bundles signed by these public keys. Repeatable."),
    ] = None,
    share_logs: Annotated[bool, typer.Option("--share-logs", help="Send tasks' output and error messages.")] = False,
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
        Stage | None, typer.Option(case_sensitive=False, help="Run jobs only in runtimes that have reached this stage.")
    ] = None,
    mounts: flags.Mounts = None,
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
    with service():
        from covey.core.examples import Collections
        from covey.node import capacity
        from covey.node.owner import Owner
        from covey.protocol.messages import Terms
        from covey.protocol.reading import explained
        from covey.protocol.replicas import Address
        from covey.protocol.signing import read_public_keys
        from covey.protocol.specs import Pool
        from covey.runtimes.containers.engine import find

        if device and accept and set(accept) != {Kind.FEDERATED}:
            raise UsageError("a device runs federated tasks alone; run a node beside it to --accept other jobs")
        if not device and (once or require or min_battery is not None or min_free_disk or hours):
            raise UsageError("--once, --require, --min-battery, --min-free-disk and --hours go with --device")
        keys = [key for path in trust or () for key in read_public_keys(path)]
        if len(keys) > 100:
            raise UsageError("a node trusts at most 100 keys")
        terms = Terms(accept=sorted({Kind.FEDERATED, *(accept or ())}), trust=keys, version=covey.__version__)
        terms.runtimes, engine = require_runtime, find(containers) if containers else None
        if task_socket and (containers or mounts):
            raise UsageError("with --task-socket, give --containers and --mount to `covey worker`")
        if terms.accept != [Kind.FEDERATED]:
            if task_socket:
                raise UsageError(
                    "--task-socket isolates federated tasks alone; run a second node to --accept other jobs"
                )
            with explained("--address"):
                Address(host=address or "unset", port=1)
            with explained():
                offer = Pool.model_validate({"cpu": 1 if cpu is None else cpu, "memory": memory})
            engine, only = engine or find(), None if gpus is None else gpus.replace(",", " ").split()
            terms.capacity = capacity.measure(cpu, offer.memory, engine, only)
        elif (cpu, memory, gpus, address) != (None,) * 4:
            raise UsageError("--cpu, --memory, --gpus and --address go with --accept custom or elastic")
        settings = {name: guess(text) for name, text in split_pairs(config or (), "--config").items()}
        sources = split_pairs(collection or (), "--collection")
        if blank := [name for name, source in sources.items() if not source.strip()]:
            raise UsageError(f"--collection {blank[0]}= names no folder, file or function")
        collections, shown = Collections(sources) if sources else None, [path.absolute() for path in mounts or ()]
        owner = Owner(terms, settings, share_logs, address, engine, collections=collections, mounts=shown)
        if device:
            from covey.node.device.conditions import Conditions, Hours
            from covey.node.device.device import Device

            folder, space = places.expanded(folder).absolute(), flags.read("--min-free-disk", units.size, min_free_disk)
            conditions = Conditions(
                folder, require or (), min_battery or 0, space or 0, [*map(Hours.read, hours or ())]
            )
            Device(folder, owner, conditions, once).run(server, tokens.given(), name, task_socket)
        else:
            from covey.core.supervisor import outlive_user_signals
            from covey.node.agent import Agent

            outlive_user_signals()
            for problem in owner.collections.problems() if owner.collections else ():
                say(problem)
            Agent(folder, owner).run(server, tokens.given(), name, task_socket)
