"""The prolog as Slurm runs it, without Slurm. Any exit but 0 would drain the node."""

import os
import signal
import sys
import time

import pytest

from preflight_agent.hooks.client import STATE_DIR
from tests.support.gating import PORT_DOWN
from tests.support.hooks import Hook, assert_admitted
from tests.support.messages import mentions
from tests.support.network import require_namespaces
from tests.support.site import Site, wait_for_first_receipt, write_script

FAULT = PORT_DOWN.removeprefix("pf:")


@pytest.fixture
def hook(tmp_path):
    return Hook(tmp_path / "hook")


@pytest.fixture
def start_agent(processes, node, hook):
    """Starts a server and an agent, then takes a port down, unseen until a prolog asks."""
    processes.are_urgent = True

    def start(mode="enforce"):
        site = Site(processes, mode)
        agent = site.start_agent("n001", hook.state_dir, "--root", node.root, "--interval", 3600)
        assert wait_for_first_receipt(agent) == "healthy"
        node.set_port("ionic_3", up=False)
        return site, agent

    return start


def assert_refused(done):
    assert done.returncode == 1
    assert mentions(done.stderr, "refused", FAULT)


@pytest.mark.slow
def test_a_fault_refuses_the_job_and_a_repair_admits_the_next_in_silence(hook, start_agent, node):
    start_agent()
    assert_refused(hook.run())
    assert mentions(hook.syslog.read_text(), "job 41", "refused", FAULT)
    assert f"update NodeName=n001 State=DRAIN Reason=pf:{FAULT}" in hook.scontrol_calls.read_text()

    node.set_port("ionic_3", up=True)
    done = hook.run()
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.slow
def test_it_needs_no_environment_at_all(hook, start_agent):
    """In a mount namespace, where the default folders and `logger` are the test's own."""
    require_namespaces("--mount")
    start_agent()
    script = """
        mount -t tmpfs none /var/lib && ln -s "$1" /var/lib/preflight || exit 9
        [ ! -d /etc/preflight ] || mount -t tmpfs none /etc/preflight || exit 9
        ! logger=$(command -v logger) || mount --bind "$2" "$logger" || exit 9
        exec env -i "$0"
    """
    own = (hook.prolog, hook.state_dir, hook.folder / "bin/logger")
    hook.python.unlink()  # as in the install guide, the machine's own Python runs the client
    assert_refused(hook.run("unshare", "--mount", "sh", "-c", script, *own, PATH=os.defpath))


@pytest.mark.slow
def test_observe_mode_admits_and_says_what_it_would_have_done(hook, start_agent):
    start_agent("observe")
    assert_admitted(hook.run(), "observe", FAULT)
    assert mentions(hook.syslog.read_text(), "observe", FAULT)
    assert hook.scontrol_calls.read_text() == ""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "stopped"])
@pytest.mark.slow
def test_without_the_server_a_faulty_node_is_admitted(hook, start_agent, ending):
    site, _ = start_agent()
    site.server.process.send_signal(ending)
    assert_admitted(hook.run(), "admitted", FAULT)
    site.server.process.kill()


def test_without_an_agent_the_job_is_admitted(hook):
    assert_admitted(hook.run(), "job 41", "unchecked", "agent")


@pytest.mark.slow
def test_a_stopped_agent_delays_the_job_by_less_than_five_seconds(hook, start_agent):
    _, agent = start_agent()
    agent.process.suspend()
    began = time.monotonic()
    done = hook.run()
    seconds = time.monotonic() - began
    agent.process.resume()
    assert_admitted(done, "unchecked")
    assert seconds < 5


@pytest.mark.slow
def test_the_state_folder_is_read_from_the_settings_file(hook, start_agent, tmp_path):
    start_agent()
    # Should the file be misread, the agent of a real installation is still not asked.
    hook.client.write_text(hook.client.read_text().replace(STATE_DIR, str(tmp_path)))
    config = tmp_path / "preflight.toml"
    for line in ('state_dir = "{}"', "  state_dir='{}'  # it's \"local\"", '"state_dir" = "{}"'):
        config.write_text(f'# state_dir = "/nowhere"\n{line.format(hook.state_dir)}\n')
        assert_refused(hook.run(PREFLIGHT_STATE_DIR="", PREFLIGHT_CONFIG=config))
    assert_admitted(
        hook.run(PREFLIGHT_STATE_DIR=tmp_path, PREFLIGHT_CONFIG=config), "unchecked", "agent"
    )


@pytest.mark.parametrize("code", [0, 1, 2, 74, 75, 76, 124, 127, 255])
def test_only_the_clients_code_75_fails(hook, code):
    hook.client.write_text(f"raise SystemExit({code})")
    assert hook.run().returncode == hook.run(hook.slurmctld).returncode == (1 if code == 75 else 0)
    assert hook.run(hook.epilog).returncode == 0


@pytest.mark.parametrize(
    "source",
    ["def broken(", "import not_installed", "import os; os.kill(os.getpid(), 9)"],
    ids=["syntax error", "exception", "killed"],
)
def test_a_broken_client_admits_and_says_so(hook, source):
    hook.client.write_text(source)
    assert_admitted(hook.run(), "unchecked")
    assert "unchecked" in hook.syslog.read_text()


def test_a_missing_client_admits(hook):
    hook.client.unlink()
    assert_admitted(hook.run(), "unchecked")


def test_a_broken_python_admits(hook):
    hook.python.unlink()
    write_script(hook.python, "echo libpython is missing >&2; exit 1")
    assert_admitted(hook.run(), "libpython is missing")


def test_a_missing_python_admits(hook):
    hook.python.unlink()
    wrapper = hook.prolog.read_text()
    hook.prolog.write_text(wrapper.replace(" python3 ", " removed-python3 "))
    assert_admitted(hook.run(), "127")


def test_when_its_own_python_has_gone_it_uses_any_other(hook):
    hook.python.unlink()
    hook.python.symlink_to("/removed/bin/python3")
    (hook.folder / "bin/python3").symlink_to(sys.executable)
    hook.client.write_text("raise SystemExit(75)")
    assert hook.run().returncode == 1


def test_a_symlink_to_the_prolog_finds_the_client(hook, tmp_path):
    link = tmp_path / "prolog.d/50 preflight"
    link.parent.mkdir()
    link.symlink_to("../hook/preflight-prolog")
    hook.client.write_text("raise SystemExit(75)")
    assert hook.run(link).returncode == 1


@pytest.mark.parametrize(
    ("name", "target", "context", "role"),
    [
        ("50-site", "preflight-epilog", "", "epilog"),
        ("preflight-epilog", "preflight-prolog", "", "epilog"),
        ("50-site", "preflight-prolog-slurmctld", "", "slurmctld"),
        ("50-site", "preflight-prolog", "epilog_slurmd", "epilog"),
        ("50-site", "preflight-prolog", "prolog_slurmctld", "slurmctld"),
        ("before-the-epilog", "preflight-prolog", "prolog_slurmd", "prolog"),
    ],
)
def test_which_hook_it_is_comes_from_slurm_or_else_its_name(
    hook, tmp_path, name, target, context, role
):
    (tmp_path / name).symlink_to(hook.folder / target)
    hook.client.write_text("import sys; print(sys.argv[1])")
    assert hook.run(tmp_path / name, SLURM_SCRIPT_CONTEXT=context).stderr == f"preflight: {role}\n"


def test_a_shell_that_gives_up_half_way_admits(hook):
    hook.prolog.write_text(hook.prolog.read_text().replace("run_client |", "run_client | |"))
    assert hook.run().returncode == 0
