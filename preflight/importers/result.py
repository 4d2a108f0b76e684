"""What any file comes to, whatever its format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from uuid import UUID, uuid5

from preflight.bench.logs.run import LoggedRun, RunStatus
from preflight.model.errors import PreflightError
from preflight.model.report import NODE_NAME, Finding, Inventory, Measurement, Report

_IMPORTS = UUID("6f0d4a52-8a53-4d0e-9c59-3b1f0c7e2a41")


class NotResultsError(PreflightError):
    """The file holds something else. Beside files that do hold results, it is only listed."""


@dataclass(frozen=True)
class Source:
    path: Path
    text: str
    digest: str
    modified: datetime

    def id_of(self, *part: object) -> UUID:
        """The same for the same content, wherever it lies, so that a server stores it once."""
        return uuid5(_IMPORTS, repr((self.digest, *part)))


@dataclass(frozen=True)
class Result:
    """One run in a log, one report, or one node's or pair's rows of a table."""

    file: Path
    tool: str
    id: UUID
    time: datetime
    node: str | None
    measurements: Sequence[Measurement] = ()
    inventory: Inventory | None = None
    findings: Sequence[Finding] = ()
    status: RunStatus = "ok"
    cause: str = ""  # why it, or a part of it, cannot be judged
    is_named_by_file: bool = False
    log: LoggedRun | None = None
    report: Report | None = None
    pair: tuple[str, ...] = ()  # of a table's rows that name a peer
    failures: Sequence[tuple[str, str]] = ()  # the component and metric of those that failed

    @property
    def hosts(self) -> tuple[str, ...]:
        """Those that the file itself says it ran on."""
        return self.log.hosts if self.log else self.pair

    @property
    def simulated(self) -> bool:
        return self.report is not None and self.report.simulated

    @property
    def why_not_sendable(self) -> str:
        if self.node is None:
            return self.cause
        if self.is_named_by_file:
            return "the log names no node; give --node NAME"
        if not re.match(NODE_NAME, self.node):
            return f"'{self.node}' is not a node's name; use letters, digits, '.', '_' and '-'"
        return "" if self.report or self.measurements or self.findings else self.cause

    def as_history(self) -> Report:
        if self.report:
            return self.report.model_copy(update={"imported": True})
        names = ("id", "time", "node", "measurements", "inventory", "findings")
        fields = {name: getattr(self, name) for name in names}
        return Report.model_validate({"schema": 1, "imported": True, **fields})


@dataclass(frozen=True)
class Skipped:
    file: Path
    reason: str
