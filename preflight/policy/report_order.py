"""Where a report stands among a node's others: by boot and sequence, never by the node's clock."""

from enum import Enum, auto

from preflight.model.report import Record, Report

KEPT_BOOTS = 16
# A late report from before a reboot comes at once or not at all. A boot that is still talking
# after this long is a second machine.
LATE_WINDOW_SECONDS = 120


class Standing(Enum):
    NEWEST = auto()
    OVERTAKEN = auto()  # of the current boot, but a later report came first
    OBSOLETE = auto()  # of a boot that has ended


class Boot(Record):
    id: str
    machine_id: str | None = None
    seq: int = -1
    heard_at: float = 0
    # Set while this boot goes on reporting although another has replaced it.
    stirred_at: float | None = None


class Order(Record):
    boots: tuple[Boot, ...] = ()  # the current one last
    contested_at: float | None = None  # when two machines last claimed this name

    @property
    def boot_id(self) -> str | None:
        return self.boots[-1].id if self.boots else None


def place(order: Order, report: Report, now: float, silent_after: float) -> tuple[Order, Standing]:
    if report.backlog:  # a boot that we never heard of is then an old one, not a new one
        is_of_this_boot = order.boots and report.seq is not None and report.boot_id == order.boot_id
        return order, Standing.OVERTAKEN if is_of_this_boot else Standing.OBSOLETE
    if report.boot_id is None or report.seq is None:
        return order, Standing.NEWEST
    current = order.boots[-1] if order.boots else None
    boot = next((boot for boot in order.boots if boot.id == report.boot_id), None)
    if boot and report.seq <= boot.seq:
        return order, Standing.OVERTAKEN if boot is current else Standing.OBSOLETE

    heard = Boot(id=report.boot_id, machine_id=report.machine_id, seq=report.seq, heard_at=now)
    others = [other for other in order.boots if other is not boot][-KEPT_BOOTS:]
    contested_at = order.contested_at
    if current and boot is not current:
        machines = {current.machine_id, report.machine_id} - {None}
        is_rival = len(machines) == 2 or (boot is not None and _is_alive(boot, current, now))
        if boot and not is_rival:
            stirred_at = now if boot.stirred_at is None else boot.stirred_at
            stirring = heard.model_copy(update={"stirred_at": stirred_at})
            return Order(boots=(stirring, *others), contested_at=contested_at), Standing.OBSOLETE
        if is_rival and now - current.heard_at < silent_after:
            contested_at = now
    return Order(boots=(*others, heard), contested_at=contested_at), Standing.NEWEST


def is_contested(contested_at: float | None, now: float, silent_after: float) -> bool:
    return contested_at is not None and now - contested_at < silent_after


def _is_alive(replaced: Boot, current: Boot, now: float) -> bool:
    """Whether a boot that was replaced is in fact another machine, still running."""
    if replaced.stirred_at is None:
        return False
    takes_turns = current.heard_at > replaced.heard_at
    return takes_turns or now - replaced.stirred_at > LATE_WINDOW_SECONDS
