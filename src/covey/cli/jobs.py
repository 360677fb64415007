"""The verbs that look at jobs and nodes, and steer them."""

import json
import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli import flags
from covey.cli.output import AsJson, Server, cell, connected, print_json, print_table
from covey.core.console.reporting import FAILED
from covey.core.errors import CoveyError, UsageError, sample
from covey.core.storage import runs
from covey.core.text.units import show_size
from covey.jobs.tracking.trackers import NOT_FROM_A_URL, Trackers
from covey.protocol.client import following
from covey.protocol.states import JobKind, checked_id

if TYPE_CHECKING:
    from covey.protocol.client.link import Link

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
_PAGE = 1000


def jobs(
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many to list.")] = 100,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """List jobs, newest first.

    Example: covey jobs --limit 10
    """
    with connected(server) as link:
        found: list[Any] = []
        while len(found) < limit:
            before = f"&before={found[-1]['id']}" if found else ""
            page = link.call("GET", f"/v1/jobs?limit={min(limit - len(found), _PAGE)}{before}")
            found += page
            if len(page) < _PAGE:
                break
        if not as_json:  # `show` has the lines that follow
            found = [{**job, "reason": (job["reason"] or "").partition("\n")[0].removesuffix(":")} for job in found]
        print_table(found, ("id", "name", "kind", "state", "submitted", "reason"), as_json)


def show(id: JobId, as_json: AsJson = False, server: Server = None) -> None:
    """Show a job's state, and why it waits or has failed.

    Example: covey show 5ec8d27890 --json
    """
    with connected(server) as link:
        job = link.call("GET", f"/v1/jobs/{checked_id(id)}")
        if as_json:
            return print_json(job)
        return _print_job(link, job)


def logs(
    id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    replica: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one's, such as worker-0.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this rank's, of an elastic job.")] = None,
    server: Server = None,
) -> None:
    """Print a job's output.

    That of its replicas, or of its server function and the nodes that share theirs.

    Example: covey logs 5ec8d27890 --follow
    """
    with connected(server) as link:
        link.call("GET", f"/v1/jobs/{checked_id(id)}")  # a wrong address is an error, not something to wait out
        for text in following.log(link, checked_id(id), follow, replica, rank=rank):
            print(following.shown(text), end="", flush=True)


def stacks(id: JobId, as_json: AsJson = False, server: Server = None) -> None:
    """Print each rank's Python stack, while an elastic job runs on.

    Example: covey stacks 5ec8d27890
    """
    with connected(server) as link:
        found = link.call("POST", f"/v1/jobs/{checked_id(id)}/stacks")
        ranks = [{**one, "node": node["node"]} for node in found for one in node["ranks"] or ()]
        ranks.sort(key=lambda one: one["rank"])
        if as_json:
            print_json(ranks)
        for one in () if as_json else ranks:
            print(following.shown(f"rank {one['rank']} on {one['node']}:\n{one['stack']}"))
        silent = [node["node"] for node in found if node["ranks"] is None]
        if silent:
            raise CoveyError(f"no answer has come from {sample(silent)}")
        if not ranks:
            raise CoveyError(f"the workers of job {id} are starting; try again")


def events(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A job's id. Admins may leave it out.")] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Say why this one is not contributing.")] = None,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """List what happened to a job, and who did it.

    With no ID, to the whole coordinator. On devices, each round's funnel too.

    Example: covey events 5ec8d27890 --device kiosk-7
    """
    with connected(server) as link:
        from covey.cli import devices

        if device is not None:
            if not (id and device):
                raise UsageError("name the job and the device: covey events ID --device NAME")
            return devices.print_device(link, checked_id(id), device, as_json)
        path = "/v1/events" if id is None else f"/v1/jobs/{checked_id(id)}/events"
        found: list[Any] = []
        while page := link.call("GET", f"{path}?after={found[-1]['id'] if found else 0}"):
            found += page
        rounds = devices.funnels(link, checked_id(id)) if id else []
        if as_json:
            return print_json(found + [devices.as_event(funnel, checked_id(id or "")) for funnel in rounds])
        print_table(found, ("time", *(() if id else ("job",)), "type", "actor", "message"), False)
        if rounds:
            print()
            devices.print_funnels(rounds)
        return None


def wait(id: JobId, as_json: AsJson = False, server: Server = None) -> None:
    """Wait for a job to end. Exits with 0 only if it has succeeded.

    Example: covey wait 5ec8d27890
    """
    with connected(server) as link:
        link.call("GET", f"/v1/jobs/{checked_id(id)}")
        job = following.end(link, checked_id(id))
        _print_state(job, as_json)
    sys.exit(0 if job["state"] == "succeeded" else FAILED)


def cancel(id: JobId, as_json: AsJson = False, server: Server = None) -> None:
    """End a job, and all that it has started on any node.

    Example: covey cancel 5ec8d27890
    """
    with connected(server) as link:
        link.call("POST", f"/v1/jobs/{checked_id(id)}/cancel")
        _print_state(following.end(link, checked_id(id)), as_json)


def pull(
    id: JobId,
    out: flags.Out = None,
    tensorboard: flags.TensorBoard = None,
    mlflow: flags.MLflow = None,
    server: Server = None,
) -> None:
    """Fetch a job's outputs, as far as it has got.

    Example: covey pull 5ec8d27890 --out results
    """
    with connected(server) as link:
        from covey.protocol.client import pulling

        trackers, job = Trackers.of(tensorboard, mlflow), link.call("GET", f"/v1/jobs/{checked_id(id)}")
        if trackers and job["kind"] == JobKind.CUSTOM:
            raise UsageError("--tensorboard and --mlflow are for federated and elastic jobs, and this one is custom")
        if trackers and job["spec"].get("out"):
            raise UsageError(NOT_FROM_A_URL)
        for path in pulling.pull(link, job["id"], out or runs.default_out(job["name"], resume=False)):
            print(path)
        if trackers:
            with trackers.following_job(link.url, job) as ending:
                ending.state = job["state"]
            if ending.behind:
                sys.exit(FAILED)


def nodes(as_json: AsJson = False, server: Server = None) -> None:
    """List the nodes that have joined, and then the devices.

    Example: covey nodes --server example.org
    """
    with connected(server) as link:
        from covey.cli import devices

        found = link.call("GET", "/v1/nodes") + devices.as_nodes(link)
        rows = found if as_json else [{**node, "offers": _offers(node)} for node in found]
        print_table(rows, ("name", "online", "accept", "offers", "version", "joined", "token", "trouble"), as_json)


def _print_job(link: "Link", job: dict[str, Any]) -> None:
    """Print a line for each of a job's fields, and then its replicas and the clients that it has left out."""
    spec, replicas, reason = job.pop("spec"), job.pop("replicas", []), following.shown(job["reason"] or "")
    rules = [(name, value) for name, value in job.pop("scheduling", {}).items() if value and value != "standard"]
    generation, training = job.pop("generation", None), job.pop("training", None)
    left_out, resumption = job.pop("left_out", []), job.pop("resumption", None)
    if resumption:
        job["resumes"] = resumption["jobs"][-1]
    if job["kind"] == "federated":
        job |= {"seed": spec["seed"], "settings": [f"{name}={text}" for name, text in spec["settings"].items()]}
        rules = [rule for rule in rules if rule[0] != "grace"]
    else:
        program = spec.get("program", spec)
        job |= {"program": program.get("module") or program.get("entry") or program["image"]}
        job |= {"args": shlex.join(spec["args"]), "secrets": spec["secrets"], "out": spec["out"]}
    runtime = spec.get("bundle", spec).get("runtime")
    if runtime:
        job["runtime"] = f"{runtime['name']}@{runtime['digest']}, from {runtime['stage']}"
    if training:
        from covey.protocol.training import TrainingRecord

        job |= {
            "generation": generation,
            "workers": training["workers"],
            "training": TrainingRecord.read(training).summary(),
        }
        job |= {"restarts": training["causes"][-3:], "stragglers": training["stragglers"][-3:]}
        job["advice"] = "; ".join(following.advice(link, job["id"]))
    job["scheduling"] = [f"{name}={json.dumps(value)}" for name, value in rules]
    for name, value in job.items():
        text = reason.replace("\n", "\n" + " " * 11) if name == "reason" and reason else cell(name, value)
        print(f"{name:<10} {text}")
    if replicas:
        print()
        rows = [
            {**one, "peak_memory": show_size(one["peak_memory"]) if one["peak_memory"] else None} for one in replicas
        ]
        print_table(rows, ("name", "node", "gpus", "running", "attempts", "cause", "peak_memory"), False)
    if left_out:
        print()
        rows = [{"left out": one["name"], "times": one["times"], "last reason": one["reason"]} for one in left_out]
        print_table(rows, ("left out", "times", "last reason"), False)


def _offers(node: dict[str, Any]) -> list[str]:
    """What a node offers to replicas, as words for a table."""
    capacity = node.get("capacity")
    if not capacity:
        return ["a device"] if node.get("device") else []
    gpus = f"{len(capacity['gpus'])} x {capacity['accelerator']}" if capacity["gpus"] else None
    return list(
        filter(None, [f"{capacity['cpu']:g} CPUs", show_size(capacity["memory"]), gpus, capacity["containers"]])
    )


def _print_state(job: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(job)
    else:
        print(following.state_and_reason(job))
