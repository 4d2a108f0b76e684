"""`nicloop`: an all-reduce among one node's GPUs that is forced out through their NICs.

It gets a worker of its own, since RCCL reads its variables once, and the other benchmarks must not
depend on the network.
"""

import re
from dataclasses import replace

from preflight.bench.fork_client import WorkerError
from preflight.bench.logs.transport import RcclLog
from preflight.bench.nic_environment import NIC_ONLY, RCCL_LOGGING, rdma_variables
from preflight.bench.outcome import RUN_CHECKS, Outcome, skipped, unknown
from preflight.bench.plan import Step
from preflight.bench.process import GPU_ENVIRONMENT
from preflight.bench.torch_engine import RERUN_REMEDY, BenchRun, measure_with_torch
from preflight.checks.base import Node
from preflight.checks.rdma.rails import rails
from preflight.machine.missing_readings import GapError
from preflight.model.remedy import Remedy
from preflight.model.report import UNFINISHED, Status

MAX_SILENCE_SECONDS = 30
ENVIRONMENT = {
    **GPU_ENVIRONMENT,
    **RCCL_LOGGING,
    **NIC_ONLY,
    "NCCL_NET_DISABLE_INTRA": "0",
    "NCCL_SOCKET_IFNAME": "lo",  # only to start up
    "NCCL_IB_TIMEOUT": "16",  # give up on a silent peer after 2 s, not 30 s
}
# No route to the peer's GID, or no answer from it: status 12 is IBV_WC_RETRY_EXC_ERR.
_UNREACHABLE = re.compile(
    r"ibv_modify_qp failed.*(?:timed out|unreachable|No route)|(?:status=|error )12\b|RETRY_EXC"
)
_REMEDY = Remedy(
    "configure", "Run `preflight check`, and give this process the NCCL_* variables that jobs have."
)


def measure_nic_loop(bench: BenchRun, step: Step, node: Node) -> Outcome:
    """Run the all-reduce, and keep its figures only if RCCL's log shows that it used the NICs."""
    try:
        ports = [port for port in rails(node) if port.active]
    except GapError as error:
        cause = f"cannot tell which rails this node has: {error}"
        return Outcome([unknown(step.check, cause, RUN_CHECKS)])
    if not ports:
        return Outcome([skipped(step.check, "no active rail")])
    log = RcclLog()

    def read_log(line: str) -> None:
        log.read(line)
        if log.is_tcp or _UNREACHABLE.search(log.warning):
            raise WorkerError("the worker was stopped after a network error", "exited")

    environment = ENVIRONMENT | rdma_variables(ports, node.profile)
    run = replace(bench, environment=environment, max_silence=MAX_SILENCE_SECONDS, on_line=read_log)
    (outcome,) = measure_with_torch(run, [step])
    return _confirm_transport(outcome, log, len(ports))


def _confirm_transport(outcome: Outcome, log: RcclLog, rail_count: int) -> Outcome:
    finding = outcome.findings[0]
    check, warning = finding.check, f" ({log.warning})" if log.warning else ""
    if finding.status is Status.FAIL:
        return outcome
    if log.is_tcp:
        message = f"the traffic fell back to TCP sockets, expected RDMA{warning}"
        return Outcome([unknown(check, message, _REMEDY)])
    if finding.status is Status.UNKNOWN:
        # Some NICs retry for ever, and so log nothing.
        is_silent = finding.code == UNFINISHED and log.has_network_channel and not log.warning
        if not outcome.measurements and (is_silent or _UNREACHABLE.search(log.warning)):
            message = f"this node's rails cannot reach each other: {log.warning or finding.message}"
            return Outcome([skipped(check, message)])
        remedy = Remedy(finding.action or "inspect", finding.remedy or "")
        if finding.code == UNFINISHED:  # the network may be the cause, so no reboot is asked for
            remedy = RERUN_REMEDY
        return Outcome([unknown(check, finding.message + warning, remedy)])
    if log.has_local_channel or not log.has_network_channel:
        message = "the log does not show that only the NICs carried the traffic"
        return Outcome([unknown(check, message, _REMEDY)])
    params = {"transport": log.transport, "rails": rail_count}
    return Outcome(
        [finding.with_changes(message=f"{finding.message}; via {log.transport}")],
        [m.with_changes(params=m.params | params) for m in outcome.measurements],
    )
