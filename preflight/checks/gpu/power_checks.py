"""Checks each GPU's temperature, throttling and power cap."""

from preflight.checks.base import NO_FAILURE, Node, Outcome, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import POWER_CAP, Gpu, Vitals
from preflight.checks.part_selection import each_gpu, need_supported
from preflight.machine.missing_readings import known, need
from preflight.model.remedy import Remedy

DEFAULT_LIMIT_CELSIUS = 100.0  # for a sensor that reports no limit of its own
LOW_DRAW_FRACTION = 0.5  # of the power cap
BUSY_PCT = 20  # a GPU with more utilisation than this is under load

_COOLING_REMEDY = Remedy(
    "inspect", "Check the fans or coolant flow, the inlet temperature and this GPU's heat sink."
)


@check("gpu.temperature", each_gpu, reads="hwmon temp*_input and temp*_crit; NVML")
def temperature(
    gpu: Gpu, node: Node, *, idle_celsius: float = 85, settle_seconds: float = 120
) -> Outcome:
    """Check that the GPU is below its temperature limits, and is not hot while idle.

    A GPU slows down at its limit, and switches off a little above it.
    """
    vitals = node.facts.need_vitals(gpu)
    sensors = need_supported(vitals.sensors, "temperatures")
    holders = known(need(node.facts.gpu_health).holders[gpu.address])
    is_idle = not _is_busy(vitals) and not holders

    if too_hot := _sensors_over_limit(gpu, node.facts):
        # Under load, a healthy GPU touches its limit briefly as the firmware finds its clock speed.
        seconds = node.seconds_lasted(lambda facts: bool(_sensors_over_limit(gpu, facts)))
        verdict = fail if is_idle or seconds >= settle_seconds else warn
        return verdict(too_hot[0], _COOLING_REMEDY)
    readings = {name: need(sensor.celsius) for name, sensor in sensors.items()}
    seen = ", ".join(f"{name} {celsius:.0f} C" for name, celsius in readings.items())
    if is_idle and max(readings.values()) >= idle_celsius:
        return warn(f"{seen} while idle, expected under {idle_celsius:g} C", _COOLING_REMEDY)
    for sensor in sensors.values():
        need(sensor.slowdown_celsius)
    return ok(seen)


@check(
    "gpu.throttling",
    each_gpu,
    reads="amdsmi's throttle residencies; NVML's clock reasons",
    before_job=False,
)
def throttling(
    gpu: Gpu, node: Node, *, warn_pct: float = 10, fail_pct: float = 50, settle_seconds: float = 120
) -> Outcome:
    """Check that neither heat nor a power brake is throttling the GPU.

    One throttled GPU slows the whole job. Reaching the power cap is normal, and never counts.
    """
    vitals = node.facts.need_vitals(gpu)
    slowdowns = need_supported(vitals.slowdowns, "throttle reasons")
    reasons = _throttle_reasons(slowdowns, min(warn_pct, fail_pct))
    if not reasons:
        return ok("limited only by its power cap" if slowdowns.get(POWER_CAP) else "not throttled")
    seen = f"throttled by {', '.join(reasons)}"
    if (watts := known(vitals.watts)) and (cap := known(vitals.cap_watts)):
        seen += f" at {watts:.0f} of {cap:.0f} W"

    def is_severe(facts: Facts) -> bool:
        """Return whether the GPU is often throttled while it draws far less than its cap."""
        then = facts.need_vitals(gpu)
        watts, cap = known(then.watts), known(then.cap_watts)
        if not (watts and cap and watts < cap * LOW_DRAW_FRACTION):
            return False
        reasons = then.slowdowns
        return isinstance(reasons, dict) and bool(_throttle_reasons(reasons, fail_pct))

    is_certain = _is_busy(vitals) or node.seconds_lasted(is_severe) >= settle_seconds
    verdict = fail if is_severe(node.facts) and is_certain else warn
    return verdict(
        f"{seen}, expected only the power cap to limit it",
        _COOLING_REMEDY.plus("Look in the BMC's log for a failed power supply."),
    )


@check("gpu.power_cap", each_gpu, reads="hwmon power1_cap and power1_cap_default; NVML")
def power_cap(
    gpu: Gpu, node: Node, *, fail_below_pct: float = 90, warn_below_default_pct: float = 70
) -> Outcome:
    """Check that the GPU's power cap has not been lowered.

    A cap that someone lowered and forgot makes one GPU the straggler of every job.
    """
    if node.failures_only and not node.profile.gpu.power_cap_watts:
        return NO_FAILURE
    vitals = node.facts.need_vitals(gpu)
    cap = need_supported(vitals.cap_watts, "a power cap")
    seen = f"capped at {cap:.0f} W"
    remedy = Remedy(
        "configure",
        "Restore the cap with amd-smi or nvidia-smi, or set gpu.power_cap_watts in a profile.",
    )
    if expected := node.profile.gpu.power_cap_watts:
        if round(cap) >= round(expected):
            return ok(seen)
        verdict = fail if cap < expected * fail_below_pct / 100 else warn
        return verdict(f"{seen}, expected {expected:.0f} W", remedy)
    # Sites lower every GPU's cap a little on purpose. Warn only of one that differs or is very low.
    caps = node.facts.same_model(gpu, lambda other: other.cap_watts)
    usual = max(caps, key=lambda watts: (caps.count(watts), watts))
    if round(cap) < round(usual):
        return warn(f"{seen}, expected {usual:.0f} W like the other GPUs", remedy)
    default = need(vitals.default_cap_watts)
    if default and cap < default * warn_below_default_pct / 100:
        return warn(f"{seen}, expected its default of {default:.0f} W", remedy)
    return ok(seen)


def _is_busy(vitals: Vitals) -> bool:
    return (known(vitals.busy_pct) or 0) > BUSY_PCT


def _sensors_over_limit(gpu: Gpu, facts: Facts) -> list[str]:
    """Return a message for each sensor that is at or above its limit."""
    messages = []
    for name, sensor in (need(facts.need_vitals(gpu).sensors) or {}).items():
        celsius = known(sensor.celsius)
        limit = known(sensor.slowdown_celsius) or DEFAULT_LIMIT_CELSIUS
        if celsius is not None and celsius >= limit:
            messages.append(f"{name} at {celsius:.0f} C, expected under its limit of {limit:.0f} C")
    return messages


def _throttle_reasons(slowdowns: dict[str, float], min_pct: float) -> list[str]:
    """Describe each reason, other than the power cap, that applies at least this often."""
    return [
        f"{reason} ({pct:.0f}% of the time)"
        for reason, pct in slowdowns.items()
        if reason != POWER_CAP and pct and pct >= min_pct
    ]
