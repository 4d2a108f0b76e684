"""The server, as far as this machine's token may see it."""

import time
from collections.abc import Iterator
from contextlib import closing

from preflight.model import hostlist
from preflight.model.api import DrainPage, NodePage, NodeStanding
from preflight.model.errors import PreflightError
from preflight.model.settings import Mode
from preflight.model.units import ago, duration
from preflight_agent.server_client import AnswerError, Client, TlsError
from preflight_cli.doctor.notes import Note, fail, ok, skip, unknown, warn
from preflight_cli.doctor.situation import RUN_AS_ROOT, Situation, SlurmView

SECONDS = 5
CLOSE_SECONDS, FAR_SECONDS = 2, 60


def check_server(here: Situation, has_health_check: bool) -> Iterator[Note]:
    settings, agent = here.settings, here.running
    is_alone = settings.local or (has_health_check and not settings.token and bool(here.is_node))
    if (agent.server is None if agent else is_alone) and not here.config.is_hidden:
        yield skip("server", "this node decides alone, with no drain budget")
        yield _mode(agent.mode if agent else settings.mode, "")
        return
    if here.config.is_hidden and not settings.token:
        yield unknown("server", "its address and the token are not known", RUN_AS_ROOT)
        return
    if agent and agent.server and agent.server.rstrip("/") != settings.server.rstrip("/"):
        seen = f"the agent reports to {agent.server}, but the settings name {settings.server}"
        yield warn("server", seen, f"Set `server` in {here.config.path}, and restart the agent.")
    try:
        client = Client.of(settings)
    except PreflightError as error:
        yield fail("server", str(error), f"Correct it in {here.config.path}.")
        yield from _unseen("server", "token", "clock", "mode")
        return
    with closing(client):
        yield from _ask(here, client)


def tls_note(part: str, error: PreflightError, where: str = "") -> Note | None:
    if not isinstance(error, TlsError):
        return None
    seen, _, fix = str(error).rpartition("; ")
    return fail(part, where + seen, f"{fix[0].upper()}{fix[1:]}.")


def _ask(here: Situation, client: Client) -> Iterator[Note]:
    asked_at = time.time()
    try:
        standing = client.ask(NodeStanding, "GET", f"nodes/{here.node}/standing", timeout=SECONDS)
    except PreflightError as error:
        if isinstance(error, AnswerError) and error.status in (401, 403):
            yield ok("server", f"{here.settings.server} answers")
            yield _refused_token(here, error.status)
            yield from _unseen("token", "clock", "mode")
        else:
            fix = f"Check `server` in {here.config.path}, and `systemctl status preflight-server`."
            yield tls_note("server", error) or fail(
                "server", str(error).partition("; start ")[0], fix
            )
            yield from _unseen("server", "token", "clock", "mode")
        return
    answered_at = time.time()
    yield ok("server", f"{here.settings.server} answers")
    yield _token(here, standing)
    if here.running and here.running.node and standing.state == "unknown":
        seen = (
            f"the agent is running, but the server last heard from it {ago(standing.last_report)}"
        )
        yield fail("server", seen, "`journalctl -u preflight-agent` says why.")
    theirs = standing.time.timestamp()
    yield _clock(max(asked_at - theirs, 0) or min(answered_at - theirs, 0))
    how = ", by the server ahead of jobs" if standing.reconciles else ", once a job reaches them"
    yield _mode(standing.mode, how)
    if standing.role == "agent":
        yield skip("drains", "an agent's token may not see the budget; run this on the head node")
    else:
        yield from _drains(client)
        if isinstance(here.slurm, SlurmView):
            yield _reporting(here.slurm, client)


def _refused_token(here: Situation, status: int) -> Note:
    settings = here.settings
    if not here.is_node:
        fix = "Set PREFLIGHT_TOKEN to one from `preflight token create --role reader`."
        if status == 403 or not settings.token:
            return unknown("token", "there is none here that may read", fix)
        return fail("token", "the server does not know it", fix)
    seen = "the server does not know it" if settings.token else "there is none"
    seen = f"it may not report for {here.node}" if status == 403 else seen
    return fail("token", seen, _new_token(here))


def _token(here: Situation, standing: NodeStanding) -> Note:
    if not here.is_node:
        return ok("token", f"it has the role {standing.role}")
    if standing.role == "agent":
        return ok("token", f"it may report for {here.node}")
    if here.running and standing.state != "unknown":  # as when an operator's variable is set
        return ok("token", f"it has the role {standing.role}, and the agent's reports arrive")
    if standing.may_report:
        seen = "it is an operator's, with which whoever takes this node could release any other"
        return warn("token", seen, _new_token(here))
    return fail("token", f"a {standing.role}'s may not report for {here.node}", _new_token(here))


def _new_token(here: Situation) -> str:
    return (
        f"On the server, run `preflight token create --role agent --nodes {here.node}`, and set "
        f"`token` in {here.config.path}."
    )


def _clock(ahead: float) -> Note:
    if abs(ahead) <= CLOSE_SECONDS:
        return ok("clock", f"within {CLOSE_SECONDS} s of the server's")
    seen = f"{duration(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} the server's"
    note = fail if abs(ahead) > FAR_SECONDS else warn
    fix = "Check NTP on both machines, as with `chronyc tracking`."
    return note("clock", f"{seen}, so jobs and tests are recorded at the wrong times", fix)


def _mode(mode: Mode, how: str) -> Note:
    if mode == "enforce":
        return ok("mode", f"enforce: faulty nodes are drained{how}")
    return ok("mode", "observe: unless `enforce` names a check, drains are only recorded")


def _drains(client: Client) -> Iterator[Note]:
    page = client.ask(DrainPage, "GET", "drains", params={"limit": 1}, timeout=SECONDS)
    budget = page.budget
    if budget.tripped_at:
        seen = f"it tripped {ago(budget.tripped_at)}, and nothing is drained: {budget.cause}"
        yield fail("budget", seen, "See `preflight drains`, then run `preflight drains --reset`.")
    else:
        yield ok("budget", f"{budget.in_all} of {budget.total_limit} drains are in use")
    if page.slurm_trouble:
        fix = (
            "The server's user must be able to run `scontrol`, and be SlurmUser or have "
            "AdminLevel=Administrator."
        )
        yield fail("reconciler", page.slurm_trouble, fix)
    elif page.reconciles:
        yield ok("reconciler", "it reads Slurm")
    else:
        yield skip("reconciler", "the server runs without --slurm")


def _reporting(slurm: SlurmView, client: Client) -> Note:
    """Name the nodes that Slurm may give a job, and of which nothing is known."""
    listed = client.ask_all(NodePage, "nodes", "nodes").nodes
    heard = {node.name for node in listed if node.last_report}
    in_service = {name for name, node in slurm.nodes.items() if not node.is_out_of_service}
    if silent := hostlist.fold(in_service - heard):
        fix = "Start the agent there, and run `preflight doctor` if it does not report."
        return warn("nodes", f"Slurm has {silent} in service, and no agent has reported", fix)
    return ok("nodes", "every node that Slurm has in service has reported")


def _unseen(cause: str, *parts: str) -> Iterator[Note]:
    return (unknown(part, "not looked at", f"Mend `{cause}` first.") for part in parts)
