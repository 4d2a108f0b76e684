"""Width and speed of every PCIe link above each GPU and rail."""

from collections.abc import Callable
from dataclasses import dataclass

from preflight.checks.base import Node, NotApplicableError, Outcome, Tested, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu
from preflight.checks.gpu.vendors import vendor_of
from preflight.checks.pcie.route_probe import ACS, ATS, Hop, Route
from preflight.checks.rdma.rails import partner_of, rails, route_to
from preflight.checks.scopes import each_gpu, nothing_on_bus
from preflight.checks.trends import Growth, growth, seconds_true
from preflight.machine.readings import Gap, Reading, is_absent, known, need
from preflight.model.units import counted

RESEAT = "Power-cycle the node; if it stays so, reseat the card, its riser and its cables."
LOADED_PCT = 50

# One end of a link: what it runs at, and the most that it can do.
Measure = Callable[[Hop], tuple[Reading[float], Reading[float]]]


@dataclass(frozen=True)
class Device:
    address: str
    name: str
    gpu: Gpu | None = None


@dataclass(frozen=True)
class Link:
    where: str
    now: float
    best: Reading[float]  # the most that both ends can do


def each_device(node: Node) -> dict[str, Device]:
    gpus = [Device(gpu.address, "the GPU", gpu) for gpu in need(node.facts.gpus).devices]
    nics = [Device(p.nic.address, p.nic.name) for p in rails(node) if p.nic.address]
    if not gpus and not nics:
        raise nothing_on_bus(node, "no GPU, and no RDMA card in use")
    return {device.address: device for device in gpus + nics}


def widths(hop: Hop) -> tuple[Reading[float], Reading[float]]:
    return hop.width, hop.max_width


def speeds(hop: Hop) -> tuple[Reading[float], Reading[float]]:
    return hop.speed, hop.max_speed


@check("pcie.width", each_device, reads="every hop's link width", tested=Tested.LIVE)
def width(device: Device, node: Node) -> Outcome:
    """A link that trained with half its lanes gives half the bandwidth, and no error."""
    profile = node.profile.pcie
    expected = profile.gpu_width if device.gpu else profile.nic_width
    route = route_to(device.address, node)
    links = links_of(route, widths, node)
    if short := _shortfall(links, expected):
        link, wanted = short
        # A hypervisor's bridges report whatever it likes.
        verdict = fail if expected or not node.facts.is_virtual else warn
        return verdict(f"{link.where} {device.name} is x{link.now:g}, expected x{wanted:g}", RESEAT)
    narrowest, own = min(links, key=lambda link: link.now), known(route.device.max_width)
    if device.gpu and own and narrowest.now < own and not (expected or node.facts.is_virtual):
        return warn(
            f"{narrowest.where} the GPU has only {narrowest.now:g} lanes, expected {own}",
            "If the machine is built that way, set pcie.gpu_width in a profile.",
        )
    return ok(f"x{narrowest.now:g} all the way")


@check("pcie.speed", each_device, reads="every hop's link speed", tested=Tested.LIVE)
def speed(device: Device, node: Node) -> Outcome:
    """A link a generation down gives half the bandwidth. An idle GPU's may only be saving power."""
    profile = node.profile.pcie
    expected = profile.gpu_speed_gts if device.gpu else profile.nic_speed_gts
    links = links_of(route_to(device.address, node), speeds, node)
    if not (short := _shortfall(links, expected)):
        return ok(f"{min(link.now for link in links):g} GT/s all the way")
    link, wanted = short
    seen = f"{link.where} {device.name} runs at {link.now:g} GT/s, expected {wanted:g} GT/s"
    if device.gpu is None:
        return (fail if expected else warn)(seen, RESEAT)

    def is_slow_under_load(facts: Facts) -> bool:
        health = known(facts.gpu_health)
        if not health or (known(health.busy_pct(device.address)) or 0) < LOADED_PCT:
            return False
        route = need(need(facts.routes)[device.address])
        return _shortfall(links_of(route, speeds, node), expected) is not None

    if is_slow_under_load(node.facts):
        # Load and speed are not read at one instant, so once could be a job that had just ended.
        if not seconds_true(node, is_slow_under_load):
            return warn(f"under load, {seen}", RESEAT)
        # It latches, since at idle the link can no longer be told from one that saves power.
        return fail(f"under load, {seen}", RESEAT, event="slow under load")
    vendor = vendor_of(device.gpu)
    if vendor.slows_idle_pcie_link and link is links[-1]:
        raise NotApplicableError(
            f"an idle {vendor.name} GPU slows its link, which is judged under load"
        )
    return warn(f"at idle, {seen}", f"See whether it speeds up under load. If not: {RESEAT}")


def links_of(route: Route, measure: Measure, node: Node) -> list[Link]:
    """From the root port down."""
    if node.facts.is_virtual and isinstance(measure(route.device)[0], Gap):
        raise NotApplicableError("a virtual machine's PCIe links are the hypervisor's")
    # A device with no bridge above it is both ends of the only link that we can see.
    pairs = route.links or [(route.device, route.device)]
    return [_link(above, below, measure, below is route.device) for above, below in pairs]


def _link(above: Hop, below: Hop, measure: Measure, is_last: bool) -> Link:
    (now_above, max_above), (now_below, max_below) = measure(above), measure(below)
    now = min(need(now_below), known(now_above) or float("inf"))
    limits = [limit for limit in (max_above, max_below) if not isinstance(limit, Gap)]
    best: Reading[float]
    if len(limits) == 2 or (limits and now >= limits[0]):  # at one end's limit, nothing is lost
        best = min(limits)
    else:
        best = max_above if isinstance(max_above, Gap) else max_below
    where = "the link to" if is_last else f"the link {above.address} to {below.address} above"
    return Link(where, now, best)


def _shortfall(links: list[Link], expected: float | None) -> tuple[Link, float] | None:
    """The first link that is below the profile's figure, or without one, below its own best."""
    for link in links:
        wanted = expected or known(link.best)
        if wanted and link.now < wanted:
            return link, wanted
    if not expected:
        for link in links:
            need(link.best)
    return None


# MERGED: What happens to traffic on the PCIe routes: errors, and redirection by ACS.


ACS_REDIRECTS = 0x0004 | 0x0008  # peer-to-peer requests, and their completions
ATS_ENABLED = 0x8000


@check("pcie.acs", each_gpu, reads="config space of the switch ports between a GPU and its rail")
def acs(gpu: Gpu, node: Node) -> Outcome:
    """ACS sends GPU-direct traffic round by the CPU, which slows it or breaks it. Firmware and
    the kernel turn it back on at every boot.
    """
    if need(node.facts.host).is_virtual:
        raise NotApplicableError("a virtual machine's PCIe links are the hypervisor's")
    partner = partner_of(gpu, node)
    if partner is None or not partner.switch_ports:
        raise NotApplicableError("no rail shares a PCIe switch with the GPU")

    def redirecting_among(hops: list[Hop]) -> list[str]:
        return [hop.address for hop in hops if need(hop.controls).get(ACS, 0) & ACS_REDIRECTS]

    # A lower bridge only sends traffic up to the shared switch, where it was going anyway.
    at_switch = redirecting_among(partner.switch_ports)
    if not (redirecting := at_switch or redirecting_among(partner.lower_bridges)):
        return ok(f"ACS leaves its traffic with {partner.port.name} alone")
    # With ATS the NIC translates addresses itself, and a switch may then be set to let it by.
    is_sure = at_switch and not need(partner.route.device.controls).get(ATS, 0) & ATS_ENABLED
    return (fail if is_sure else warn)(
        f"ACS on {', '.join(redirecting)} redirects its traffic with {partner.port.name}, "
        "expected off",
        "Turn ACS off in the BIOS, or at every boot with `setpci -s ADDRESS ECAP_ACS+6.w=0`.",
    )


@check("pcie.aer", each_device, reads="every hop's aer_dev_* counters", tested=Tested.LIVE)
def aer(device: Device, node: Node, *, correctable_per_minute: float = 60) -> Outcome:
    """A marginal link retries, which slows it, until an error that it cannot correct ends a job."""
    hops = route_to(device.address, node).hops
    counting = [h for h in hops if not all(map(is_absent, (h.correctable, h.nonfatal, h.fatal)))]
    if not counting:
        raise NotApplicableError("the kernel does not count PCIe errors here")

    def at(hop: Hop) -> str:
        return f"at {device.name}" if hop is hops[-1] else f"at {hop.address} above {device.name}"

    def rise(hop: Hop, counter: Callable[[Hop], Reading[int]]) -> Growth:
        place = hops.index(hop)
        return growth(node, lambda f: counter(need(need(f.routes)[device.address]).hops[place]))

    fatal = {at(hop): hop.fatal for hop in counting if isinstance(hop.fatal, int) and hop.fatal}
    if fatal:
        seen = ", ".join(f"{count} {where}" for where, count in fatal.items())
        return fail(f"fatal errors since boot: {seen}; expected none", RESEAT, sum(fatal.values()))
    for hop in counting:
        need(hop.fatal)
        if (nonfatal := rise(hop, lambda h: h.nonfatal)).count:
            errors = counted(nonfatal.count, "non-fatal error")
            return warn(
                f"{errors} {at(hop)} {nonfatal.span}, expected none",
                f"Look for AER lines in the kernel log. If they go on: {RESEAT}",
            )
    rises = [(rise(hop, lambda h: h.correctable), hop) for hop in counting]
    most, hop = max(rises, key=lambda pair: pair[0].per_minute)
    if not most.count:
        return ok(f"no errors {most.span}")
    seen = f"{counted(most.count, 'correctable error')} {at(hop)} {most.span}"
    if most.per_minute > correctable_per_minute:
        return warn(f"{seen}, expected at most {correctable_per_minute:g} a minute", RESEAT)
    return ok(seen)
