"""The pod for a claim, and what a pod's status means. Both are plain JSON."""

import math
from collections.abc import Mapping
from typing import Any

from covey.core.process.hardware import Accelerator
from covey.engines.engine import LEAVING_SECONDS, PILOT_BYTES, Claim, ClaimState, ClaimStatus
from covey.protocol.pilots import TICKET, ReplicaResources
from covey.runtimes.execution.containers import pod_container
from covey.runtimes.execution.containers.registry import RegistryDown, classify
from covey.runtimes.execution.own_copy import IMAGE_SOURCE

OWNER_LABEL = "covey/owner"
_USER = 10001
_RESOURCES = {
    Accelerator.NVIDIA: "nvidia.com/gpu",
    Accelerator.AMD: "amd.com/gpu",
    Accelerator.ASCEND: "huawei.com/Ascend910",
}
_UNPRIVILEGED = {"allowPrivilegeEscalation": False}
_LOCKED = {**_UNPRIVILEGED, "runAsNonRoot": True, "runAsUser": _USER, "capabilities": {"drop": ["ALL"]}}
_SMALL = {"requests": {"cpu": "50m", "memory": str(PILOT_BYTES)}, "limits": {"memory": str(4 * PILOT_BYTES)}}
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


def manifest(claim: Claim, metadata: Mapping[str, Any], our_image: str) -> dict[str, Any]:
    """The pod for a claim. A script runs in the pilot's container. An image gets one of its own, beside it."""
    needs = claim.ticket.pledge.berth
    shared, shm = {"name": "covey", "mountPath": str(pod_container.SHARED)}, {"name": "shm", "mountPath": "/dev/shm"}
    ours = {"image": our_image, "securityContext": _LOCKED, "terminationMessagePolicy": "FallbackToLogsOnError"}
    ticket = {"name": TICKET, "valueFrom": {"secretKeyRef": {"name": metadata["name"], "key": "ticket"}}}
    pilot = {**ours, "name": "pilot", "command": ["covey", "pilot"], "env": [ticket], "volumeMounts": [shared, shm]}
    spec: dict[str, Any] = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(claim.rules.grace) + LEAVING_SECONDS,
        "securityContext": {"fsGroup": _USER, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": "covey", "emptyDir": {}}, {"name": "shm", "emptyDir": {"medium": "Memory"}}],
        "containers": [{**pilot, "resources": _resources(needs, PILOT_BYTES)}],
    }
    if claim.image:
        parts = pod_container.FIXED_MOUNTS | ({str(IMAGE_SOURCE): pod_container.SOURCE} if claim.is_runtime else {})
        mounts = [{"name": "covey", "mountPath": at, "subPath": part} for at, part in parts.items()]
        work: dict[str, Any] = {"name": "work", "image": claim.image, "command": _literal(pod_container.COMMAND)}
        work |= {"volumeMounts": [shared, shm, *mounts], "resources": _resources(needs, 0)}
        setup = {**ours, "name": "setup", "command": _literal(pod_container.SETUP), "volumeMounts": [shared]}
        spec["initContainers"] = [{**setup, "resources": _SMALL}]
        spec["containers"] = [
            {**pilot, "resources": _SMALL},
            {**work, "securityContext": _LOCKED if claim.is_runtime else _UNPRIVILEGED},
        ]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _literal(words: list[str]) -> list[str]:
    return [word.replace("$", "$$") for word in words]  # or Kubernetes would read $(NAME) and $$


def _resources(needs: ReplicaResources, overhead: int) -> dict[str, dict[str, str]]:
    """CPUs are a share and no ceiling, as on a node."""
    limits = {"memory": str(needs.memory + overhead)} if needs.memory else {}
    limits |= {_RESOURCES[needs.accelerator or Accelerator.NVIDIA]: str(needs.gpus)} if needs.gpus else {}
    return {"requests": {"cpu": f"{round(needs.cpu * 1000)}m", **limits}, "limits": limits}


def claim_status(pod: Mapping[str, Any]) -> ClaimStatus:
    """What a pod's status means for its claim."""
    name, status = f"pod {pod['metadata']['name']}", pod.get("status", {})
    conditions = {one["type"]: one for one in status.get("conditions", ())}
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    ended = {one["name"]: one["state"]["terminated"] for one in containers if "terminated" in one["state"]}
    waiting = [one["state"]["waiting"] for one in containers if "waiting" in one["state"]]
    if any(one.get("reason") == "OOMKilled" for one in ended.values()):
        return ClaimStatus(ClaimState.OUT_OF_MEMORY, f"{name} was OOMKilled")
    disruption, loss = conditions.get("DisruptionTarget", {}), None
    if status.get("reason"):  # the kubelet's own doing
        loss = f"{name} was {'evicted' if status['reason'] == 'Evicted' else 'ended'}: {_words(status)}"
    elif disruption.get("status") == "True":
        loss = f"{name} was evicted: {_words(disruption)}"
    elif pod["metadata"].get("deletionTimestamp"):
        loss = f"{name} was deleted"
    # A pilot that has been told to stop may still be delivering a checkpoint.
    if status.get("phase") in ("Succeeded", "Failed") or "pilot" in ended or ("work" in ended and not loss):
        crash = next((one for one in ended.values() if one["exitCode"]), None)
        if crash and not loss:
            return ClaimStatus(ClaimState.CRASHED, f"{name} exited with status {crash['exitCode']}: {_words(crash)}")
        return ClaimStatus(ClaimState.LOST, loss or f"{name} has ended")
    unpulled = next((one for one in waiting if one.get("reason") in _NO_IMAGE), None)
    if unpulled:
        is_passing = unpulled["reason"] == "ImagePullBackOff" and "ErrImagePull" not in _words(unpulled)
        is_passing |= classify(_words(unpulled)) is RegistryDown
        detail = f"{name} cannot pull its image: {_words(unpulled)}"
        return ClaimStatus(ClaimState.WAITING if is_passing else ClaimState.IMPOSSIBLE, detail)
    if any("running" in one["state"] for one in containers if one["name"] == "pilot"):
        return ClaimStatus(ClaimState.RUNNING, loss or f"{name} was deleted or evicted")
    if conditions.get("PodScheduled", {}).get("status") == "False":
        return ClaimStatus(ClaimState.WAITING, f"{name} cannot be scheduled: {_words(conditions['PodScheduled'])}")
    return ClaimStatus(ClaimState.WAITING, f"{name} is starting" + "".join(f": {_words(one)}" for one in waiting[:1]))


def _words(status: Mapping[str, Any]) -> str:
    return str(status.get("message") or status.get("reason", "")).strip()[-600:]
