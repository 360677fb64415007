"""Opening an engine by its name, and clearing up after a coordinator that is gone for good."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from covey.core.errors import CoveyError, UsageError
from covey.core.storage.files import remove_tree
from covey.engines.engine import ClaimState, Engine
from covey.protocol.states import EngineName

_SWEEP_SECONDS = 50.0  # within the minute that a keeper gives its clean-up
_COURTESY_SECONDS = 2.0  # for pilots that have been dismissed, and are leaving by themselves


@dataclass(frozen=True)
class EngineSettings:
    """Which engines a coordinator may use, and how their pilots start and reach it."""

    names: tuple[EngineName, ...] = ()
    advertise: str | None = None  # the host or URL at which pilots reach the coordinator
    image: str | None = None  # Covey's own, for pods
    namespace: str | None = None
    patience: float | None = None

    def open(self, name: EngineName, owner: str) -> Engine:
        """Connect to an engine, to see and make the claims of `owner`. Raises `UsageError` if it is not set up."""
        if name is EngineName.SLURM:
            from covey.engines.slurm import SlurmEngine

            return SlurmEngine(owner)
        try:
            from covey.engines.kubernetes.engine import KubernetesEngine
        except ImportError:
            raise UsageError("the engine kubernetes needs pip install '.[kubernetes]' in Covey's folder") from None
        return KubernetesEngine(owner, self.image, self.namespace)


def main() -> None:
    """Cancel a private coordinator's claims, and delete its folder. The file `owner` stays for as long as any may."""
    name, marker = EngineName(sys.argv[-2]), Path(sys.argv[-1], "owner")
    for path in set(marker.parent.glob("*")) - {marker}:
        if path.is_dir() and not path.is_symlink():
            remove_tree(path, ignore_errors=True)
        else:
            path.unlink()
    if not marker.exists() or _sweep(name, marker.read_text()):
        remove_tree(marker.parent, ignore_errors=True)


def _sweep(name: EngineName, owner: str) -> bool:
    began, cancelled, left = time.monotonic(), set[tuple[str, ClaimState]](), None
    engine = EngineSettings(namespace=os.environ.get("COVEY_KUBERNETES_NAMESPACE")).open(name, owner)
    while left != [] and time.monotonic() - began < _SWEEP_SECONDS:
        waited = time.monotonic() - began
        with suppress(CoveyError):
            left = [(claim, status.state) for claim, status in engine.look().items() if status.remains]
            for claim, state in left:
                if (claim, state) not in cancelled and (state is not ClaimState.RUNNING or waited > _COURTESY_SECONDS):
                    engine.cancel(claim)
                    cancelled.add((claim, state))
        time.sleep(0.3 if left != [] else 0)
    return left == []
