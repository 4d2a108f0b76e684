"""Loading settings from a file, the environment and flags."""

import re

import pytest

import preflight
from preflight.model.settings import Settings
from preflight_cli.settings import load_settings
from tests.support.processes import REPO


@pytest.fixture
def config(tmp_path, monkeypatch):
    path = tmp_path / "preflight.toml"
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(path))
    return path


def test_flags_override_variables_which_override_the_file(config, monkeypatch):
    config.write_text('node = "file"\ninterval = 1\nport = 1\n')
    monkeypatch.setenv("PREFLIGHT_NODE", "variable")
    monkeypatch.setenv("PREFLIGHT_INTERVAL", "2")
    settings = load_settings(node="flag", interval=None)
    assert (settings.node, settings.interval, settings.port) == ("flag", 2, 1)


def test_a_file_saved_on_windows_reads_like_any_other(config):
    config.write_bytes(b'\xef\xbb\xbfmode = "enforce"\r\n')
    assert load_settings().mode == "enforce"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"intervall = 5", "intervall: .*'interval'"),
        (b"interval = -5", "interval: .* 0"),
        (b"interval = nan", "interval: "),
        (b"host = ''", "host: "),
        (b"profile = '~/mi300x.toml'", "profile: .*path"),
        (b"bench_python = '~/venv/bin/python -I'", "bench_python: .*path"),
        (b"scontrol = '~slurm/bin/scontrol'", "scontrol: .*path"),
        (b"mode = enforce", ".*TOML"),
        ("mode = 'enforce'".encode("utf-16"), ".*UTF-8"),
    ],
)
def test_an_error_names_the_file_and_the_key(config, content, expected):
    config.write_bytes(content)
    with pytest.raises(preflight.PreflightError) as raised:
        load_settings()
    assert re.match(f"{re.escape(str(config))}: {expected}", str(raised.value))


def test_an_error_names_the_environment_variable(monkeypatch):
    monkeypatch.setenv("PREFLIGHT_SERVER", "head:8420")
    with pytest.raises(preflight.PreflightError, match=r"PREFLIGHT_SERVER: .*http://"):
        load_settings()


def test_a_state_folder_that_the_hooks_would_not_find_is_refused(monkeypatch):
    monkeypatch.setenv("PREFLIGHT_STATE_DIR", "~/preflight")
    with pytest.raises(preflight.PreflightError, match=r"state_dir: .*path"):
        load_settings()


def test_a_command_may_be_one_string(monkeypatch):
    monkeypatch.setenv("PREFLIGHT_BENCH_PYTHON", "apptainer exec '/my images/t.sif' python")
    assert load_settings().bench_python == ["apptainer", "exec", "/my images/t.sif", "python"]


def test_every_setting_is_documented():
    manual = (REPO / "docs/reference/configuration.md").read_text()
    assert [key for key in Settings.model_fields if f"| `{key}` |" not in manual] == []
