"""Checks the server, the token, the clock and the drain budget, as far as the token allows."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from preflight.model import hostlist
from preflight.model.api import DrainPage, NodeCheckup, NodePage
from preflight.model.errors import PreflightError
from preflight.model.settings import Mode
from preflight.model.units import format_age, format_duration
from preflight_agent.reporting.client import Client, ResponseError, TlsError
from preflight_cli.doctor.context import Context, SlurmInfo, is_in_pod
from preflight_cli.doctor.findings import RUN_AS_ROOT, DoctorFinding, fail, ok, skip, unknown, warn
from preflight_cli.doctor.kubernetes import CHECK_API_SERVER
from preflight_cli.doctor.repair import check_repair

REQUEST_SECONDS = 5
CLOCK_WARN_SECONDS = 2
CLOCK_FAIL_SECONDS = 60


def check_server(context: Context) -> Iterator[DoctorFinding]:
    """Check the server, unless this node runs in local mode."""
    settings, agent, config = context.settings, context.running_agent, context.config
    checks_alone = (
        context.has_health_check and context.is_compute_node and not settings.token_source
    )
    is_local = agent.server is None if agent else settings.local or checks_alone
    if is_local and not config.needs_root:
        yield skip("server", "this node runs in local mode, with no server and no drain budget")
        yield _describe_mode(agent.mode if agent else settings.mode_of(context.reported_name), "")
        return
    if config.needs_root and not settings.token_source:
        yield unknown("server", "its address and the token are not known", RUN_AS_ROOT)
        return
    if agent and agent.server and agent.server.rstrip("/") != settings.server.rstrip("/"):
        message = f"the agent reports to {agent.server}, but the settings name {settings.server}"
        yield warn("server", message, f"Set `server` in {config.path}, and restart the agent.")
    try:
        client = Client.of(settings)
    except PreflightError as error:
        yield fail("server", str(error), f"Correct it in {config.path}.")
        yield from _not_checked(["token", "clock", "mode"], because_of="server")
        return
    with closing(client):
        yield from _query_server(context, client)


def tls_finding(part: str, error: TlsError, prefix: str = "") -> DoctorFinding:
    """Split a TLS error into a finding's message and remedy."""
    cause, _, fix = str(error).rpartition("; ")
    return fail(part, prefix + cause, f"{fix[0].upper()}{fix[1:]}.")


def fetch_drains(client: Client) -> DrainPage:
    """Return the server's drain budget and its scheduler's status, with at most one drain."""
    return client.ask(DrainPage, "GET", "drains", params={"limit": 1}, timeout=REQUEST_SECONDS)


def _not_checked(parts: list[str], because_of: str) -> list[DoctorFinding]:
    return [unknown(part, "not checked", f"Fix `{because_of}` first.") for part in parts]


def _query_server(context: Context, client: Client) -> Iterator[DoctorFinding]:
    path, agent = f"nodes/{context.reported_name}/standing", context.running_agent
    sent_at = time.time()
    try:
        status = client.ask(NodeCheckup, "GET", path, timeout=REQUEST_SECONDS)
    except PreflightError as error:
        yield from _explain_error(context, error)
        return
    received_at = time.time()
    yield ok("server", f"{context.settings.server} answers")
    yield _check_role(context, status)
    if status.profiles_error:
        remedy = "Correct it. Until then, the last valid profiles apply."
        yield fail("profile", f"on the server, {status.profiles_error}", remedy)
    if status.scheduler == "kubernetes" and context.is_compute_node:
        yield _check_name(context.reported_name, status.is_in_scheduler)
    if agent and agent.node and status.state == "unknown":
        age = format_age(status.last_report)
        message = f"the agent is running, but its last report arrived {age}"
        yield fail("server", message, f"See {context.advice.agent_log} for the reason.")
    # The clocks agree if the server's time lies between the request and the response.
    server_time = status.time.timestamp()
    yield _check_clock(max(sent_at - server_time, 0) or min(received_at - server_time, 0))
    when = " by the server, ahead of jobs" if status.reconciles else " when a job reaches them"
    if context.kubernetes and not status.reconciles:
        remedy = "Start it with --kubernetes."
        yield warn("mode", "the server only watches, and can drain no node", remedy)
    else:
        yield _describe_mode(status.mode, when)
    if status.role == "agent":
        yield skip("drains", "an agent token cannot see the budget; run this with a reader's")
    else:
        yield from _check_drains(client)
        if isinstance(context.slurm, SlurmInfo):
            yield _check_all_nodes_report(context.slurm, client)
        elif status.scheduler == "kubernetes" and status.is_in_scheduler is not None:
            yield _check_selected_nodes_report(client)
    yield from check_repair(context, status)


def _explain_error(context: Context, error: PreflightError) -> Iterator[DoctorFinding]:
    if isinstance(error, ResponseError) and error.status in (401, 403):
        yield ok("server", f"{context.settings.server} answers")
        if context.kubernetes and context.is_compute_node and is_in_pod():
            remedy = "Give the pod the service account, projected token and node name of the chart."
            yield fail("token", str(error).partition("; set PREFLIGHT_TOKEN")[0], remedy)
        else:
            yield _explain_rejected_token(context, error.status)
        yield from _not_checked(["clock", "mode"], because_of="token")
        return
    if isinstance(error, TlsError):
        yield tls_finding("server", error)
    else:
        path = context.config.path
        remedy = f"Check `server` in {path}, and {context.advice.server_status}."
        yield fail("server", str(error).partition("; start ")[0], remedy)
    yield from _not_checked(["token", "clock", "mode"], because_of="server")


def _explain_rejected_token(context: Context, http_status: int) -> DoctorFinding:
    has_token = bool(context.settings.token_source)
    if not context.is_compute_node:
        remedy = "Set PREFLIGHT_TOKEN to one from `preflight token create --role reader`."
        if http_status == 403 or not has_token:
            return unknown("token", "this machine has no token with read access", remedy)
        return fail("token", "the server does not know this token", remedy)
    if http_status == 403:
        message = f"this token may not report for {context.reported_name}"
    else:
        message = "the server does not know this token" if has_token else "no token is set"
    return fail("token", message, _new_token_remedy(context))


def _check_role(context: Context, status: NodeCheckup) -> DoctorFinding:
    name = context.reported_name
    if not context.is_compute_node:
        return ok("token", f"it has the role {status.role}")
    if status.role == "agent":
        if status.repair and not status.is_own_token:
            message = "other nodes may share it, so this node's reports start no repair"
            return warn("token", message, _new_token_remedy(context))
        return ok("token", f"it may report for {name}")
    if context.running_agent and status.state != "unknown":  # PREFLIGHT_TOKEN may be set only here
        return ok("token", f"it has the role {status.role}, and the agent's reports arrive")
    if status.may_report:
        message = "it is an operator token, so whoever controls this node could release any other"
        return warn("token", message, _new_token_remedy(context))
    message = f"a {status.role} token may not report for {name}"
    return fail("token", message, _new_token_remedy(context))


def _new_token_remedy(context: Context) -> str:
    if isinstance(context.settings.token_source, Path):
        return (
            f"Run `preflight setup server` with --nodes {context.reported_name}, and then "
            f"`preflight setup node` here. Or put a new token in {context.settings.token_file}."
        )
    return (
        f"On the server, run `preflight token create --role agent --nodes {context.reported_name}`"
        f", and set `token` in {context.config.path}."
    )


def _check_name(name: str, is_in_kubernetes: bool | None) -> DoctorFinding:
    if is_in_kubernetes is None:
        return unknown("name", "the server cannot read Kubernetes' nodes", CHECK_API_SERVER)
    if is_in_kubernetes:
        return ok("name", f"the server finds {name} in Kubernetes")
    remedy = "Make `node` the Node's name, and give it the labels in the server's `node_selector`."
    return fail("name", f"the server finds no {name} in Kubernetes, so it cannot drain it", remedy)


def _check_clock(seconds_ahead: float) -> DoctorFinding:
    skew = abs(seconds_ahead)
    if skew <= CLOCK_WARN_SECONDS:
        return ok("clock", f"within {CLOCK_WARN_SECONDS} s of the server's")
    report = fail if skew > CLOCK_FAIL_SECONDS else warn
    direction = "ahead of" if seconds_ahead > 0 else "behind"
    harm = "so jobs and tests get the wrong timestamps"
    remedy = "Check NTP on both machines, for example with `chronyc tracking`."
    return report("clock", f"{format_duration(skew)} {direction} the server's, {harm}", remedy)


def _describe_mode(mode: Mode, when: str) -> DoctorFinding:
    if mode == "enforce":
        return ok("mode", f"enforce: faulty nodes are drained{when}")
    return ok("mode", "observe: nothing is drained, except as `enforce` or `enforce_nodes` says")


def _check_drains(client: Client) -> Iterator[DoctorFinding]:
    page = fetch_drains(client)
    budget = page.budget
    if budget.tripped_at:
        age = format_age(budget.tripped_at)
        remedy = "See `preflight drains`, then run `preflight drains --reset`."
        message = f"it tripped {age}, so no more nodes are drained: {budget.cause}"
        yield fail("budget", message, remedy)
    else:
        yield ok("budget", f"{budget.in_all} of {budget.total_limit} drains are in use")
    if page.slurm_trouble:
        remedy = (
            "The server's user must be able to run `scontrol`, and be SlurmUser or have "
            "AdminLevel=Administrator."
        )
        if page.scheduler == "kubernetes":
            remedy = CHECK_API_SERVER
        yield fail("reconciler", page.slurm_trouble, remedy)
    elif page.reconciles:
        yield ok("reconciler", "the server can read the scheduler's nodes")
    else:
        yield skip("reconciler", "the server is not connected to a scheduler")


def _check_all_nodes_report(slurm: SlurmInfo, client: Client) -> DoctorFinding:
    """Name the nodes to which Slurm may give a job, and that have never reported."""
    known_nodes = client.get_all_pages(NodePage, "nodes", "nodes").nodes
    reported = {node.name for node in known_nodes if node.last_report}
    in_service = {name for name, node in slurm.nodes.items() if not node.is_out_of_service}
    if missing := hostlist.fold(in_service - reported):
        remedy = "Start the agent there, and run `preflight doctor` there if it does not report."
        return warn("nodes", f"in service in Slurm, but never reported: {missing}", remedy)
    return ok("nodes", "every node that is in service in Slurm has reported")


def _check_selected_nodes_report(client: Client) -> DoctorFinding:
    """Name the nodes that the server finds in Kubernetes, and that have never reported."""
    known_nodes = client.get_all_pages(NodePage, "nodes", "nodes").nodes
    in_service = (n for n in known_nodes if all(p.code != "out-of-service" for p in n.problems))
    if missing := hostlist.fold(node.name for node in in_service if not node.last_report):
        remedy = "See why no agent's pod runs there, or leave them out with `node_selector`."
        return warn("nodes", f"in service in Kubernetes, but never reported: {missing}", remedy)
    return ok("nodes", "every node that is in service in Kubernetes has reported")
