"""Runs the installed amdsmi binding, unchanged, over a fake libamd_smi.so.

Every function, enum and key that we use is thereby looked up in the real package. To try another
release, put it first on PYTHONPATH.
"""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from preflight.simulate.node import gpu_address, make_node
from tests.support.checking import only_finding, problems, statuses
from tests.support.gpu_libraries import compile_library, inspect_with_libraries
from tests.support.messages import mentions, numbers

GPU = gpu_address(0)
NOT_SUPPORTED, UNEXPECTED_DATA = 2, 43
LAYOUT = """
import ctypes, json
from amdsmi.amdsmi_wrapper import amdsmi_gpu_metrics_t as t
offsets = {name: getattr(t, name).offset for name, *_ in t._fields_}
print(json.dumps(offsets | {"size": ctypes.sizeof(t)}))
"""
# A socket with one GPU at 05:00.0, whose second partition is listed first.
DISCOVERY = {
    "amdsmi_init": '(long flags) { puts("a banner"); fflush(stdout); return flags != 2; }',
    "amdsmi_get_socket_handles": "(int *n, long *out) { *n = 1; if (out) *out = 1; return 0; }",
    "amdsmi_get_processor_handles": """(long socket, int *n, long *out) {
        *n = 2; if (out) { out[0] = 0x501; out[1] = 0x500; } return 0; }""",
    "amdsmi_get_gpu_device_bdf": "(long gpu, long *bdf) { *bdf = gpu; return 0; }",
}


@pytest.fixture
def node(tmp_path):
    node = make_node(tmp_path / "n001", gpus=2, nics=0)
    node.path(f"/sys/bus/pci/devices/{GPU}/pcie_replay_count").unlink()
    return node


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    return tmp_path / "rocm"


@pytest.fixture
def symbols():
    wrapper = Path(find_spec("amdsmi").origin).with_name("amdsmi_wrapper.py").read_text()
    return set(re.findall(r"_libraries\['libamd_smi.so'\]\.(\w+)", wrapper))


@pytest.fixture
def install(rocm, symbols):
    def build(**functions):
        bodies = dict.fromkeys(symbols, f"() {{ return {NOT_SUPPORTED}; }}") | DISCOVERY | functions
        source = "\n".join(f"int {name}{body}" for name, body in bodies.items())
        compile_library(rocm / "lib/libamd_smi.so", source)

    return build


@pytest.fixture
def layout(install):
    install()
    return json.loads(subprocess.check_output([sys.executable, "-c", LAYOUT]))


def metrics_function(layout, **increases):
    """Return C code in which the named fields grow at each call, and the rest are all ones."""
    fields = "".join(
        f"*(long *)(out + {layout[key]}) = {increase} * calls;"
        for key, increase in increases.items()
        if key in layout
    )
    return f"""(long gpu, char *out) {{
        static long calls; calls++; memset(out, 255, {layout["size"]});
        if (gpu == 0x500) {{ {fields} }} return 0; }}"""


@pytest.mark.slow
def test_readings_pass_through_the_real_binding(node, install, layout, symbols):
    install(
        amdsmi_get_gpu_metrics_info=metrics_function(
            layout,
            accumulation_counter=100,
            ppt_residency_acc=90,
            prochot_residency_acc=11,
            socket_thm_residency_acc=22,
            vr_thm_residency_acc=33,
            hbm_thm_residency_acc=44,
            pcie_replay_count_acc=3,
        ),
        amdsmi_get_gpu_xgmi_link_status="""(long gpu, int *out) {
            int three[] = {3, 2, 1, 0}; memcpy(out, three, sizeof three); return 0; }""",
    )
    report = inspect_with_libraries(node)
    assert numbers(only_finding(report, "gpu.pcie_replays", GPU).message) == [6]
    throttling, links = (
        only_finding(report, "gpu.throttling", GPU),
        only_finding(report, "xgmi.links", GPU),
    )
    if "accumulation_counter" in layout:  # since ROCm 6.3
        assert re.findall(r"\((\d+)%", throttling.message) == ["11", "22", "33", "44"]
    else:
        assert throttling.status == "skip"
    if "amdsmi_get_gpu_xgmi_link_status" in symbols:  # since ROCm 6.4
        assert numbers(links.message) == [1]
    else:
        assert links.status == "skip"
    unlisted = only_finding(report, "gpu.throttling", gpu_address(1))
    assert (unlisted.status, gpu_address(1) in unlisted.message) == ("unknown", True)


@pytest.mark.slow
def test_time_at_the_power_cap_is_no_fault(node, install, layout):
    if "accumulation_counter" not in layout:
        pytest.skip("this binding has no throttle residencies")
    capped = metrics_function(layout, accumulation_counter=100, ppt_residency_acc=100)
    install(amdsmi_get_gpu_metrics_info=capped)
    finding = only_finding(inspect_with_libraries(node), "gpu.throttling", GPU)
    assert (finding.status, mentions(finding.message, "power cap")) == ("pass", True)


@pytest.mark.slow
def test_all_ones_and_unsupported_calls_are_skipped(node, install, layout):
    install(amdsmi_get_gpu_metrics_info=metrics_function(layout))
    report = inspect_with_libraries(node)
    for check in ("gpu.throttling", "gpu.pcie_replays", "xgmi.links"):
        assert only_finding(report, check, GPU).status == "skip"


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("no library", "libamd_smi.so"),
        ("wrong library", "undefined symbol"),
        ("no driver", "DRIVER_NOT_LOADED"),
        ("crash", "crashed"),
    ],
)
def test_a_broken_library_is_unknown_with_clean_output(node, rocm, install, capfd, failure, cause):
    if failure == "wrong library":
        compile_library(rocm / "lib/libamd_smi.so", "int amdsmi_init() { return 0; }")
    elif failure != "no library":
        install(amdsmi_init="() { return 34; }" if failure == "no driver" else "() { _exit(139); }")
    report = inspect_with_libraries(node)
    assert set(problems(report).values()) == {"unknown"}
    assert cause in only_finding(report, "gpu.throttling", GPU).message
    assert statuses(report, "gpu.ecc") == {"pass"}
    assert capfd.readouterr() == ("", "")


def test_a_call_that_never_returns_is_abandoned_and_reported(node, install, monkeypatch):
    monkeypatch.setattr("preflight.checks.gpu.vendor_library.CALL_TIMEOUT_SECONDS", 0.5)
    install(amdsmi_init="() { for (;;) pause(); }")
    assert only_finding(inspect_with_libraries(node), "gpu.responsive").status == "fail"


def test_rocms_own_binding_comes_first_and_its_slow_import_is_no_hang(node, rocm, monkeypatch):
    monkeypatch.setattr("preflight.checks.gpu.vendor_library.CALL_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("preflight.checks.gpu.vendor_library.TOTAL_TIMEOUT_SECONDS", 1.5)
    (rocm / "share/amd_smi").mkdir(parents=True)
    (rocm / "share/amd_smi/amdsmi.py").write_text("import time; time.sleep(60)")
    report = inspect_with_libraries(node)
    assert only_finding(report, "gpu.responsive").status == "pass"
    assert "slow" in only_finding(report, "gpu.throttling", GPU).message


@pytest.mark.parametrize("status", [NOT_SUPPORTED, UNEXPECTED_DATA])
def test_an_amdsmi_older_than_the_driver_is_named_as_the_cause(node, install, status):
    install(amdsmi_get_gpu_metrics_info=f"() {{ return {status}; }}")
    report = inspect_with_libraries(node)
    for check in ("gpu.throttling", "xgmi.links"):
        finding = only_finding(report, check, GPU)
        assert (finding.status, "older" in finding.message) == ("unknown", True)


def test_links_that_are_all_down_are_not_reported_as_unsupported(node, install, layout):
    install(amdsmi_get_gpu_metrics_info=metrics_function(layout, xgmi_link_status=0))
    finding = only_finding(inspect_with_libraries(node), "xgmi.links", GPU)
    assert (finding.status, numbers(finding.message)[0]) == ("unknown", 0)
