"""The site's own check scripts."""

import json

import pytest

from preflight import Report
from tests.support.checking import only_finding
from tests.support.processes import preflight, require


@pytest.fixture
def config(tmp_path, monkeypatch):
    path = tmp_path / "preflight.toml"
    path.touch(0o600)
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(path))
    return path


def site_report(*flags, **options):
    result = preflight("check", "--only", "site", "--json", *flags, **options)
    return Report.model_validate_json(result.stdout)


@pytest.mark.slow
def test_scripts_are_evaluated_by_their_nagios_exit_codes(config):
    config.write_text(
        """[scripts]
        fine = "sh -c 'echo OK: 3 fans \\\\| rpm=9000; echo more'"
        warning = "sh -c 'exit 1'"
        critical = "sh -c 'echo fan 2 stopped >&2; exit 2'"
        unsure = "sh -c 'exit 3'"
        missing = "/no/such/script"
        nhc = { command = "false", severity = "fail" }
        slow = { command = "sleep 600", timeout = 0.3, severity = "fail" }
        chatty = "yes"
        daemonising = "sh -c 'sleep 5 & echo started'"
        """
    )
    report = site_report()
    assert {f.check.removeprefix("site."): f.status for f in report.findings} == {
        "fine": "pass",
        "warning": "warn",
        "critical": "fail",
        "unsure": "unknown",
        "missing": "unknown",
        "nhc": "fail",
        "slow": "unknown",
        "chatty": "unknown",
        "daemonising": "pass",
    }
    assert only_finding(report, "site.fine").message == "OK: 3 fans"
    assert only_finding(report, "site.critical").message == "fan 2 stopped"


@pytest.mark.slow
def test_a_script_gets_the_c_locale_and_not_our_token(config):
    config.write_text("""scripts.env = "sh -c 'echo $LC_ALL/$PREFLIGHT_TOKEN/'" """)
    report = site_report(env={"LC_ALL": "de_DE.UTF-8", "PREFLIGHT_TOKEN": "pf_secret"})
    assert only_finding(report, "site.env").message == "C//"


@pytest.mark.slow
def test_no_script_runs_under_a_root(config, node, tmp_path):
    config.write_text(f"scripts.touch = {json.dumps(['touch', str(tmp_path / 'ran')])}")
    assert site_report("--root", node.root).findings == []
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_root_runs_nothing_from_a_file_that_others_may_change(config):
    require(root=True)
    config.write_text('scripts.fine = "true"')
    config.chmod(0o666)
    result = preflight("check")
    assert (result.returncode, "chmod go-w" in result.stderr) == (2, True)
