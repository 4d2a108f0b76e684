"""The doctor's findings, and a function to make one of each status."""

from pydantic import computed_field

from preflight.model.record import MAX_TEXT, Record, clip
from preflight.model.report import Status, worst_status

RUN_AS_ROOT = "Run this as root."


class DoctorFinding(Record):
    """The result for one part of the installation.

    `fail` means that Preflight does not work or does harm, and `warn` that it could work better.
    """

    part: str
    status: Status
    message: str
    remedy: str | None = None


class Diagnosis(Record):
    """All of the doctor's findings on one machine."""

    node: str
    findings: list[DoctorFinding]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Status:
        return worst_status((finding.status for finding in self.findings), Status.UNKNOWN)


def ok(part: str, message: str) -> DoctorFinding:
    """Report a part that works."""
    return _finding(part, Status.PASS, message)


def skip(part: str, message: str) -> DoctorFinding:
    """Report a part that does not apply to this machine."""
    return _finding(part, Status.SKIP, message)


def unknown(part: str, message: str, remedy: str) -> DoctorFinding:
    """Report a part that could not be checked."""
    return _finding(part, Status.UNKNOWN, message, remedy)


def not_checked(*parts: str, because_of: str) -> list[DoctorFinding]:
    """Report parts that cannot be checked until another part is fixed."""
    return [unknown(part, "not checked", f"Fix `{because_of}` first.") for part in parts]


def warn(part: str, message: str, remedy: str) -> DoctorFinding:
    """Report a part that could work better."""
    return _finding(part, Status.WARN, message, remedy)


def fail(part: str, message: str, remedy: str) -> DoctorFinding:
    """Report a part that does not work, or does harm."""
    return _finding(part, Status.FAIL, message, remedy)


def _finding(part: str, status: Status, message: str, remedy: str = "") -> DoctorFinding:
    message, remedy = clip(message, MAX_TEXT), clip(remedy, MAX_TEXT)
    return DoctorFinding(part=part, status=status, message=message, remedy=remedy or None)
