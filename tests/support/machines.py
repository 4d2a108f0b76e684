"""Five machines with real systemd and Slurm, on which a test installs Preflight as root.

Each is a container: its own namespaces and cgroup, and an overlay of this machine's root that is
kept in memory. /home and /etc/slurm are shared by all, as on NFS, and so is the read-only /srv.
Each machine's journal ends up in the `logs` folder of the test's temporary directory.
"""

import contextlib
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.network import must, private_network, require_namespaces
from tests.support.processes import CACHE, REPO, Processes, require, run, wait_for
from tests.support.slurm import (
    SlurmCommands,
    installed_release,
    require_slurm,
    slurm_conf,
    unpacked,
)

NODES = ["n001", "n002", "n003", "n004"]
FIRST_RELEASE = "f310f29"
PIP_SECONDS = 600
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NAMESPACES = ("--mount", "--uts", "--ipc", "--pid", "--cgroup")
# Without these, root on a machine cannot change this one's kernel or clock, or read its logs.
LOST = ("sys_module", "sys_time", "sys_rawio", "syslog", "audit_control", "audit_read")
CONFINED = ("setpriv", "--bounding-set=" + ",".join(f"-{name}" for name in LOST))
JOURNALD = (
    "systemd-journald.service",
    "systemd-journald.socket",
    "systemd-journald-dev-log.socket",
)
TARGETS = ("sysinit", "basic", "network", "network-online", "multi-user")

# It runs as PID 1 of the new namespaces. No unit or generator of this machine is left in sight.
BOOT = """
name=$1 folder=$2 opt=$3 wheels=$4 slurm=$5 checkout=$6; shift 6
mount -t tmpfs tmpfs "$folder/memory"
cd "$folder/memory"
mkdir -m 755 upper work root
mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root
cd root
for own in "$checkout" /dev /run /root /opt /mnt /tmp /var/tmp /var/log /usr/local \
    /etc/systemd/system /lib/systemd/system /lib/systemd/system-generators; do
    mkdir -p ".$own"
    mount -t tmpfs -o mode=755 tmpfs ".$own"
done
mount --bind "$opt" opt
mount --bind "$folder/home" home
mount --bind "$folder/slurm" etc/slurm
mount --bind -o ro "$folder/srv" srv
mount --bind -o ro "$wheels" srv/wheelhouse
[ -z "$slurm" ] || mount --bind -o ro "$slurm" srv/slurm
mount --mkdir --bind "$folder/ssh" run/ssh
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
mount --mkdir -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
pivot_root . .
umount --lazy .
cd /

hostname "$name"
echo "$name" >/etc/hostname
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
cp -R --remove-destination /srv/image/. /
chmod 700 /root
chmod 1777 /tmp /var/tmp
mkdir -p /usr/local/bin /usr/local/sbin "/var/lib/slurm/$name/spool" /var/lib/slurm/controller
chown slurm /var/lib/slurm /var/lib/slurm/controller
install -o munge -m 600 /srv/munge.key /etc/munge/munge.key
exec env -i container=preflight-test "$@" /lib/systemd/systemd --unit=multi-user.target
"""

# A stand-in for ssh, with no options. It passes its standard streams to the other machine's SSHD.
SSH = """\
#!/usr/bin/python3 -IS
import getopt, socket, sys
_, (host, *words) = getopt.getopt(sys.argv[1:], "o:l:nqTx")
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
    if peer.connect_ex("/run/ssh/" + host.removeprefix("root@")):
        print(f"ssh: cannot connect to {host}", file=sys.stderr)
        sys.exit(255)
    socket.send_fds(peer, [" ".join(words).encode() or b"bash"], [0, 1, 2])
    sys.exit(int(peer.recv(8) or 255))
"""
SSHD = f"""\
#!/usr/bin/python3 -IS
import socket, subprocess
peer = socket.socket(fileno=0)
command, (stdin, stdout, stderr), *_ = socket.recv_fds(peer, 1 << 17, 3)
login = dict(cwd="/root", env=dict(PATH="{PATH}", HOME="/root", USER="root"))
code = subprocess.call(["bash", "-c", command], stdin=stdin, stdout=stdout, stderr=stderr, **login)
peer.send(b"%d" % code)
"""

UNITS = {
    "ssh.socket": "[Socket]\nListenSequentialPacket=/run/ssh/%H\nSocketMode=600\nAccept=yes",
    "ssh@.service": "[Service]\nExecStart=/usr/local/sbin/sshd\nStandardInput=socket",
    "munge.service": "[Service]\nType=forking\nUser=munge\nExecStart=munged\n"
    "RuntimeDirectory=munge\nLogsDirectory=munge",
    "slurmctld.service": "[Service]\nExecStart=slurmctld -D\nExecReload=kill -HUP $MAINPID",
    "slurmd.service": "[Service]\nExecStart=slurmd -D $FLAGS\nExecReload=kill -HUP $MAINPID\n"
    "EnvironmentFile=-/etc/default/slurmd\nKillMode=process",
}


@dataclass(frozen=True)
class Machine:
    name: str
    address: str
    pid: int  # of its systemd

    @property
    def launcher(self):
        """A prefix that runs a command as root on this machine, in /home."""
        clean = ("env", "-i", "-C", "/home", f"PATH={PATH}", "HOME=/root", "USER=root")
        return ("nsenter", f"--target={self.pid}", "--net", *NAMESPACES, *CONFINED, *clean)


class Machines:
    """The machines, and what there is to install. The paths that it returns are theirs."""

    def __init__(self, folder, machines, release):
        self._srv, self._machines = folder / "srv", {each.name: each for each in machines}
        self.slurm = SlurmCommands(folder / "home", self["head"], release)

    def __getitem__(self, name):
        return self._machines[name]

    def run(self, name, script, timeout=300, input=""):
        """Run a bash script as root, in /root, and return the process. An error ends it."""
        bash = ("env", "-C", "/root", "bash", "-e", "-o", "pipefail", "-c", script)
        return run(*self[name].launcher, *bash, timeout=timeout, input=input)

    def must(self, name, script, **options):
        """Run a script, assert that it succeeded, and return its standard output."""
        done = self.run(name, script, **options)
        assert done.returncode == 0, f"on {name}: {script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def todays_release(self):
        """Return a copy of the working tree, and its wheel."""
        source = self._srv / "today"
        if not source.exists():
            listed = must("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPO)
            for name in listed.split("\0"):
                if (REPO / name).is_file():
                    (source / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(REPO / name, source / name)
        return self._with_wheel(source)

    def first_release(self):
        """Return the source of the first release, and its wheel."""
        source = self._srv / "first"
        if not source.exists():
            if run("git", "cat-file", "-e", FIRST_RELEASE, cwd=REPO).returncode:
                pytest.skip(f"needs commit {FIRST_RELEASE}; run git fetch --unshallow")
            source.mkdir()
            must("git", "archive", "-o", archive := self._srv / "tar", FIRST_RELEASE, cwd=REPO)
            must("tar", "-xf", archive, "-C", source, "--no-same-permissions")
            archive.unlink()
        return self._with_wheel(source)

    def _with_wheel(self, source):
        if not (source / "dist").exists():
            offline = ("--no-index", "--find-links", _wheelhouse())
            _pip("wheel", "--no-deps", *offline, "--wheel-dir", source / "dist", source)
        (wheel,) = (source / "dist").iterdir()
        return f"/srv/{source.name}", f"/srv/{source.name}/dist/{wheel.name}"


@contextlib.contextmanager
def slurm_machines(folder, release=None, shares_opt=True):
    """Yield `head` and four idle nodes, none of which has Preflight.

    With `shares_opt` the nodes have one /opt, so that only the first has to install a package.
    clush then takes them one at a time, or four pips would write the same files at once.
    """
    require_slurm()
    require("clush", "git", "patchelf", "setpriv", "/lib/systemd/systemd", "/usr/bin/python3")
    require_namespaces(*NAMESPACES, "--fork")
    release = release or installed_release()
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(private_network(["head", *NODES]))
        processes = stack.enter_context(Processes(folder / "logs"))
        files = Path(processes.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        _write_files(files, hosts, unpacked(release), fanout=1 if shares_opt else 64)
        booted = []
        for host in hosts:
            opt = files / ("opt" if shares_opt and host.name in NODES else f"opt-{host.name}")
            opt.mkdir(exist_ok=True)
            booted.append(stack.enter_context(_boot(processes, host, files, opt, release)))
        machines = Machines(files, booted, release)
        for name in ("head", *NODES):
            daemon = "slurmctld" if name == "head" else "slurmd"
            machines.must(name, f"systemctl start ssh.socket munge; systemctl start {daemon}")
        machines.slurm.wait_until_idle(len(NODES))
        machines.slurm.assert_release()
        yield machines


def _write_files(folder, hosts, other_slurm, fanout):
    """Write what the machines share. Each copies `srv/image` over its root."""
    head, *nodes = hosts
    conf = slurm_conf("/var/lib/slurm", head, nodes, "/run/munge/munge.socket.2", user="slurm")
    units = UNITS | {f"{name}.target": "[Unit]\nDescription=Empty" for name in TARGETS}
    units["multi-user.target"] += f"\nWants={' '.join(JOURNALD)}\nAfter={' '.join(JOURNALD)}"
    units |= {name: Path("/lib/systemd/system", name).read_text() for name in JOURNALD}
    addresses = [f"{host.address} {host.name}" for host in hosts]
    image = {f"usr/lib/systemd/system/{name}": text for name, text in units.items()} | {
        "etc/hosts": "\n".join(["127.0.0.1 localhost", *addresses]),
        "etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files",
        "etc/clustershell/clush.conf": f"[Main]\nfanout: {fanout}",
        # Compiling every module would take most of an install's time.
        "etc/pip.conf": "[global]\nno-index = true\nfind-links = /srv/wheelhouse\ncompile = false",
        "usr/local/bin/ssh": SSH,
        "usr/local/sbin/sshd": SSHD,
    }
    if other_slurm:
        libraries = f"/srv/slurm/usr/lib/{platform.machine()}-linux-gnu"
        _relocate(other_slurm, folder / "srv/image/usr/local/bin", libraries)
        conf += f"PluginDir={libraries}/slurm-wlm\n"
        image["etc/default/slurmd"] = "FLAGS=-d /usr/local/bin/slurmstepd"
    files = {f"srv/image/{name}": text for name, text in image.items()} | {
        "srv/munge.key": os.urandom(64).hex(),
        "slurm/slurm.conf": conf,
        "slurm/cgroup.conf": "CgroupPlugin=cgroup/v1",  # nothing uses it, and v2 needs D-Bus
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.rstrip() + "\n")
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)
    for name in ("memory", "home", "ssh", "srv/wheelhouse", "srv/slurm"):
        (folder / name).mkdir()


def _relocate(slurm, folder, libraries):
    """Copy Slurm's programs, so that they need nothing in a home folder, which a unit may hide."""
    for program in shutil.copytree(slurm / "bin", folder).iterdir():
        loader = Path(must("patchelf", "--print-interpreter", program).strip()).name
        paths = ("--force-rpath", "--set-rpath", f"{libraries}/slurm-wlm:{libraries}")
        must("patchelf", "--set-interpreter", f"{libraries}/{loader}", *paths, program)


@contextlib.contextmanager
def _boot(processes, host, files, opt, release):
    with _cgroup(host.namespace) as cgroup:
        join = ("sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', cgroup)
        enter = ("nsenter", f"--net=/run/netns/{host.namespace}", "unshare", *NAMESPACES, "--fork")
        arguments = (host.name, files, opt, _wheelhouse(), unpacked(release) or "", REPO)
        boot = ("sh", "-ec", BOOT, "boot", *arguments, *CONFINED)
        started = processes.start(f"boot-{host.name}", *join, *enter, "--kill-child", *boot)

        def has_booted():
            assert started.process.poll() is None, f"{host.name} did not boot:\n{started.output}"
            for init in started.process.children():
                machine = Machine(host.name, host.address, init.pid)
                is_up = ("systemctl", "is-active", "multi-user.target")
                if init.name() == "systemd" and run(*machine.launcher, *is_up).returncode == 0:
                    return machine
            return None

        try:
            machine = wait_for(has_booted, f"{host.name} to boot", timeout=60)
            try:
                yield machine
            finally:
                journal = run(*machine.launcher, "journalctl").stdout
                (processes.log_folder / f"{host.name}.log").write_text(journal)
        finally:
            started.process.kill()  # and so its systemd, and so all the machine's processes
            started.process.wait(15)


@contextlib.contextmanager
def _cgroup(name):
    """Yield a new cgroup below this process's own, and remove it once its processes have ended."""
    mounts = run("findmnt", "--noheadings", "--list", "--types=cgroup2", "--output=TARGET").stdout
    if not mounts or not os.access(root := mounts.split()[0], os.W_OK):
        pytest.skip("needs a cgroup2 mount that it can write to")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    (cgroup := Path(root, own, name)).mkdir()
    try:
        yield cgroup
    finally:
        wait_for(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), f"{name} to end")
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)


def _wheelhouse():
    """Return a folder with the wheels that Preflight and its build need. It is filled only once."""
    pins = b"".join((REPO / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    folder = CACHE / "preflight-wheels" / hashlib.sha256(pins).hexdigest()[:12]
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            wheels = Path(draft, "wheels")
            _pip("download", "-c", REPO / "constraints.txt", "--dest", wheels, REPO, "hatchling")
            with contextlib.suppress(OSError):  # another test was quicker
                wheels.rename(folder)
    return folder


def _pip(*arguments):
    pip = (sys.executable, "-m", "pip", "--python", "/usr/bin/python3")
    must(*pip, *arguments, timeout=PIP_SECONDS)
