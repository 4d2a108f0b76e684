"""Error counters that rose during the job. The floors are rules of thumb, as in the checks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import NormalDist, median
from typing import Literal, NamedTuple

from preflight.analysis.slow_job.evidence import Clue, Look, Span, Watched, Weight
from preflight.analysis.stragglers.cohorts import MAD_TO_SIGMA
from preflight.model.units import duration

# MERGED: How far from its peers a figure must be to mean anything.


FALSE_ALARMS = 0.0005  # in one comparison, if the scatter were normal and known


def usual_and_margin(values: Sequence[float]) -> tuple[float, float]:
    """The median, and the distance from it that the values' own scatter cannot explain.

    Many values give chance more tries, and few say little about their scatter. Both widen it.
    """
    usual = median(values)
    sigma = MAD_TO_SIGMA * median(abs(value - usual) for value in values)
    sigmas = -NormalDist().inv_cdf(FALSE_ALARMS / len(values))
    return usual, sigmas * (1 + 8 / len(values)) * sigma


TIMES_THE_OTHERS = 10
LEAST_COUNT = 10
RECENT_LOOKS = 5


class Counter(NamedTuple):
    parts: Literal["gpus", "ports"]
    column: str
    check: str
    what: str
    floor_per_minute: float


FLAPS = Counter("ports", "flaps", "rdma.flaps", "link flaps", 0)
RATES = (
    Counter("gpus", "ecc_errors", "gpu.ecc", "corrected ECC errors", 50),
    Counter("gpus", "xgmi_errors", "xgmi.errors", "corrected XGMI errors", 50),
    Counter("gpus", "pcie_replays", "gpu.pcie_replays", "PCIe replays", 50),
    Counter("ports", "damaged", "rdma.errors", "damaged packets", 10),
    Counter("ports", "timeouts", "rdma.errors", "retransmits after a timeout", 10),
    Counter("ports", "lost", "rdma.errors", "lost packets", 1000),
)


class Rise(NamedTuple):
    node: str
    part: str
    amount: int
    seconds: float

    @property
    def per_minute(self) -> float:
        return self.amount * 60 / max(self.seconds, 60)

    @property
    def log_rate(self) -> float:
        """Half a count stands for none. Any more would hide how much low rates scatter."""
        return math.log((self.amount + 0.5) * 60 / max(self.seconds, 60))

    def told(self, counter: Counter) -> str:
        return f"{self.part}: {counter.what} rose by {self.amount:,} in {duration(self.seconds)}"


def of_counters(nodes: Sequence[Watched], span: Span) -> Iterator[Clue]:
    whole = {node.name: looks for node in nodes if len(looks := comparable(node, span)) > 1}
    for rise in _rises(whole, FLAPS):
        if rise.amount:
            message = rise.told(FLAPS)
            yield Clue(rise.node, Weight.NEW_WARNING, "changed", FLAPS.check, message, rise.amount)
    # A long job would dilute what began a few minutes ago.
    recent = {name: looks[-RECENT_LOOKS:] for name, looks in whole.items()}
    windows = [whole] if recent == whole else [whole, recent]
    for counter in RATES:
        clues = (clue for looks in windows for clue in _of_rates(looks, counter))
        yield from {clue.node: clue for clue in clues}.values()


def comparable(node: Watched, span: Span) -> list[Look]:
    """Those that have figures, within the job and the node's last boot."""
    looks = node.looks if span.is_fresh(node.before) else node.during
    return [look for look in looks if look.telemetry and look.boot_id == looks[-1].boot_id]


def _of_rates(looks: dict[str, list[Look]], counter: Counter) -> Iterator[Clue]:
    rises = list(_rises(looks, counter))
    high = [r for r in rises if r.amount >= LEAST_COUNT and r.per_minute > counter.floor_per_minute]
    if not high:
        return
    # Error rates have long tails, so they are compared by their logarithms.
    logs = sorted(rise.log_rate for rise in rises)
    usual, margin = usual_and_margin(logs[:-1] or [0])
    others = median(sorted(rise.per_minute for rise in rises)[:-1] or [0])
    # One or two others show no scatter, so it takes more to stand out from them.
    least = math.log(TIMES_THE_OTHERS) * (1 + 1 / (len(rises) - 1)) if rises[1:] else math.inf
    for rise in high:
        message = rise.told(counter)
        if rise.log_rate - usual > max(margin, least):
            message += f", against {others:,.1f} a minute on the job's other nodes"
            size = rise.per_minute / counter.floor_per_minute
            yield Clue(rise.node, Weight.ERRORS, "changed", counter.check, message, size)
        elif 2 * len(high) > len(rises):
            yield Clue(rise.node, Weight.HINT, "changed", counter.check, message)


def _rises(looks: dict[str, list[Look]], counter: Counter) -> Iterator[Rise]:
    """Of each node's worst part. A counter that fell was reset, and has counted from zero."""
    for name, (first, *_, last) in looks.items():
        before, after = _counts(first, counter), _counts(last, counter)
        risen = [
            (count - then if count >= then else count, part)
            for part, count in after.items()
            if count is not None and (then := before.get(part)) is not None
        ]
        if risen:
            amount, part = max(risen)
            yield Rise(name, part, amount, last.time - first.time)


def _counts(look: Look, counter: Counter) -> dict[str, int | None]:
    figures = getattr(look.telemetry, counter.parts)
    return dict(zip(figures.names, getattr(figures, counter.column), strict=False))


# MERGED: Each GPU's clock and power, beside those of the job's other GPUs of its model.  A
# straggler's peers wait for it, spinning in a collective at a high clock and a low power. So a low
# clock is a sign, high power is a hint, and low power alone counts against nobody.


BUSY_PCT = 50
LEAST_SAMPLES, MOST_SAMPLES = 3, 15
LEAST_GPUS = 4
LEAST_CLOCK_LOSS = 0.10
LEAST_EXTRA_POWER = 0.20


class Gpu(NamedTuple):
    """Medians, over the samples in which it was busy."""

    node: str
    address: str
    mhz: float | None
    watts: float | None
    celsius: float | None

    def __str__(self) -> str:
        figures = (self.mhz, "MHz"), (self.watts, "W"), (self.celsius, "C")
        return ", ".join(f"{value:.0f} {unit}" for value, unit in figures if value is not None)


class Load(NamedTuple):
    groups: list[list[Gpu]]  # busy, of one model, and enough to compare
    idle: list[str]  # nodes none of whose GPUs was ever seen busy


def load_of(nodes: Sequence[Watched], span: Span) -> Load:
    groups, idle = defaultdict(list), []
    for node in nodes:
        looks = [look for look in node.during if span.end is None or look.time <= span.end]
        tables = [look.telemetry.gpus for look in looks[-MOST_SAMPLES:] if look.telemetry]
        samples = defaultdict(list)
        for each in tables:
            rows = zip_longest(each.names, each.busy_pct, each.mhz, each.watts, each.celsius)
            for address, busy, *figures in rows:
                if busy is not None and busy >= BUSY_PCT:
                    samples[address].append(figures)
        if not samples and sum(bool(each.busy_pct) for each in tables) >= LEAST_SAMPLES:
            idle.append(node.name)
        inventory = looks[-1].inventory if looks else None
        models = {gpu.pci: gpu.model for gpu in inventory.gpus} if inventory else {}
        for address, busy_rows in samples.items():
            if len(busy_rows) >= LEAST_SAMPLES:
                medians = map(_median, zip(*busy_rows, strict=True))
                groups[models.get(address)].append(Gpu(node.name, address, *medians))
    return Load([gpus for gpus in groups.values() if len(gpus) >= LEAST_GPUS], idle)


def of_load(load: Load) -> Iterator[Clue]:
    for gpus in load.groups:
        yield from _of_clocks(gpus)
        yield from _of_power(gpus)
    if len({gpu.node for gpus in load.groups for gpu in gpus}) > len(load.idle):
        for name in load.idle:
            message = "its GPUs are idle while the others' are busy, so they may be waiting for it"
            yield Clue(name, Weight.HINT, "peers", "gpu.idle", message)


def _of_clocks(gpus: list[Gpu]) -> Iterator[Clue]:
    if len(clocks := {gpu: gpu.mhz for gpu in gpus if gpu.mhz}) < LEAST_GPUS:
        return
    usual, margin = usual_and_margin(list(clocks.values()))
    for gpu, mhz in clocks.items():
        if usual - mhz > max(margin, usual * LEAST_CLOCK_LOSS):
            loss = 1 - mhz / usual
            message = f"{gpu.address} runs at {gpu}: {loss:.0%} under the job's {usual:.0f} MHz"
            yield Clue(gpu.node, Weight.LOW_CLOCK, "peers", "gpu.clock", message, loss)


def _of_power(gpus: list[Gpu]) -> Iterator[Clue]:
    if len(draws := {gpu: gpu.watts for gpu in gpus if gpu.watts}) < LEAST_GPUS:
        return
    usual, margin = usual_and_margin(list(draws.values()))
    for gpu, watts in draws.items():
        if watts - usual > max(margin, usual * LEAST_EXTRA_POWER):
            message = (
                f"{gpu.address} draws {watts:.0f} W against the job's {usual:.0f} W, so the others "
                "may be waiting for it, or it has more of the work"
            )
            yield Clue(gpu.node, Weight.HINT, "peers", "gpu.power", message, watts / usual)


def _median(values: Sequence[int | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if len(known) >= LEAST_SAMPLES else None
