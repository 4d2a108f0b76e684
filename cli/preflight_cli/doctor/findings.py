"""The doctor's findings, and a function to make one of each status."""

from functools import partial

from pydantic import computed_field

from preflight.model.base_record import MAX_TEXT, Record, clip
from preflight.model.report import Status, worst_status

RUN_AS_ROOT = "Run this as root."
RECONFIGURE = "in slurm.conf, and run `scontrol reconfigure`."


class DoctorFinding(Record):
    """The result for one part of the installation."""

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


def _finding(status: Status, part: str, message: str, remedy: str = "") -> DoctorFinding:
    message, remedy = clip(message, MAX_TEXT), clip(remedy, MAX_TEXT)
    return DoctorFinding(part=part, status=status, message=message, remedy=remedy or None)


ok = partial(_finding, Status.PASS)
skip = partial(_finding, Status.SKIP)  # it does not apply to this machine
unknown = partial(_finding, Status.UNKNOWN)  # it could not be checked
warn = partial(_finding, Status.WARN)  # it could work better
fail = partial(_finding, Status.FAIL)  # it does not work, or does harm
