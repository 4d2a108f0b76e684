"""The records that every file format is read into."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from uuid import UUID, uuid5

from preflight.bench.logs.common import LoggedRun, RunStatus
from preflight.model.base_record import NODE_NAME
from preflight.model.errors import PreflightError
from preflight.model.report import Finding, Inventory, Measurement, Report

_ID_NAMESPACE = UUID("6f0d4a52-8a53-4d0e-9c59-3b1f0c7e2a41")


class NotResultsError(PreflightError):
    """A file holds no results. It is skipped and listed, unless no other file has any."""


class Source(NamedTuple):
    """A file that has been read and decoded."""

    path: Path
    text: str
    digest: str
    modified: datetime

    def make_id(self, *keys: object) -> UUID:
        """Return an id that depends only on the content and `keys`, so a server stores it once."""
        return uuid5(_ID_NAMESPACE, repr((self.digest, *keys)))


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
    cause: str = ""  # why it, or a part of it, cannot be compared
    is_named_by_file: bool = False  # the node was guessed from the file's name
    log: LoggedRun | None = None
    report: Report | None = None
    pair: tuple[str, ...] = ()  # the two hosts, for table rows that name a peer
    failures: Sequence[tuple[str, str]] = ()  # the component and metric of each failed row

    @property
    def hosts(self) -> tuple[str, ...]:
        """The hosts that the file itself names."""
        return self.log.hosts if self.log else self.pair

    @property
    def simulated(self) -> bool:
        return self.report is not None and self.report.simulated

    @property
    def why_not_sendable(self) -> str:
        """Why this result cannot be sent to a server, or an empty string if it can."""
        if self.node is None:
            return self.cause
        if self.is_named_by_file:
            return "the log does not name its node; pass --node NAME"
        if not re.fullmatch(NODE_NAME, self.node):
            return f"'{self.node}' is not a valid node name; use letters, digits, '.', '_' and '-'"
        return "" if self.report or self.measurements or self.findings else self.cause

    def as_imported_report(self) -> Report:
        """Convert the result to a report that is stored as history and changes no node's state."""
        if self.report:
            return self.report.with_changes(imported=True)
        names = ("id", "time", "node", "measurements", "inventory", "findings")
        fields = {name: getattr(self, name) for name in names}
        return Report.model_validate({"schema": 1, "imported": True, **fields})


class Skipped(NamedTuple):
    """A file or a line that was not read, and the reason."""

    file: Path
    reason: str
