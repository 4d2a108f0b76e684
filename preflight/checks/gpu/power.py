"""Heat and power, and the clock speed that they cost."""

from preflight.checks.base import Node, Outcome, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.gpu.common import among_like, is_busy, offered, vitals
from preflight.checks.gpu.readings import POWER_CAP, Gpu
from preflight.checks.scopes import each_gpu
from preflight.checks.trends import seconds_true
from preflight.machine.readings import known, need

USUAL_LIMIT_CELSIUS = 100.0  # for a sensor that gives none of its own
LOW_DRAW = 0.5  # of the power cap

_COOLING = "Check the fans or coolant flow, the inlet temperature and this GPU's heat sink."


@check("gpu.temperature", each_gpu, reads="hwmon temp*_input and temp*_crit; NVML")
def temperature(
    gpu: Gpu, node: Node, *, idle_celsius: float = 85, settle_seconds: float = 120
) -> Outcome:
    """A GPU at its temperature limit slows down, and a little above it switches off."""
    sensors = offered(vitals(gpu, node.facts).sensors, "temperatures")
    holders = known(need(node.facts.gpu_health).holders[gpu.address])
    idle = not is_busy(gpu, node) and not holders

    def over_limit(facts: Facts) -> list[str]:
        return [
            f"{name} at {celsius:.0f} C, expected under its limit of {limit:.0f} C"
            for name, sensor in (need(vitals(gpu, facts).sensors) or {}).items()
            if (celsius := known(sensor.celsius)) is not None
            and celsius >= (limit := known(sensor.slowdown_celsius) or USUAL_LIMIT_CELSIUS)
        ]

    if too_hot := over_limit(node.facts):
        # Under load, touching the limit is how the firmware finds its clock speed.
        lasting = seconds_true(node, lambda facts: bool(over_limit(facts))) >= settle_seconds
        return (fail if idle or lasting else warn)(too_hot[0], _COOLING)
    readings = {name: need(sensor.celsius) for name, sensor in sensors.items()}
    seen = ", ".join(f"{name} {celsius:.0f} C" for name, celsius in readings.items())
    if idle and max(readings.values()) >= idle_celsius:
        return warn(f"{seen} while idle, expected under {idle_celsius:g} C", _COOLING)
    for sensor in sensors.values():
        need(sensor.slowdown_celsius)
    return ok(seen)


@check("gpu.throttling", each_gpu, reads="amdsmi's throttle residencies; NVML's clock reasons")
def throttling(
    gpu: Gpu, node: Node, *, warn_pct: float = 10, fail_pct: float = 50, settle_seconds: float = 120
) -> Outcome:
    """One GPU held back by heat or a power brake sets the pace of the whole job.

    Running into the power cap is what a healthy GPU does under load, and never counts.
    """
    found = vitals(gpu, node.facts)
    shares = offered(found.slowdowns, "why its clock is lowered")

    def is_crawling(facts: Facts) -> bool:
        then = vitals(gpu, facts)
        watts, cap = known(then.watts), known(then.cap_watts)
        low_draw = bool(watts and cap and watts < cap * LOW_DRAW)
        reasons = then.slowdowns
        return low_draw and isinstance(reasons, dict) and bool(_faults(reasons, fail_pct))

    if not (faults := _faults(shares, min(warn_pct, fail_pct))):
        return ok("held only by its power cap" if shares.get(POWER_CAP) else "not throttled")
    seen = f"throttled by {', '.join(faults)}"
    if (watts := known(found.watts)) and (cap := known(found.cap_watts)):
        seen += f" at {watts:.0f} of {cap:.0f} W"
    certain = is_crawling(node.facts) and (
        is_busy(gpu, node) or seconds_true(node, is_crawling) >= settle_seconds
    )
    return (fail if certain else warn)(
        f"{seen}, expected no limit but the power cap",
        f"{_COOLING} Look in the BMC's log for a failed power supply.",
    )


def _faults(shares: dict[str, float], least: float) -> list[str]:
    return [
        f"{reason} ({share:.0f}% of the time)"
        for reason, share in shares.items()
        if reason != POWER_CAP and share and share >= least
    ]


@check("gpu.power_cap", each_gpu, reads="hwmon power1_cap and power1_cap_default; NVML")
def power_cap(
    gpu: Gpu, node: Node, *, fail_below_pct: float = 90, warn_below_default_pct: float = 70
) -> Outcome:
    """A cap that someone lowered and forgot makes one GPU the straggler of every job."""
    found = vitals(gpu, node.facts)
    cap = offered(found.cap_watts, "a power cap")
    seen = f"capped at {cap:.0f} W"
    remedy = "Restore the cap with amd-smi or nvidia-smi, or set gpu.power_cap_watts in a profile."
    if wanted := node.profile.gpu.power_cap_watts:
        if round(cap) >= round(wanted):
            return ok(seen)
        verdict = fail if cap < wanted * fail_below_pct / 100 else warn
        return verdict(f"{seen}, expected {wanted:.0f} W", remedy)
    # Sites lower every GPU's cap a little on purpose, so only an odd or a deep one is news.
    caps = among_like(gpu, node, lambda each: each.cap_watts)
    usual = max(caps, key=lambda watts: (caps.count(watts), watts))
    if round(cap) < round(usual):
        return warn(f"{seen}, expected {usual:.0f} W like the other GPUs", remedy)
    default = need(found.default_cap_watts)
    if default and cap < default * warn_below_default_pct / 100:
        return warn(f"{seen}, expected its default of {default:.0f} W", remedy)
    return ok(seen)
