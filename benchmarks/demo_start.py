"""How long `preflight demo` takes to be ready, and what it costs while it runs."""

import subprocess
import sys
import time
from statistics import median

import psutil

RUNS, IDLE_SECONDS = 3, 20
COMMAND = [sys.executable, "-m", "preflight_cli"]


def one_start() -> tuple[float, float, float, float]:
    began = time.monotonic()
    with subprocess.Popen([*COMMAND, "demo", "--port", "0"], stdout=subprocess.PIPE) as demo:
        try:
            if not any(b"Ctrl-C" in line for line in demo.stdout or ()):
                raise SystemExit("the demo ended before it was ready")
            seconds, process = time.monotonic() - began, psutil.Process(demo.pid)
            cpu = sum(process.cpu_times()[:2])
            return seconds, cpu, process.cpu_percent(IDLE_SECONDS), process.memory_info().rss / 1e6
        finally:
            demo.terminate()


def importing_the_server() -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "import preflight_cli.local_server"], check=True)
    return time.monotonic() - began


if __name__ == "__main__":
    runs = [(importing_the_server(), *one_start()) for _ in range(RUNS)]
    baseline, seconds, cpu, idle_pct, megabytes = map(median, zip(*runs, strict=True))
    print(f"median of {RUNS}: ready in {seconds:.1f} s, of which {cpu:.1f} s on a CPU")
    print(f"that is {seconds / baseline:.1f} times the {baseline:.1f} s of importing the server")
    print(f"then {idle_pct:.0f}% of a core, and {megabytes:.0f} MB")
