"""Drains, the budget and the audit log as tables."""

from collections import defaultdict
from collections.abc import Sequence

from rich.text import Text

from preflight import hostlist
from preflight.api import AuditEntry, DrainPage, NodeDetail
from preflight.units import ago, duration
from preflight_cli.views.console import STYLES, say, table
from preflight_cli.views.fleet import show_decisions

_COLOURS = {"undrained": "fail", "drained": "warn", "held": "unknown", "probation": "pass"}


def show_drains(page: DrainPage) -> None:
    budget = page.budget
    who = "the server and the hooks" if page.reconciles else "only the hooks"
    what = "drain" if page.mode == "enforce" else "would drain"
    say(f"Mode: {page.mode}; {who} {what}.")
    say(
        f"Budget: {budget.in_window} of {budget.window_limit} in the last "
        f"{duration(budget.window_seconds)}, {budget.in_all} of {budget.total_limit} in all."
    )
    if budget.tripped_at:
        say(Text(f"Tripped {ago(budget.tripped_at)}: {budget.cause}", STYLES["fail"]))
        say("Nothing more is drained. Find the cause, then run `preflight drains --reset`.")
    if page.slurm_trouble:
        say(Text(f"Nothing is drained or returned: {page.slurm_trouble}", STYLES["fail"]))
    if not page.drains:
        say("No node is drained, or should be.")
        return
    stories = defaultdict(list)
    for each in page.drains:
        stories[list(_COLOURS).index(each.status), each.status, each.note, each.reason].append(each)
    rows = table("STATUS", "NODES", "NOTE", "REASON")
    for (_, status, note, reason), alike in sorted(stories.items()):
        nodes = hostlist.fold(each.node for each in alike)
        rows.add_row(Text(status, STYLES[_COLOURS[status]]), nodes, note, reason)
    say("")
    say(rows)


def show_audit(entries: Sequence[AuditEntry]) -> None:
    if not entries:
        say("Nothing has been recorded.")
        return
    rows = table("TIME", "NODE", "KIND", "BY", "WHAT")
    for each in reversed(entries):
        time = f"{each.time.astimezone():%Y-%m-%d %H:%M:%S}"
        rows.add_row(time, each.node or "", each.kind, each.actor, each.message)
    say(rows)


def show_acted_on(nodes: Sequence[NodeDetail]) -> None:
    say(f"Recorded. {hostlist.fold(node.name for node in nodes)} now:")
    show_decisions({node.name: node for node in nodes})
    waiting = defaultdict(list)
    for node in nodes:
        notes = [f"{each.check} {each}" for each in node.silences]
        notes += ["to be benchmarked when idle"] * node.retest
        for note in notes:
            waiting[note].append(node.name)
    for note, names in waiting.items():
        say(f"{hostlist.fold(names)}: {note}")
