"""The site's own check scripts, from the node's settings and never from a profile."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from preflight.machine import Machine
from preflight.machine.readings import Gap, is_absent, need
from preflight.model.report import clip
from preflight.model.settings import Script


@dataclass(frozen=True)
class ScriptResult:
    code: int | None  # None if it did not run to its end
    said: str
    severity: str | None


def probe_scripts(machine: Machine, scripts: Mapping[str, Script]) -> dict[str, ScriptResult]:
    """One answer for them all, so that a snapshot replays them without the node's settings."""

    def question() -> dict[str, Any]:
        if not scripts:
            return {}
        with ThreadPoolExecutor(len(scripts)) as pool:
            results = pool.map(lambda name: asdict(_run(machine, name, scripts[name])), scripts)
            return dict(zip(scripts, results, strict=True))

    answer = machine.ask_for(
        "site scripts", question, lambda raw: {k: ScriptResult(**v) for k, v in raw.items()}
    )
    return {} if is_absent(answer) else need(answer)


def longest_wait(scripts: Mapping[str, Script]) -> float:
    return max((script.timeout for script in scripts.values()), default=0) + 10


def _run(machine: Machine, name: str, script: Script) -> ScriptResult:
    output = machine.memory.commands.run(f"site.{name}", script.command, script.timeout)
    if isinstance(output, Gap):
        return ScriptResult(None, str(output), script.severity)
    if output.hung:
        return ScriptResult(None, f"no result within {script.timeout:g} s", script.severity)
    # Nagios plugins put their message on the first line, and performance data after a bar.
    first_line = (output.stdout.strip() or output.stderr.strip()).partition("\n")[0]
    return ScriptResult(output.code, clip(first_line.partition("|")[0]), script.severity)
