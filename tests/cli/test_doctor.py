"""`preflight doctor` against a real agent and server, and an `scontrol` that prints two files."""

import contextlib
import json
import os
import pwd
import socket
import sys
import time
from types import SimpleNamespace

import pytest

from preflight.checks.facts import gather_facts
from preflight.machine import open_root
from preflight.model.settings import Settings
from preflight.scheduler.protocol import SchedulerError
from preflight.scheduler.slurm.node import parse_nodes
from preflight.scheduler.slurm.scontrol import parse_config
from preflight.simulate.node import make_node
from preflight_cli.doctor import diagnosis
from preflight_cli.doctor.node import try_torch
from tests.support.benchmarks import fake_gpus, python_with
from tests.support.cluster import write_settings
from tests.support.messages import mentions
from tests.support.processes import PREFLIGHT, REPO, preflight, require, wait_for
from tests.support.reports import finding, report_json
from tests.support.server import Server
from tests.support.site import FIRST_RECEIPT_OR_ERROR, install_hook, quoted, write_script

SERVERS_TIME = 1_800_000_000.0
HOST = socket.gethostname().partition(".")[0]


class Installation:
    """A correct installation, except that its agent is not running yet."""

    def __init__(self, folder, server, processes):
        self.folder, self.server, self._processes = folder, server, processes
        self.hooks = install_hook(folder / "libexec").parent
        self.state = folder / "state"
        self.nodes = {"n001": HOST, "n002": "n002"}
        self.slurm = {
            "Epilog": self.hooks / "preflight-epilog",
            "Prolog": self.hooks / "preflight-prolog",
            "PrologEpilogTimeout": 65534,
            "PrologFlags": "Alloc,DeferBatch",
            "SchedulerParameters": "defer,nohold_on_prolog_fail",
            "SlurmUser": f"{pwd.getpwuid(os.geteuid()).pw_name}(0)",
            "SLURM_VERSION": "24.05.3",
        }
        shows = f'cd {quoted(folder)}; case "$*" in *config) cat config ;; *node) cat nodes ;; esac'
        self.settings = {
            "server": server.url,
            "token": server.token("agent", "n001"),
            "node": "n001",
            "bench": False,
            "state_dir": self.state,
            "scontrol": write_script(folder / "scontrol", shows),
        }
        self.config = folder / "preflight.toml"

    def write(self):
        write_settings(self.config, **{k: v for k, v in self.settings.items() if v is not None})
        lines = (f"{key:23} = {value}\n" for key, value in self.slurm.items())
        (self.folder / "config").write_text("".join(lines))
        shown = "NodeName={0}\n   NodeAddr={1} NodeHostName={1}\n   State=IDLE\n\n"
        (self.folder / "nodes").write_text("".join(shown.format(*n) for n in self.nodes.items()))

    def start_agent(self, *flags):
        self.write()
        root = make_node(self.folder / "root", gpus=0, nics=0).root
        agent = self._processes.start("agent", PREFLIGHT, "agent", "--root", root, *flags)
        agent.wait_for_output(FIRST_RECEIPT_OR_ERROR)
        return agent

    def diagnose(self, write=True):
        if write:
            self.write()
        return diagnosis.diagnose().findings

    def problems(self, ignoring=("agent",), write=True):
        found = (n for n in self.diagnose(write) if n.status.is_problem and n.part not in ignoring)
        return [
            f"{result.status.value} {result.part}: {result.message} {result.remedy}"
            for result in found
        ]


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), now=SERVERS_TIME) as server:
        for name in ("n001", "n002"):  # so that no test depends on an earlier one's reports
            server.post(name, findings=[finding("pass")])
        yield server


@pytest.fixture
def site(tmp_path, shared_server, processes, monkeypatch):
    require(root=True)  # the hooks' files must be root's
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(tmp_path / "preflight.toml"))
    monkeypatch.delenv("PREFLIGHT_STATE_DIR")
    # The tests' server has a clock that moves only when it is read.
    monkeypatch.setattr("preflight_cli.doctor.server.CLOCK_WARN_SECONDS", 50)
    set_clock(monkeypatch, SERVERS_TIME)
    return Installation(tmp_path, shared_server, processes)


def set_clock(monkeypatch, now):
    monkeypatch.setattr("preflight_cli.doctor.server.time", SimpleNamespace(time=lambda: now))


def assert_problems(found, *expected):
    assert len(found) == len(expected), found
    for start, *values in expected:
        matching = (each for each in found if each.startswith(start))
        assert any(all(str(value) in each for value in values) for each in matching), found


def test_the_config_of_a_real_cluster_is_read(captures):
    config = parse_config((captures / "slurm/scontrol-show-config-23.02.txt").read_text())
    assert config.words("PrologFlags") == ["Alloc", "Contain"]
    assert config.seconds("PrologEpilogTimeout") == 300
    assert config.values("HealthCheckProgram") == []
    assert config.has("SchedulerParameters", "nohold_on_prolog_fail")
    assert (config.release, len(config.names("SlurmctldHost"))) == ((23, 2), 2)


def test_the_nodes_of_an_old_release_are_read(captures):
    nodes = parse_nodes((captures / "slurm/scontrol-show-node-20.11.txt").read_text())
    assert [(n.flags, n.gpus, n.is_busy) for n in nodes.values()] == [({"MIXED"}, 8, True)] * 2
    for name, node in nodes.items():
        assert (node.host_name, len(node.partitions)) == (name, 8)
        assert (node.boot_time, node.is_drained, node.is_someone_elses) == (None, False, False)


def test_output_that_is_no_config_is_not_taken_for_one_with_nothing_set():
    with pytest.raises(SchedulerError, match="scontrol show config"):
        parse_config("Slurmctld(primary) at head is DOWN\n")


@pytest.mark.slow
def test_a_correct_installation_has_no_problem_and_is_not_changed(site):
    site.start_agent()
    wait_for((site.state / "snapshots.json").exists, "the last file of the agent's first run")
    before = {path: path.stat().st_mtime_ns for path in site.state.iterdir()}
    assert site.problems(ignoring=()) == []
    assert {path: path.stat().st_mtime_ns for path in site.state.iterdir()} == before


@pytest.mark.slow
def test_a_node_in_local_mode_needs_no_server_or_token(site):
    site.settings["token"] = None
    site.start_agent("--local")
    assert site.problems(ignoring=()) == []


def test_the_head_names_slurms_nodes_that_have_never_reported(site):
    site.server.post("n002", findings=[finding("pass")])
    site.nodes = {name: name for name in ("n002", "n003", "n004")}
    site.settings |= {"node": None, "token": site.server.token("reader")}
    assert_problems(site.problems(), ("warn nodes", "n[003-004]"))


def test_a_head_node_needs_no_agent_hook_files_or_torch(site):
    site.server.post("n002", findings=[finding("pass")])
    del site.nodes["n001"]
    site.slurm |= {"Prolog": "/only/on/nodes/preflight-prolog", "Epilog": "/only/on/nodes/*"}
    site.settings |= {"node": None, "bench": True, "token": site.server.token("reader")}
    assert site.problems(ignoring=()) == []
    assert not site.state.exists()


def test_a_health_check_replaces_the_agent_and_the_hooks_if_it_ever_runs(site):
    check = site.hooks / "preflight-healthcheck"
    check.write_bytes((REPO / "deploy/bin/preflight-healthcheck").read_bytes())
    check.chmod(0o755)
    (site.hooks / "preflight").symlink_to(PREFLIGHT)
    site.settings["token"] = None
    site.slurm |= {"Prolog": "(null)", "Epilog": "(null)", "HealthCheckProgram": check}
    site.slurm["HealthCheckInterval"] = "300 sec"
    assert site.problems(ignoring=()) == []
    site.slurm["HealthCheckInterval"] = "0 sec"
    assert_problems(site.problems(), ("fail HealthCheckProgram", "HealthCheckInterval=300"))


@pytest.mark.slow
def test_a_stopped_or_dead_agent_a_pause_and_the_kill_switch_are_each_named(site, monkeypatch):
    monkeypatch.setattr("preflight_cli.doctor.context.AGENT_SECONDS", 0.3)
    agent = site.start_agent()
    agent.process.suspend()
    assert_problems(site.problems(ignoring=()), ("fail agent", "systemctl restart"))
    agent.process.kill()
    agent.process.wait(10)
    for name in ("pause", "off"):
        (site.state / name).touch()
    assert_problems(
        site.problems(ignoring=()),
        ("fail agent", "systemctl enable"),
        ("fail kill switch", "preflight on"),
        ("warn pause", "preflight resume"),
    )


@pytest.mark.slow
def test_an_agent_under_another_name_than_slurms_is_found_out(site):
    site.start_agent("--node", "n002")
    assert_problems(
        site.problems(ignoring=("clock", "mode")),
        ("fail name", "n002", "n001", "--node"),
        ("fail token", "n002", "token create"),
    )


@pytest.mark.parametrize(
    ("nodes", "name", "right"),
    [
        ({"gpu7": f"{HOST}.example.org"}, None, "gpu7"),
        ({f"{HOST}.example.org": ""}, None, f"{HOST}.example.org"),
        ({"n001": "n001"}, "n001.example.org", "n001"),
        ({"n001": "n001"}, "n01", "n001"),
    ],
)
def test_a_name_that_slurm_does_not_know_gets_a_suggestion(site, nodes, name, right):
    site.nodes, site.settings["node"] = nodes, name
    found = site.problems(ignoring=("agent", "token", "clock", "mode"))
    assert_problems(found, ("fail name", f'node = "{right}"'))


@pytest.mark.parametrize(
    ("role", "problem"),
    [(None, "fail token"), ("reader", "fail token"), ("operator", "warn token")],
)
def test_a_node_needs_an_agents_token(site, role, problem):
    site.settings["token"] = role and site.server.token(role)
    assert_problems(site.problems(ignoring=("agent", "clock", "mode")), (problem, "--nodes n001"))


def test_what_a_dead_server_hides_is_unknown_and_the_rest_is_still_checked(site):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        site.settings["server"] = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        site.slurm["Epilog"] = "(null)"
        assert_problems(
            site.problems(),
            ("fail server", site.settings["server"], "systemctl status"),
            *((f"unknown {part}", "server") for part in ("token", "clock", "mode")),
            ("warn Epilog", "Epilog="),
        )


def test_a_clock_that_is_behind_is_named(site, monkeypatch):
    set_clock(monkeypatch, SERVERS_TIME - 590)
    assert_problems(site.problems(), ("fail clock: 10 min behind", "NTP"))


def test_a_tripped_budget_and_a_reconciler_without_slurm_show_on_the_head(site, tmp_path):
    (folder := tmp_path / "other").mkdir()
    settings = {"mode": "enforce", "slurm": True, "scontrol": "/bin/false", "drain_at_least": 0}
    with Server(folder, now=SERVERS_TIME, **settings) as server:
        report = report_json(findings=[finding("fail")])
        server.operator.post("/api/v1/nodes/n001/leave", json={"report": report})
        site.settings |= {"server": server.url, "token": server.token("reader"), "node": None}
        server.post("n002", findings=[finding("pass")])
        del site.nodes["n001"]
        assert_problems(
            site.problems(), ("fail budget", "drains --reset"), ("fail reconciler", "scontrol")
        )


@pytest.fixture
def repair(site, tmp_path):
    """Return a function that points the site at a server with these repair settings."""
    (folder := tmp_path / "other").mkdir()
    site.slurm |= {"RebootProgram": "/bin/true now", "ResumeTimeout": "1800 sec"}
    with contextlib.ExitStack() as stack:

        def serve(*token, **settings):
            usual = {"repair": ["reboot"], "slurm": True, "scontrol": "/bin/false"}
            server = stack.enter_context(Server(folder, now=SERVERS_TIME, **usual | settings))
            site.settings |= {"server": server.url, "token": server.token(*token)}

        yield serve


def test_a_site_without_repair_needs_no_reboot_program_or_token_for_each_node(site):
    site.slurm |= {"RebootProgram": "(null)", "ResumeTimeout": "60 sec"}
    site.settings["token"] = site.server.token("agent", "n[001-002]")
    assert site.problems() == []


@pytest.mark.slow
def test_reboots_need_a_program_that_runs_and_time_to_boot(site, repair):
    repair("agent", "n001", reboot_timeout=900)
    usual = site.slurm | {"ResumeTimeout": "900 sec"}
    site.slurm = usual
    assert site.problems() == []
    for key, value, problem in (
        ("RebootProgram", "(null)", ("fail RebootProgram", "RebootProgram=/sbin/reboot")),
        ("RebootProgram", "/nowhere/reboot -f", ("fail RebootProgram", "/nowhere/reboot")),
        ("RebootProgram", "true", ("fail RebootProgram", "true")),  # Slurm searches no PATH
        ("RebootProgram", site.config, ("fail RebootProgram", f"chmod 755 {site.config}")),
        ("ResumeTimeout", "60 sec", ("warn ResumeTimeout", "60 s", "ResumeTimeout=900")),
    ):
        site.slurm = usual | {key: value}
        assert_problems(site.problems(), problem)


@pytest.mark.slow
def test_the_controllers_reboot_program_is_checked_there_and_for_its_user(site, repair, tmp_path):
    repair("agent", "n001")
    site.slurm["SlurmctldParameters"] = "enable_configless,reboot_from_controller"
    assert site.problems() == []  # it runs on another machine
    site.slurm |= {"SlurmctldHost[0]": HOST, "SlurmUser": "nobody(65534)"}
    assert_problems(site.problems(), ("fail RebootProgram", "/bin/true now", "arguments"))
    site.slurm["RebootProgram"] = "/bin/true"
    assert site.problems() == []
    site.slurm["RebootProgram"] = write_script(tmp_path / "power-cycle", "true")
    site.slurm["RebootProgram"].chmod(0o744)
    assert_problems(site.problems(), ("fail RebootProgram", "nobody", "power-cycle"))


def test_with_repair_a_shared_token_is_named(site, repair):
    repair("agent", "n[001-002]")
    assert_problems(site.problems(), ("warn token", "--nodes n001"))


@pytest.mark.slow
def test_the_server_says_whether_it_can_run_the_repair_command(site, repair, tmp_path):
    command, others = tmp_path / "ticket", ("agent", "token", "reconciler", "nodes")
    repair("reader", repair=["replace"], repair_command=[str(command), "--urgent"])
    site.slurm |= {"RebootProgram": "(null)", "ResumeTimeout": "60 sec"}  # it asks for no reboot
    assert_problems(site.problems(others), ("fail repair_command",))
    command.touch()
    assert_problems(site.problems(others), ("fail repair_command",))
    write_script(command, "true")
    assert site.problems(others) == []


@pytest.mark.slow
def test_broken_settings_hide_nothing_else_and_give_exit_1(site):
    site.slurm["PrologFlags"] = "(null)"
    site.write()
    site.config.write_text(site.config.read_text() + "[[[\n")
    done = preflight("doctor", "--json")
    found = {each["part"]: each["status"] for each in json.loads(done.stdout)["findings"]}
    assert done.returncode == 1
    expected = {"config": "fail", "token": "pass", "PrologFlags": "warn", "torch": "unknown"}
    assert expected.items() <= found.items()


def test_a_command_from_settings_that_others_may_change_is_not_run(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    site.settings["scontrol"] = write_script(tmp_path / "planted", f": >{quoted(tmp_path / 'ran')}")
    site.write()
    site.config.chmod(0o666)
    assert "chmod go-w" in site.problems(write=False)[0]
    assert not (tmp_path / "ran").exists()


def test_a_profiles_file_that_the_server_cannot_read_fails(site, tmp_path):
    (file := tmp_path / "profiles.toml").write_text("[common.gpu]\ncount = 8\n")
    with Server(tmp_path, profiles=file):  # not the shared one, which this would spoil
        pass
    file.write_text("[common.gpu]\ncuont = 8\n")
    with Server(tmp_path, profiles=file) as server:
        site.settings |= {"server": server.url, "token": server.token("agent", "n001")}
        site.write()
        wait_for(lambda: server.get("nodes/n001/standing")["profiles_error"], "it to be read")
        (found,) = (each for each in diagnosis.diagnose().findings if each.part == "profile")
    assert found.status == "fail"
    assert mentions(found.message, "gpu.cuont")


@pytest.mark.slow
def test_a_part_that_hangs_or_breaks_is_unknown_and_hides_no_other(site, monkeypatch):
    monkeypatch.setattr(diagnosis, "TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(diagnosis.server, "check_server", lambda *_: time.sleep(30))
    monkeypatch.setattr(diagnosis.node, "check_name", lambda *_: 1 / 0)
    site.slurm["Prolog"] = "(null)"
    assert_problems(
        site.problems(),
        ("unknown server", "hung"),
        ("unknown name", "zero"),
        ("fail Prolog", "Set"),
    )


@pytest.mark.parametrize(
    "way", ["glob", "several lines", "call", "variable", "folder", "renamed link", "relative"]
)
def test_our_prolog_is_found_however_slurm_reaches_it(site, way, tmp_path, disk_path):
    # The doctor follows no path in a script that is under /dev.
    ours = site.slurm.pop("Prolog")
    folder = (disk_path if way == "folder" else tmp_path) / "prolog.d"
    theirs = write_script(folder / "10-site", "true")
    (folder / "50-gate").symlink_to(ours)
    script = {
        "call": f"{ours} || exit 1",
        "variable": 'exec "$(dirname "$0")"/preflight-prolog',
        "folder": f'for each in {folder}/*; do "$each" || exit; done',
    }
    site.slurm |= {
        "glob": {"Prolog": folder / "*"},
        "several lines": {"Prolog[0]": theirs, "Prolog[1]": ours},
        "renamed link": {"Prolog": folder / "50-gate"},
        "relative": {"Prolog[0]": "prolog.d/50-gate", "SLURM_CONF": site.config},
    }.get(way) or {"Prolog": write_script(site.hooks / "site-prolog", script[way])}
    assert site.problems() == []


@pytest.mark.parametrize(
    ("changes", "problem", "fix"),
    [
        ({"Prolog": "(null)"}, "fail Prolog", "Prolog="),
        (
            {"Prolog[1]": "/nowhere/prolog.d/*"},
            "fail Prolog",
            "/nowhere/prolog.d/*",
        ),
        ({"Prolog": "/bin/true"}, "unknown Prolog", "/bin/true"),
        ({"PrologFlags": "Alloc,Contain"}, "warn PrologFlags", "DeferBatch"),
        ({"SchedulerParameters": "(null)"}, "warn SchedulerParameters", "nohold_on_prolog_fail"),
        ({"PrologEpilogTimeout": 10}, "fail Epilog", "PrologEpilogTimeout=60"),
        ({"PrologTimeout": 3, "EpilogTimeout": 60}, "fail Prolog", "PrologTimeout=60"),
        ({"MessageTimeout": "5 sec"}, "warn Prolog", "MessageTimeout=10"),
        ({"SlurmdUser": "slurm(64030)"}, "fail Prolog", "SlurmdUser=root"),
    ],
)
def test_a_slurm_setting_that_does_not_suit_the_hooks_is_named(site, changes, problem, fix):
    site.slurm |= changes
    assert_problems(site.problems(), (problem, fix))


def test_a_call_that_is_commented_out_is_no_call(site, tmp_path):
    site.slurm["Prolog"] = write_script(tmp_path / "prolog", f"# {site.slurm['Prolog']}")
    assert_problems(site.problems(), ("fail Prolog", site.slurm["Prolog"], "exit code"))


@pytest.mark.parametrize(
    ("harm", "seen", "fix"),
    [
        (lambda hooks: (hooks / "preflight-prolog").unlink(), "missing", "install -D"),
        (lambda hooks: (hooks / "preflight-prolog").chmod(0o644), "executable", "chmod 755"),
        (lambda hooks: (hooks / "preflight-hook-drain").unlink(), "hook-drain", "install -D"),
        (lambda hooks: (hooks / "preflight-hook-client").write_text(""), "release", "install -D"),
        (
            lambda hooks: os.chown(hooks / "preflight-hook-client", 65534, 0),
            "preflight-hook-client",
            "chown root",
        ),
        (lambda hooks: hooks.chmod(0o777), "chown root", "chmod go-w"),
        (lambda hooks: write_script(hooks / "python3", "exit 1"), "python3", "3.8"),
    ],
)
def test_a_damaged_copy_of_the_hooks_is_named(site, harm, seen, fix):
    harm(site.hooks)
    (problem,) = site.problems(ignoring=("agent", "Epilog"))
    assert (problem.startswith("fail Prolog"), seen in problem, fix in problem) == (True,) * 3


@pytest.mark.slow
def test_the_controllers_prolog_needs_a_token_that_reads(site, tmp_path, monkeypatch):
    file = tmp_path / "slurmctld.toml"
    monkeypatch.setattr("preflight_agent.hooks.client.SLURMCTLD_CONFIG", str(file))
    site.slurm["PrologSlurmctld"] = site.hooks / "preflight-prolog-slurmctld"
    assert site.problems() == []  # it runs on another machine
    site.slurm["SlurmctldHost[0]"] = f"{HOST}(192.0.2.1)"
    assert_problems(site.problems(), ("fail PrologSlurmctld", file, "600"))
    write_settings(file, server=site.server.url, token=site.settings["token"])
    assert_problems(site.problems(), ("fail PrologSlurmctld", 403))
    write_settings(file, server=site.server.url, token=site.server.token("reader"))
    assert_problems(site.problems(), ("warn PrologSlurmctld", "--slurm"))
    site.slurm["SlurmUser"] = "nobody(65534)"
    assert_problems(site.problems(), ("fail PrologSlurmctld", "nobody", file))


@pytest.mark.parametrize(
    ("python", "status", "seen"),
    [
        pytest.param(
            python_with(fake_gpus(*range(8))),
            *("pass", [8, "GPUs"]),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            python_with(fake_gpus(0, 1)),
            *("fail", [2, 8, "GPUs"]),
            marks=pytest.mark.slow,
        ),
        ([sys.executable, "-IS"], "fail", ["import", "torch"]),
        (["/nowhere/python"], "fail", ["/nowhere/python"]),
    ],
)
def test_torch_must_see_every_gpu(node, python, status, seen):
    facts = gather_facts(open_root(node.root))
    result = try_torch(facts, Settings(bench_python=python), is_required=True)
    assert (result.status, mentions(result.message, *seen)) == (status, True), result
