"""The alert rules and the Grafana dashboard, against a real Prometheus."""

import json
import re
import ssl
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.support.certificates import make_certificates, start_tls_server
from tests.support.processes import REPO, free_port, require, run, wait_for
from tests.support.reports import finding, report_json
from tests.support.site import idle_slurm
from tests.support.tokens import operator_token

FOLDER = REPO / "deploy/prometheus"
GROUPS = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for group in GROUPS for rule in group["rules"]}
PANELS = json.loads((REPO / "dashboards/grafana/preflight.json").read_text())["panels"]
GRAPHED = [target["expr"] for panel in PANELS for target in panel["targets"]]
PAGE = (REPO / "docs/reference/monitoring.md").read_text()

PROMQL = {"and", "by", "group_left", "histogram_quantile", "ignoring", "max", "rate", "sum"}
PROMQL |= {"or", "time", "without"}


def selectors(expression):
    """Return an expression's metrics with their matchers: every word that is not PromQL's own."""
    bare = re.sub(r"\b(by|without|ignoring) \(.*?\)|\[.*?\]", " ", expression)
    return {word for word in re.findall(r"\b[a-z_]\w*(?:\{.*?\})?", bare) if word not in PROMQL}


def test_the_rules_fire_for_each_fault_and_not_for_a_healthy_fleet():
    require("promtool")
    checked = run("promtool", "check", "rules", "--lint-fatal", FOLDER / "alerts.yml")
    assert checked.returncode == 0, checked.stderr
    cases = REPO / "tests/deploy/alerts_test.yml"
    tested = run("promtool", "test", "rules", cases)
    assert tested.returncode == 0, tested.stdout + tested.stderr
    assert [name for name in RULES if name not in cases.read_text() or name not in PAGE] == []


@pytest.mark.slow
def test_every_expression_selects_series_that_a_real_scrape_over_tls_gives(processes, tmp_path):
    require("prometheus", "promtool")
    site = make_certificates(tmp_path / "site")
    token = operator_token()
    address = start_tls_server(processes, site, "--slurm", env=idle_slurm(tmp_path))
    with httpx.Client(
        base_url=address,
        headers={"Authorization": f"Bearer {token}"},
        verify=ssl.create_default_context(cafile=site / "ca.pem"),
        trust_env=False,
        timeout=30,
    ) as client:
        client.post("/api/v1/reports", json=report_json(findings=[finding("fail")]))
        client.get("/api/v1/admission?nodes=n001")
        text = client.get("/metrics").text
    linted = run("promtool", "check", "metrics", input=text)
    assert linted.returncode == 0, linted.stderr
    assert [name for name in re.findall(r"TYPE (preflight_\w+)", text) if name not in PAGE] == []

    (site / "token").write_text(token)
    config = (FOLDER / "prometheus.yml").read_text()
    for shipped, local in {
        "scrape_interval: 30s": "scrape_interval: 1s",
        "alerts.yml]": f"{FOLDER}/alerts.yml]",
        "/tokens/prometheus": str(site),
        "server:8420": address.removeprefix("https://"),
    }.items():
        config = config.replace(shipped, local)
    (tmp_path / "prometheus.yml").write_text(config)
    listening = f"127.0.0.1:{free_port()}"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    processes.start("prom", "prometheus", *flags, f"--web.listen-address={listening}", cwd=tmp_path)

    with httpx.Client(base_url=f"http://{listening}", trust_env=False, timeout=30) as prometheus:

        def ask(query):
            answer = prometheus.get("/api/v1/query", params={"query": query})
            return answer.raise_for_status().json()["data"]["result"]

        def has_scraped():
            with suppress(httpx.HTTPError):
                return ask("max_over_time(up[1h]) == 1")

        wait_for(has_scraped, "a scrape", 90)
        for expression in (*RULES.values(), *GRAPHED):
            ask(expression.replace("$__rate_interval", "1m"))
            assert selectors(expression)
            # A server has one scheduler. tests/cli/test_kubernetes.py scrapes the other's gauge.
            for selector in selectors(expression) - {"preflight_kubernetes_up"}:
                assert ask(f"last_over_time({selector}[1h])"), selector
