"""Prints the verdict on a delivery."""

from rich.text import Text

from preflight.model.questions.acceptance import REMARK_HEADINGS, Acceptance, RemarkKind
from preflight.model.report import WHOLE_NODE
from preflight_cli.views.answers import describe_evidence
from preflight_cli.views.console import STYLES, say, say_table

SHOWN_REMARKS = 12


def show_acceptance(answer: Acceptance) -> None:
    """Print the verdict, each kind of remark, and the evidence."""
    show_headline(answer)
    for kind in REMARK_HEADINGS:
        show_remarks(answer, kind)
    say(f"\n{describe_evidence(answer.basis)}\n")


def show_headline(answer: Acceptance, prefix: str = "") -> None:
    """Print the verdict, and how many nodes have each."""
    status = (
        "fail" if answer.verdict == "failed" else "warn" if answer.nodes_by_result() else "pass"
    )
    say(Text.assemble(prefix, (answer.headline(), STYLES[status])))


def show_remarks(answer: Acceptance, kind: RemarkKind) -> None:
    """Print the commonest remarks of one kind, if there are any."""
    remarks, rows = answer.folded(kind), []
    for names, remark in remarks[:SHOWN_REMARKS]:
        part = "" if remark.component == WHOLE_NODE else f" {remark.component}"
        rows.append((names, remark.check + part, f"{remark.message}\n{remark.remedy}".strip()))
    say_table(REMARK_HEADINGS[kind].upper(), "WHAT", "WHY", rows=rows)
    if more := len(remarks[SHOWN_REMARKS:]):
        say(f"and {more} more; the report's HTML and CSV files list them all")
