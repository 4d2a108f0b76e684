"""The sensor readings and counters that a report carries."""

from preflight.checks.pcie.probe import PCI_DEVICES
from preflight.simulate.node import gpu_address
from tests.support.checking import make_inspector


def test_a_full_run_carries_compact_telemetry_and_a_recheck_none(node):
    files = {
        "hwmon/hwmon0/freq1_input": 1_650_000_000,
        "hwmon/hwmon0/power1_input": 612_000_000,
        "hwmon/hwmon0/temp3_input": 71_000,
        "ras/umc_err_count": "ue: 0\nce: 3",
        "ras/gfx_err_count": "ue: 0\nce: 4",
        "ras/xgmi_wafl_err_count": "ue: 0\nce: 5",
    }
    node.write(f"{PCI_DEVICES}/{gpu_address(0)}", files)
    node.write(f"{PCI_DEVICES}/{gpu_address(1)}", {"hwmon/hwmon0/freq1_input": "garbage"})
    checker = make_inspector(node)
    report = checker.inspect()

    gpus = report.telemetry.gpus
    columns = gpus.names, gpus.mhz, gpus.watts, gpus.celsius, gpus.ecc_errors, gpus.xgmi_errors
    assert [column[0] for column in columns] == [gpu_address(0), 1650, 612, 71, 7, 5]
    assert (gpus.mhz[1], report.verdict) == (None, "pass")
    assert report.telemetry.ports.flaps == [1] * 8  # each went down once as it booted
    assert len(report.telemetry.model_dump_json()) < 1000
    assert checker.recheck()[0].telemetry is None
