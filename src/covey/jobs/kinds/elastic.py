"""Elastic jobs: `covey launch` on a coordinator, or on an engine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.core.console.terminal import name_from, say
from covey.core.errors import UsageError
from covey.core.secrets.redaction import is_secret
from covey.core.sources import files_of, local_sources
from covey.core.storage import places, runs
from covey.elastic.launcher.storage.checkpoints import latest_files
from covey.jobs import connection, foreground, resuming, same_job
from covey.jobs import options as read
from covey.jobs.bundles import JobBundles, temporary_bundles
from covey.jobs.handle import Job
from covey.jobs.kinds.dependencies import implied_requirements, project_with_credential, requirements_of
from covey.jobs.kinds.replicated import ReplicatedSubmission, choose_out, out_fields
from covey.jobs.tracking.trackers import NOT_FROM_A_URL, Trackers, script_params
from covey.protocol.bundles.selection import ProgramFiles, select
from covey.protocol.client import following, pulling
from covey.protocol.reading import explained
from covey.protocol.specs import ElasticSpec, ReplicaPool
from covey.protocol.states import CHECKPOINTS
from covey.protocol.training import LaunchOptions, TrainingRecord
from covey.runtimes.choice import check_holds, choose
from covey.runtimes.execution import requirements


def launch_on_nodes(entry: str, options: LaunchOptions, nodes: tuple[int, int], given: dict[str, Any]) -> Job:
    """Submit an elastic job, and unless `given` says to detach, wait for it.

    `nodes` are the fewest and the most to run on. `given` has the flags of `covey launch`, by their parameters' names.
    """
    name, server = given.setdefault("name", options.name_of(entry)), given.setdefault("server", None)
    trackers = Trackers.among(given)
    if trackers and "detach" in given:
        raise UsageError("--detach sends no metrics; later, give --tensorboard or --mlflow to `covey pull ID`")
    if trackers and "://" in given.get("out", ""):
        raise UsageError(NOT_FROM_A_URL)
    earlier, url, has_out = [], connection.named(server), "out" in given
    same = same_job.find(url, name, given.get("out")) if url and "resume" in given else None
    if same and same.out:
        given["out"] = same.out
    if "resume" in given and not same and "://" not in given.get("out", ""):
        out = places.expanded(given.setdefault("out", str(runs.default_out(name, resume=True))))
        resuming.fetch_awaited(out, url, is_forced=options.force)
        secret_variables = [value for variable, value in given["env"].items() if is_secret(variable, value)]
        secrets = [*read.secrets_of(given).values(), *secret_variables]
        earlier = latest_files(out / CHECKPOINTS, None if options.force else given["args"], secrets)
    foreground.prepare_signals(server)
    job = _submit(entry, options, nodes, earlier, same, given)
    if url and not has_out:
        same_job.remember(name, job.id)
    with job._connected() as link:
        for line in following.advice(link, job.id):
            say(f"advice from earlier runs: {line}")
        if "detach" in given:
            return job
        if isinstance(job.out, Path) and connection.shares_files(job._server, job._engine):
            tracking = trackers.following_folder(
                job.out, name, script_params(given["args"], read.secrets_of(given).values())
            )
        else:
            tracking = trackers.following_job(link.url, following.current(link, job.id))
        with tracking:
            if server:
                foreground.wait_on_coordinator(job, name)
            else:
                foreground.wait_here(job, sends_checkpoints=True)
        record = TrainingRecord.read(following.current(link, job.id)["training"])
        say(f"job {job.id} succeeded: {record.summary()}")
    return job


def _submit(
    entry: str,
    options: LaunchOptions,
    nodes: tuple[int, int],
    earlier: list[Path],
    same: same_job.ResumableJob | None,
    given: Mapping[str, Any],
) -> Job:
    """Build the spec, and queue it. `earlier` are the files of a checkpoint to go on from, or `same` the job."""
    server, out = connection.named(given["server"]), given.get("out")
    scheduling = read.scheduling_of(given)
    in_place = connection.shares_files(server, scheduling.engine)
    if server and out and "://" not in out:
        out = places.expanded(out)
        if not given.get("resume"):
            pulling.check_out(out, None)
    with temporary_bundles(stays_here=in_place) as bundles, explained():
        secrets = read.secrets_of(given)
        fields = _program(entry, options, given, bundles)
        runtime = choose(given["runtime"], server) if "runtime" in given else None
        if runtime:
            check_holds(runtime, fields["requirements"])
        earlier_files = None
        if server and given.get("resume") and isinstance(out, Path) and not same:
            earlier_files = resuming.pack_earlier(out, bundles, fields.get("code"), earlier)
        spec = ElasticSpec(
            **fields,
            runtime=runtime,
            options=options,
            min_nodes=nodes[0],
            max_nodes=nodes[1],
            node=ReplicaPool(**{name: given[name] for name in ReplicaPool.model_fields if name in given}),
            args=given["args"],
            env=given.get("env", {}),
            secrets=list(secrets),
            inputs={name: bundles.input(name, place) for name, place in given.get("inputs", {}).items()},
            checkpoints=bundles.pack(earlier[0].parent, earlier, earlier[0]) if earlier and not in_place else None,
            earlier_files=earlier_files,
            **out_fields(out if "://" in str(out) else None, given, in_place=False),
        )
        submission = ReplicatedSubmission(name_from(given["name"]), scheduling, secrets, bundles)
        submission.check(spec)
        if server and same:
            return submission.resume(same, spec, given, server, out)
        if not server:
            is_unsent = given.get("resume") and not (in_place or earlier or spec.out)
            if is_unsent and pulling.holds_a_run(places.expanded(str(out))):
                say(f"{out} has no checkpoint of elastic.State, the only kind that is sent, so the job starts afresh")
            connection.start(scheduling.engine)
            out = choose_out(dict(given), given["name"], is_here=True)
            spec = spec.model_copy(update=out_fields(out, given, in_place=in_place))
        return submission.submit(spec, given, server, out, spec.code)[0]


def _program(entry: str, options: LaunchOptions, given: Mapping[str, Any], bundles: JobBundles) -> dict[str, Any]:
    """Pack the code, and return the spec's fields that say what to run.

    A module or a program that is not among the user's files is one that the nodes have.
    """
    source = given["source"].resolve() if "source" in given else None
    if source and not source.is_dir():
        raise UsageError(f"--source: there is no folder {given['source']}")
    if options.run_as == "module":
        root = source or Path.cwd()
        own = files_of(f"{entry}.__main__", root)
    else:
        own = [Path(entry).resolve()] if Path(entry).is_file() else []
        root = source or (own[0].parent if own else Path.cwd())
        if own and not own[0].is_relative_to(root):
            raise UsageError(f"{entry} is outside its source folder, {source}")
        entry = f"./{own[0].relative_to(root)}" if own else entry
    needs = requirements_of(given.get("requirements", ()), source)
    if not (own or source or "include" in given):
        return {"entry": entry, "requirements": needs}
    project = project_with_credential(own[-1]) if own else []
    tops = [root] if options.run_as == "module" else [root, *(path.parent for path in own)]
    program = ProgramFiles(
        root,
        sources={path for one in own for top in tops for path in local_sources(one, top)},
        is_whole_folder=bool(source),
        words=[*given["args"], *given.get("env", {}).values()],
        include=given.get("include", ()),
        needs=[*implied_requirements(given.get("requirements"), source), *project],
        script=own[-1] if own else None,
        directory=root,
        stays_here=bundles.stays_here,
    )
    paths = select(program).paths()
    if not paths:
        raise UsageError(f"{root} has no code to send; name other files with --include")
    declared = requirements.declared(own[-1], may_be_dynamic=bool(needs)) if own else []
    return {"entry": entry, "code": bundles.pack(root, paths, (own or paths)[-1]), "requirements": [*declared, *needs]}
