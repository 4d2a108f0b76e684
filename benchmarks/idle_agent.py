"""Memory and CPU of an idle agent, beside a Python that only imports the same modules.

python benchmarks/idle_agent.py [--cycles 10000] [--gpus 8]

Two agents run side by side. One keeps the default interval. The other never waits, and answers a
prolog and an epilog every few seconds, to show whether anything grows. An agent keeps ten minutes
of earlier facts, by the clock, so growth is counted from then on.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time

import psutil
from gated_node import GatedNode, Lab

from preflight.checks.runner import HISTORY_MICROSECONDS, HISTORY_STEP_MICROSECONDS

WINDOW_SECONDS = (HISTORY_MICROSECONDS + HISTORY_STEP_MICROSECONDS) / 1e6
IMPORTS = "import preflight_cli.main, preflight_agent.loop.agent, preflight_agent.hook_listener"


def megabytes(process: psutil.Process) -> float:
    return float(process.memory_info().rss) / 1e6


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:4]))  # its children's too


def run_job(node: GatedNode, hooks: list[str], number: int) -> None:
    for hook in hooks:
        environment = node.hooks_environment | {"SLURM_JOB_ID": str(number)}
        subprocess.run([hook], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=10_000)
    parser.add_argument("--gpus", type=int, default=8, help="and NICs, of the hurried agent's node")
    arguments = parser.parse_args()
    cycles = arguments.cycles
    with Lab() as lab:
        lab.start_server()
        prolog = lab.install_prolog("hooks")
        hooks = [str(prolog), str(shutil.copy(prolog, prolog.with_name("preflight-epilog")))]
        waits = f"{IMPORTS}, time; print('ready', flush=True); time.sleep(1e6)"
        bare, _ = lab.start("bare", [sys.executable, "-c", waits], "(ready)")
        idle = lab.start_node("n001")
        run_job(idle, hooks, 1)  # after one job, each check run prepares for the next
        hurried = lab.start_node("n002", "--interval", "0.001", gpus=arguments.gpus)
        began, cpu_before = time.monotonic(), cpu_seconds(idle.agent)

        print(f"{'cycles':>7}{'seconds':>9}{'MB':>7}{'files':>7}{'threads':>9}{'idle MB':>9}")
        settled: list[tuple[int, float]] = []
        done = shown = jobs = 0
        peak = 0.0
        while done < cycles or len(settled) < 60:
            time.sleep(3)
            run_job(hurried, hooks, jobs := jobs + 1)
            done, seconds = lab.reports_from("n002"), time.monotonic() - began
            agent, peak = hurried.agent, max(peak, megabytes(idle.agent))
            if seconds > WINDOW_SECONDS:
                settled.append((done, megabytes(agent)))
            if done >= shown + cycles / 40:
                shown = done
                counts = f"{megabytes(agent):7.1f}{agent.num_fds():7}{agent.num_threads():9}"
                print(f"{done:7}{seconds:9.0f}{counts}{megabytes(idle.agent):9.1f}", flush=True)

        share = (cpu_seconds(idle.agent) - cpu_before) / seconds
        print(f"Python with the same imports: {megabytes(bare):.1f} MB")
        print(f"idle agent: at most {peak:.1f} MB, and {share:.2%} of a core over {seconds:.0f} s")
    tenth = len(settled) // 10
    first, last = (
        statistics.median(size for _, size in part) for part in (settled[:tenth], settled[-tenth:])
    )
    span = f"cycles {settled[0][0]} to {done}, with {jobs} jobs in all"
    print(f"hurried agent: {first:.1f} MB, then {last:.1f} MB, over {span}")


if __name__ == "__main__":
    main()
