"""Checks the PCIe links to each GPU and rail NIC: their width, speed, errors and ACS settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from preflight.checks.base import (
    NO_FAILURE,
    Node,
    Outcome,
    SkipError,
    Tested,
    check,
    fail,
    ok,
    warn,
)
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendors import get_vendor
from preflight.checks.part_selection import each_gpu, no_device_error
from preflight.checks.pcie.probe import ACS, ATS, Hop, Route
from preflight.checks.rdma.rails import nearest_rail, rails, route_to
from preflight.machine.missing_readings import Gap, Reading, is_absent, known, need
from preflight.model.remedy import Remedy
from preflight.model.units import format_count

_RESEAT = Remedy(
    "inspect", "Reseat the card, its riser and its cables, and check the PCIe switches above it."
)
_IN_VM = "a virtual machine's PCIe links belong to the hypervisor"
ACS_REDIRECTS = 0x0004 | 0x0008  # peer-to-peer requests, and their completions
ATS_ENABLED = 0x8000

# Returns the current and the maximum value, of width or speed, at one end of a link.
Measure = Callable[[Hop], tuple[Reading[float], Reading[float]]]


@dataclass(frozen=True)
class Device:
    """A GPU or a NIC whose PCIe links are checked."""

    address: str
    name: str
    gpu: Gpu | None = None


@dataclass(frozen=True)
class Link:
    """The width or the speed of one PCIe link."""

    where: str  # the start of a message, to be followed by the device's name
    current: float
    maximum: Reading[float]  # the most that both ends can do


def each_device(node: Node) -> dict[str, Device]:
    """Select each GPU, and each NIC that serves a rail, by its PCI address."""
    gpus = [Device(gpu.address, "the GPU", gpu) for gpu in need(node.facts.gpus).devices]
    nics = [Device(port.nic.address, port.nic.name) for port in rails(node) if port.nic.address]
    if not gpus and not nics:
        raise no_device_error(node, "no GPU, and no RDMA card in use")
    return {device.address: device for device in gpus + nics}


def widths(hop: Hop) -> tuple[Reading[float], Reading[float]]:
    """Return a hop's current and maximum width."""
    return hop.width, hop.max_width


def speeds(hop: Hop) -> tuple[Reading[float], Reading[float]]:
    """Return a hop's current and maximum speed."""
    return hop.speed, hop.max_speed


@check("pcie.width", each_device, reads="every hop's link width", tested=Tested.LIVE)
def width(device: Device, node: Node) -> Outcome:
    """Check that every PCIe link to the device has its full width.

    A link that came up with half its lanes gives half the bandwidth, and reports no error.
    """
    profile = node.profile.pcie
    expected = profile.gpu_width if device.gpu else profile.nic_width
    route = route_to(device.address, node)
    links = measure_links(route, widths, node)
    if shortfall := _find_shortfall(links, expected):
        link, target = shortfall
        # A hypervisor's virtual bridges may report any width.
        verdict = fail if expected or not node.facts.is_virtual else warn
        message = f"{link.where} {device.name} is x{link.current:g}, expected x{target:g}"
        return verdict(message, _RESEAT)
    narrowest = min(links, key=lambda link: link.current)
    gpu_lanes = known(route.device.max_width)
    is_narrow_slot = device.gpu and gpu_lanes and narrowest.current < gpu_lanes
    if is_narrow_slot and not expected and not node.facts.is_virtual:
        return warn(
            f"{narrowest.where} the GPU has only {narrowest.current:g} lanes, expected {gpu_lanes}",
            Remedy("configure", "If the node is built this way, set pcie.gpu_width in a profile."),
        )
    return ok(f"x{narrowest.current:g} on every link")


@check("pcie.speed", each_device, reads="every hop's link speed", tested=Tested.LIVE)
def speed(device: Device, node: Node) -> Outcome:
    """Check that every PCIe link to the device runs at its full speed.

    A link that is one generation slower gives half the bandwidth. A GPU's link fails only under
    load, because at idle it may be saving power.
    """
    profile = node.profile.pcie
    expected = profile.gpu_speed_gts if device.gpu else profile.nic_speed_gts
    can_fail = node.facts.is_under_load(device.address) if device.gpu else bool(expected)
    if node.failures_only and not can_fail:
        return NO_FAILURE
    links = measure_links(route_to(device.address, node), speeds, node)
    if not (shortfall := _find_shortfall(links, expected)):
        return ok(f"{min(link.current for link in links):g} GT/s on every link")
    link, target = shortfall
    seen = f"{link.where} {device.name} runs at {link.current:g} GT/s, expected {target:g} GT/s"
    if device.gpu is None:
        return fail(seen, _RESEAT) if expected else warn(seen, _RESEAT)

    def is_slow_under_load(facts: Facts) -> bool:
        if not facts.is_under_load(device.address):
            return False
        route = _need_route(device, facts)
        return _find_shortfall(measure_links(route, speeds, node), expected) is not None

    if is_slow_under_load(node.facts):
        # Load and speed are not read at the same instant, so a job may just have ended. Only
        # a second slow reading fails.
        if not node.seconds_lasted(is_slow_under_load):
            return warn(f"under load, {seen}", _RESEAT)
        # This latches, because at idle the link looks like one that is saving power.
        return fail(f"under load, {seen}", _RESEAT, event="slow under load")
    vendor = get_vendor(device.gpu)
    if vendor.slows_idle_pcie_link and link is links[-1]:
        raise SkipError(
            f"an idle {vendor.name} GPU slows its link, so it is checked only under load"
        )
    return warn(f"at idle, {seen}", _RESEAT.plus("There is no need if it speeds up under load."))


@check("pcie.acs", each_gpu, reads="config space of the switch ports between a GPU and its rail")
def acs(gpu: Gpu, node: Node) -> Outcome:
    """Check that ACS does not redirect the traffic between the GPU and its NIC.

    ACS sends GPU-direct traffic through the CPU, which slows or breaks it. Firmware and the kernel
    turn it back on at every boot.
    """
    if need(node.facts.host).is_virtual:
        raise SkipError(_IN_VM)
    partner = nearest_rail(gpu, node)
    if partner is None or not partner.switch_ports:
        raise SkipError("no rail shares a PCIe switch with the GPU")

    def find_redirecting(hops: list[Hop]) -> list[str]:
        return [hop.address for hop in hops if need(hop.controls).get(ACS, 0) & ACS_REDIRECTS]

    # A lower bridge only sends traffic up to the shared switch, where it was going anyway.
    at_switch = find_redirecting(partner.switch_ports)
    if not (redirecting := at_switch or find_redirecting(partner.lower_bridges)):
        return ok(f"ACS does not redirect its traffic with {partner.port.name}")
    # With ATS the NIC translates addresses itself, and a switch may be set to let that pass.
    is_certain = at_switch and not need(partner.route.device.controls).get(ATS, 0) & ATS_ENABLED
    verdict = fail if is_certain else warn
    return verdict(
        f"ACS on {', '.join(redirecting)} redirects its traffic with {partner.port.name}, "
        "expected ACS off",
        Remedy(
            "configure",
            "Turn ACS off in the BIOS, or at every boot with `setpci -s ADDRESS ECAP_ACS+6.w=0`.",
        ),
    )


@check("pcie.aer", each_device, reads="every hop's aer_dev_* counters", tested=Tested.LIVE)
def aer(device: Device, node: Node, *, correctable_per_minute: float = 60) -> Outcome:
    """Check the error counters (AER) of every PCIe link to the device.

    A marginal link is slowed by retries, until an uncorrectable error ends a job.
    """
    hops = route_to(device.address, node).hops

    def locate(hop: Hop) -> str:
        return f"at {device.name}" if hop is hops[-1] else f"at {hop.address} above {device.name}"

    def read(kind: str, hop: Hop) -> Callable[[Facts], Reading[int]]:
        return lambda facts: getattr(_need_route(device, facts).hops[hops.index(hop)], kind)

    fatal = {locate(hop): hop.fatal for hop in hops if isinstance(hop.fatal, int) and hop.fatal}
    if fatal:
        seen = ", ".join(f"{count} {where}" for where, count in fatal.items())
        message = f"fatal errors since boot: {seen}; expected none"
        return fail(message, _RESEAT, event=sum(fatal.values()))
    if node.failures_only:
        return NO_FAILURE
    aer_hops = [h for h in hops if not all(map(is_absent, (h.correctable, h.nonfatal, h.fatal)))]
    if not aer_hops:
        raise SkipError("the kernel does not count PCIe errors for this device")
    for hop in aer_hops:
        need(hop.fatal)
        if (nonfatal := node.counter_growth(read("nonfatal", hop))).count:
            errors = format_count(nonfatal.count, "non-fatal error")
            return warn(
                f"{errors} {locate(hop)} {nonfatal.span}, expected none",
                _RESEAT.plus("There is no need if the AER lines in the kernel log have stopped."),
            )
    correctable = [(node.counter_growth(read("correctable", hop)), hop) for hop in aer_hops]
    worst, hop = max(correctable, key=lambda pair: pair[0].per_minute)
    if not worst.count:
        return ok(f"no errors {worst.span}")
    seen = f"{format_count(worst.count, 'correctable error')} {locate(hop)} {worst.span}"
    if worst.per_minute > correctable_per_minute:
        return warn(f"{seen}, expected at most {correctable_per_minute:g} a minute", _RESEAT)
    return ok(seen)


def measure_links(route: Route, measure: Measure, node: Node) -> list[Link]:
    """Return the width or the speed of each link on a route, from the root port down."""
    if node.facts.is_virtual and isinstance(measure(route.device)[0], Gap):
        raise SkipError(_IN_VM)
    # A device with no bridge above it is both ends of the only link that we can see.
    pairs = route.links or [(route.device, route.device)]
    return [_measure_link(above, below, measure, below is route.device) for above, below in pairs]


def _measure_link(above: Hop, below: Hop, measure: Measure, is_last: bool) -> Link:
    current_above, max_above = measure(above)
    current_below, max_below = measure(below)
    current = min(need(current_below), known(current_above) or float("inf"))
    limits = [limit for limit in (max_above, max_below) if not isinstance(limit, Gap)]
    maximum: Reading[float]
    # One end's limit is enough to know, if the link already runs at it.
    if len(limits) == 2 or (limits and current >= limits[0]):
        maximum = min(limits)
    else:
        maximum = max_above if isinstance(max_above, Gap) else max_below
    where = "the link to" if is_last else f"the link {above.address} to {below.address} above"
    return Link(where, current, maximum)


def _find_shortfall(links: list[Link], expected: float | None) -> tuple[Link, float] | None:
    """Return the first link that is below its target, and that target.

    The target is the profile's value or, without one, the link's own maximum.
    """
    for link in links:
        target = expected or known(link.maximum)
        if target and link.current < target:
            return link, target
    if not expected:
        for link in links:
            need(link.maximum)
    return None


def _need_route(device: Device, facts: Facts) -> Route:
    return need(need(facts.routes)[device.address])
