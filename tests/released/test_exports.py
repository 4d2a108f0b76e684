import sys

import preflight
from tests.support.processes import run


def test_check_node_gives_a_report_that_reads_back(node):
    report = preflight.check_node(root=node.root, only=["rdma"])
    assert {finding.area for finding in report.findings} == {"rdma"}
    assert preflight.Report.model_validate_json(report.to_json()) == report


def test_check_imports_nothing_heavy():
    traced = run(sys.executable, "-X", "importtime", "-m", "preflight_cli", "check")
    imported = {line.rpartition("|")[2].strip() for line in traced.stderr.splitlines()}
    assert "preflight.checks" in imported
    assert not imported & {"torch", "numpy", "httpx", "fastapi", "sqlalchemy"}
