"""Who decides whether this node is kept from jobs: the server, or in local.py the node itself."""

import time
from typing import Protocol

from preflight.model.api import MAX_SLOT_SECONDS, Leave, LeaveRequest, Receipt, SeenInSlurm, Slot
from preflight.model.errors import PreflightError
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.policy.drain_state import OURS
from preflight.policy.drains import may_end_hold_without_server
from preflight_agent.own_drain import OwnDrain
from preflight_agent.server_client import Client

BACKGROUND_SECONDS = 5.0


class Decider(Protocol):
    """A method that cannot get an answer raises PreflightError."""

    name: str
    gives_slots: bool

    def send(self, report: Report, timeout: float) -> Receipt: ...

    def ask_leave(self, report: Report, job: str, timeout: float) -> Leave:
        """For a hook, which drains the node itself if leave is granted."""

    def tend(self, report: Report, word: Receipt | None) -> None:
        """After a full pass, and the answer to it if one came: sees to the node's drain."""

    def take_slot(self, node: str) -> bool: ...
    def give_back_slot(self, node: str) -> None: ...


class ServerDecider:
    """With no `drain`, it leaves Slurm alone. With `has_no_hooks`, it drains as a hook would."""

    name, gives_slots = "the server", True

    def __init__(
        self,
        settings: Settings,
        client: Client,
        drain: OwnDrain | None = None,
        has_no_hooks: bool = False,
    ) -> None:
        self._settings, self._client = settings, client
        self._drain, self._has_no_hooks = drain, has_no_hooks
        # Until it says otherwise, the server may be one that releases holds itself.
        self._reconciles, self._heard_at = True, time.monotonic()

    def send(self, report: Report, timeout: float) -> Receipt:
        word = self._client.send(report, timeout)
        if not report.backlog:
            self._reconciles, self._heard_at = word.reconciles, time.monotonic()
        return word

    def ask_leave(self, report: Report, job: str, timeout: float) -> Leave:
        leave = self._ask(LeaveRequest(report=report, job=job or None), timeout)
        if leave.granted and self._drain:
            self._drain.expect_hook()
        return leave

    def tend(self, report: Report, word: Receipt | None) -> None:
        """Show the server what Slurm says of this node, and apply its decision."""
        drain = self._drain
        if drain is None or drain.awaits_hook:
            return
        if word is None:
            self._end_hold_without_server(drain, report)
            return
        may_drain = self._has_no_hooks and bool(word.concerns)
        if not may_drain and (word.reconciles or (drain.is_settled and not word.drained)):
            return
        for _ in range(2):  # the second time, the server sees what the first has done
            node = drain.read(report.node)
            if not (may_drain or word.drained or node.is_ours):
                return
            seen = SeenInSlurm(state=node.state, reason=node.reason)
            request = LeaveRequest(report=report, slurm=seen, is_confirmed=self._has_no_hooks)
            answer = self._ask(request, BACKGROUND_SECONDS)
            # Slurm is read again, since an administrator may have taken it over meanwhile.
            if answer.may_undrain:
                drain.undrain(drain.read(report.node))
            elif answer.granted and drain.may_drain(node, answer.reason):
                drain.drain(drain.read(report.node), answer.reason)
            else:
                return

    def take_slot(self, node: str) -> bool:
        seconds = min(2 * self._settings.bench_timeout, MAX_SLOT_SECONDS)
        return self._about_slot("PUT", node, params={"seconds": seconds})

    def give_back_slot(self, node: str) -> None:
        self._about_slot("DELETE", node)

    def _end_hold_without_server(self, drain: OwnDrain, report: Report) -> None:
        """Ends a hold that is over, so that a dead server does not keep the node out."""
        silent_seconds = time.monotonic() - self._heard_at
        if drain.is_settled or not may_end_hold_without_server(
            report, self._reconciles, silent_seconds, self._settings
        ):
            return
        if (node := drain.read(report.node)).is_held:
            drain.undrain(node)

    def _ask(self, request: LeaveRequest, timeout: float) -> Leave:
        path, content = (
            f"nodes/{request.report.node}/leave",
            request.model_dump_json(exclude_none=True),
        )
        leave = self._client.ask(Leave, "POST", path, content=content, timeout=timeout)
        if request.report.agent and request.report.agent.is_switched_off:
            return leave.but(granted=False, why_not="it is switched off")
        if leave.granted and not leave.reason.startswith(OURS):  # we could never undo that drain
            raise PreflightError(f"the server's reason does not start with {OURS}")
        return leave

    def _about_slot(self, method: str, node: str, **options: object) -> bool:
        """With no server, nothing caps how many nodes draw full power, so there is no leave."""
        try:
            return self._client.ask(Slot, method, f"nodes/{node}/bench-slot", **options).granted
        except PreflightError:
            return False  # reporting has already said why
