"""Submitting an elastic job to a coordinator, or to an engine."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.core import places
from covey.core.errors import UsageError
from covey.core.sources import files_of, local_sources
from covey.core.terminal import name_from, say
from covey.jobs import options as read
from covey.jobs import resuming, venue
from covey.jobs.handle import Job
from covey.jobs.kinds import choose_out, out_fields, requirements_of
from covey.jobs.parcels import Parcels
from covey.jobs.sending import Envelope
from covey.protocol import packing, pulling
from covey.protocol.configs import config_files
from covey.protocol.reading import explained
from covey.protocol.specs import ElasticSpec, Pool
from covey.protocol.training import LaunchOptions
from covey.runtimes import requirements
from covey.runtimes.choice import check_holds, choose


def submit_elastic(
    entry: str, options: LaunchOptions, nodes: tuple[int, int], earlier: list[Path], given: Mapping[str, Any]
) -> Job:
    """`given` has those options of a custom job that apply. `earlier` are the files of a run to go on from."""
    server, out = venue.named(given["server"]), given.get("out")
    scheduling = read.scheduling_of(given)
    in_place = venue.shares_files(server, engine := scheduling.engine)
    if server and out and "://" not in out:
        out = places.expanded(out)
        if not given.get("resume"):
            pulling.check_out(out, None)
    with tempfile.TemporaryDirectory(prefix="covey-") as scratch, explained():
        parcels, values = Parcels(Path(scratch), stays_here=False), read.secrets_of(given)
        fields = _program(entry, options, given, parcels)
        parcels.stays_here = in_place  # its inputs can stay where they are
        if runtime := choose(given["runtime"], server) if "runtime" in given else None:
            check_holds(runtime, fields["requirements"])
        earlier_files = None
        if server and given.get("resume") and isinstance(out, Path):
            earlier_files = resuming.pack_earlier(out, parcels, fields.get("code"), earlier)
        spec = ElasticSpec(
            **fields,
            runtime=runtime,
            options=options,
            min_nodes=nodes[0],
            max_nodes=nodes[1],
            node=Pool(**{name: given[name] for name in Pool.model_fields if name in given}),
            args=given["args"],
            env=given.get("env", {}),
            secrets=list(values),
            inputs={name: parcels.input(name, place) for name, place in given.get("inputs", {}).items()},
            checkpoints=parcels.pack(earlier[0].parent, earlier, earlier[0]) if earlier and not in_place else None,
            earlier_files=earlier_files,
            **out_fields(out if "://" in str(out) else None, given, in_place=False),
        )
        (envelope := Envelope(name_from(given["name"]), scheduling, values, parcels)).check(spec)
        if not server:
            is_unsent = given.get("resume") and not (in_place or earlier or spec.out)
            if is_unsent and pulling.holds_a_run(places.expanded(str(out))):
                say(f"{out} has no checkpoint of elastic.State, the only kind that is sent, so the job starts afresh")
            venue.start(engine)
            out = choose_out(dict(given), given["name"], is_here=True)
            spec = spec.model_copy(update=out_fields(out, given, in_place=in_place))
        return envelope.submit(spec, given, server, out, spec.code)[0]


def _program(entry: str, options: LaunchOptions, given: Mapping[str, Any], parcels: Parcels) -> dict[str, Any]:
    """A module or a program that is not among the user's files is one that the nodes have."""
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
    if not (own or source):
        return {"entry": entry, "requirements": needs}
    if source:
        paths = packing.choose(root)
    else:
        sources = {path for one in own for path in local_sources(one, root)}
        paths = sorted(sources | config_files(sources, root, [*given["args"], *given.get("env", {}).values()]))
    if not paths:
        raise UsageError(f"--source: {source} has no files to send")
    declared = requirements.declared(own[-1], may_be_dynamic=bool(needs)) if own else []
    return {"entry": entry, "code": parcels.pack(root, paths, (own or paths)[-1]), "requirements": [*declared, *needs]}
