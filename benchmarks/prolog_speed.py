"""The prolog's time, whole process, beside a peer's command, in one run.

python benchmarks/prolog_speed.py --peer '/path/to/nhc -c six-checks.conf MARK_OFFLINE=0'

Temperatures, power, free memory and the kernel log move before every run, as on a real node.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from gated_node import Lab

from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.simulate.node import NUMA_NODE_KIB, gpu_address
from preflight.simulate.node_files import SimulatedNode


def measure(command: list[str], environment: dict[str, str]) -> float:
    """A prolog that prints anything did not check the node."""
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    seconds = time.perf_counter() - start
    if done.returncode or done.stderr:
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
        turn = 0

        def prolog(path: str) -> float:
            return measure([path], node.hooks_environment | {"SLURM_JOB_ID": str(turn)})

        def after_a_change() -> float:
            node.hardware.write("/sys/class/net/benic1p1", {"mtu": 9000 + turn % 97})
            return prolog(copied)

        runs: dict[str, Callable[[], float]] = {
            "peer": lambda: measure(arguments.peer, {}),
            "prolog, the machine's Python": lambda: prolog(copied),
            "prolog, the environment's Python": lambda: prolog(beside),
            "prolog, after a vital file changed": after_a_change,
            "python3 -IS -c pass": lambda: measure(["python3", "-IS", "-c", "pass"], {}),
        }
        times: dict[str, list[float]] = {name: [] for name in runs}
        prolog(copied)  # an agent's first prolog runs every check
        for _ in range(arguments.runs):  # interleaved, so that a busy moment costs all alike
            for name, run in runs.items():
                time.sleep(0.05)  # for whatever the last run left to be done
                stir(node.hardware, turn := turn + 1)
                times[name].append(run())

    peer = statistics.median(times["peer"])
    print(f"{'':36}{'best':>10}{'median':>10}{'90th':>10}{'peer/this':>11}")
    for name, each in times.items():
        median, slow = statistics.median(each), statistics.quantiles(each, n=10)[-1]
        figures = "".join(f"{seconds * 1e3:7.1f} ms" for seconds in (min(each), median, slow))
        print(f"{name:36}{figures}{peer / median:10.1f}x")


if __name__ == "__main__":
    main()
