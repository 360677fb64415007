"""The checks that are real jobs: Covey's own contracts with a runtime, and a collective between two replicas."""

import json
import re
from pathlib import Path
from typing import Any

from covey.core.process.hardware import Accelerator
from covey.protocol.states import METRICS, MODEL_FOLDER, JobKind
from covey.runtimes.checking.subject import PATIENCE_SECONDS, BuildUnderTest, CheckFailed, CheckPassed, CheckSkipped
from covey.runtimes.runtime_job import Runner, RuntimeJob, RuntimeJobOutcome

_PATIENCE = {"timeout": PATIENCE_SECONDS, "max_wait_duration": PATIENCE_SECONDS}
_FOUND = f"{MODEL_FOLDER}/found.json"


def contract(subject: BuildUnderTest) -> CheckPassed:
    """Check that the runtime works as a Vertex AI job, a SageMaker job and a federated worker.

    SageMaker's run is of the bare image, as that service would start it.
    """
    subject.execution()
    runtime = subject.runtime
    as_sagemaker: dict[str, Any] = {"hyperparameters": {"answer": 42}, "args": ["sagemaker"]}
    if runtime.image:
        command = ["python", "/opt/ml/input/data/code/conventions.py"]
        as_sagemaker |= {"runtime": None, "program": {"type": "container", "image": runtime.image, "command": command}}
    for role, probe, spec, answer in (
        ("a Vertex AI job", "conventions", {"args": ["vertex"]}, _FOUND),
        ("a SageMaker job", "conventions", as_sagemaker, _FOUND),
        ("a federated worker", "federated", {"kind": JobKind.FEDERATED, "clients": 1}, METRICS),
    ):
        found, outcome = _run(subject, subject.here, probe, spec, answer)
        if not outcome.has_run:
            raise CheckSkipped(outcome.trouble)
        if outcome.trouble or found.get("answer") != 42:
            raise CheckFailed(f"as {role}: {outcome.trouble or 'its answer has not come back'}")
    return CheckPassed("it works as a Vertex AI job, a SageMaker job and a federated worker")


def all_reduce(subject: BuildUnderTest) -> CheckPassed:
    """Check that two replicas can sum an array, and report the bandwidth.

    NCCL on one machine would use no network at all, so only a CPU runtime may do with one.
    """
    pool: dict[str, Any] = {"gpus": 1, "accelerator": Accelerator.NVIDIA} if subject.runtime.cuda else {"cpu": 0.5}
    spec = {"pools": {"primary": pool, "worker": pool}, "spread": True, "env": {"NCCL_DEBUG": "INFO"}}
    spec["args"] = ["gpu"] * bool(subject.runtime.cuda)
    lack = "no two nodes with a GPU" if subject.runtime.cuda else "no room"
    found, outcome = run_where_it_fits(subject, "reduce", spec, lack, {"spread": bool(subject.runtime.cuda)})
    where = "between two nodes" if outcome.nodes > 1 else "between two replicas on one machine"
    transport = nccl_transport(outcome.log) if subject.runtime.cuda else f"{found['library']} over TCP"
    return CheckPassed(f"{found['bytes'] / found['seconds'] / 1e9:.2f} GB/s by {transport}, {where}")


def nccl_transport(log: str) -> str:
    """Name the transport that NCCL's log says it has used."""
    network = re.search(r"NCCL INFO Using network (.+)", log)
    if not network:
        raise CheckFailed("the sum did not go through NCCL")
    if re.search(r"NET/OFI Selected provider is efa", log, re.IGNORECASE):
        return "NCCL over EFA"
    name = network[1].strip()
    return f"NCCL over {'InfiniBand' if name.startswith('IB') else 'TCP' if name == 'Socket' else name}"


def run_where_it_fits(
    subject: BuildUnderTest, probe: str, spec: dict[str, Any], lack: str, if_here: dict[str, Any] | None = None
) -> tuple[Any, RuntimeJobOutcome]:
    """Run a probe as a job on the coordinator's nodes, or else on this machine. Return its answer and the outcome.

    `lack` is the reason to give if it fits nowhere.
    """
    found, outcome = None, RuntimeJobOutcome(None, False)
    if subject.on_nodes and (subject.build.registry or not subject.runtime.image):
        found, outcome = _run(subject, subject.on_nodes, probe, spec)
    if not outcome.has_run:
        found, outcome = _run(subject, subject.here, probe, spec | (if_here or {}))
    if outcome.trouble:
        subject.execution()  # an image that cannot be had is no fault of the image's
        if not outcome.has_run:
            raise CheckSkipped(f"{lack}: {outcome.trouble}")
        raise (CheckSkipped if outcome.is_mishap else CheckFailed)(outcome.trouble)
    return found, outcome


def _run(
    subject: BuildUnderTest, runner: Runner, probe: str, spec: dict[str, Any], answer: str = _FOUND
) -> tuple[Any, RuntimeJobOutcome]:
    with subject.probe_folder() as folder:
        name, out = f"check {subject.runtime.name}", Path(folder.parent, "out")
        outcome = runner(RuntimeJob(name, folder / f"{probe}.py", {"runtime": subject.runtime, **spec}, _PATIENCE), out)
        if not (outcome.trouble or (out / answer).exists()):
            outcome = outcome._replace(trouble="the job has left no answer")
        return {} if outcome.trouble else json.loads((out / answer).read_bytes()), outcome
