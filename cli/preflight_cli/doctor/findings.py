"""The doctor's findings, and a function to make one of each status."""

from functools import partial
from typing import NamedTuple

from pydantic import computed_field

from preflight.model.base_record import MAX_TEXT, Record, clip
from preflight.model.report import Status, worst_status

RUN_AS_ROOT = "Run this as root."
RECONFIGURE = "in slurm.conf, and run `scontrol reconfigure`."


class ServiceAdvice(NamedTuple):
    """What remedies say about the agent's and the server's processes."""

    start_agent: str
    restart_agent: str
    agent_log: str
    server_status: str
    renew_certificate: str
    renew_authority: str


SYSTEMD = ServiceAdvice(
    start_agent="Run `systemctl enable --now preflight-agent`. "
    "If it does not start, see `journalctl -u preflight-agent`.",
    restart_agent="systemctl restart preflight-agent",
    agent_log="`journalctl -u preflight-agent`",
    server_status="`systemctl status preflight-server`",
    renew_certificate="Run `preflight setup server` again. If the certificate is your own, "
    "replace it first.",
    renew_authority="Run `preflight setup server` again, and then `preflight setup node` on each "
    "node. If the authority is your own, replace ca.pem on the server first.",
)
PODS = ServiceAdvice(
    start_agent="See the log of this node's agent pod.",
    restart_agent="Delete this node's agent pod, and its DaemonSet starts another.",
    agent_log="the log of its pod",
    server_status="the server's log",
    renew_certificate="Renew your own Secret and restart the server, or delete the Secret "
    "preflight-generated-tls and run `helm upgrade`.",
    renew_authority="Change `tls.ca`, or delete the Secret preflight-generated-tls, and run "
    "`helm upgrade`.",
)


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
