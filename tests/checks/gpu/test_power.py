"""GPU temperature, throttling and power caps."""

import pytest

from preflight.simulate.node import gpu_address, set_library_output
from tests.support.checking import (
    advance_time,
    inspect,
    make_inspector,
    only_finding,
    problems,
    statuses,
)

GPU = gpu_address(2)
DEVICE = f"/sys/bus/pci/devices/{GPU}"
HWMON = f"{DEVICE}/hwmon/hwmon0"


def statuses_now_and_later(node, check):
    checker = make_inspector(node)
    first = only_finding(checker.inspect(), check, GPU).status
    advance_time(checker, 130)
    return f"{first.value} {only_finding(checker.inspect(), check, GPU).status.value}"


@pytest.mark.parametrize(
    ("sensor", "celsius", "busy", "verdicts"),
    [
        (2, 92, 100, "pass pass"),
        (2, 92, 0, "warn warn"),
        (2, 101, 100, "warn fail"),
        (2, 101, 0, "fail fail"),
        (3, 101, 100, "pass pass"),  # memory has a higher limit of its own
        (2, 511, 0, "unknown unknown"),
    ],
)
def test_temperature_is_evaluated_by_load_and_each_sensors_limit(
    node, sensor, celsius, busy, verdicts
):
    node.write(HWMON, {f"temp{sensor}_input": celsius * 1000})
    node.write(DEVICE, {"gpu_busy_percent": busy})
    assert statuses_now_and_later(node, "gpu.temperature") == verdicts


@pytest.mark.parametrize(
    ("slowdowns", "watts", "busy", "verdicts"),
    [
        ({"power cap": 100}, 749, 100, "pass pass"),
        ({"power cap": 100}, 200, 100, "pass pass"),
        ({"die temperature": 2}, 700, 100, "pass pass"),
        ({"die temperature": 80}, 700, 100, "warn warn"),
        ({"PROCHOT": 100}, 200, 100, "fail fail"),
        ({"PROCHOT": 100}, 140, 0, "warn fail"),
        (None, 140, 0, "skip skip"),
    ],
)
def test_power_capping_is_normal_and_a_hardware_slowdown_at_low_draw_is_not(
    node, slowdowns, watts, busy, verdicts
):
    set_library_output(node, "amdsmi", {GPU: {"slowdowns": slowdowns}})
    node.write(DEVICE, {"gpu_busy_percent": busy, "hwmon/hwmon0/power1_input": watts * 10**6})
    assert statuses_now_and_later(node, "gpu.throttling") == verdicts


@pytest.mark.parametrize(
    ("watts", "profile", "status"),
    [
        (600, {}, "warn"),
        (700, {"power_cap_watts": 750}, "warn"),
        (600, {"power_cap_watts": 750}, "fail"),
    ],
)
def test_one_lowered_power_cap_warns_or_fails_by_the_profile(node, watts, profile, status):
    node.write(HWMON, {"power1_cap": watts * 10**6})
    assert problems(inspect(node, gpu=profile)) == {("gpu.power_cap", GPU): status}


@pytest.mark.parametrize(
    ("watts", "profile", "status"),
    [(650, {}, "pass"), (300, {}, "warn"), (300, {"power_cap_watts": 300}, "pass")],
)
def test_a_cap_lowered_on_every_gpu_warns_only_if_very_low(node, watts, profile, status):
    for gpu in map(gpu_address, range(8)):
        node.write(f"/sys/bus/pci/devices/{gpu}/hwmon/hwmon0", {"power1_cap": watts * 10**6})
    assert statuses(inspect(node, gpu=profile), "gpu.power_cap") == {status}


def test_a_cap_of_under_a_watt_is_unknown(node):
    node.write(HWMON, {"power1_cap": 75000})
    assert (
        only_finding(inspect(node, gpu={"power_cap_watts": 750}), "gpu.power_cap", GPU).status
        == "unknown"
    )


def test_the_second_die_of_an_mi250x_has_no_cap(node):
    node.write(DEVICE, {"device": "0x740c", "hwmon/hwmon0/power1_cap": 0})
    assert (
        only_finding(inspect(node, gpu={"power_cap_watts": 500}), "gpu.power_cap", GPU).status
        == "skip"
    )
