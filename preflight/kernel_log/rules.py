"""Which lines of the kernel log say something about hardware, and how much each one matters.

The wording is that of Linux 6.12 and its predecessors. Xids are graded by the immediate action in
NVIDIA's Xid catalogue. A line's priority is no guide: many fatal messages are logged as `info`.

A pattern ends before any process's name, since a snapshot keeps all that it matches. Where it may
follow a name, it is longer than the 15 characters that a name can have.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Verdict(Enum):
    FATAL = auto()
    OUTAGE = auto()  # fatal while it lasts, but it often ends by itself
    WARN = auto()
    NOISE = auto()  # matters only when it keeps coming
    JOB = auto()  # the application's fault, or harmless
    RECOVERY = auto()  # ends the events that name it in `until`
    DETAIL = auto()  # says more about the line before it
    BOOT = auto()


FATAL, OUTAGE, WARN, NOISE, JOB, RECOVERY, DETAIL, BOOT = Verdict


@dataclass(frozen=True)
class Rule:
    """In `meaning`, {0} is the pattern's first group. A group named `part` names the device."""

    verdict: Verdict
    meaning: str
    pattern: str
    until: tuple[str, ...] = ()
    unless_after: str | None = None


@dataclass(frozen=True, eq=False)
class Source:
    """Whose line it is. Lines that hold none of `words` are never looked at."""

    area: str
    words: tuple[str, ...]
    start: str
    rules: tuple[Rule, ...]  # the first that matches right after `start` counts


_SLOT = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}"
_PART = rf"(?P<part>{_SLOT}(?:\.[0-7])?)"
# A function's name, a tag or a die's number; never what introduces a process's name.
_ANY_TAGS = r"(?:(?!\b[Pp]rocess |\b[Cc]omm\b|\bpid\b|\btask\b).){0,80}?"
_SOME = r"\b[1-9]\d* (?:new )?"
_BLOCK = r"(?: detected(?: in total)?(?: in \w+ block)?)?"
XID_PROCESS = r"pid=[^,]*, (?:name=.{0,15}, )?"
_UNCORRECTED = r"Uncorrect(?:ed|able)"
_REPORTED = rf"error (?:message )?received(?::| from) {_PART}"

_BEATING, _RESTARTED, _UP = "heartbeat restored", "interfaces restarted", "link up"
CONTAINED, LINK_DOWN = "link shut down by DPC", "link down"
_HEALTHY, _NO_HANDLER = "health recovered", "driver without PCIe error recovery"

# fmt: off
SOURCES = (
    Source("pcie", ("AER: ", "PCIe Bus Error", "DPC: "), rf"[\w-]+ {_PART}: (?:AER: )?", (
        Rule(FATAL, "fatal PCIe error", rf"PCIe Bus Error: severity={_UNCORRECTED} \(Fatal\)"),
        Rule(FATAL, "fatal PCIe error reported",
             rf"(?:Multiple )?{_UNCORRECTED} \(Fatal\) {_REPORTED}"),
        Rule(FATAL, CONTAINED, r"DPC: containment event"),
        # Without a handler nothing was tried, and the error's own severity is all that is known.
        Rule(FATAL, "PCIe recovery failed", r"[Dd]evice recovery failed", unless_after=_NO_HANDLER),
        Rule(RECOVERY, _NO_HANDLER, r"can't recover \(no error_detected callback\)"),
        Rule(WARN, "non-fatal PCIe error",
             rf"PCIe Bus Error: severity={_UNCORRECTED} \(Non-Fatal\)"),
        Rule(WARN, "non-fatal PCIe error reported",
             rf"(?:Multiple )?{_UNCORRECTED} \(Non-Fatal\) {_REPORTED}"),
        Rule(NOISE, "corrected PCIe error", r"PCIe Bus Error: severity=Correct(?:ed|able)"),
    )),
    Source("gpu", ("amdgpu", "kfd", "[drm"),
           rf"(?:(?:amdgpu|kfd)(?: {_PART}| kfd)?: |\[drm[]:]){_ANY_TAGS}", (
        Rule(FATAL, "uncorrectable error", rf"{_SOME}uncorrectable hardware errors?{_BLOCK}"),
        Rule(FATAL, "fatal RAS interrupt", r"ERREVENT_ATHUB_INTERRUPT\)?"),
        Rule(FATAL, "poisoned data used", r"poison is consumed by client(?: \d+)?"),
        Rule(FATAL, "too many bad pages", r"Saved bad pages \d+ reaches threshold(?: value \d+)?"),
        Rule(FATAL, "too many bad pages", r"RAS records: ?\d+ exceed threshold(?:: ?\d+)?"),
        Rule(FATAL, "failed to start", r"Fatal error during GPU init"),
        Rule(FATAL, "failed to start", r"hw_init of IP block <\w+> failed"),
        Rule(FATAL, "reset failed", r"GPU reset\(\d+\) failed|ASIC reset failed"),
        Rule(FATAL, "lost from the bus", r"device lost from bus!"),
        Rule(FATAL, "critical temperature", r"\((?:SW|aka) CTF\) detected!"),
        Rule(WARN, "reset", r"GPU reset begin!"),
        Rule(WARN, "reset succeeded", r"GPU reset\(\d+\) succeeded!"),
        Rule(WARN, "ring timeout", r"ring \S+ timeout, signaled seq"),
        Rule(WARN, "queue stuck", r"qcm fence wait loop timeout expired|Queue preemption failed"),
        Rule(WARN, "queue stuck", r"Failed to evict process queues"),
        Rule(WARN, "power controller stuck", r"SMU: I'm not done with your previous command"),
        Rule(WARN, "corrected error", rf"{_SOME}correctable hardware errors?{_BLOCK}"),
        Rule(WARN, "deferred error", rf"{_SOME}deferred hardware errors?{_BLOCK}"),
        Rule(WARN, "data poisoned", r"Poison is created"),
        Rule(WARN, "many bad pages", r"exceeds 90% of threshold"),
        Rule(WARN, "thermal throttling", r"GPU is throttled"),
        Rule(WARN, "ACA events", r"Accelerator Check Architecture events logged"),
        Rule(JOB, "page fault", r"(?:no-)?retry page fault"),
        Rule(JOB, "too many queues", r"Runlist is getting oversubscribed"),
    )),
    Source("gpu", ("NVRM: Xid",), rf"NVRM: Xid \((?:PCI:)?{_PART}\): ", (
        Rule(FATAL, "Xid {0} (uncorrectable memory error)", r"(48|95|140|171|172)\b"),
        Rule(FATAL, "Xid {0} (memory remapping failed)", r"(64)\b"),
        Rule(FATAL, "Xid {0} (fallen off the bus)", r"(79)\b"),
        Rule(FATAL, "Xid {0} (NVLink error)", r"(74|136|155)\b"),
        Rule(FATAL, "Xid {0} (NVLink error)",
             rf"(14[4-9]|150), (?:{XID_PROCESS})?\w+ +Fatal +XC\d+ +i\d+ +Link -?\d+"),
        Rule(FATAL, "Xid {0} (GSP firmware stuck)", r"(119|120)\b"),
        Rule(FATAL, "Xid {0} (needs a reset)", r"(46|62|110|143|158)\b"),
        Rule(FATAL, "Xid {0} (needs a reset)",
             rf"(154), (?:{XID_PROCESS})?GPU recovery action changed from 0x\w+ \([\w ]+\) "
             r"to 0x\w+ \([\w ]*(?:Reset|Reboot)[\w ]*\)"),
        # The catalogue asks for a reset here too, but applications cause these. 154 would follow.
        Rule(WARN, "Xid {0} (context switch timeout)", r"(109)\b"),
        Rule(WARN, "Xid {0} (memory remapped)", r"(63)\b"),
        Rule(WARN, "Xid {0} (many corrected memory errors)", r"(92)\b"),
        Rule(WARN, "Xid {0} (contained memory error)", r"(94)\b"),
        Rule(JOB, "Xid {0}", r"(8|11|13|25|31|32|43|45|68|69|106|107|137|141|154)\b"),
        Rule(WARN, "Xid {0}", r"(\d{1,3})\b"),
    )),
    Source("gpu", ("fallen off the bus",), rf"NVRM: (?:GPU (?:at )?|The NVIDIA GPU ){_PART}", (
        Rule(FATAL, "fallen off the bus", r":? (?:GPU )?has fallen off the bus"),
    )),
    Source("gpu", ("SXid",), rf"nvidia-nvswitch\d+:? SXid \(PCI:{_PART}\): ", (
        Rule(FATAL, "SXid {0} (fatal NVSwitch error)", r"(\d{1,6}), Fatal(?:, Link \d+)?"),
        Rule(NOISE, "SXid {0} (non-fatal)", r"(\d{1,6}), Non-fatal(?:, Link \d+)?"),
    )),
    Source("nic", ("ionic ",), rf"ionic {_PART}(?: [\w.-]+)?: {_ANY_TAGS}", (
        Rule(OUTAGE, "firmware heartbeat stalled", r"FW heartbeat stalled",
             until=(_BEATING, _RESTARTED, _UP)),
        Rule(OUTAGE, "firmware down", r"FW stopped|FW Down:|LIFs restart failed",
             until=(_RESTARTED, _UP)),
        Rule(RECOVERY, _BEATING, r"FW heartbeat restored"),
        Rule(RECOVERY, _RESTARTED, r"FW Up: LIFs restarted"),
        Rule(WARN, "firmware command timeout", r"DEVCMD [\w ()]+ timeout after"),
        Rule(WARN, "transmit timeout", r"Tx Timeout triggered"),
        Rule(WARN, LINK_DOWN, r"Link down", until=(_UP,)),
        Rule(RECOVERY, _UP, r"Link up"),
    )),
    Source("nic", ("mlx5_core ", "bnxt_en "),
           rf"(?:mlx5_core|bnxt_en) {_PART}(?: [\w.-]+)?: (?:\w+:\d+: ?\(pid \d+\): )?", (
        Rule(FATAL, "lost from the bus", r"(?:\w+: )?PCI slot is unavailable", until=(_HEALTHY,)),
        Rule(FATAL, "recovery failed", r"health recovery failed", until=(_HEALTHY,)),
        Rule(FATAL, "firmware fault", r"Fatal error \d+ detected|device's health compromised",
             until=(_HEALTHY,)),
        Rule(RECOVERY, _HEALTHY, r"health recovery succeeded"),
        Rule(WARN, "too hot", r"High temperature"),
        Rule(WARN, "transceiver error", r"Port module event\[error\]"),
        Rule(WARN, "too little power", r"(?:Detected )?insufficient power on the PCIe slot"),
        Rule(WARN, "transmit timeout", r"TX timeout detected"),
        Rule(WARN, LINK_DOWN, r"NIC Link is Down", until=(_UP,)),
        Rule(NOISE, LINK_DOWN, r"Link down", until=(_UP,)),  # mlx5 says so of a port with no cable
        Rule(RECOVERY, _UP, r"NIC Link is Up|Link up"),
    )),
    # Newer kernels log this for every RDMA driver, under its PCI address if it has one.
    Source("nic", (" Link DOWN",),
           rf"(?:\w+ )?(?P<part>{_SLOT}\.[0-7]|[\w.-]+)(?: [\w.-]+)?: ", (
        Rule(NOISE, "RDMA port down", r"Port: \d+ Link DOWN"),
    )),
    Source("nic", (" carrier",), r"systemd-networkd: (?P<part>ib[\w.-]{1,13}): ", (
        Rule(WARN, LINK_DOWN, r"[Ll]ost carrier", until=(_UP,)),
        Rule(RECOVERY, _UP, r"Gained carrier"),
    )),
    # Firmware's reports. Those without a {number} are replayed from before this boot.
    Source("host", ("}[Hardware Error]",), r"\{\d+\}\[Hardware Error\]: +", (
        Rule(FATAL, "fatal hardware error", r"event severity: fatal"),
        Rule(WARN, "recoverable hardware error", r"event severity: recoverable"),
        Rule(NOISE, "corrected hardware error", r"event severity: corrected"),
        Rule(DETAIL, "", rf"section_type: [\w ]{{1,30}} error|device_id: {_PART}"),
    )),
    Source("host", ("[Hardware Error]", "mce: "), r"(?:mce: |\[Hardware Error\]: )+", (
        Rule(FATAL, "uncorrected machine check", r"System Fatal error|Uncorrected, software \w+"),
        Rule(FATAL, "uncorrected memory error", r"Uncorrected hardware memory error"),
        Rule(WARN, "corrected machine check", r"Corrected error, no action required"),
        Rule(WARN, "deferred machine check", r"Deferred error, no action required"),
        Rule(WARN, "machine check", r"Machine check events logged"),
        Rule(DETAIL, "", r"CPU:\d+ \([\w:]+\) MC\d+_STATUS"),
    )),
    Source("host", ("EDAC ",), r"EDAC (?:\w+ )?MC\d+: ", (
        Rule(FATAL, "uncorrected memory error", r"[1-9]\d* UE (?:[\w -]{1,60} )?on \S{1,80}"),
        Rule(WARN, "corrected memory error", r"[1-9]\d* CE (?:[\w -]{1,60} )?on \S{1,80}"),
    )),
    Source("host", ("hard LOCKUP", "soft lockup"), r"(?:(?:NMI )?watchdog: )?(?:CPU\d+: )?", (
        Rule(FATAL, "CPU locked up", r"Watchdog detected hard LOCKUP(?: on cpu \d+)?"),
        Rule(WARN, "CPU stalled", r"BUG: soft lockup(?: - CPU#\d+ stuck for \d+s)?"),
    )),
    Source("host", ("Linux version ",), "", (Rule(BOOT, "boot", r"Linux version \d[\w.+-]*"),)),
)
# fmt: on
