"""Starts `preflight up` and reads what it prints."""

import signal

import httpx

from tests.support.site import idle_slurm

FIGURE = r"([\d.]+) GB/s[^\n]*?gloo"
ADDRESS = r"Dashboard: +(http://127\.0\.0\.1:(\d+)/)"


def start_up(processes, *command, env=None, **options):
    """As from a terminal: a shell's background job would inherit an ignored Ctrl-C."""
    return processes.start(
        "up",
        *command,
        env=idle_slurm(processes.log_folder) | (env or {}),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def dashboard_of(up, timeout=120):
    up.wait_for_output("Ctrl-C", timeout)
    return up.wait_for_output(ADDRESS)[1]


def get(url):
    return httpx.get(url, timeout=30, trust_env=False).raise_for_status()
