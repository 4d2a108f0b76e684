"""Projection: whether a model fits on some GPUs, and how fast it will train there."""

from dataclasses import replace
from itertools import chain

from preflight.analysis.forecast import IN_NODE_METRIC
from preflight.analysis.projection.answer import project
from preflight.analysis.projection.cluster import (
    Cluster,
    Node,
    cluster_from_data_sheet,
    cluster_from_nodes,
    metrics_for,
    per_thread,
)
from preflight.model.questions.common import NotOnRecordError, QuestionError, format_node_list
from preflight.model.questions.projection import Projection, ProjectionQuestion
from preflight_server.features.admission import decide_admission, summarize_health
from preflight_server.features.node_history import NodeHistory
from preflight_server.features.nodes import resolve_names
from preflight_server.http.auth import FleetDep, readers_only
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.store.cohorts.results import SPEED_COLUMN

router = FeatureRouter(
    Tag(21, "Projection", "The memory and speed to expect of a training job."), readers_only
)


@router.post("/projection")
def project_job(fleet: FleetDep, question: ProjectionQuestion) -> Projection:
    """Project a training job's memory and speed, on measured nodes or from a data sheet."""
    if (question.nodes is None) == (question.gpu is None):
        raise QuestionError("nodes: give either nodes or gpu")
    if question.nodes is None:
        return project(question, cluster_from_data_sheet(question.gpu or ""))
    names = resolve_names(fleet, question.nodes)
    admission = decide_admission(fleet, names, admit_unknown=False)
    with fleet.database.read() as connection:
        history = NodeHistory(connection, names, fleet.clock())
        cluster = _load_cluster(history, question)
        reliability = history.reliability(question.checkpoint_seconds)
    if question.gpus not in (None, own := len(names) * cluster.gpus_per_node):
        raise QuestionError(f"gpus: leave it out, as these nodes have {own}")
    answer = project(question, cluster)
    return answer.with_changes(
        **dict(summarize_health(admission)), reliability=reliability, basis=history.basis
    )


def _load_cluster(history: NodeHistory, question: ProjectionQuestion) -> Cluster:
    """Load the nodes' hardware and speeds. One with no results is taken to be like the rest."""
    inventories = history.inventories
    if not inventories:
        raise NotOnRecordError(
            f"nodes: no hardware is on record for {format_node_list(history.names)}"
        )
    has_gpus = any(inventory.gpus for inventory in inventories.values())
    known = {name: Node(name, inventory, {}) for name, inventory in inventories.items()}
    latest = history.latest_runs(metrics_for(has_gpus, question.precision))
    usable = [
        run
        for run in chain(*latest.values())
        if (node := known.get(run.member.node)) and node.is_speed(run.cohort)
    ]
    for cohort, _, member in usable:
        slowest = cohort.value(float(member.numbers[:, SPEED_COLUMN].min()))
        known[member.node].speeds[cohort.metric] = per_thread(slowest, cohort)
    in_node = [run for run in usable if run.cohort.metric == IN_NODE_METRIC]
    return replace(
        cluster_from_nodes(list(known.values()), len(history.names)),
        allreduce=history.allreduce_within_node(in_node),
        fabric_runs=history.fabric_runs() if len(history.names) > 1 else [],
    )


_EXAMPLE = ProjectionQuestion(
    config={
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    gpu="MI300X",
    gpus=8,
    seq=8192,
    global_batch=64,
    shard="full",
)
router.examples = {
    ProjectionQuestion: _EXAMPLE.model_dump(exclude_unset=True),
    Projection: project(_EXAMPLE, cluster_from_data_sheet("MI300X")).model_dump(),
}
