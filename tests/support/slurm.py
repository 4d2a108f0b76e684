"""A real Slurm cluster on one machine.

Every daemon's log is in the `logs` folder of the test's temporary directory.
"""

import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.network import must
from tests.support.processes import CACHE, Processes, require, run, wait_for

RELEASES = ("22.05", "24.11")  # Debian 12's, and Debian 13's

SLURM_CONF = """\
ClusterName=lab
SlurmctldHost={head.name}({head.address})
SlurmUser={user}
AuthType=auth/munge
AuthInfo=socket={munge_socket}
StateSaveLocation={folder}/controller
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n/spool
SlurmdPidFile={folder}/%n/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class SlurmCommands:
    """The commands of a user or an administrator on the head node. They run in `folder`."""

    def __init__(self, folder, head, release):
        self.folder, self._head, self.release, self.environment = folder, head, release, {}

    def must(self, *command):
        return must(*self._head.launcher, *command, env=self.environment, cwd=self.folder).strip()

    def attempt(self, *command):
        """Run a command that may fail, and return it with its output."""
        return run(*self._head.launcher, *command, env=self.environment, cwd=self.folder)

    def submit(self, *flags, script="srun hostname"):
        return Job(self, self.must("sbatch", "--parsable", *flags, f"--wrap={script}"))

    def drained(self):
        """Return the reason of each node that is drained or draining."""
        lines = self.must("sinfo", "--list-reasons", "--noheader", "--Node", "--format=%N %E")
        return dict(line.split(" ", 1) for line in lines.splitlines())

    def wait_until_drained(self, *names):
        """Wait until exactly these nodes are drained, and return their reasons."""

        def reasons():
            return [found] if (found := self.drained()).keys() == set(names) else None

        return wait_for(reasons, f"just {names} to be drained")[0]

    def node(self, name):
        """Return a node's state, such as `IDLE+DRAIN`, and its reason."""
        shown = self.must("scontrol", "show", "node", name)
        reason = re.search(r"^ +Reason=(.*?)(?: \[\S+@\S+\])?$", shown, re.M)
        return re.search(r" State=(\S+)", shown)[1], reason[1] if reason else ""

    def reservations(self):
        shown = self.must("scontrol", "--oneliner", "show", "reservation").splitlines()
        return [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in shown if "=" in line]

    def update_node(self, name, *changes):
        self.must("scontrol", "update", f"NodeName={name}", *changes)

    def wait_until_idle(self, count):
        def idle():
            return self.must("sinfo", "--noheader", "--Node", "--format=%T").split().count("idle")

        wait_for(lambda: idle() == count, f"{count} idle nodes")

    def cancel_jobs(self):
        self.must("scancel", "--user=root")
        wait_for(lambda: not self.must("squeue", "--noheader"), "the queue to empty")

    def assert_release(self):
        versions = [
            self.must("scontrol", "--version").split()[-1],
            re.search(r"SLURM_VERSION += (\S+)", self.must("scontrol", "show", "config"))[1],
            *self.must("sinfo", "--noheader", "--Node", "--format=%v").split(),
        ]
        assert all(version.startswith(f"{self.release}.") for version in versions), versions


class Slurm(SlurmCommands):
    """The daemons too.

    `release` is one of `RELEASES`, or None for whichever this machine has installed.
    """

    def __init__(self, folder, head, release=None):
        super().__init__(folder, head, release or installed_release())
        self.environment["SLURM_CONF"] = folder / "slurm.conf"
        self._unpacked, self.scontrol = unpacked(self.release), shutil.which("scontrol")
        if self._unpacked:
            self.environment["PATH"] = f"{self._unpacked}/bin:{os.environ['PATH']}"
            self.scontrol = f"{self._unpacked}/bin/scontrol"
        self._slurmds = {}

    def start(self, processes, hosts, extra_conf="", **settings):
        """Start the daemons. `settings` are the lines of slurm.conf that `configure` changes."""
        self._usual_settings = settings
        self._write_settings(settings)
        conf = slurm_conf(self.folder, self._head, hosts, self._start_munge(processes))
        conf += f"Include {self.folder}/settings.conf\n"
        if self._unpacked:
            conf += f"PluginDir={self._unpacked}/plugins\n"
        (self.folder / "slurm.conf").write_text(conf + extra_conf)
        (self.folder / "controller").mkdir()
        # Apart, so that even a restarted daemon outlasts the jobs, and the controller the nodes.
        self._controllers = processes.enter_context(Processes(processes.log_folder))
        self._nodes = processes.enter_context(Processes(processes.log_folder, processes.are_urgent))
        self.start_controller()
        for host in hosts:
            (self.folder / host.name / "spool").mkdir(parents=True)
            self.start_slurmd(host)
        self.wait_until_idle(len(hosts))
        self.assert_release()
        processes.callback(self.cancel_jobs)  # a job's slurmstepd would outlive its slurmd

    def start_controller(self):
        """Start slurmctld, in place of any that is running."""
        self._controllers.close()
        # Slurm 24.11 looks up the host of an srun by its name, and stalls while that fails.
        (hosts := self.folder / "hosts").write_text(f"{self._head.address} {self._head.name}\n")
        script = 'mount --bind "$0" /etc/hosts && exec slurmctld -D'
        daemon = (*self._head.launcher, "unshare", "--mount", "sh", "-c", script, hosts)
        started = self._controllers.start("slurmctld", *daemon, env=self.environment)
        started.wait_for_output("Running as")

    def stop_controller(self):
        self._controllers.close()

    def start_slurmd(self, host, has_booted=False):
        """Start a node's slurmd. With `has_booted`, it tells the controller of a new boot time."""
        flags = ["-D", "-N", host.name, *(["-b"] if has_booted else [])]
        if self._unpacked:
            flags += ["-d", self._unpacked / "bin/slurmstepd"]
        self._slurmds[host.name] = self._nodes.start(
            f"slurmd-{host.name}", *host.launcher, "slurmd", *flags, env=self.environment
        )
        self._slurmds[host.name].wait_for_output("slurmd started")

    def stop_slurmd(self, host):
        self._slurmds[host.name].stop()

    def configure(self, **settings):
        """Set lines of slurm.conf, in place of the last call's. None leaves a usual one out."""
        if (wanted := self._usual_settings | settings) != self._settings:
            self._write_settings(wanted)
            self.must("scontrol", "reconfigure")

    def _write_settings(self, settings):
        self._settings = settings
        lines = (f"{key}={value}\n" for key, value in settings.items() if value is not None)
        (self.folder / "settings.conf").write_text("".join(lines) or "#\n")  # or Slurm complains

    def _start_munge(self, processes):
        # A socket's path may be only 107 bytes long, which a test's own folder can exceed.
        folder = Path(processes.enter_context(tempfile.TemporaryDirectory(prefix="munge-")))
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        folder.chmod(0o755)
        files = [f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "socket"
        munged = processes.start("munged", "munged", "--foreground", f"--socket={socket}", *files)
        munged.wait_for_output("Created . work thread")
        return socket


class Job:
    """A job that was submitted with sbatch."""

    def __init__(self, slurm, number):
        self._slurm, self.id = slurm, number

    @property
    def fields(self):
        shown = self._slurm.must("scontrol", "--oneliner", "show", "job", self.id)
        return dict(re.findall(r"(\S+?)=(\S*)", shown))

    @property
    def output(self):
        file = self._slurm.folder / f"slurm-{self.id}.out"
        return file.read_text() if file.exists() else ""

    def wait_for(self, timeout=30, **expected):
        wait_for(
            lambda: expected.items() <= self.fields.items(), f"job {self.id}: {expected}", timeout
        )

    def wait_until_requeued(self):
        self.wait_for(JobState="PENDING", Restarts="1")

    def skip_requeue_delay(self):
        """Skip the two minutes that Slurm makes a requeued job wait."""
        time.sleep(2)  # slurmd kills a job that starts again in the second in which it was revoked
        self._slurm.must("scontrol", "update", f"JobId={self.id}", "StartTime=now")

    def hosts_at_completion(self):
        """Wait for the job, and return the hosts on which the default script ran."""
        self.wait_for(JobState="COMPLETED", timeout=90)
        return sorted(self.output.split())


def slurm_conf(folder, head, hosts, munge_socket, user="root"):
    nodes = "\n".join(f"NodeName={host.name} NodeAddr={host.address} CPUs=1" for host in hosts)
    return SLURM_CONF.format(
        folder=folder, head=head, nodes=nodes, munge_socket=munge_socket, user=user
    )


def unpacked(release):
    """Return the folder that holds this release, or None if it is this machine's own."""
    if release == installed_release():
        return None
    folder = CACHE / f"preflight-slurm-{release}"
    if not folder.is_dir():
        pytest.skip(f"needs Slurm {release} in {folder}; .ci/run puts it there")
    return folder


def installed_release():
    return re.search(r"\d+\.\d+", must("slurmd", "-V"))[0]


def require_slurm():
    require("munged", "slurmctld", "slurmd", "sbatch", root=True)
