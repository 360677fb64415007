"""What an elastic job keeps of its progress when `covey launch --resume` queues it again, and what starts afresh."""

import secrets
from dataclasses import replace

from covey.coordinator.scheduling.progress import (
    ElasticProgress,
    JobProgress,
    Reopening,
    ReplicaPhase,
    ReplicaProgress,
)
from covey.protocol.specs import ElasticSpec


def reopened(
    progress: JobProgress, before: ElasticSpec, spec: ElasticSpec, reopening: Reopening, pause: float
) -> JobProgress:
    """The progress of a job that goes on with a new spec, `pause` seconds after its end.

    Attempts and generations count on, so that no node can take one for an earlier one. The timeout and the allowance of
    restarts begin anew, nodes that were left out get another chance, and the pause does not count against goodput.
    """
    elastic = progress.company or ElasticProgress(memory=before.node.memory)
    record, generation = elastic.record, elastic.generation
    is_same_work = (before.node, before.options.nproc_per_node) == (spec.node, spec.options.nproc_per_node)
    record = replace(
        record,
        revision=record.revision + 1,
        earlier_restarts=record.restarts,
        began=record.began and record.began + pause,
        throughput=record.throughput if is_same_work and not spec.force else [],
        stateful=False,
        stragglers=[],
        checked=[],
    )
    return JobProgress(
        replicas=[
            ReplicaProgress(phase=ReplicaPhase.ENDED, node=one.node, attempt=one.attempt) for one in progress.replicas
        ],
        company=ElasticProgress(
            generation=generation and generation.model_copy(update={"key": secrets.token_hex(16)}),
            record=record,
            memory=elastic.memory if before.node.memory == spec.node.memory else spec.node.memory,
        ),
        reopenings=[*progress.reopenings, reopening],
    )
