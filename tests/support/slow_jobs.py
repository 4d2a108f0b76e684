"""Diagnoses a job straight from what was seen of its nodes."""

from preflight.analysis.slow_job.diagnosis import diagnose
from preflight.model.questions.slow_job import JobRun
from preflight.simulate.jobs import SPAN

JOB = JobRun(id="7", user=None, name=None, nodes="", node_count=0, start=0, end=None, run=1, runs=1)


def diagnosis(nodes, span=SPAN, switches=None):
    return diagnose(JOB, nodes, span, switches or {})
