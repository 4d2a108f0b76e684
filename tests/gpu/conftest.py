"""Tests on this machine's real GPUs. What they record goes into the file that its owner sends."""

from statistics import median

import pytest

from preflight.bench.plan import BenchRequest
from preflight.bench.runner import benchmark_node
from preflight.checks.profile_loading import load_node_profile
from preflight.checks.runner import Inspector
from preflight_cli.settings import load_settings


@pytest.fixture(autouse=True)
def _own_settings():
    """Unlike other tests, these need the site's settings, and its variables for RCCL."""


@pytest.fixture
def settings():
    return load_settings()


@pytest.fixture
def inspector(settings):
    return Inspector(None, load_node_profile(settings))


@pytest.fixture(autouse=True)
def checked(inspector):
    """The report of the node's checks. Without a GPU, the test is skipped."""
    report = inspector.inspect()
    if not report.inventory.gpus:
        pytest.skip("this machine has no GPU")
    return report


@pytest.fixture
def record(record_property):
    """Records findings and figures, but no inventory, since that has serial numbers."""

    def record(findings, measurements=()):
        for f in findings:
            record_property(f"{f.check} {f.component}", f"{f.status.value}: {f.message}")
        for m in measurements:
            setup = f"{m.engine} {m.engine_version}, {m.backend}, {m.params}"
            record_property(f"{m.metric} {m.component}", f"{median(m.samples)} {m.unit} ({setup})")

    return record


@pytest.fixture
def bench(inspector, settings, record):
    """Runs benchmarks on the GPUs that torch sees, after a `patch` to the worker's Python."""

    def bench(*only, patch=None):
        patched = ["-c", f"import sys\n{patch}\nexec(sys.argv[-1])"] if patch else []
        chosen = settings.model_copy(update={"bench_python": [*settings.bench_python, *patched]})
        fresh = Inspector(inspector.root, inspector.profile)
        report = benchmark_node(fresh, chosen, BenchRequest(only=only, allocated_only=True))
        record(report.findings, report.measurements)
        return report

    return bench
