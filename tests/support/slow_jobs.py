"""Diagnoses a job directly from its nodes' reports, without a server."""

from preflight.analysis.slow_job.diagnosis import diagnose
from preflight.model.questions.slow_job import JobRun
from preflight.simulate.job_telemetry import SPAN

JOB = JobRun(id="7", user=None, name=None, nodes="", node_count=0, start=0, end=None, run=1, runs=1)


def diagnose_nodes(nodes, span=SPAN, switches=None):
    """Diagnose a placeholder job that ran on these nodes."""
    return diagnose(JOB, nodes, span, switches or {})
