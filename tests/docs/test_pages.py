"""The manual says what the code does."""

import json
import re
import sys

import pytest

from preflight import Report, Status
from preflight.checks.catalogue import CATALOGUE
from preflight.checks.host import checks as host
from preflight.checks.profile_loading import load_profile, read_profile_groups
from preflight.model.api import AuditEntry
from preflight.model.heartbeat import Heartbeat
from preflight.model.questions.admission import Admission
from preflight_cli.settings import load_settings
from tests.support import checking
from tests.support.manual import PAGES, blocks
from tests.support.processes import REPO, preflight, run


def test_the_catalogue_is_current():
    generated = run(sys.executable, REPO / "docs/generate_catalogue.py").stdout
    assert (REPO / "docs/reference/catalogue.md").read_text() == generated, (
        "see the top of that page"
    )


def test_every_check_says_what_it_reads_and_why():
    checks = json.loads(preflight("checks", "--json").stdout)["checks"]
    assert len(checks) > 50
    assert [check["id"] for check in checks if not (check["why"] and check["reads"])] == []


@pytest.mark.parametrize("example", blocks("toml"), ids=lambda text: text.split()[0])
def test_toml_examples_load(example, tmp_path, monkeypatch):
    path = tmp_path / "example.toml"
    path.touch(0o600)
    path.write_text(example)
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(path))
    if "[groups." in example:
        assert read_profile_groups(path)
        return
    loaded = load_profile(path) if "[gpu]" in example else load_settings()
    assert loaded.model_fields_set - {"state_dir"}


def test_the_json_examples_are_valid():
    admission, report, heartbeat = blocks("json", [REPO / "docs/reference/api.md"])
    (webhook,) = blocks("json", [REPO / "docs/reference/monitoring.md"])
    assert Admission.model_validate_json(admission).admit
    assert Report.model_validate_json(report).verdict == "fail"
    assert Heartbeat.model_validate_json(heartbeat).same_as == Report.model_validate_json(report).id
    assert AuditEntry.model_validate(json.loads(webhook)["audit"][0]).kind == "drained"


def test_the_python_example_runs():
    example, _ = blocks("python", [REPO / "docs/reference/compatibility.md"])
    assert run(sys.executable, "-c", example).stdout.split()[-1] in list(Status)


@pytest.mark.slow
def test_the_example_of_a_test_against_the_demo_runs():
    _, example = blocks("python", [REPO / "docs/reference/compatibility.md"])
    names = {}
    ask = "    node = httpx.get(f'{demo.address}/api/v1/nodes/n064', trust_env=False).json()"
    exec(f"import httpx\n{example}{ask}", names)
    assert names["node"]["state"] == "blocked"
    assert "n007" in {fault.node for fault in names["demo"].planted}


def test_the_example_of_a_check_passes_its_test(node, monkeypatch):
    names = vars(host) | vars(checking)
    for block in blocks("python", [REPO / "CONTRIBUTING.md"])[:2]:
        exec(block, names)
    monkeypatch.setattr("preflight.checks.catalogue.CATALOGUE", [*CATALOGUE, names["uptime"]])
    assert checking.problems(checking.inspect(node)) == {}
    names["test_a_long_uptime_warns"](node)


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(([^)#]+)", PAGES[0].read_text())
    assert set(PAGES[1:]) - {REPO / path for path in linked} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
