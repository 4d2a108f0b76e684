"""Runs the site's own check scripts. They come from the node's settings, never from a profile."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from preflight.machine import Machine
from preflight.machine.missing_readings import Gap, is_absent, need
from preflight.model.base_record import clip
from preflight.model.settings import Script


@dataclass(frozen=True)
class ScriptResult:
    """The result of one script."""

    code: int | None  # the exit code, or None if it did not start or finish
    said: str  # its message. Snapshots store this field by name.
    severity: str | None


def probe_scripts(machine: Machine, scripts: Mapping[str, Script]) -> dict[str, ScriptResult]:
    """Run all the scripts in parallel, and return their results by name.

    They are recorded together, so that a snapshot can replay them without the node's settings.
    """

    def run_all() -> dict[str, Any]:
        if not scripts:
            return {}
        with ThreadPoolExecutor(len(scripts)) as pool:
            results = pool.map(partial(_run_script, machine), scripts.keys(), scripts.values())
            return {name: asdict(result) for name, result in zip(scripts, results, strict=True)}

    def parse(recorded: dict[str, Any]) -> dict[str, ScriptResult]:
        return {name: ScriptResult(**fields) for name, fields in recorded.items()}

    results = machine.ask_and_parse("site scripts", run_all, parse)
    return {} if is_absent(results) else need(results)


def scripts_timeout(scripts: Mapping[str, Script]) -> float:
    """Return how many seconds to wait for all the scripts: the longest timeout, and a margin."""
    return max((script.timeout for script in scripts.values()), default=0) + 10


def _run_script(machine: Machine, name: str, script: Script) -> ScriptResult:
    output = machine.unrecorded().execute(f"site.{name}", script.command, script.timeout)
    if isinstance(output, Gap):
        return ScriptResult(None, str(output), script.severity)
    if output.hung:
        return ScriptResult(None, f"no result within {script.timeout:g} s", script.severity)
    # Nagios plugins put their message on the first line, and performance data after a bar.
    first_line = (output.stdout.strip() or output.stderr.strip()).partition("\n")[0]
    return ScriptResult(output.code, clip(first_line.partition("|")[0]), script.severity)
