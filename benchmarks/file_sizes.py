"""How the time to read a user's file grows with its size, and what refusing a huge one costs."""

import io
import resource
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from check_speed import PREFLIGHT

from preflight.checks.kernel.probe import probe_kernel_log, with_kernel_log
from preflight.importers.files import read_results
from preflight.importers.import_and_compare import find_stragglers
from preflight.machine import open_machine

MEMORY_CAP = 500 * 10**6
MESSAGES = (
    "audit: type=1400 audit({n}.1:2): operation=open",
    "amdgpu 0000:05:00.0: amdgpu: ring comp_1.{n}.0 uses VM inv eng 1 on hub 0",
    "mlx5_core 0000:19:00.0: a message that no rule knows, number {n}",
    "NVRM: Xid (PCI:0000:27:00): 13, pid={n}, name=python3, Graphics Exception",
)
HEADER = (
    "# nThread 1 nGpus 8\n#  size  count  type  redop  root" + "  time  algbw  busbw #wrong" * 2
)


def syslog(lines: int) -> str:
    def line(n: int) -> str:
        stamp = time.strftime("%b %d %H:%M:%S", time.gmtime(n))
        return f"{stamp} n001 kernel: [{n}.000001] {MESSAGES[n % 4].format(n=n)}\n"

    return "".join(map(line, range(lines)))


def table(rows: int) -> str:
    lines = (f"n{n // 80},gpu{n % 8},gemm,{600 + n % 7},TFLOPS\n" for n in range(rows))
    return "node,component,metric,value,unit\n" + "".join(lines)


def rccl_log(lines: int) -> str:
    rows = (f"{8 << n} {2 << n} float sum -1" + " 9.5 100.0 175.0 0" * 2 for n in range(30))
    debug = "n1:7:8 [0] NCCL INFO Channel 00/0 : 0[5000] -> 1[27000] via P2P/IPC\n" * 66
    run = "\n".join(
        [debug + HEADER, *rows, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 1\n"]
    )
    return run * (lines // 100)


def read_kernel_log(path: Path) -> object:
    return probe_kernel_log(with_kernel_log(open_machine(None), path), None)


def evaluate(path: Path) -> object:
    return find_stragglers(read_results([path]), 6)


def best_time(read: Callable[[Path], object], path: Path) -> float:
    """In this process, since a command's start would hide how the reading grows."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        read(path)
        times.append(time.perf_counter() - start)
    return min(times)


def deep_snapshot() -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("a/" * 40_000 + "b"), io.BytesIO())
    return packed.getvalue()


def error_of(*arguments: str | Path) -> str:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

    start = time.perf_counter()
    command = [PREFLIGHT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, timeout=300)
    said = done.stderr.strip().rpartition(": ")[2]
    return f"{time.perf_counter() - start:.2f} s, exit {done.returncode}: {said}"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "n001.txt")
        for make, read in ((syslog, read_kernel_log), (table, evaluate), (rccl_log, evaluate)):
            seconds = []
            for lines in (20_000, 200_000):
                path.write_text(make(lines))
                seconds.append(best_time(read, path))
            usual, large = seconds
            print(f"{make.__name__:9} {usual:.2f} s, ten times the lines {large / usual:.1f}x")

        path.write_bytes(deep_snapshot())
        print("a path 40,000 folders deep:", error_of("check", "--root", path))
        path.write_text("node,component,metric,value" + ",x" * 30_000_000)
        print("a 60 MB row of columns:", error_of("stragglers", path))
        path.write_text("[" + '{"schema":1},' * 4_600_000 + "{}]")
        print("a 60 MB JSON list:", error_of("stragglers", path))


if __name__ == "__main__":
    main()
