"""The perftest engine: measures each rail's PCIe path and NIC with ib_write_bw in loopback."""

import contextlib
import os
import re
import shutil
import socket
import time
from collections import ChainMap
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event

from preflight.bench.outcome import RUN_CHECKS, Outcome, combine, passed, skipped, unknown
from preflight.bench.plan import group_by_numa_node
from preflight.bench.process import POLL_SECONDS, ProcessEnd, ToolRun, run_tool
from preflight.checks.base import Node
from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendors import get_vendor
from preflight.checks.host.probe import parse_cpu_list
from preflight.checks.numa.probe import NUMA_NODES
from preflight.checks.rdma.probe import Port
from preflight.checks.rdma.rails import NO_DEVICE, nearest_gpu, rails
from preflight.checks.rdma.software_checks import DMA_BUF, gpu_direct_methods
from preflight.machine.missing_readings import GapError, known, need
from preflight.model.remedy import Remedy
from preflight.model.units import MIB, format_number

CHECK = "bench.rdma"
PROGRAM = "ib_write_bw"
LOOPBACK = "127.0.0.1"
MESSAGE_BYTES = MIB
QUEUE_PAIRS = 2  # one does not fill every NIC
QUEUE_DEPTH = 16  # ample for messages this large, and quick to drain on a slow port


def measure_loopback(node: Node, seconds: float, timeout: float, cancel: Event) -> Outcome:
    """Measure each active rail for `seconds`, and all of them within `timeout`."""
    deadline = time.monotonic() + timeout
    duration = max(round(seconds), 1)
    try:
        # iWARP connects only through rdma_cm, which 127.0.0.1 does not reach.
        ports = [port for port in rails(node) if port.active and not port.nic.is_iwarp]
    except GapError as error:
        cause = f"cannot tell which rails this node has: {error}"
        return Outcome([unknown(CHECK, cause, RUN_CHECKS)])
    if not ports:
        has_devices = need(node.facts.rdma).ports
        return Outcome([skipped(CHECK, "no active RoCE or IB rail" if has_devices else NO_DEVICE)])
    program = shutil.which(PROGRAM)
    if program is None:
        return Outcome([skipped(CHECK, f"perftest is not installed: no {PROGRAM} on the PATH")])
    program = os.path.abspath(program)
    usage = run_tool([program, "--help"], timeout / 2, cancel).output  # what this build supports

    def measure_in_turn(group: list[Port]) -> dict[str, Outcome]:
        outcomes = {}
        for done, port in enumerate(group):
            now = time.monotonic()  # a rail that hangs must leave time for the others
            rail_deadline = now + (deadline - now) / (len(group) - done)
            pair = _LoopbackPair(program, usage, port, duration, rail_deadline, cancel)
            outcomes[port.name] = _measure_port(pair, node)
        return outcomes

    with ThreadPoolExecutor(len(ports)) as pool:
        by_name = ChainMap(*pool.map(measure_in_turn, group_by_numa_node(ports)))
    return combine(by_name[port.name] for port in ports)


@dataclass(frozen=True)
class _LoopbackPair:
    """A perftest server and its client on one port."""

    program: str
    usage: str
    port: Port
    duration: int
    deadline: float
    cancel: Event

    @property
    def margin(self) -> int:
        """Seconds at each end of the duration in which messages are not counted."""
        return self.duration // 4

    def run(self, options: list[str]) -> ToolRun:
        """Start the server, then the client. Return the side that failed, or else the client."""
        if self.cancel.is_set():
            return ToolRun(ProcessEnd("cancelled"))
        tcp_port, stop = _free_port(), Event()
        argv = [self.program, *options, "-p", str(tcp_port)]
        bind_flag = re.search(r"--(?:bind_)?source_ip", self.usage)
        bind_options = [bind_flag[0], LOOPBACK] if bind_flag else []
        with ThreadPoolExecutor(2) as pool:
            try:
                sides = [pool.submit(self._run_side, [*argv, *bind_options], stop)]
                # The server prints that it is listening, but that output is buffered.
                while self._should_wait(sides) and not _is_listening(tcp_port):
                    time.sleep(POLL_SECONDS)
                if self._should_wait(sides):
                    sides.append(pool.submit(self._run_side, [*argv, LOOPBACK], stop))
                while self._should_wait(sides):
                    time.sleep(POLL_SECONDS)
            finally:
                stop.set()  # a server whose client failed would wait for ever
        runs = [side.result() for side in reversed(sides)]
        # A side that ended by itself has the cause; the other was only stopped by us.
        runs = [run for run in runs if run.ending.how != "cancelled"] or runs
        return next(filter(_problem, runs), runs[0])

    def _should_wait(self, sides: list[Future[ToolRun]]) -> bool:
        """Return whether a side is still running, none has failed, and we were not cancelled."""
        codes = [side.result().ending.exit_code for side in sides if side.done()]
        return len(codes) < len(sides) and set(codes) <= {0} and not self.cancel.is_set()

    def _run_side(self, argv: list[str], stop: Event) -> ToolRun:
        _bind_to_numa_node(self.port)
        run = run_tool(argv, self.deadline - time.monotonic(), stop)
        return replace(run, counted_seconds=self.duration - 2 * self.margin)


def _problem(run: ToolRun) -> str:
    return run.problem or ("" if run.log and run.log.peak_gbs else "moved no data")


def _measure_port(pair: _LoopbackPair, node: Node) -> Outcome:
    """Measure one port from its nearest GPU's memory if possible, or else from host memory."""
    port = pair.port
    options = [
        *("-d", port.nic.name, "-i", str(port.number), *_gid_options(port, node)),
        *("-s", str(MESSAGE_BYTES), "-q", str(QUEUE_PAIRS), "-t", str(QUEUE_DEPTH)),
        *("-D", str(pair.duration), "-f", str(pair.margin), "-F", "--report_gbits"),
    ]
    gpu, gpu_options = _gpu_memory_options(port, node, pair.usage)
    attempt = pair.run([*options, *gpu_options])
    if gpu and _used_another_gpu(attempt.output, gpu):
        gpu, gpu_options = None, []
        attempt = pair.run(options)
    memory = f"the memory of GPU {gpu.address}" if gpu else "host memory"
    if (problem := _problem(attempt)) or attempt.log is None:
        command = " ".join([PROGRAM, *options, *gpu_options])
        advice = f"Run `{command}` by hand, then in a second shell with {LOOPBACK} appended."
        message = f"{PROGRAM} from {memory} {problem}"
        return Outcome([unknown(CHECK, message, Remedy("inspect", advice), port.name)])
    params = {**attempt.log.params, "memory": "gpu" if gpu else "host"}
    run = replace(attempt.log, component=port.name, params=params)
    message = f"{format_number(8 * (run.peak_gbs or 0))} Gb/s in loopback, from {memory}"
    return Outcome([passed(CHECK, message, port.name)], run.measurements())


def _gid_options(port: Port, node: Node) -> list[str]:
    """Choose the GID that jobs use if it is usable, or else the best. InfiniBand needs none."""
    gids, pinned = known(port.gids) or [], node.profile.rdma.gid_index
    if not port.is_roce or not gids:
        return []
    best = max(gids, key=lambda g: (g.usable, g.index == pinned, g.address.ipv4_mapped is not None))
    return ["-x", str(best.index)]


def _gpu_memory_options(port: Port, node: Node, usage: str) -> tuple[Gpu | None, list[str]]:
    """Return the port's nearest GPU and the options that select it, if perftest can use it here."""
    try:
        gpu = nearest_gpu(port, need(node.facts.gpus).devices, node)
        available = gpu_direct_methods(node) if gpu else {}
    except GapError:
        return None, []
    methods = [method for method, works in available.items() if works is True]
    if gpu is None or not methods:
        return None, []
    options = get_vendor(gpu).perftest_options(gpu, need(node.facts.gpus), methods == [DMA_BUF])
    is_supported = all(option.partition("=")[0] in usage for option in options)
    return (gpu, options) if options and is_supported else (None, [])


def _used_another_gpu(output: str, gpu: Gpu) -> bool:
    """Return whether perftest missed the GPU, which *_VISIBLE_DEVICES can renumber or hide."""
    if re.search(r"but found only|Failed to get PCI Bus ID", output):
        return True
    bus_id = re.search(r"PCI Bus ID: 0x([0-9a-f]+)", output)
    return bus_id is not None and int(bus_id[1], 16) != int(gpu.address.split(":")[1], 16)


def _bind_to_numa_node(port: Port) -> None:
    """Bind this thread to the NIC's NUMA node, so that a child takes its memory from there."""
    with contextlib.suppress(OSError, ValueError):
        cpu_list = Path(f"{NUMA_NODES}/node{known(port.nic.numa_node)}/cpulist").read_text()
        cpus = parse_cpu_list(cpu_list.strip())
        os.sched_setaffinity(0, os.sched_getaffinity(0) & set(cpus))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _is_listening(tcp_port: int) -> bool:
    """Look the port up in /proc/net. The server would take a trial connection for its client."""
    listening = re.compile(rf":{tcp_port:04X} 0+:0000 0A ")
    tables = (path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists())
    return any(listening.search(table.read_text()) for table in tables)
