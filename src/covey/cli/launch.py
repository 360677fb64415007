"""`covey launch`: its flags, and the choice between this machine and a coordinator."""

import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli import flags
from covey.cli.flags import option
from covey.cli.output import Server
from covey.core.console.reporting import reported
from covey.core.errors import UsageError
from covey.core.text import units
from covey.core.text.pairs import split_pairs
from covey.local import in_runtime

if TYPE_CHECKING:
    from covey.elastic.launcher.rendezvous.settings import RendezvousSettings
    from covey.protocol.training import LaunchOptions

_GRACE = "30s"  # as under torchrun
_NEED_A_COORDINATOR = (
    *("source", "requirements", "cpu", "memory", "gpus", "accelerator", "max_wait_duration", "start_time"),
    *("priority", "strategy", "group", "cancel_in_progress", "detach", "sign", "partition", "account", "include"),
)
# Flags of torchrun that are accepted and ignored.
_UNUSED = ("monitor-interval", "start-method", "event-log-handler", "signals-to-handle")


def _spellings(*names: str) -> list[str]:
    """Each flag with dashes and with underscores, as torchrun takes both."""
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
    run_path: Annotated[bool, typer.Option(*_spellings("run-path"), hidden=True)] = False,  # as any script is run
    master_port: Annotated[
        int, option("PORT", "Where the nodes meet; on one node, the store's.", *_spellings("master-port"))
    ] = 0,
    role: Annotated[str, option("NAME", "For ROLE_NAME.")] = "default",
    rdzv_id: Annotated[
        str | None, option("ID", "The job's name, the same on all nodes.", *_spellings("rdzv-id"))
    ] = None,
    node_rank: Annotated[int, option("N", "This node's, with a command on each.", *_spellings("node-rank"))] = 0,
    master_addr: Annotated[str | None, option("HOST", "Node 0's address.", *_spellings("master-addr"))] = None,
    rdzv_endpoint: Annotated[
        str | None, option("HOST:PORT", "The node at which the others meet.", *_spellings("rdzv-endpoint"))
    ] = None,
    rdzv_backend: Annotated[str | None, option("NAME", "c10d or static.", *_spellings("rdzv-backend"))] = None,
    rdzv_conf: Annotated[
        str | None, option("LIST", "Such as join_timeout=600,last_call_timeout=30.", *_spellings("rdzv-conf"))
    ] = None,
    local_addr: Annotated[
        str | None, option("HOST", "Where others reach this node.", *_spellings("local-addr"))
    ] = None,
    log_dir: Annotated[
        str | None, option("DIR", "For the files of --redirects and --tee.", *_spellings("log-dir"))
    ] = None,
    redirects: Annotated[
        str, option("N", "To a file: 1 stdout, 2 stderr, 3 both. Or by rank: 0:1,1:3.", "--redirects", "-r")
    ] = "0",
    tee: Annotated[str, option("N", "As --redirects, and to the console too.", "--tee", "-t")] = "0",
    local_ranks_filter: Annotated[
        str | None, option("RANKS", "Show only these ranks' output: 0,1.", *_spellings("local-ranks-filter"))
    ] = None,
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
    tensorboard: flags.TensorBoard = None,
    mlflow: flags.MLflow = None,
    name: flags.Name = None,
    env: flags.Env = None,
    secrets: flags.Secrets = None,
    inputs: flags.Inputs = None,
    source: flags.Source = None,
    include: flags.Include = None,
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
    grace: Annotated[
        str | None,
        option("TIME", f"From SIGTERM to SIGKILL; {_GRACE} by default.", *_spellings("grace", "shutdown-timeout")),
    ] = None,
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

    Here; with one command on each node; or on a coordinator's nodes if one is named.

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
        is_under_srun = os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1"  # so each node would submit a job
        if not is_here and (node_rank or (is_under_srun and (rdzv_endpoint or master_addr))):
            raise UsageError(
                "run this command once, not on each node: the coordinator starts the job on its nodes. "
                "For a command on each node, leave out --server and --engine, and unset COVEY_SERVER"
            )
        if options.run_as == "script" and not Path(entry).is_file():
            raise UsageError(
                f"{entry} is a folder; name the script in it" if Path(entry).is_dir() else f"there is no script {entry}"
            )
        if not is_here:
            if detach and not resume and out is not None and "://" not in out:
                raise UsageError("--detach writes nothing; when the job is done, use `covey pull ID --out DIR`")
            from covey.jobs.kinds.elastic import launch_on_nodes

            paths = {key: Path(given[key]) for key in ("source", "sign") if key in given}
            job = launch_on_nodes(entry, options, nodes, given | paths)
            if detach:
                print(job.id)
            return
        rendezvous = None if standalone else _rendezvous(context, given, nodes)
        if nodes[0] > 1 and not rendezvous:
            how = "a --rdzv-endpoint, or --node-rank and --master-addr, in a command on each node"
            raise UsageError(f"--nnodes {nnodes} needs a coordinator, or {how}" + ", and no --standalone" * standalone)
        odd = [name for name in _NEED_A_COORDINATOR if name in given]
        if odd:
            how = "leave out --standalone" if server else "name one with COVEY_SERVER or --server"
            raise UsageError(f"--{odd[0].replace('_', '-')} needs a coordinator; {how}")
        grace_seconds = flags.read("--grace", units.seconds, grace)
        if runtime and rendezvous and given.keys() & {"tensorboard", "mlflow"}:
            raise UsageError("with a command on each node, --tensorboard and --mlflow do not go with --runtime")
        if runtime and not in_runtime.current_runtime():
            writable = [Path(out)] if out and "://" not in out else []
            writable += [Path(log_dir)] if log_dir and log_dir != os.devnull else []
            readable = [Path(entry).parent, *map(Path, given["inputs"].values())]
            passed = [*(secrets or ()), *(_key_variable() if rendezvous else ())]
            from covey.local.launch import tracked_from_outside

            with tracked_from_outside(entry, options, given):
                in_runtime.start_again(runtime, server, (), readable, writable, passed, grace_seconds)
        if no_python and not shutil.which(entry):
            raise UsageError(f"there is no program {entry}")
        from covey.local.launch import launch_here

        seconds = flags.read("--timeout", units.seconds, given.get("timeout", 0))
        launch_here(entry, options, given, grace_seconds, seconds, rendezvous)


def _rendezvous(context: typer.Context, given: dict[str, Any], nodes: tuple[int, int]) -> "RendezvousSettings | None":
    from covey.elastic.launcher.rendezvous.settings import read_rendezvous

    sources = {name: context.get_parameter_source(name) for name in given}
    named = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
    return read_rendezvous({name: given[name] for name in named if given[name] != ""}, nodes)


def _key_variable() -> list[str]:
    """Put the nodes' key, if any, in its variable, and return its name. An image has no home folder of ours."""
    from covey.elastic.launcher.rendezvous.keys import KEY_VARIABLE, take_key

    key = take_key()
    if key:
        os.environ[KEY_VARIABLE] = key
    return [KEY_VARIABLE] if key else []


def _options(given: dict[str, Any]) -> "LaunchOptions":
    from covey.protocol.training import LaunchOptions

    count = given["nproc_per_node"].strip().lower()
    if not re.fullmatch(r"\d{1,9}|auto|cpu|gpu", count):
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
