"""Real Slurm, gated by a real server, agents and the shipped hooks.

Starting one takes seconds, so a module's tests share it, and each begins with `reset`.
"""

import contextlib
import json
import re
import shutil
import sqlite3
import sys
import uuid
from functools import partial

import httpx

from preflight.checks.gpu.kfd_probe import KFD_NODES
from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.simulate.node import CPU_NODES, gpu_address, make_node, set_library_output
from preflight_agent.hooks.client import ask_agent
from preflight_server.draining.decisions import BUDGET_KEY
from preflight_server.store.database import open_database
from preflight_server.store.tables import metadata
from preflight_server.store.tokens import create_token
from tests.support.messages import mentions
from tests.support.network import private_network
from tests.support.processes import LISTENING, PREFLIGHT, REPO, Processes, run, wait_for
from tests.support.reboots import REBOOT_PROGRAM, Power
from tests.support.site import (
    FIRST_RECEIPT_OR_ERROR,
    divert_syslog,
    install_hook,
    quoted,
    write_script,
)
from tests.support.slurm import Slurm, require_slurm

ALL = ["n001", "n002", "n003", "n004"]
SHIPPED_FOLDER = "/usr/local/libexec/preflight"
SERVER_SETTINGS = {"mode": "enforce", "slurm": True, "debounce": 0}
SIMULATED_AGENT = ("env", "-C", REPO, sys.executable, "-m", "tests.support.simulated_agent")
LAST_SLOT = 7
LOST_GPU = gpu_address(LAST_SLOT)

# The machines share one filesystem, so each must be told which files are its own. PATH holds
# nothing but the `logger` that keeps the test out of this machine's syslog.
SHIM = """\
node={folder}/${{SLURMD_NODENAME:-head}}
if [ -e "$node/hold" ] && [ "$SLURM_SCRIPT_CONTEXT" != epilog_slurmd ]; then
    : >"$node/held"
    /usr/bin/timeout 30 /bin/sh -c 'while [ -e "$0" ]; do /bin/sleep 0.05; done' "$node/hold"
fi
export PREFLIGHT_STATE_DIR="$node/state" PREFLIGHT_CONFIG="$node/preflight.toml" PATH="$node/bin"
export SLURM_CONF={folder}/slurm.conf
exec {hook} {arguments}"""


def write_settings(path, **settings):
    lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items())
    path.write_text("".join(lines))
    path.chmod(0o600)


class Machine:
    """One host of the cluster, with its own settings, state folder and syslog."""

    def __init__(self, folder, host, slurm):
        self.folder, self.host, self.name = folder / host.name, host, host.name
        self.config, self.state = self.folder / "preflight.toml", self.folder / "state"
        self.syslog = divert_syslog(self.folder / "bin")
        self.state.mkdir()
        self.environment = slurm.environment | {
            "PREFLIGHT_CONFIG": self.config,
            "PREFLIGHT_STATE_DIR": self.state,
        }
        self.hardware = self.agent = self.power = self.token = None
        self.agent_command, self.agent_settings = (PREFLIGHT,), ""  # as it was last started
        self._lost_files = {}

    def preflight(self, *arguments, env=None, **options):
        variables = self.environment | (env or {})
        return run(*self.host.launcher, PREFLIGHT, *arguments, env=variables, **options)

    def set_port(self, *, up, check_now=True):
        self.hardware.set_port("ionic_3", up=up)
        if check_now:
            self.check_now()

    def lose_gpu(self, check_now=True):
        """Take `LOST_GPU` off the PCI bus and out of the driver. The others lose a link each."""
        others = range(LAST_SLOT)
        for path in (
            f"{PCI_DEVICES}/{LOST_GPU}",
            f"{KFD_NODES}/{CPU_NODES + LAST_SLOT}",
            *(f"{KFD_NODES}/{CPU_NODES + slot}/io_links/{LAST_SLOT}" for slot in others),
        ):
            file = self.hardware.path(path)
            self._lost_files[file] = file.rename(self.folder / f"lost-{len(self._lost_files)}")
        links = {gpu_address(slot): {"links": "XUUUUUUD"} for slot in others}
        set_library_output(self.hardware, "amdsmi", links, count=LAST_SLOT)
        if check_now:
            self.check_now()

    def restore_gpu(self):
        """Put back the GPU that was lost, if one was."""
        if self._lost_files:
            set_library_output(self.hardware, "amdsmi")
        while self._lost_files:
            file, kept = self._lost_files.popitem()
            kept.rename(file)

    def start_kernel(self, uptime):
        """Give the simulated node a new boot id and kernel log. Its uptime then stands still."""
        proc = {"uptime": f"{uptime}.00 0.00", "sys/kernel/random/boot_id": uuid.uuid4()}
        self.hardware.write("/proc", proc)
        self.hardware.write("/dev", {"kmsg": "5,0,0,-;Linux version 6.8.0-60-generic"})

    def check_now(self):
        """Trigger a check run. On simulated nodes these are costly, so they run only on demand."""
        if self.hardware and _is_running(self.agent):
            ask_agent(str(self.state), "yield\n", 30)

    @contextlib.contextmanager
    def prolog_paused(self):
        """Pause prologs at their first line. Yield a function that waits for one to get there."""
        hold, held = self.folder / "hold", self.folder / "held"
        hold.touch()
        try:
            yield lambda: wait_for(held.exists, f"a prolog on {self.name}")
        finally:
            hold.unlink()
            held.unlink(missing_ok=True)


class Cluster:
    """Slurm, a server on the head node, and an agent on each compute node."""

    def __init__(self, folder, processes, hosts, is_simulated, release):
        self.folder, self.processes = folder, processes
        self.slurm = Slurm(folder, hosts[0], release)
        self.head, *nodes = (Machine(folder, host, self.slurm) for host in hosts)
        self.nodes = {node.name: node for node in nodes}
        for node in nodes if is_simulated else ():
            node.hardware = make_node(node.folder / "root", node.name)
            node.power = Power(
                node.folder, partial(self._shut_down, node), partial(self._boot, node)
            )
        self.url, self.database = f"http://{self.head.host.address}:8420", folder / "server.db"
        with open_database(f"sqlite:///{self.database}") as database, database.write() as writing:
            for node in nodes:
                node.token = create_token(writing, "agent", node.name)
            self.shared_token = create_token(writing, "agent", "n[001-004]")
            self.token = create_token(writing, "operator")
        self.server = self._serving = None
        self._calls = folder / "scontrol-calls"
        self._thread = processes.enter_context(self.head.host.thread())
        headers = {"Authorization": f"Bearer {self.token}"}
        client = httpx.Client(
            base_url=f"{self.url}/api/v1", headers=headers, trust_env=False, timeout=30
        )
        self._http = processes.enter_context(client)

    def reset(self, **server_settings):
        """Remove all jobs, drains, reservations, faults and reboots, and any changed settings."""
        if self._serving and self._serving.get("repair"):  # or it could start one meanwhile
            self.server.stop()
            self._delete_records()
            for node in self.nodes.values():  # or they would not retake those snapshots
                node.agent.stop()
                (node.state / "snapshots.json").unlink(missing_ok=True)
        for node in self.nodes.values():
            if node.power:
                self._cancel_reboot(node)
                node.power.reset(partial(self._reinstall, node))
        self.slurm.cancel_jobs()
        self.slurm.configure()
        for reservation in self.slurm.reservations():
            self.slurm.must("scontrol", "delete", f"reservation={reservation['ReservationName']}")
        operator = {"server": self.url, "token": self.token, "scontrol": self.slurm.scontrol}
        write_settings(self.head.config, **operator)
        for node in self.nodes.values():
            self.configure(node)
            if node.hardware:
                node.set_port(up=True, check_now=False)
                node.restore_gpu()
            if _is_running(node.agent):
                node.agent.process.resume()
                if (node.agent_command, node.agent_settings) != (
                    (PREFLIGHT,),
                    node.config.read_text(),
                ):
                    node.agent.stop()
        self.start_agents(*(n for n in self.nodes.values() if not _is_running(n.agent)))
        if not _is_running(self.server) or self._serving != SERVER_SETTINGS | server_settings:
            self.serve(**server_settings)
        wait_for(self._clear_state, "a clean start", timeout=60)
        for file in (
            self._calls,
            *(machine.syslog for machine in (self.head, *self.nodes.values())),
        ):
            file.write_text("")

    def _cancel_reboot(self, node):
        if "REBOOT_REQUESTED" in self.slurm.node(node.name)[0]:
            self.slurm.must("scontrol", "cancel_reboot", node.name)

    def _shut_down(self, node):
        self.slurm.stop_slurmd(node.host)
        node.agent.stop()

    def _boot(self, node):
        node.start_kernel(uptime=30)
        self.start_agents(node, command=node.agent_command)  # its unit comes before slurmd's
        self.slurm.start_slurmd(node.host, has_booted=True)

    def _reinstall(self, node):
        """Make a node that was rebooted like one that never was, but for its stopped agent."""
        self._shut_down(node)
        shutil.rmtree(node.state)
        node.state.mkdir()
        node.start_kernel(uptime=864000)
        if "DOWN" in self.slurm.node(node.name)[0]:
            self.slurm.update_node(node.name, "State=RESUME")
        self.slurm.start_slurmd(node.host)
        wait_for(lambda: "NOT_RESPONDING" not in self.slurm.node(node.name)[0], "its registration")

    def _delete_records(self):
        with contextlib.closing(sqlite3.connect(self.database, timeout=30)) as database, database:
            for table in reversed(metadata.sorted_tables):
                if table.name not in ("tokens", "uptime", "notes"):
                    database.execute(f"DELETE FROM {table.name}")
            database.execute("DELETE FROM notes WHERE name = ?", [BUDGET_KEY])

    def _clear_state(self):
        """Clear the state, and return whether it stayed clear. A late report may undo it."""
        self._delete_records()
        if drained := self.slurm.drained():
            self.slurm.update_node(",".join(drained), "State=RESUME")
        for node in self.nodes.values():
            node.check_now()
        wait_for(lambda: list(self.states()) == ALL, "every node to report")
        is_clean = not any(entry["kind"] != "state" for entry in self.get("audit")["audit"])
        return is_clean and not self.get("drains")["drains"] and not self.slurm.drained()

    def configure(self, node, /, **settings):
        """Write a node's settings, for its agent's next start."""
        usual = {"server": self.url, "token": node.token, "settle": 0.5, "bench": False}
        # Unless `scontrol` is set, Slurm is not told of simulated nodes.
        usual |= {"scontrol": self.slurm.scontrol, "interval": 200 if node.hardware else 1}
        write_settings(node.config, **usual | settings)

    def serve(self, **settings):
        """Restart the server, with an `scontrol` that records each call."""
        if self.server:
            self.server.stop()
        self._serving = SERVER_SETTINGS | settings
        real = quoted(self.slurm.scontrol)
        write_script(self.folder / "squeue", f'exec "$(dirname {real})/squeue" "$@"')
        script = f'printf "%s\\n" "$*" >>{quoted(self._calls)}\nexec {real} "$@"'
        fixed = {
            "host": self.head.host.address,
            "insecure_http": True,
            "db": f"sqlite:///{self.database}",
            "scontrol": write_script(self.folder / "scontrol", script),
        }
        write_settings(config := self.folder / "server.toml", **fixed | self._serving)
        command = (*self.head.host.launcher, PREFLIGHT, "server")
        environment = self.head.environment | {"PREFLIGHT_CONFIG": config}
        self.server = self.processes.start("server", *command, env=environment)
        self.server.wait_for_output(LISTENING)

    def kill_server(self):
        self.server.process.kill()
        self.server.process.wait(10)

    def restart_server(self):
        """Start the server again, with the settings that it had."""
        self.serve(**self._serving)

    def start_simulated_benchmarks(self, *nodes, **settings):
        """Restart these agents so that they check every second, benchmark, and retest at once."""
        for node in nodes:
            self.configure(node, **{"bench": True, "interval": 1, "retest_after": 1} | settings)
        self.start_agents(*nodes, command=SIMULATED_AGENT)

    def start_agents(self, *nodes, command=(PREFLIGHT,)):
        for node in nodes:
            if node.agent:
                node.agent.stop()
            node.agent_command, node.agent_settings = command, node.config.read_text()
            root = ("--root", node.hardware.root) if node.hardware else ()
            words = (*node.host.launcher, *command, "agent", *root)
            node.agent = self.processes.start(f"agent-{node.name}", *words, env=node.environment)
        for node in nodes:
            node.agent.wait_for_output(FIRST_RECEIPT_OR_ERROR)

    @contextlib.contextmanager
    def slurm_with(self, key, more=""):
        """Enable one of the optional lines of the shipped slurm.conf while the block runs."""
        conf = self.folder / "preflight.conf"
        usual = conf.read_text()
        try:
            conf.write_text(usual.replace(f"#{key}=", f"{key}=") + more)
            if key == "PrologSlurmctld":  # which Slurm 22.05 notices only at its start
                self.slurm.start_controller()
            self.slurm.must("scontrol", "reconfigure")
            yield
        finally:
            conf.write_text(usual)
            self.slurm.must("scontrol", "reconfigure")

    def preflight(self, *arguments):
        """Run a command as the operator on the head node, and return its output."""
        done = self.head.preflight(*arguments)
        assert done.returncode in (0, 1), done.stderr
        return done.stdout

    def call(self, method, path, **options):
        answer = self._thread.submit(self._http.request, method, path, **options).result()
        assert answer.is_success, answer.text
        return answer.json()

    def get(self, path, **params):
        return self.call("GET", path, params=params)

    def states(self):
        return {node["name"]: node["state"] for node in self.get("nodes")["nodes"]}

    def drains(self):
        return {drain["node"]: drain for drain in self.get("drains")["drains"]}

    def wait_for_note(self, name, *values):
        """Wait until the node's note in `preflight drains` has these values."""
        what = f"a note with {values} on {name}"
        wait_for(lambda: mentions(self.drains().get(name, {}).get("note", ""), *values), what)

    def audit(self, kind):
        """Return the node and message of each audit entry of this kind, oldest first."""
        entries = reversed(self.get("audit", limit=500)["audit"])
        return [(each["node"], each["message"]) for each in entries if each["kind"] == kind]

    def updates(self, command="update"):
        """Return the server's calls of this `scontrol` command since the reset."""
        return [call for call in self._calls.read_text().splitlines() if call.startswith(command)]

    def break_port(self, *names):
        """Take a port down on each node, and wait until the server knows."""
        for name in names:
            self.nodes[name].set_port(up=False)
        wait_for(lambda: {self.states()[name] for name in names} == {"blocked"}, "the reports")

    def wait_for_reports(self, name, count):
        def latest():
            return self.get(f"nodes/{name}")["last_report"]

        for _ in range(count):
            before = latest()
            self.nodes[name].check_now()
            wait_for(lambda before=before: latest() != before, f"a report from {name}")


def _is_running(started):
    return started is not None and started.process.poll() is None


@contextlib.contextmanager
def gated_cluster(folder, is_simulated=True, release=None):
    """Start four nodes, each with a slurmd and an agent on a simulated MI300X or this host."""
    require_slurm()
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(private_network(["head", *ALL]))
        processes = stack.enter_context(Processes(folder / "logs", are_urgent=is_simulated))
        cluster = Cluster(folder, processes, hosts, is_simulated, release)
        _install_hooks(folder)
        reboot = write_script(folder / "reboot", REBOOT_PROGRAM.format(folder=quoted(folder)))
        include = f"Include {folder}/preflight.conf\n"
        cluster.slurm.start(processes, hosts[1:], include, RebootProgram=reboot)
        for node in cluster.nodes.values() if is_simulated else ():
            stack.enter_context(node.power.watching())
        yield cluster


def _install_hooks(folder):
    """Install the shipped slurm.conf lines, with a shim in front of each hook."""
    libexec = install_hook(folder / "libexec").parent
    shutil.copy(REPO / "deploy/bin/preflight-healthcheck", libexec)
    (libexec / "preflight").symlink_to(PREFLIGHT)

    def shim(line):
        comment, key, name = line.groups()
        assert (libexec / name).exists()
        root = '--root "$node/root"' if key == "HealthCheckProgram" else ""
        text = SHIM.format(folder=quoted(folder), hook=quoted(libexec / name), arguments=root)
        return f"{comment}{key}={write_script(folder / key, text)}"

    conf = (REPO / "deploy/slurm/preflight.conf").read_text()
    conf = re.sub(rf"^(#?)(\w+)={SHIPPED_FOLDER}/(\S+)", shim, conf, flags=re.M)
    eager = r"\g<0>,batch_sched_delay=0,bf_interval=1"  # or every job waits for seconds
    conf = re.sub("^SchedulerParameters=.*", eager, conf, flags=re.M)
    (folder / "preflight.conf").write_text(conf)
