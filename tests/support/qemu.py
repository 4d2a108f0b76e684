"""A real Debian kernel under QEMU, with two NUMA nodes and a soft-RoCE NIC on each.

The guest sees the host's programs and this checkout read-only. It has no network to the outside,
and takes commands through a shared folder.
"""

import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import CACHE, REPO, require, run, wait_for

# Debian's kernel and busybox packages, unpacked there by .ci/run.
PACKAGES = CACHE / "preflight-qemu"
SHARING_MODULES = ("virtio_pci", "9pnet_virtio", "9p")

# rxe0's NIC is behind a switch, and rxe1's is right below its root port.
NICS = {"rxe0": "0000:43:00.0", "rxe1": "0000:81:00.0"}
ROOT_PORTS = {"rxe0": "0000:40:00.0", "rxe1": "0000:80:00.0"}

HARDWARE = """
-accel tcg,thread=single -machine q35 -cpu max -smp 2,sockets=2 -m 1G
-nodefaults -display none -no-reboot -nic none -device intel-iommu,intremap=on
-object memory-backend-ram,id=m0,size=512M -numa node,nodeid=0,cpus=0,memdev=m0
-object memory-backend-ram,id=m1,size=512M -numa node,nodeid=1,cpus=1,memdev=m1
-device pxb-pcie,id=pxb0,bus_nr=64,numa_node=0,bus=pcie.0
-device pxb-pcie,id=pxb1,bus_nr=128,numa_node=1,bus=pcie.0
-device pcie-root-port,id=rp0,bus=pxb0,chassis=1,x-speed=16,x-width=16
-device pcie-root-port,id=rp1,bus=pxb1,chassis=3,x-speed=16,x-width=16
-device x3130-upstream,id=up0,bus=rp0 -device xio3130-downstream,id=dn0,bus=up0,chassis=2
-netdev hubport,id=n0,hubid=0 -netdev hubport,id=n1,hubid=0
-device virtio-net-pci,id=nic0,bus=dn0,netdev=n0,aer=on,romfile=,speed=100000,duplex=full
-device virtio-net-pci,id=nic1,bus=rp1,netdev=n1,aer=on,romfile=,speed=100000,duplex=full
"""

INIT = """#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t tmpfs root /new
share() {{
    mkdir -p "/new$2"
    mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000$3" "$1" "/new$2"
}}
{mounts}
cd /new
mkdir -p proc sys dev etc tmp run
for folder in bin sbin lib lib64; do ln -s usr/$folder $folder; done
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t devtmpfs dev dev
mkdir dev/shm
mount -t tmpfs shm dev/shm
exec switch_root /new /bin/bash /exchange/serve
"""

SERVE = """
export PATH={path}:/usr/sbin:/usr/bin PYTHONDONTWRITEBYTECODE=1
cp -r /exchange/etc /
echo guest >/proc/sys/kernel/hostname
while true; do
    if [ -e /exchange/command ]; then
        mv /exchange/command /exchange/running
        bash -e /exchange/running >/exchange/stdout 2>/exchange/stderr
        echo $? >/exchange/draft
        mv /exchange/draft /exchange/code
    fi
    sleep 0.2
done
"""

SOFT_ROCE = """
modprobe -d {packages} -a virtio_net crc32_generic rdma_rxe rdma_ucm
ip link set lo up
n=0
for address in {addresses}; do
    interface=$(ls /sys/bus/pci/devices/$address/virtio*/net)
    ip link set $interface mtu 9000 up
    ip address add 192.168.$n.1/24 dev $interface
    rdma link add rxe$n type rxe netdev $interface
    n=$((n + 1))
done
"""


class Guest:
    def __init__(self, folder, processes):
        require("qemu-system-x86_64", "cpio", "modprobe", "ip", "rdma", "ib_write_bw")
        kernels = sorted(PACKAGES.glob("boot/vmlinuz-*"))
        if not kernels:
            pytest.skip(f"needs a Debian kernel in {PACKAGES}; .ci/run puts one there")
        self.folder, self.exchange = folder, folder / "exchange"
        self.exchange.mkdir()
        self._qemu = self._boot(kernels[-1], processes)
        packages, addresses = shlex.quote(str(PACKAGES)), " ".join(NICS.values())
        started = self.run(SOFT_ROCE.format(packages=packages, addresses=addresses))
        assert started.returncode == 0, started.stderr

    def run(self, script, timeout=600):
        """The deadline is kept here, since the guest's own clock is not to be trusted."""
        code, console = self.exchange / "code", self.folder / "console.log"
        code.unlink(missing_ok=True)
        (self.folder / "command").write_text(script)
        (self.folder / "command").replace(self.exchange / "command")

        def finished():
            assert self._qemu.process.poll() is None, (
                f"the guest stopped:\n{self._qemu.output}\n"
                + (console.read_text(errors="replace") if console.exists() else "")
            )
            return code.exists()

        wait_for(finished, f"the guest to run {script!r}; see {console}", timeout)
        printed = ((self.exchange / name).read_text() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(script, int(code.read_text()), *printed)

    def monitor(self, command):
        """Does to the guest what only hardware could."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(60)
            connection.connect(str(self.folder / "monitor"))
            _until_prompt(connection)
            connection.sendall(f"{command}\n".encode())
            answer = _until_prompt(connection)
        assert "Error" not in answer, answer

    def _boot(self, kernel, processes):
        shares = _folders_to_share()
        mounts = [
            f"share s{number} {shlex.quote(str(path))} ,ro,cache=loose"
            for number, path in enumerate(shares)
        ]
        init = INIT.format(mounts="\n".join([*mounts, "share exchange /exchange"]))
        initrd = _initrd(self.folder / "initrd", kernel.name.removeprefix("vmlinuz-"), init)
        path = shlex.quote(str(Path(sys.executable).parent))
        (self.exchange / "serve").write_text(SERVE.format(path=path))
        (self.exchange / "etc").mkdir()
        shutil.copy("/etc/os-release", self.exchange / "etc")
        if Path("/etc/libibverbs.d").is_dir():
            shutil.copytree("/etc/libibverbs.d", self.exchange / "etc/libibverbs.d")
        sharing = _share("exchange", self.exchange, "")
        for number, path in enumerate(shares):
            sharing += _share(f"s{number}", path, ",readonly=on")
        return processes.start(
            "qemu",
            "qemu-system-x86_64",
            *HARDWARE.split(),
            *sharing,
            *("-serial", "file:console.log", "-monitor", "unix:monitor,server=on,wait=off"),
            *("-kernel", kernel, "-initrd", initrd),
            *("-append", "console=ttyS0 quiet panic=-1 intel_iommu=on iommu=pt"),
            cwd=self.folder,
        )


def _folders_to_share():
    wanted = {Path("/usr"), REPO, PACKAGES, Path(sys.prefix), Path(sys.base_prefix)}
    return sorted(path for path in wanted if not wanted & set(path.parents))


def _share(tag, path, options):
    """`-virtfs` would put the device on an expander bus, where it does not work."""
    return [
        *("-fsdev", f"local,id={tag},path={path},security_model=none,multidevs=remap{options}"),
        *("-device", f"virtio-9p-pci,fsdev={tag},mount_tag={tag},bus=pcie.0"),
    ]


def _initrd(tree, version, init):
    for name in ("bin", "modules", "new"):
        (tree / name).mkdir(parents=True)
    shutil.copy(next(PACKAGES.glob("**/bin/busybox")), tree / "bin")
    plan = run("modprobe", "-d", PACKAGES, "-S", version, "--show-depends", "-a", *SHARING_MODULES)
    assert plan.returncode == 0, plan.stderr
    modules = (line.split()[1] for line in plan.stdout.splitlines() if line.startswith("insmod"))
    for number, module in enumerate(dict.fromkeys(modules)):
        shutil.copy(module, tree / f"modules/{number:02}-{Path(module).name}")
    (tree / "init").write_text(init)
    (tree / "init").chmod(0o755)
    archive = tree.with_suffix(".cpio")
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    run("cpio", "--create", "--format=newc", "-O", archive, input=names, cwd=tree, check=True)
    return archive


def _until_prompt(connection):
    said = b""
    while not said.endswith(b"(qemu) "):
        chunk = connection.recv(4096)
        assert chunk, "QEMU closed its monitor"
        said += chunk
    return said.decode(errors="replace")
