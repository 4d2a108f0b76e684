"""Forecast: the all-reduce time, slowest parts and failure rate to expect from a set of nodes."""

from collections.abc import Sequence

from preflight.analysis import forecast
from preflight.analysis.forecast import IN_NODE_METRIC, CommunicationForecast
from preflight.model.questions.forecast import Forecast, ForecastQuestion
from preflight_server.features.admission import decide_admission, summarize_health
from preflight_server.features.node_history import NodeHistory, summarize_speeds
from preflight_server.features.nodes import resolve_names
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.openapi import BASIS, REASON
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.store.cohorts.results import LatestRun

router = FeatureRouter(
    Tag(20, "Forecast", "The speed and reliability to expect from nodes."), readers_only
)


@router.question("/forecast")
def forecast_job(fleet: FleetDep, question: ForecastQuestion) -> Forecast:
    """Forecast a job's all-reduce time, slowest parts and failure rate on these nodes."""
    names, size = resolve_names(fleet, question.nodes), question.bytes
    admission = decide_admission(fleet, names, admit_unknown=False)
    with fleet.database.read() as connection:
        history = NodeHistory(connection, names, fleet.clock())
        measured = history.latest_runs([*forecast.COMPUTE_METRICS, IN_NODE_METRIC])
        predict = _within_node if len(names) == 1 else _between_nodes
        network = predict(history, measured.get(IN_NODE_METRIC, []), size)
        history.unseen[:0] = network.unseen
        reliability = history.reliability(question.checkpoint_seconds)
    speeds = {metric: summarize_speeds(runs) for metric, runs in measured.items()}
    slowest = [*forecast.slowest_compute_parts(speeds), *network.slowest]
    return Forecast(
        **dict(summarize_health(admission)),
        node_count=len(names),
        bytes=size,
        allreduce=network.allreduce,
        slowest=sorted(slowest, key=lambda member: -member.cost_pct),
        reliability=reliability,
        basis=history.basis,
    )


def _within_node(
    history: NodeHistory, in_node: Sequence[LatestRun], size: int
) -> CommunicationForecast:
    """Forecast an all-reduce within one node, from its latest run at several sizes."""
    if allreduce := history.allreduce_within_node(in_node):
        return forecast.forecast_within_node(allreduce, size)
    gap = "An all-reduce within this node at several sizes. Run `preflight retest`."
    return CommunicationForecast(unseen=[gap])


def _between_nodes(
    history: NodeHistory, in_node: Sequence[LatestRun], size: int
) -> CommunicationForecast:
    """Forecast an all-reduce between nodes, from the latest fabric run that tested each."""
    if not (runs := history.fabric_runs()):
        return CommunicationForecast()
    cohort = next((run.cohort for run in in_node), None)
    is_on_gpus = cohort is not None and cohort.backend != "gloo" and cohort.unit == "GB/s"
    if is_on_gpus and runs[0].backend == "gloo":
        history.unseen.append("The links between their GPUs: only gloo has tested these nodes.")
    within = summarize_speeds(in_node) if is_on_gpus else None
    return forecast.forecast_between_nodes(len(history.names), size, runs, within)


router.examples = {
    ForecastQuestion: {"nodes": "n[001-064]", "bytes": 2**30, "checkpoint_seconds": 300},
    Forecast: {
        "node_count": 64,
        "exclude": "n007",
        "refused": [{"reason": REASON, "count": 1, "nodes": "n007"}],
        "degraded": [{"reason": "gpu.throttling: PROCHOT", "count": 1, "nodes": "n045"}],
        "bytes": 2**30,
        "allreduce": {
            "seconds": 0.0071,
            "busbw_gbs": 301.9,
            "latency_seconds": 0.00018,
            "ranks": 512,
            "backend": "rccl",
            "source": "an all-reduce on 63 nodes, at 2 KiB to 8 GiB",
            "cautions": [],
        },
        "slowest": [],
        "reliability": None,
        "basis": BASIS,
    },
}
