"""Runs all of the doctor's checks, each with a deadline, and prints their findings."""

import socket
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import TypeVar

from rich.text import Text

from preflight.checks.facts import probe_identity
from preflight.machine import open_machine
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.scheduler.protocol import SchedulerError
from preflight_agent.kill_switch import config_path
from preflight_cli.doctor import certificates, kubernetes, node, server, slurm
from preflight_cli.doctor.context import (
    Config,
    Context,
    SlurmInfo,
    is_on_kubernetes,
    query_agent,
    query_kubernetes,
    query_slurm,
    read_config,
)
from preflight_cli.doctor.findings import Diagnosis, DoctorFinding, unknown
from preflight_cli.views.console import badge, say, table

TIMEOUT_SECONDS = 30

T = TypeVar("T")


def show_findings(findings: Iterable[DoctorFinding]) -> None:
    """Print findings as a table, the worst first."""
    rows = table("STATUS", "PART", "FINDING")
    for finding in sorted(findings, key=lambda finding: finding.status.rank):
        remedy = (f"\n{finding.remedy}" if finding.remedy else "", "cyan")
        text = Text.assemble(finding.message, remedy)
        rows.add_row(badge(finding.status.value), finding.part, text)
    say(rows)


def diagnose(**flags: str | None) -> Diagnosis:
    """Run the checks in parallel, so that one that hangs or crashes hides no other."""
    context = _read_context(flags)
    checks: dict[str, Callable[[Context], Iterable[DoctorFinding]]] = {
        "config": lambda context: node.check_config(context.config),
        "agent": node.check_agent,
        "server": server.check_server,
        "certificate": certificates.check_certificates,
        "name": node.check_name,
        "hooks": slurm.check_hooks,
        "burn-in": slurm.check_burn_ins,
        "tolerations": kubernetes.check_tolerations,
        "torch": node.check_torch,
    }
    findings: dict[str, list[DoctorFinding]] = {part: [] for part in checks}

    def run_check(part: str) -> None:
        findings[part].extend(checks[part](context))  # keeps what was found before an error

    deadline = _deadline()
    running = {part: _start(partial(run_check, part)) for part in checks}
    for part, future in running.items():
        extra_seconds = node.TORCH_SECONDS if part == "torch" else 0
        try:
            future.result(max(0, deadline + extra_seconds - time.monotonic()))
        except futures.TimeoutError:
            remedy = "Look for a hung mount or driver, and run this again."
            findings[part].append(unknown(part, "the check timed out", remedy))
        except Exception as error:
            message = f"could not be checked: {str(error) or repr(error)}"
            findings[part].append(unknown(part, message, "Fix that error, and run this again."))
    return Diagnosis(node=context.reported_name, findings=list(chain(*findings.values())))


def _read_context(flags: dict[str, str | None]) -> Context:
    path = config_path()
    unread = Config(path, Settings(), f"{path}: reading it timed out")
    config = _result(_start(lambda: read_config(path, **flags)), _deadline(), unread)
    settings, deadline = config.settings, _deadline()
    name_query = _start(lambda: _read_node_name(settings))
    agent_query = _start(lambda: query_agent(settings))
    slurm_query = _start(lambda: query_slurm(settings))
    kubernetes_query = _start(lambda: query_kubernetes(settings))
    name = _result(name_query, deadline, socket.gethostname().partition(".")[0])
    agent = _result(agent_query, deadline, TimeoutError("timed out"))
    slurm_info = _result(slurm_query, deadline, SchedulerError("scontrol did not answer"))
    tolerations = _result(kubernetes_query, deadline, PreflightError("no answer came in time"))
    if is_on_kubernetes(settings, slurm_info, tolerations):
        return Context(config, name, agent, None, tolerations, has_health_check=False)
    health_check = None
    if isinstance(slurm_info, SlurmInfo):
        search = _start(partial(slurm.find_hook, slurm.HEALTH_CHECK, slurm_info.config))
        health_check = _result(search, _deadline(), None)
    return Context(config, name, agent, slurm_info, None, has_health_check=health_check is not None)


def _read_node_name(settings: Settings) -> str:
    return settings.node or probe_identity(open_machine(None, quick=True)).name


def _start(function: Callable[[], T]) -> "Future[T]":
    """Call a function in a daemon thread. A pool's thread, if it hung, would block our exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _result(future: "Future[T]", deadline: float, default: T) -> T:
    try:
        return future.result(max(0, deadline - time.monotonic()))
    except (futures.TimeoutError, OSError):
        return default


def _deadline() -> float:
    return time.monotonic() + TIMEOUT_SECONDS
