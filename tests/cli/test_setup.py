"""`preflight setup` under a prefix. tests/system/test_setup.py runs it on a cluster."""

import itertools
import json
import os
import shutil
import socket
import stat
import time
from datetime import timedelta

import click
import pytest
from click.testing import CliRunner

from preflight.model.errors import PreflightError
from preflight.scheduler.slurm.scontrol import parse_config
from preflight_cli import settings as settings_module
from preflight_cli import shipped
from preflight_cli.doctor import diagnosis
from preflight_cli.main import preflight as command
from preflight_cli.settings import load_settings
from preflight_cli.setup import certificates, slurm_conf
from preflight_cli.setup.files import Installation
from preflight_server.store.database import open_database
from preflight_server.store.tokens import find_bearer, list_tokens, revoke_token
from tests.support.certificates import make_certificates, start_tls_server
from tests.support.messages import mentions
from tests.support.processes import PREFLIGHT, preflight, require, run
from tests.support.site import wait_for_first_receipt

PROLOG = "/usr/local/libexec/preflight/preflight-prolog"


def invoke(*words, stdin=None):
    done = CliRunner().invoke(command, list(map(str, words)), stdin, standalone_mode=False)
    if done.exception:
        raise done.exception
    return done.stdout


class Prefix:
    """One machine's files."""

    def __init__(self, root):
        self.root, self.etc = root, root / "etc/preflight"
        self.bundle_file = self.etc / "bundle.json"

    def server(self, *names, nodes="n[001-003]"):
        flags = (flag for name in names or ["localhost"] for flag in ("--name", name))
        return invoke("setup", "server", *flags, "--nodes", nodes, "--prefix", self.root)

    def node(self, bundle, *flags):
        return invoke("setup", "node", bundle, *flags, "--prefix", self.root)

    def files(self):
        found = (path for path in self.root.rglob("*") if path.is_file() and ".db" not in path.name)
        return {path: path.read_bytes() for path in found}

    def bundle(self):
        return json.loads(self.bundle_file.read_text())

    def settings(self, name="preflight"):
        return load_settings(self.etc / f"{name}.toml")

    def database(self):
        return open_database(self.settings("server").database_url)

    def verify(self, ca, *flags):
        require("openssl")
        strictly = "-x509_strict", "-purpose", "sslserver", "-CAfile", ca
        return run("openssl", "verify", *strictly, *flags, self.etc / "server.pem").returncode == 0


@pytest.fixture
def head(tmp_path):
    return Prefix(tmp_path / "head é")


@pytest.fixture
def compute(tmp_path):
    return Prefix(tmp_path / "compute")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def written(output):
    return {line.removeprefix("Wrote ") for line in output.splitlines() if line[:6] == "Wrote "}


def set_up_days_ago(head, days):
    then = certificates._now() - timedelta(days=days)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(certificates, "_now", lambda: then)
        patch.setattr(time, "time", then.timestamp)
        head.server()


@pytest.mark.parametrize("umask", [0o000, 0o077])
def test_secrets_are_private_and_the_rest_is_readable_whatever_the_umask(head, compute, umask):
    usual = os.umask(umask)
    try:
        head.server()
        compute.node(head.bundle_file, "--node", "n001")
    finally:
        os.umask(usual)
    secrets = ("ca.key", "server.key", "bundle.json", "operator.token")
    assert {mode(head.etc / name) for name in secrets} | {mode(compute.etc / "node.token")} == {
        0o600
    }
    assert [mode(compute.etc), mode(compute.etc / "ca.pem")] == [0o755, 0o644]
    assert {mode(hook) for hook in (compute.root / PROLOG[1:]).parent.iterdir()} == {0o755}


def test_each_token_has_its_role_and_the_bundle_holds_no_other_secret(head):
    head.server()
    operator = head.settings().token_file.read_text().strip()
    with head.database() as database, database.read() as connection:
        assert find_bearer(connection, operator).role == "operator"
        tokens = head.bundle()["tokens"]
        assert list(tokens) == ["n001", "n002", "n003"]
        assert all(find_bearer(connection, tokens[node]).is_only_for(node) for node in tokens)
    assert "PRIVATE" not in head.bundle_file.read_text()
    assert operator not in head.bundle_file.read_text()
    server = head.settings("server")
    assert (server.mode, server.insecure_http, server.host) == ("observe", False, "0.0.0.0")


def test_it_names_every_file_that_it_writes_and_shows_no_token(head, compute):
    for machine, output in (
        (head, head.server()),
        (compute, compute.node(head.bundle_file, "--node", "n002")),
    ):
        assert written(output) == set(map(str, machine.files())) - {f"{machine.etc}/setup.json"}
        assert "pf_" not in output


def test_a_node_keeps_only_its_own_token(head, compute):
    head.server()
    compute.node(head.bundle_file, "--node", "n002")
    kept = b"".join(compute.files().values()).decode()
    assert [node for node, token in head.bundle()["tokens"].items() if token in kept] == ["n002"]


def test_under_a_prefix_the_shells_settings_move_nothing_out_of_it(head, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_DB", f"sqlite:///{tmp_path}/other.db")
    monkeypatch.setenv("PREFLIGHT_STATE_DIR", str(tmp_path / "other"))
    head.server()
    assert list(tmp_path.iterdir()) == [head.root]


def test_a_copy_of_live_settings_does_not_lead_out_of_the_prefix(head, compute):
    head.server()
    shutil.copytree(head.etc, compute.etc)
    with pytest.raises(PreflightError, match=r"server\.db"):
        compute.server()


def test_a_second_run_changes_nothing(head, compute):
    head.server()
    compute.node(head.bundle_file, "--node", "n001", "--bench-python", "/opt/torch/python")
    before = head.files(), compute.files()
    assert written(head.server()) == written(compute.node(head.bundle_file)) == set()
    assert (head.files(), compute.files()) == before
    assert compute.settings().bench_python == ["/opt/torch/python"]
    with head.database() as database, database.read() as connection:
        assert len(list_tokens(connection)) == 4


def test_edited_files_are_kept_and_named(head, compute):
    head.server()
    compute.node(head.bundle_file, "--node", "n001")
    edited = [
        *head.etc.glob("*.toml"),
        *head.root.rglob("*.service"),
        *(path for path in compute.files() if path.name != "setup.json"),
    ]
    for path in edited:
        path.write_bytes(path.read_bytes() + b"\n# ours\n")
    output = head.server("other") + compute.node(head.bundle_file)
    assert all(path.read_bytes().endswith(b"# ours\n") for path in edited)
    assert mentions(output, *edited)


def test_flags_that_edited_settings_do_not_follow_are_not_dropped_in_silence(head, compute):
    head.server()
    compute.node(head.bundle_file, "--node", "n001")
    (compute.etc / "preflight.toml").write_text('node = "n001"\n')
    before = compute.files()
    assert mentions(
        compute.node(head.bundle_file, "--bench-python", "/x/py"), "bench_python", "/x/py"
    )
    with pytest.raises(PreflightError, match=r"n001.*n002"):
        compute.node(head.bundle_file, "--node", "n002")
    assert compute.files() == before


@pytest.mark.parametrize("writes", range(7))
def test_a_second_run_finishes_one_that_was_interrupted(head, monkeypatch, writes):
    def echo(message):
        if next(count) == writes:
            raise RuntimeError("interrupted")

    count = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(click, "echo", echo)
        with pytest.raises(RuntimeError):
            head.server("first")
    assert "Kept" not in head.server("second")
    assert head.settings().server == "https://second:8420"
    assert head.verify(head.etc / "ca.pem", "-verify_hostname", "second")


def test_no_line_for_slurm_conf_names_a_hook_that_cannot_run(head, compute):
    head.server()
    compute.node(head.bundle_file, "--node", "n001")
    (compute.root / PROLOG[1:]).chmod(0o644)
    with pytest.raises(PreflightError, match="preflight-prolog"):
        compute.node(head.bundle_file)


def test_a_new_release_replaces_the_files_that_were_not_edited(head, compute, monkeypatch):
    head.server()
    compute.node(head.bundle_file, "--node", "n001")
    (newer := head.root / "prolog").write_text("#!/bin/sh\n")
    monkeypatch.setitem(shipped.HOOKS, "preflight-prolog", newer)
    assert written(compute.node(head.bundle_file)) == {f"{compute.root}{PROLOG}"}


def test_adding_nodes_keeps_the_others_tokens_and_replaces_a_revoked_one(head):
    head.server()
    before = head.bundle()["tokens"]
    with head.database() as database, database.write() as connection:
        revoke_token(connection, before["n002"])
    assert mentions(head.server(nodes="n002,n004"), "n[002,004]")
    after = head.bundle()["tokens"]
    assert {node: after[node] == before.get(node) for node in after} == {
        "n001": True,
        "n002": False,
        "n003": True,
        "n004": False,
    }


def test_on_the_servers_machine_the_agent_has_its_own_token(head):
    head.server()
    head.node(head.bundle_file, "--node", "n001")
    assert written(head.server()) == set()
    assert head.settings().token_file.read_text().strip() == head.bundle()["tokens"]["n001"]


# Certificates


def test_the_certificate_is_for_each_name_and_passes_the_strict_rules_of_newer_pythons(head):
    head.server("fd00::1", "Head.example.org")
    assert head.bundle()["server"] == "https://[fd00::1]:8420"
    head.server("10.0.0.1")
    ca = head.etc / "ca.pem"
    assert head.verify(ca, "-verify_hostname", "head.example.org", "-verify_ip", "fd00::1")
    assert head.verify(ca, "-verify_hostname", "localhost", "-verify_ip", "10.0.0.1")
    assert not head.verify(ca, "-verify_hostname", "other")


@pytest.mark.parametrize(
    ("days", "renewed"),
    [
        (600, set()),
        (700, {"server.pem"}),
        (800, {"server.pem"}),
        (3600, {"server.pem", "ca.pem", "bundle.json"}),
    ],
)
def test_a_renewed_certificate_is_trusted_by_nodes_that_were_not_set_up_again(
    head, tmp_path, days, renewed
):
    set_up_days_ago(head, days)
    nodes_ca = shutil.copy(head.etc / "ca.pem", tmp_path)
    assert set(map(os.path.basename, written(head.server()))) == renewed
    assert head.verify(nodes_ca)
    assert head.verify(head.etc / "ca.pem")


@pytest.mark.parametrize("is_replaced", [False, True])
def test_the_authoritys_key_is_needed_only_for_a_renewal_and_no_other_will_do(head, is_replaced):
    set_up_days_ago(head, 700)
    (head.etc / "ca.key").unlink()
    if is_replaced:
        shutil.copy(head.etc / "server.key", head.etc / "ca.key")
    set_up_days_ago(head, 300)
    before = head.files()
    with pytest.raises(PreflightError, match=r"ca\.key"):
        head.server()
    assert head.files() == before


@pytest.mark.parametrize("is_first_run", [True, False])
def test_the_sites_own_certificate_is_used_and_never_renewed(head, tmp_path, is_first_run):
    site = make_certificates(tmp_path / "site", days=5)
    head.etc.mkdir(parents=True) if is_first_run else head.server()
    for name in ("server.pem", "server.key"):
        shutil.copy(site / name, head.etc)
    (head.etc / "ca.pem").write_text((site / "ca.key").read_text() + (site / "ca.pem").read_text())
    assert mentions(head.server(), "n[001-003]")
    assert (head.etc / "server.pem").read_text() == (site / "server.pem").read_text()
    assert head.bundle()["ca"] == (site / "ca.pem").read_text()


def test_a_certificate_from_a_public_authority_needs_no_ca(head, compute, tmp_path):
    head.etc.mkdir(parents=True)
    for name in ("server.pem", "server.key"):
        shutil.copy(make_certificates(tmp_path / "site") / name, head.etc)
    with pytest.raises(PreflightError, match=r"server\.key"):  # these two are no pair
        head.server()
    shutil.copy(tmp_path / "site/server.pem", head.etc)
    head.server()
    compute.node(head.bundle_file, "--node", "n001")
    assert (compute.settings().server, compute.settings().ca) == ("https://localhost:8420", None)


def test_settings_without_tls_are_refused_with_the_lines_to_add(head):
    head.etc.mkdir(parents=True)
    (head.etc / "server.toml").write_text('host = "0.0.0.0"\ninsecure_http = true\n')
    with pytest.raises(PreflightError, match=r"tls_cert = .*tls_key = "):
        head.server()
    assert list(head.files()) == [head.etc / "server.toml"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("days", "ca_days", "statuses"),
    [(40, 40, ["pass", "pass"]), (20, 40, ["warn", "pass"]), (40, 20, ["pass", "warn"])],
)
def test_the_doctor_warns_before_a_certificate_expires(
    tmp_path, processes, monkeypatch, days, ca_days, statuses
):
    site = make_certificates(tmp_path / "site", days=days, ca_days=ca_days)
    monkeypatch.setenv("PREFLIGHT_SERVER", start_tls_server(processes, site))
    monkeypatch.setenv("PREFLIGHT_CA", str(site / "ca.pem"))
    monkeypatch.setenv("PREFLIGHT_SCONTROL", "/bin/false")
    monkeypatch.setenv("PREFLIGHT_BENCH", "false")
    found = diagnosis.diagnose().findings
    assert [finding.status for finding in found if finding.part == "certificate"] == statuses


def test_a_certificate_that_cannot_be_fetched_is_unknown(monkeypatch):
    monkeypatch.setenv("PREFLIGHT_SCONTROL", "/bin/false")
    monkeypatch.setenv("PREFLIGHT_BENCH", "false")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PREFLIGHT_SERVER", f"https://127.0.0.1:{closed_port.getsockname()[1]}")
        found = diagnosis.diagnose().findings
    assert [finding.status for finding in found if finding.part == "certificate"] == ["unknown"]


# The node's name, and bad input


def test_a_node_is_found_by_its_host_name_or_by_its_name_in_slurm(head, compute, monkeypatch):
    host = socket.gethostname().partition(".")[0]
    head.server(nodes=f"{host},gpu7.example.org")
    compute.node(head.bundle_file)
    assert compute.settings().node is None
    monkeypatch.setenv("PREFLIGHT_NODE", "GPU7")
    compute.node(head.bundle_file)
    assert compute.settings().node == "gpu7.example.org"


def test_a_node_that_is_not_in_the_bundle_is_refused_before_anything_is_written(head, compute):
    head.server()
    with pytest.raises(PreflightError, match=r"n009.*n\[001-003\]"):
        compute.node(head.bundle_file, "--node", "n009")
    assert not compute.root.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bundle_that_went_through_windows_reads_like_a_clean_one(head, compute, encoding):
    head.server()
    (copy := head.root / "copy").write_text(head.bundle_file.read_text(), encoding, newline="\r\n")
    compute.node(copy, "--node", "n001")
    assert (compute.etc / "ca.pem").read_bytes() == (head.etc / "ca.pem").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, -20])
def test_a_bundle_that_was_cut_short_is_refused_without_showing_a_token(head, compute, length):
    head.server()
    words = "setup", "node", "-", "--node", "n001", "--prefix", compute.root
    done = preflight(*words, input=head.bundle_file.read_text()[:length])
    assert done.returncode == 2
    assert "pf_" not in done.stderr
    assert not compute.root.exists()


@pytest.mark.parametrize(
    "flags",
    [
        ("--name", "https://head", "--nodes", "n001"),
        ("--name", "head:8420", "--nodes", "n001"),
        ("--name", "", "--nodes", "n001"),
        ("--name", "head", "--nodes", "n[001-"),
        ("--name", "head", "--nodes", ""),
    ],
)
def test_a_bad_name_or_host_list_writes_nothing(head, flags):
    with pytest.raises((PreflightError, click.BadParameter)):
        invoke("setup", "server", *flags, "--prefix", head.root)
    assert not head.root.exists()


# What it leads to


@pytest.mark.parametrize(
    ("site", "lines"),
    [
        (
            "SLURM_VERSION = 22.05.8\nPrologFlags = Alloc,Contain\nSchedulerParameters = defer",
            {
                "Prolog": f"Prolog={PROLOG}",
                "PrologFlags": "PrologFlags=Alloc,Contain,DeferBatch",
                "SchedulerParameters": "SchedulerParameters=defer,nohold_on_prolog_fail",
            },
        ),
        ("SLURM_VERSION = 21.08.5", {"PrologFlags": "PrologFlags=Alloc"}),
        ("SLURM_VERSION = 24.05.1\nProlog[0] = /site/prolog", {"Prolog": f"Prolog={PROLOG}"}),
        (f"SLURM_VERSION = 24.05.1\nProlog[0] = {PROLOG}", {"Prolog": None}),
    ],
)
def test_the_lines_for_slurm_conf_keep_what_the_site_has_set(head, site, lines):
    installation = Installation(head.root)
    installation.prefix = None
    found = dict(slurm_conf.missing_lines(installation, parse_config(f"SlurmUser = a\n{site}")))
    assert {key: found.get(key) for key in lines} == lines


def test_no_line_replaces_the_sites_prolog_where_slurm_takes_only_one(head):
    config = parse_config("SlurmUser = a\nSLURM_VERSION = 23.11.4\nProlog = /site/prolog")
    line = dict(slurm_conf.missing_lines(Installation(head.root), config))["Prolog"]
    assert line.startswith("#")
    assert mentions(line, "/site/prolog")


def test_token_commands_find_the_servers_own_settings(head, monkeypatch):
    head.server()
    monkeypatch.setattr(settings_module, "SERVER_CONFIG", head.etc / "server.toml")
    assert len(json.loads(invoke("token", "list", "--json"))["tokens"]) == 4


def test_what_root_restores_belongs_to_the_servers_user(head, tmp_path):
    require(root=True)
    head.server()
    invoke("backup", tmp_path / "backup.db", "--db", head.settings("server").database_url)
    (state_dir := tmp_path / "state").mkdir()
    os.chown(state_dir, 65534, 65534)
    invoke("restore", tmp_path / "backup.db", "--db", f"sqlite:///{state_dir}/server.db")
    assert {file.stat().st_uid for file in state_dir.iterdir()} == {65534}


@pytest.mark.slow
def test_an_agent_reports_over_tls_with_the_files_under_a_prefix(head, compute, processes, node):
    head.server()
    on_loopback = {"PREFLIGHT_HOST": "127.0.0.1", "PREFLIGHT_SLURM": "false"}
    _, url = processes.start_server(
        env=on_loopback | {"PREFLIGHT_CONFIG": head.etc / "server.toml"}
    )
    words = "setup", "node", "-", "--node", "n001", "--prefix", compute.root
    assert preflight(*words, input=head.bundle_file.read_text()).returncode == 0

    def settings_of(machine):
        return {"PREFLIGHT_CONFIG": machine.etc / "preflight.toml", "PREFLIGHT_SERVER": url}

    command = PREFLIGHT, "agent", "--root", node.root, "--no-bench"
    assert url.startswith("https://")
    assert wait_for_first_receipt(processes.start("agent", *command, env=settings_of(compute)))
    (listed,) = json.loads(preflight("status", "--json", env=settings_of(head)).stdout)["nodes"]
    assert (listed["name"], listed["state"]) == ("n001", "healthy")
