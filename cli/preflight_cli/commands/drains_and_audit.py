"""`preflight drains` prints the budget and drained nodes, and `preflight audit` the audit log."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from itertools import groupby
from typing import get_args

import click
from rich.text import Text

from preflight.model import hostlist
from preflight.model.api import AuditKind, AuditPage, DrainPage, DrainStatus
from preflight.model.units import format_age, format_count, format_duration
from preflight_cli import options
from preflight_cli.client import connect, refuse_misspelt
from preflight_cli.options import whoami
from preflight_cli.views.answers import describe_repairs, show_alerts
from preflight_cli.views.console import STYLES, print_answer, say, say_labelled, table

HELP_SECTION = "manage", 10

LISTED_APART = 3
PAGE_SIZE = 1000
DEFAULT = click.core.ParameterSource.DEFAULT
_COLOURS = {"undrained": "fail", "drained": "warn", "held": "unknown", "probation": "pass"}


@click.command()
@click.option("--reset", is_flag=True, help="Reset a tripped budget, so that draining resumes.")
@options.server
@options.as_json
def drains(reset: bool, server: str | None, as_json: bool) -> int:
    """Show the drained and faulty nodes, by the action that they need.

    It also shows the drain budget. Exits 1 if that has tripped, or the scheduler cannot be reached.
    A reader's token is enough, except for --reset.
    """
    with connect(server) as client:
        if reset:
            client.ask(DrainPage, "POST", "drains/reset", json={"by": whoami()})
        page = client.get_all_pages(DrainPage, "drains", "drains").as_work_list()
    print_answer(page, as_json, _show_drains, exclude={"next"})
    return int(bool(page.budget.tripped_at or page.slurm_trouble))


def _show_drains(page: DrainPage) -> None:
    budget = page.budget
    who = "the server" if page.reconciles else "only the hooks"
    if page.mode == "enforce":
        say(f"Mode: enforce. Faulty nodes are drained by {who}.")
    else:
        say(f"Mode: observe. Nothing is drained{page.exceptions}.")
        if not page.reconciles:
            say("In enforce mode, only the hooks would drain.")
    if page.warning:
        say(Text(page.warning, STYLES["warn"]))
    say(
        f"Drain budget: {budget.in_window} of {budget.window_limit} nodes used in the last "
        f"{format_duration(budget.window_seconds)}, and {budget.in_all} of "
        f"{budget.total_limit} in all."
    )
    if budget.tripped_at:
        tripped = f"The budget tripped {format_age(budget.tripped_at)}: {budget.cause}"
        say(Text(tripped, STYLES["fail"]))
        say("No more nodes are drained. Find the cause, then run `preflight drains --reset`.")
    if page.slurm_trouble:
        say(Text(f"Nodes cannot be drained or undrained: {page.slurm_trouble}", STYLES["fail"]))
    show_alerts(page.alerts)
    if not page.drains:
        say("No node is drained, and none needs to be.")
    for action, group in groupby(page.drains, key=lambda drain: drain.action):
        drains = list(group)
        say(Text(f"\nAction: {action} ({format_count(len(drains), 'node')})", "bold cyan"))
        for entry in _fold(drains):
            _show_entry(entry)


def _fold(drains: Sequence[DrainStatus]) -> list[list[DrainStatus]]:
    """Group the nodes that have the same entry, and keep the oldest first.

    A few that differ in their parts' serial numbers stay apart, so that those are shown.
    """

    def entry(drain: DrainStatus, with_serials: bool) -> object:
        tried = tuple((each.action, each.status, each.message) for each in drain.repairs)
        parts = _describe_parts(drain, with_serials)
        return drain.status, drain.reason, drain.note, drain.remedy, tried, parts

    counts = Counter(entry(drain, False) for drain in drains)
    groups = defaultdict(list)
    for drain in drains:
        groups[entry(drain, counts[entry(drain, False)] <= LISTED_APART)].append(drain)
    return list(groups.values())


def _show_entry(drains: Sequence[DrainStatus]) -> None:
    oldest = drains[0]
    status = oldest.label, STYLES[_COLOURS[oldest.status]]
    age = f", first seen {format_age(oldest.first_seen)}" if oldest.first_seen else ""
    nodes = hostlist.fold(drain.node for drain in drains)
    say(Text.assemble("\n", (nodes, "bold"), ": ", status, f" ({oldest.note})", age))
    say_labelled(
        [
            ("Part", _describe_parts(oldest, with_serials=len(drains) == 1)),
            ("Reason", oldest.reason),
            ("Fix", oldest.remedy),
            ("Tried", describe_repairs(oldest.repairs)),
        ]
    )


def _describe_parts(drain: DrainStatus, with_serials: bool) -> str:
    return "\n".join(str(part if with_serials else part.without_serial()) for part in drain.parts)


@click.command()
@click.argument("nodes", metavar="[LIST]", required=False)
@click.option("--since", type=options.SPAN, help="Go back this far, such as 14d, with no limit.")
@click.option("--kind", type=click.Choice(get_args(AuditKind)), help="Show only this kind.")
@options.limit(50, "entries")
@options.server
@options.as_json
def audit(
    nodes: str | None,
    since: int | None,
    kind: str | None,
    limit: int,
    server: str | None,
    as_json: bool,
) -> None:
    """Show the latest state changes, drains and operator actions.

    With a host list, it shows only those nodes' entries. A reader's token is enough.
    """
    start = since and (datetime.now(timezone.utc) - timedelta(seconds=since)).isoformat()
    given = {"node": nodes, "kind": kind, "since": start}
    filters = {name: value for name, value in given.items() if value}
    with connect(server) as client:
        if nodes:
            refuse_misspelt(client, nodes)
        if since and click.get_current_context().get_parameter_source("limit") is DEFAULT:
            page = client.get_all_pages(AuditPage, "audit", "audit", limit=PAGE_SIZE, **filters)
        else:
            page = client.ask(AuditPage, "GET", "audit", params=filters | {"limit": limit})
    print_answer(page, as_json, _show_audit)


def _show_audit(page: AuditPage) -> None:
    if not page.audit:
        say("The audit log has no such entry.")
        return
    rows = table("TIME", "NODE", "KIND", "BY", "WHAT")
    for entry in reversed(page.audit):
        time = f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S}"
        action = f" [{entry.action}]" if entry.action not in (None, "none") else ""
        rows.add_row(time, entry.node or "", entry.kind, entry.actor, entry.message + action)
    say(rows)
    if page.next:
        say(f"These are the latest {len(page.audit):,}. For earlier ones, give --since or --limit.")
