"""The routes for load balancers and Prometheus."""

from collections.abc import Iterable

from fastapi import APIRouter, Response

from covey.coordinator.api.gate import Viewer
from covey.coordinator.store import jobs
from covey.protocol.states import JobState

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """Answer as long as the coordinator runs. It needs no token."""
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
async def metrics(context: Viewer) -> Response:
    """Counts of jobs, nodes, devices and transfers, in Prometheus's text format."""
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest  # here, to keep it out of the start-up
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector

    class Snapshot(list[Metric], Collector):
        def collect(self) -> Iterable[Metric]:
            return self

    coordinator = context.coordinator
    counts, online = await coordinator.db.run(jobs.counts), [node.online for node in coordinator.presence.nodes()]
    by_state = GaugeMetricFamily("covey_jobs", "Jobs by state", labels=["state"])
    for state in JobState:
        by_state.add_metric([state], counts.get(state, 0))
    nodes = GaugeMetricFamily("covey_nodes", "Enrolled nodes", labels=["state"])
    nodes.add_metric(["online"], online.count(True))
    nodes.add_metric(["offline"], online.count(False))
    others = [
        GaugeMetricFamily("covey_open_tasks", "Tasks that wait for a report", coordinator.open_exchanges.count_tasks()),
        GaugeMetricFamily("covey_devices", "Enrolled devices", len(coordinator.dispatch.registry.by_name)),
        CounterMetricFamily("covey_check_ins", "Check-ins of devices", coordinator.dispatch.counters["check_ins"]),
        CounterMetricFamily("covey_reports", "Reports taken from nodes", coordinator.counters["reports"]),
        CounterMetricFamily("covey_uploaded_bytes", "Bytes of blobs received", coordinator.counters["uploaded_bytes"]),
    ]
    return Response(generate_latest(Snapshot([by_state, nodes, *others])), media_type=CONTENT_TYPE_LATEST)
