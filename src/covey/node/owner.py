"""What a node's owner has decided. The node holds to it, whatever the coordinator asks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.core.examples import Collections
from covey.core.secrets.redaction import Redactor
from covey.core.secrets.secret_finder import secrets_in
from covey.protocol.bundles import signing
from covey.protocol.messages import NodeTerms
from covey.protocol.runtimes import stage_of
from covey.protocol.specs import Bundle, CustomSpec, ElasticSpec, ReplicatedSpec
from covey.protocol.states import JobKind
from covey.runtimes.execution.containers.engine import ContainerEngine


@dataclass(frozen=True)
class OwnerSettings:
    """The settings that a node was started with: what it accepts and offers, and what may leave it."""

    terms: NodeTerms
    config: Mapping[str, Any]
    shares_logs: bool
    address: str | None = None  # at which other nodes' replicas reach this one's
    engine: ContainerEngine | None = None
    environments: Path | None = None  # where replicas' are kept, if not in the node's folder
    shared_gpus: Sequence[str] = ()
    collections: Collections | None = None
    mounts: Sequence[Path] = ()  # what federated tasks in a runtime's image may read
    patience: float | None = None  # only a pilot gives a silent coordinator up, after so many seconds
    out: Path | None = None  # where a pod's one job has to have its outputs
    public_seeding: bool = False  # tasks' global generators follow from the run's seed, as in a simulation

    def shared_log(self, log: str | None) -> str | None:
        """What may leave of a task's log. A worker masks the config's secrets, but not once it has crashed."""
        return Redactor(secrets_in(self.config)).whole(log) if log and self.shares_logs else None

    def objection_to(self, kind: JobKind, bundle: Bundle) -> str | None:
        """Why this node will not run a bundle, in words that follow its name, or None if it will."""
        return self._objection(kind, bundle.signed(), bundle)

    def objection_to_job(self, spec: CustomSpec | ElasticSpec) -> str | None:
        """As `objection_to`, for a custom or elastic job."""
        return self._objection(spec.kind, spec.digest(), spec)

    def _objection(self, kind: JobKind, digest: str, code: Bundle | ReplicatedSpec) -> str | None:
        signer, signature = code.signer, code.signature
        if kind not in self.terms.accept:
            return f"does not accept {kind} jobs"
        if self.terms.trust and not (signer in self.terms.trust and signing.verify(digest, signer, signature or "")):
            return "runs only bundles signed by a key that its owner trusts"
        return self.terms.objection_to_stage(stage_of(code.runtime))
