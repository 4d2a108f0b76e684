"""`preflight doctor`: checks the installation."""

from collections import Counter

import click
from rich.text import Text

from preflight.model.report import Status
from preflight_cli import options
from preflight_cli.doctor.diagnosis import diagnose, show_findings
from preflight_cli.doctor.findings import Diagnosis
from preflight_cli.views.console import badge, print_answer, say, working

HELP_SECTION = "install", 20


@click.command()
@options.node
@options.server
@options.strict
@options.as_json
def doctor(node: str | None, server: str | None, strict: bool, as_json: bool) -> int:
    """Check this machine's installation, and print the fix for each problem.

    It changes nothing. Run it as root, on a compute node and on the head node. On Kubernetes, run
    it in an agent's pod, and anywhere with a reader's token.
    """
    with working("Checking the installation"):
        diagnosis = diagnose(node=node, server=server)
    print_answer(diagnosis, as_json, _show_diagnosis)
    return int(diagnosis.verdict == "fail" or (strict and diagnosis.verdict.is_problem))


def _show_diagnosis(diagnosis: Diagnosis) -> None:
    counts = Counter(finding.status for finding in diagnosis.findings)
    summary = ", ".join(f"{counts[status]} {status.value}" for status in Status if counts[status])
    verdict = badge(diagnosis.verdict.value)
    say(Text.assemble((diagnosis.node, "bold"), ": ", verdict, f" ({summary})\n"))
    show_findings(diagnosis.findings)
