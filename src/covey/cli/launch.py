"""`covey launch`: its flags, and the choice between this machine and a coordinator."""

import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli import flags, inside
from covey.cli.connection import Server
from covey.cli.flags import option
from covey.cli.reporting import interrupt_on_signals, reported
from covey.core import places, units
from covey.core.errors import UsageError
from covey.core.pairs import split_pairs
from covey.core.terminal import say

if TYPE_CHECKING:
    from covey.protocol.training import LaunchOptions

_GRACE = "30s"  # as under torchrun
_NEED_A_COORDINATOR = (
    *("source", "requirements", "cpu", "memory", "gpus", "accelerator", "max_wait_duration", "start_time"),
    *("priority", "strategy", "group", "cancel_in_progress", "detach", "sign", "partition", "account"),
)
_UNUSED = (
    "rdzv-backend",
    "rdzv-endpoint",
    "rdzv-conf",
    "master-addr",
    "local-addr",
    "monitor-interval",
    "start-method",
)


def _spellings(*names: str) -> list[str]:
    return list(dict.fromkeys(f"--{spelt}" for name in names for spelt in (name, name.replace("-", "_"))))


def launch(
    context: typer.Context,
    words: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]", show_default=False, help="What follows the script is its own."),
    ],
    nproc_per_node: Annotated[
        str, option("N", "Workers on each node; or gpu, cpu or auto.", *_spellings("nproc-per-node"))
    ] = "1",
    nnodes: Annotated[str, option("MIN:MAX", "How many nodes, or a range.")] = "1",
    max_restarts: Annotated[int, option("N", "After a worker's failure.", *_spellings("max-restarts"))] = 0,
    standalone: Annotated[bool, typer.Option("--standalone", help="Run here, even if a coordinator is named.")] = False,
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT is a module, as for `python -m`.")] = False,
    no_python: Annotated[bool, typer.Option(*_spellings("no-python"), help="SCRIPT is any program.")] = False,
    master_port: Annotated[int, option("PORT", "The store's; 0 takes a free one.", *_spellings("master-port"))] = 0,
    role: Annotated[str, option("NAME", "For ROLE_NAME.")] = "default",
    rdzv_id: Annotated[str | None, option("ID", "For TORCHELASTIC_RUN_ID.", *_spellings("rdzv-id"))] = None,
    node_rank: Annotated[int, typer.Option(*_spellings("node-rank"), hidden=True)] = 0,
    unused: Annotated[list[str] | None, typer.Option(*_spellings(*_UNUSED), hidden=True)] = None,
    out: flags.OutOrUrl = None,
    resume: flags.Resume = None,
    force: flags.Force = None,
    keep_checkpoints: Annotated[int, option("N", "How many stay on disk.")] = 2,
    shared_memory: Annotated[str | None, option("SIZE", "The most that snapshots may take on a node.")] = None,
    hang_timeout: Annotated[
        str | None, option("TIME", "The longest wait for a step; learned by default, 0 for none.")
    ] = None,
    node_check: Annotated[
        bool, typer.Option("--node-check", help="Test each node first, and leave bad ones out.")
    ] = False,
    cold_start: Annotated[bool, typer.Option("--cold-start", help="Let each worker do its own imports.")] = False,
    name: flags.Name = None,
    env: flags.Env = None,
    secrets: flags.Secrets = None,
    inputs: flags.Inputs = None,
    source: flags.Source = None,
    requirements: flags.Requirements = None,
    runtime: flags.Runtime = None,
    cpu: Annotated[float | None, option("N", "On each node; 1 by default.")] = None,
    memory: Annotated[
        str | None, option("SIZE", "On each node. It is also the limit, and is raised if need be.")
    ] = None,
    gpus: Annotated[int | None, option("N", "On each node.")] = None,
    accelerator: flags.Accelerator = None,
    timeout: flags.Timeout = None,
    max_wait_duration: flags.MaxWaitDuration = None,
    start_time: flags.StartTime = None,
    priority: flags.Priority = None,
    strategy: flags.Strategy = None,
    grace: Annotated[str | None, option("TIME", f"From SIGTERM to SIGKILL; {_GRACE} by default.")] = None,
    group: flags.Group = None,
    cancel_in_progress: flags.CancelInProgress = None,
    engine: flags.Engine = None,
    partition: flags.Partition = None,
    account: flags.Account = None,
    server: Server = None,
    detach: flags.Detach = False,
    sign: flags.Sign = None,
) -> None:
    """Run a PyTorch script as torchrun would, and keep it running.

    Here, or on a coordinator's nodes if one is named.

    Example: covey launch --nproc-per-node 2 --max-restarts 9 train.py --lr 1
    """
    with reported():
        given = {
            name: value for name, value in context.params.items() if value not in (None, (), []) and value is not False
        }
        entry, *given["args"] = words
        grace = given.setdefault("grace", _GRACE)
        for key, flag in (("env", "--env"), ("inputs", "--input")):
            given[key] = split_pairs(given.get(key, ()), flag)
        placed = (engine or "nodes").strip().lower() != "nodes"
        options, nodes, is_here = _options(given), _nodes(nnodes), standalone or not (server or placed)
        if placed and standalone:
            raise UsageError("--standalone does not go with --engine")
        if placed and not server and (detach or sign):
            raise UsageError("--detach and --sign need a coordinator; name one with COVEY_SERVER or --server")
        if force and not resume:
            raise UsageError("--force goes with --resume; a run is never overwritten")
        if node_rank:
            raise UsageError("run this command once, not on each node: the coordinator starts the job on its nodes")
        if options.run_as == "script" and not Path(entry).is_file():
            raise UsageError(
                f"{entry} is a folder; name the script in it" if Path(entry).is_dir() else f"there is no script {entry}"
            )
        if not is_here:
            return _submit(
                entry, options, nodes, given | {key: Path(given[key]) for key in ("source", "sign") if key in given}
            )
        if odd := [name for name in _NEED_A_COORDINATOR if name in given] + [f"nnodes {nnodes}"] * (nodes[0] > 1):
            how = "leave out --standalone" if server else "name one with COVEY_SERVER or --server"
            raise UsageError(f"--{odd[0].replace('_', '-')} needs a coordinator; {how}")
        if runtime and not inside.runtime():
            writable = [Path(out)] if out and "://" not in out else []
            readable = [Path(entry).parent, *map(Path, given["inputs"].values())]
            inside.start_again(runtime, server, (), readable, writable, secrets or (), grace)
        if no_python and not shutil.which(entry):
            raise UsageError(f"there is no program {entry}")
        from covey.cli.launch_here import launch_here

        return launch_here(entry, options, given)


def _options(given: dict[str, Any]) -> "LaunchOptions":
    from covey.protocol.training import LaunchOptions

    if not re.fullmatch(r"\d{1,9}|auto|cpu|gpu", count := given["nproc_per_node"].strip().lower()):
        raise UsageError(f"--nproc-per-node takes a number, gpu, cpu or auto, not {count[:40]!r}")
    if "module" in given and "no_python" in given:
        raise UsageError("-m does not go with --no-python")
    fields = {name: given[name] for name in LaunchOptions.__dataclass_fields__ if name in given}
    for name, reader in (("hang_timeout", units.seconds), ("shared_memory", units.size)):
        fields[name] = flags.read(f"--{name.replace('_', '-')}", reader, given.get(name))
    fields |= {"nproc_per_node": int(count) if count.isdecimal() else count, "run_id": given.get("rdzv_id")}
    return LaunchOptions(
        **fields, run_as="module" if "module" in given else "program" if "no_python" in given else "script"
    )


def _nodes(text: str) -> tuple[int, int]:
    match = re.fullmatch(r" *(\d{1,9}) *(?:: *(\d{1,9}) *)?", text)
    if not (match and 1 <= int(match[1]) <= int(match[2] or match[1])):
        raise UsageError(f"--nnodes takes a number from 1 up, or a range such as 2:4, not {text[:40]!r}")
    return int(match[1]), int(match[2] or match[1])


def _submit(entry: str, options: "LaunchOptions", nodes: tuple[int, int], given: dict[str, Any]) -> None:
    from covey.cli.submit import attend, follow
    from covey.core import runs
    from covey.core.supervisor import outlive_user_signals
    from covey.elastic.launching.checkpoints import latest_files
    from covey.jobs import venue
    from covey.jobs.elastic import submit_elastic
    from covey.jobs.resuming import fetch_awaited
    from covey.protocol.following import advice, current
    from covey.protocol.states import CHECKPOINTS
    from covey.protocol.training import Record

    name, earlier = given.setdefault("name", options.name_of(entry)), []
    is_folder = "://" not in given.get("out", "")
    if "resume" in given and is_folder:
        out = places.expanded(given.setdefault("out", str(runs.default_out(name, resume=True))))
        fetch_awaited(out, venue.named(given.get("server")), is_forced=options.force)
        earlier = latest_files(out / CHECKPOINTS, None if options.force else given["args"])
    elif "detach" in given and is_folder and "out" in given:
        raise UsageError("--detach writes nothing; when the job is done, use `covey pull ID --out DIR`")
    if not (server := given.setdefault("server", None)):
        interrupt_on_signals(once=False)
    outlive_user_signals()  # until there is a job to pass them on to
    job = submit_elastic(entry, options, nodes, earlier, given)
    with job._connected() as link:
        for line in advice(link, job.id):
            say(f"advice from earlier runs: {line}")
        if "detach" in given:
            return print(job.id)
        follow(job, name) if server else attend(job)
        say(f"job {job.id} succeeded: {Record.read(current(link, job.id)['training']).summary()}")
    return None
