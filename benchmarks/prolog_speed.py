"""The prolog's time, whole process, beside a peer's command, in one run.

python benchmarks/prolog_speed.py --peer '/path/to/nhc -c six-checks.conf MARK_OFFLINE=0'

Temperatures, power, free memory and the kernel log move before every run, as on a real node.
The fault is a port that goes down. The server is in observe mode, so every job is admitted.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import time
from collections import defaultdict

from gated_node import Lab

from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.simulate.node import NUMA_NODE_KIB, gpu_address
from preflight.simulate.node_files import SimulatedNode
from preflight_agent.hooks.client import ask_agent


def measure(command: list[str], environment: dict[str, str], fault: str = "") -> float:
    """A prolog must name the `fault` if there is one. Any other output means no check."""
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    seconds = time.perf_counter() - start
    if done.returncode or fault not in done.stderr or (done.stderr and not fault):
        sys.exit(f"{shlex.join(command)} did not do its work:\n{done.stdout}{done.stderr}")
    return seconds


def stir(node: SimulatedNode, turn: int) -> None:
    for slot in range(8):
        moving = {"temp2_input": 42_000 + turn % 9 * 1000, "power1_input": 140_000_000 + turn}
        node.write(f"{PCI_DEVICES}/{gpu_address(slot)}/hwmon/hwmon0", moving)
    memory = f"MemTotal: {2 * NUMA_NODE_KIB} kB\nMemAvailable: {2_300_000_000 - turn} kB"
    node.write("/proc", {"meminfo": memory, "uptime": f"{864_000 + turn}.00 6000000.00"})
    with node.path("/dev/kmsg").open("a") as log:
        log.write(f"6,{turn},{turn}000000,-;eth0: renamed from veth{turn}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, type=shlex.split, help="the peer's command")
    parser.add_argument("--runs", type=int, default=100)
    arguments = parser.parse_args()
    with Lab() as lab:
        lab.start_server()
        node = lab.start_node("n001")
        copied = str(lab.install_prolog("copied"))
        beside = str(lab.install_prolog("beside", sys.executable))
        hardware, turn = node.hardware, 0
        times = defaultdict[str, list[float]](list)

        def run(name: str, command: list[str], fault: str = "") -> None:
            nonlocal turn
            time.sleep(0.05)  # for whatever the last run left to be done
            stir(hardware, turn := turn + 1)
            hook = node.hooks_environment | {"SLURM_JOB_ID": str(turn)}
            times[name].append(measure(command, hook if name.startswith("prolog") else {}, fault))

        for _ in range(arguments.runs):  # interleaved, so that a busy moment costs all alike
            run("peer", arguments.peer)
            run("python3 -IS -c pass", ["python3", "-IS", "-c", "pass"])
            run("prolog, no vital file changed", [copied])
            run("prolog, the same with the environment's Python", [beside])
            hardware.write("/sys/class/net/benic1p1", {"mtu": 9000 + turn % 97})
            run("prolog, a vital file changed", [copied])
            hardware.set_port("ionic_3", up=False)
            run("prolog that first meets a fault", [copied], "would have refused for rdma.link")
            run("prolog while that fault stands", [copied], "would have refused for rdma.link")
            hardware.set_port("ionic_3", up=True)
            run("prolog that first meets the repair", [copied])
            ask_agent(node.hooks_environment["PREFLIGHT_STATE_DIR"], "yield\n", 10)
            time.sleep(0.5)  # for the full check run that this starts
            run("prolog after the repair was reported", [copied])

    peer = statistics.median(times["peer"])
    print(f"{'':48}{'best':>10}{'median':>10}{'90th':>10}{'peer/this':>11}")
    for name, each in times.items():
        median, slow = statistics.median(each), statistics.quantiles(each, n=10)[-1]
        figures = "".join(f"{seconds * 1e3:7.1f} ms" for seconds in (min(each), median, slow))
        print(f"{name:48}{figures}{peer / median:10.1f}x")


if __name__ == "__main__":
    main()
