"""`covey run`: its flags, and the choice between a simulation and a coordinator."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli import flags
from covey.cli.output import Server
from covey.core.console.reporting import reported, stop_after, stop_on_signals
from covey.core.console.terminal import name_from
from covey.core.errors import UsageError
from covey.core.process.hardware import BRIEF_BLAS_SPIN
from covey.core.storage import places, runs
from covey.core.text import units
from covey.core.text.pairs import guess, split_pairs
from covey.jobs.tracking.trackers import Trackers
from covey.local import in_runtime
from covey.local.run_watch import RunWatch
from covey.protocol.states import JOURNAL

if TYPE_CHECKING:
    from covey.federated.lifecycle.source import AppFile
    from covey.flower.project import FlowerProject
    from covey.jobs.app_files import AppFiles


class _ClientKind(StrEnum):
    nodes = "nodes"
    devices = "devices"


def run(
    app: Annotated[
        Path, typer.Argument(metavar="APP", help="A .py file, a folder with an app.py, or a Flower app's folder.")
    ],
    clients: Annotated[
        int | None, typer.Option(metavar="N", help="How many clients to simulate, or nodes or devices to wait for.")
    ] = None,
    sites: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of --clients: a TOML table for each site.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Processes for tasks; one a core by default, 0 to debug.")
    ] = None,
    threads: Annotated[int, typer.Option(metavar="N", help="Threads for each task.")] = 1,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides cohorts and generators.")] = 0,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A setting of the app. Repeatable."),
    ] = None,
    run_config: Annotated[
        list[str] | None,
        typer.Option(metavar="PAIRS", help="For a Flower app: settings as `flwr run` takes them. Repeatable."),
    ] = None,
    include: flags.Include = None,
    server_file: Annotated[
        list[str] | None,
        flags.option("NAME=PATH", "As --set, and sends the file to the server function alone. Repeatable."),
    ] = None,
    name: flags.Name = None,
    out: flags.Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last committed round.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Resume although code or settings changed.")] = False,
    clock: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Simulate in virtual time: seconds, spread, dropout. Repeatable."),
    ] = None,
    runtime: flags.Runtime = None,
    engine: Annotated[
        str | None, flags.option("NAME", "ray: simulate on the cluster in RAY_ADDRESS, or on a new one.")
    ] = None,
    gpus: Annotated[
        float | None, typer.Option(min=0, metavar="SHARE", help="On Ray, for each worker, as 0.25.")
    ] = None,
    server: Server = None,
    on: Annotated[
        _ClientKind | None,
        typer.Option(case_sensitive=False, help="With a coordinator; by default, those that are enough."),
    ] = None,
    detach: flags.Detach = False,
    sign: flags.Sign = None,
    timeout: flags.Timeout = None,
    max_wait_duration: flags.MaxWaitDuration = None,
    start_time: flags.StartTime = None,
    priority: flags.Priority = None,
    group: flags.Group = None,
    cancel_in_progress: flags.CancelInProgress = None,
    tensorboard: flags.TensorBoard = None,
    mlflow: flags.MLflow = None,
) -> None:
    """Run a federated app.

    Simulated here, or on a coordinator's nodes if one is named.

    Example: covey run my-app --clients 10 --set rounds=30
    """
    with reported():
        flower = _flower_project(app)
        _check_engine(engine, gpus, workers, runtime)
        server = None if engine and server == os.environ.get("COVEY_SERVER") else server
        if engine and server:
            raise UsageError("--engine ray is a simulation, and does not go with --server")
        # Inside a runtime, the command's first start feeds the trackers.
        trackers = Trackers({}) if in_runtime.current_runtime() else Trackers.of(tensorboard, mlflow)
        given = split_pairs(settings or (), "--set")
        for_server = _server_files(server_file or (), given, is_flower=bool(flower))
        given |= _settings_for(for_server, is_deployed=bool(server))
        if runtime and not (server or in_runtime.current_runtime()):
            from covey.federated.lifecycle.source import AppFile

            file = flower.entry() if flower else AppFile.find(app)
            params = {"clients": clients, "seed": seed} | {key: guess(text) for key, text in given.items()}
            name = _name_of(file, name)
            with trackers.following_folder(out or runs.default_out(name, resume), name, params):
                _start_inside(runtime, app, file, [*filter(None, [sites]), *for_server.values()], out)
    watch = RunWatch()

    def farewell(state: str = "interrupted") -> str:
        return state if flower else watch.farewell(state)

    if not server:
        watch.confine()
        stop_on_signals(farewell, watch.leave)
    with reported(farewell):
        for variable, value in BRIEF_BLAS_SPIN.items():  # before NumPy is imported
            os.environ.setdefault(variable, value)
        from covey.federated.fleets.local.simulate import Simulation
        from covey.federated.lifecycle.source import AppFile
        from covey.federated.sites import read_sites, roster_of

        if flower:
            if not server:
                from covey.flower.project import check_installed

                check_installed()  # here, or the error would point into the made-up entry file
            if resume:
                raise UsageError("a Flower app cannot resume, as it keeps its progress to itself; run it anew")
            if out and (out / JOURNAL).exists():
                raise UsageError(f"{out} holds a run, and a Flower app cannot resume; choose another --out")
            overrides = flower.overrides(run_config or (), given)
            file, given = flower.entry(), {"overrides": json.dumps(overrides)}
            clients = flower.supernodes if clients is None and sites is None else clients
        elif run_config:
            raise UsageError("--run-config is for Flower apps; give this app's settings with --set NAME=VALUE")
        else:
            file, overrides = AppFile.find(app), given
        name = _name_of(file, name)

        def files_to_send() -> "AppFiles":
            from covey.jobs.app_files import AppFiles

            return AppFiles(file, app.is_dir(), flower, include or (), sites, overrides, for_server)

        if clients is not None and sites is None:
            roster = roster_of(clients)
        elif sites is not None and clients is None:
            roster = read_sites(sites)
        else:
            raise UsageError("give either --clients N or --sites FILE")
        queueing = {
            "max_wait_duration": max_wait_duration,
            "start_time": start_time,
            "priority": priority,
            "group": group,
            "cancel_in_progress": cancel_in_progress,
        }
        if not server:
            flag = next((key for key, value in queueing.items() if value is not None), "")
            if flag:
                raise UsageError(f"--{flag.replace('_', '-')} needs a coordinator's queue; name one with COVEY_SERVER")
            from covey.local.simulation import on_ray, simulate

            seconds = flags.read("--timeout", units.seconds, timeout)
            timer = stop_after(seconds, farewell, watch.leave) if seconds else None
            if detach or sign or on:
                raise UsageError("--detach, --sign and --on need a coordinator; name one with COVEY_SERVER or --server")
            folder = out or runs.default_out(name, resume)
            pace = {key: guess(text) for key, text in split_pairs(clock, "--clock").items()} if clock else None
            simulation = Simulation(
                roster,
                workers,
                threads,
                seed,
                folder.absolute(),
                resume,
                force,
                given,
                pace,
                in_runtime.current_runtime(),
            )
            simulation = on_ray(simulation, files_to_send(), gpus or 0) if engine else simulation
            simulate(simulation, file, folder, name, trackers, timer, watch)
            return
        if clock:
            raise UsageError("--clock is for simulations; nodes run in real time")
        if force and not resume:
            raise UsageError("--force goes with --resume; a run is never overwritten")
        if detach and (out or trackers):
            wanted = "--out DIR" if out else f"--{next(iter(trackers.places))} ..."
            raise UsageError(f"--detach writes nothing; when the job is done, use `covey pull ID {wanted}`")
        from covey.jobs.kinds.federated import FederatedSubmission, run_on_coordinator
        from covey.jobs.options import scheduling_of
        from covey.protocol.submission import Resume

        fields: dict[str, Any] = {
            "clients": clients or list(roster),
            "seed": seed,
            "threads": threads,
            "settings": given,
        }
        fields |= {"on": on.value} if on else {}
        scheduling = scheduling_of({**queueing, "timeout": timeout})
        resumption = Resume(force=force) if resume else None
        submission = FederatedSubmission(name, files_to_send(), fields, scheduling, resumption, runtime, sign)
        run_on_coordinator(server, submission, out, trackers, detach=detach)


def _check_engine(engine: str | None, gpus: float | None, workers: int | None, runtime: str | None) -> None:
    if not engine:
        if gpus is not None:
            raise UsageError("--gpus goes with --engine ray; here the workers share this machine's GPUs as it is")
    elif engine.strip().lower() != "ray":
        raise UsageError(f"`covey run` has the engine ray, not {engine[:40]!r}; the others go with submit and launch")
    elif runtime or workers == 0:
        raise UsageError(f"the engine ray cannot honour {'--runtime' if runtime else '--workers 0'}")
    elif gpus and not (0.0001 <= gpus <= 1 or gpus.is_integer()):
        raise UsageError("--gpus takes a share of one GPU, or a whole number of them")


def _server_files(pairs: Sequence[str], settings: Mapping[str, str], *, is_flower: bool) -> dict[str, Path]:
    """The values of --server-file: for each setting, a file or a folder that exists."""
    found = {}
    for setting, text in split_pairs(pairs, "--server-file").items():
        path = Path(os.path.abspath(places.expanded(text)))  # noqa: PTH100
        if not re.fullmatch(r"(?a)\w[\w.-]{0,79}", setting):
            raise UsageError(f"--server-file: {setting[:80]!r} is not a setting's name; write SETTING=FILE")
        if not (text and os.path.exists(path)):  # noqa: PTH110
            raise UsageError(f"--server-file {setting}: there is no file {text!r}")
        if setting.replace("-", "_") in (name.replace("-", "_") for name in settings):
            raise UsageError(f"--server-file sets {setting} itself; leave out --set {setting}")
        found[setting if is_flower else setting.replace("-", "_")] = path.resolve() if path.is_dir() else path
    return found


def _settings_for(for_server: Mapping[str, Path], *, is_deployed: bool) -> dict[str, str]:
    """Where the server function finds each of those files."""
    if not (for_server and is_deployed):
        return {setting: str(path) for setting, path in for_server.items()}
    from covey.protocol.bundles.server_files import setting_value

    return {setting: setting_value(setting, path) for setting, path in for_server.items()}


def _name_of(file: "AppFile", given: str | None) -> str:
    return given or name_from(file.name)


def _start_inside(runtime: str, app: Path, file: "AppFile", named: list[Path], out: Path | None) -> None:
    """Start again in the runtime, with the folders of the app and of the `named` files."""
    from covey.runtimes.execution.requirements import declared_in

    readable = [file.path.parent, app if app.is_dir() else app.parent, *(path.parent for path in named)]
    in_runtime.start_again(runtime, None, declared_in(file.path, file.source), readable, [out] if out else [])


def _flower_project(app: Path) -> "FlowerProject | None":
    if not (app / "pyproject.toml").is_file():  # which spares other apps the import
        return None
    from covey.flower.project import FlowerProject

    return FlowerProject.find(app)
