"""Pure decisions for a federated job, each with its reason: where it runs, and what follows its process's end."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from covey.core.errors import sample
from covey.core.process.supervisor import describe_exit
from covey.protocol.messages import Node, RunEnding
from covey.protocol.runtimes import stage_of
from covey.protocol.specs import FederatedSpec
from covey.protocol.states import JobState
from covey.runtimes.execution.app_process import ProcessEnding

MAX_CRASHES = 5  # in a row, with no commit between them
DISK_RETRY_SECONDS = 3.0


class Placement(NamedTuple):
    """Where a federated job runs, or why it waits."""

    nodes: list[str]  # by index; empty if the job must wait, or is on devices
    reason: str
    on_devices: bool = False


def place(
    spec: FederatedSpec,
    nodes: Sequence[Node],
    online_since: Mapping[str, float],
    submitted: float,
    devices: Collection[str] = (),
) -> Placement:
    """Choose nodes or devices for a job.

    A job that does not say goes to devices only if they are enough, and all the nodes that have joined are not.
    """
    if spec.on == "devices" or (not spec.on and devices and _lacking(spec, {node.name for node in nodes})):
        lacking = _lacking(spec, devices)
        if not lacking:
            count = len(devices) if isinstance(spec.clients, int) else len(set(spec.clients))
            return Placement([], f"on {count:,} devices", True)
        if spec.on or not nodes:
            return Placement([], f"waiting for {lacking}")
    return _on_nodes(spec, nodes, online_since, submitted)


def _lacking(spec: FederatedSpec, enrolled: Collection[str]) -> str:
    if not isinstance(spec.clients, int):
        return sample(sorted({name for name in spec.clients if name not in enrolled}))
    return f"{spec.clients} devices, of which {len(enrolled)} have enrolled" if len(enrolled) < spec.clients else ""


def _on_nodes(
    spec: FederatedSpec, nodes: Sequence[Node], online_since: Mapping[str, float], submitted: float
) -> Placement:
    """Nodes present at submission are numbered in name order, and later ones in order of arrival."""
    present = [node for node in nodes if node.name in online_since]
    willing = {node.name for node in present if _is_willing(node, spec)}
    if isinstance(spec.clients, int):
        chosen = sorted(willing, key=lambda name: (max(online_since[name], submitted), name))[: spec.clients]
        lacking = f"{spec.clients} nodes, of which {len(chosen)} are here" if len(chosen) < spec.clients else ""
    else:
        chosen = sorted(set(spec.clients))
        lacking = sample([name for name in chosen if name not in willing])
    if not lacking:
        return Placement(chosen, f"on {sample(chosen)}")
    unwilling = sample([node.name for node in present if node.name not in willing])
    refusal = f"; not accepting this kind of job, its signer or its runtime: {unwilling}" if unwilling else ""
    return Placement([], f"waiting for {lacking}{refusal}")


def _is_willing(node: Node, spec: FederatedSpec) -> bool:
    is_trusted = not node.trust or spec.bundle.signer in node.trust
    return spec.kind in node.accept and is_trusted and not node.objection_to_stage(stage_of(spec.runtime))


class ExitDecision(NamedTuple):
    """What becomes of a job whose server process has ended."""

    state: JobState  # RUNNING: start another server process after `delay`
    reason: str | None
    crashed: bool = False
    delay: float = 0


def after_server_process(outcome: RunEnding | None, ending: ProcessEnding, earlier_crashes: int) -> ExitDecision:
    """Decide whether a job ends or gets a new server process. `outcome` is what the last one has said."""
    if outcome:
        return ExitDecision(outcome.state, outcome.reason, delay=DISK_RETRY_SECONDS)
    if ending.status is None:
        return ExitDecision(
            JobState.RUNNING if ending.disk_full else JobState.FAILED, ending.problem, delay=DISK_RETRY_SECONDS
        )
    how = f"the server function's process {describe_exit(ending.status)}"
    if earlier_crashes + 1 >= MAX_CRASHES:
        return ExitDecision(JobState.FAILED, f"{how}, {MAX_CRASHES} times with no round committed between")
    return ExitDecision(JobState.RUNNING, how, crashed=True, delay=earlier_crashes)
