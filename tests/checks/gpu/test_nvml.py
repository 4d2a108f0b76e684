"""NVIDIA GPUs: from recorded output, and through the real pynvml over a fake library."""

import shutil

import pytest

from preflight.checks.facts import gather_facts
from preflight.checks.gpu.vendors.nvidia import NVML
from preflight.machine import open_machine
from preflight.model.units import GIB
from preflight.simulate.node import (
    IDLE_LIBRARY_OUTPUT,
    gpu_address,
    make_node,
    set_library_output,
    swap_in_h100s,
)
from preflight_agent.loop.benchmarking import why_busy
from preflight_cli.settings import load_settings
from tests.support.checking import (
    advance_time,
    inspect,
    make_inspector,
    only_finding,
    problems,
    statuses,
)
from tests.support.gpu_libraries import compile_library, inspect_with_libraries
from tests.support.messages import mentions

GPU = gpu_address(2)
UNSUPPORTED = "() { return 3; }"


def returning(*numbers, after=""):
    """Return the C code of an NVML function that stores these numbers and succeeds."""
    stores = "".join(f"out[{index}] = {number};" for index, number in enumerate(numbers))
    return f"(long gpu, {after} int *out) {{ {stores} return 0; }}"


# An idle H100, as the simulator has it.
H100 = {
    "nvmlInitWithFlags": '() { puts("a banner"); fflush(stdout); return 0; }',
    "HandleByPciBusId_v2": "(char *address, long *out) { *out = 1; return 0; }",
    "Name": "() { return 0; }",
    "Serial": '(long gpu, char *out) { strcpy(out, "1650123456781"); return 0; }',
    "ModuleId": returning(7),
    "BoardPartNumber": '(long gpu, char *out) { strcpy(out, "692-2G520-0200-000"); return 0; }',
    "VbiosVersion": '(long gpu, char *out) { strcpy(out, "96.00.74.00.01"); return 0; }',
    "UtilizationRates": returning(0, 9),
    "MemoryInfo_v2": "(long gpu, long *out) { out[1] = 81559L << 20; out[2] = 1; return 0; }",
    "ComputeRunningProcesses_v3": "() { return 0; }",
    "GraphicsRunningProcesses_v3": "() { return 0; }",
    "TotalEccErrors": returning("lifetime", after="int kind, int lifetime,"),
    "RemappedRows": "() { return 0; }",
    "Temperature": returning("36 + sensor", after="int sensor,"),
    "TemperatureThreshold": returning("which == 1 ? 89 : 0", after="int which,"),
    "PowerUsage": returning(72_000),
    "ClockInfo": returning("which == 1 ? 345 : 0", after="int which,"),
    "EnforcedPowerLimit": returning(700_000),
    "PowerManagementDefaultLimit": returning(700_000),
    "MigMode": returning(0),
    "PcieReplayCounter": returning(0),
    "CurrentClocksEventReasons": returning(1),
    "NvLinkState": "(long gpu, int link, int *out) { *out = 1; return link < 18 ? 0 : 2; }",
    "NvLinkErrorCounter": "() { return 0; }",
    "GpuFabricInfo": returning(0, 0, 0, 0, 0, 0, 3),
    "FieldValues": "() { return 0; }",
}
# A field has its id, scope, two times, type, status and value.
FIELDS = """(long gpu, int count, int *out) {
    for (; count--; out += 10) { out[6] = out[0] == 230 ? 1 : 3; out[8] = 2; } return 0; }"""
ONE_PROCESS = """(long gpu, int *n, long *out) {
    *n = 1; if (!out) return 7; out[0] = 900; out[1] = 1 << 30; return 0; }"""


@pytest.fixture
def node(tmp_path):
    node = make_node(tmp_path / "n001")
    swap_in_h100s(node)
    return node


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "lib"))

    def build(functions):
        named = {
            n if n.startswith("nvml") else f"nvmlDeviceGet{n}": f for n, f in functions.items()
        }
        source = "\n".join(f"int {name}{body}" for name, body in named.items() if body)
        compile_library(tmp_path / "lib/libnvidia-ml.so.1", source)

    return build


def query_values():
    return NVML.query(open_machine(None), [GPU]).gpus[GPU]


def test_the_real_binding_gives_what_the_simulator_does(node, install):
    install(H100)
    not_throttled = dict.fromkeys(["temperature", "critical temperature", "power brake"], 0)
    idle = IDLE_LIBRARY_OUTPUT["nvml"]
    assert query_values() == idle | {
        "slowdowns": idle["slowdowns"] | not_throttled,
        "serial": "1650123456781",
        "module": 7,
    }
    report = inspect_with_libraries(node)
    assert (problems(report), report.inventory.gpus[0].serial) == ({}, "1650123456781")
    assert report.inventory.gpus[0].slot == "module 7"


def test_faults_pass_through_the_real_binding(install):
    faults = {
        "ComputeRunningProcesses_v3": ONE_PROCESS,
        "TotalEccErrors": returning("kind ? 2 : 30", after="int kind, int lifetime,"),
        "RemappedRows": """(long gpu, int *corrected, int *uncorrected, int *pending, int *failed) {
            *corrected = 3; *uncorrected = 4; *failed = 1; return 0; }""",
        "CurrentClocksEventReasons": returning(0x88),
        "GpuFabricInfo": returning(0, 0, 0, 0, 10, 0, 3),
        "FieldValues": FIELDS,
        "NvLinkErrorCounter": returning(5, after="int link, int kind,"),
    }
    install(H100 | faults)
    found = query_values()
    assert (found["errors"], found["bad_pages"]) == ([30, 2], [7, 0, 1])
    assert found["processes"] == [[900, GIB]]
    assert (found["fabric"], found["recovery"], found["link_errors"]) == ([3, 10], 2, 18 * 3 * 5)
    active = {reason for reason, share in found["slowdowns"].items() if share}
    assert active == {"hardware slowdown", "power brake"}


def test_an_older_gpu_and_driver_are_read_with_the_older_calls(install):
    older = {
        "MemoryInfo_v2": None,
        "MemoryInfo": "(long gpu, long *out) { out[0] = 16; out[2] = 5; return 0; }",
        "CurrentClocksEventReasons": None,
        "CurrentClocksThrottleReasons": returning(4),
        "RemappedRows": UNSUPPORTED,
        "RetiredPages": "(long gpu, int cause, int *n) { *n = 0; return 0; }",
        "RetiredPagesPendingStatus": returning(1),
        "MigMode": UNSUPPORTED,
        "GpuFabricInfo": None,
        "FieldValues": "(long gpu, int count, int *out) { out[7] = 3; return 0; }",
    }
    install(H100 | older)
    found = query_values()
    assert (found["memory"], found["bad_pages"], found["mig"]) == ([5, 16], [0, 1, 0], None)
    assert found["slowdowns"]["power cap"] == 100
    assert (found["fabric"], found["recovery"]) == (None, None)


def test_blackwells_link_errors_are_fields(install):
    install(H100 | {"NvLinkErrorCounter": UNSUPPORTED, "FieldValues": FIELDS})
    assert query_values()["link_errors"] == 18 * 2 * 2


def test_an_error_is_not_hidden_by_another_generations_unsupported_call(install):
    unanswered = {"RemappedRows": "() { return 999; }", "RetiredPages": UNSUPPORTED}
    lacking = {"CurrentClocksEventReasons": None, "CurrentClocksThrottleReasons": UNSUPPORTED}
    install(H100 | unanswered | lacking)
    found = query_values()
    assert (found["bad_pages"], found["slowdowns"]) == ({"error": "Unknown Error"}, None)


@pytest.mark.parametrize(
    "library",
    [None, {"nvmlOther": "() { return 0; }"}, {"nvmlInitWithFlags": "() { return 18; }"}],
    ids=["unloadable", "wrong", "of another driver"],
)
def test_a_broken_library_is_unknown_with_clean_output(node, install, tmp_path, capfd, library):
    install(library or {})
    if not library:
        (tmp_path / "lib/libnvidia-ml.so.1").write_text("not a library")
    report = inspect_with_libraries(node)
    assert set(problems(report).values()) == statuses(report, "gpu.ecc") == {"unknown"}
    assert capfd.readouterr() == ("", "")


def test_a_lost_gpu_fails(node, install):
    lose = f'(char *address, long *out) {{ *out = 1; return strcmp(address, "{GPU}") ? 0 : 15; }}'
    install(H100 | {"HandleByPciBusId_v2": lose})
    found = problems(inspect_with_libraries(node))
    assert [key for key in found if found[key] == "fail"] == [("gpu.driver", GPU)]


@pytest.mark.parametrize(
    ("start", "status"),
    [
        ("for (;;) pause();", "fail"),
        ("for (int gpu = 0; gpu < 8; gpu++) { dup(0); usleep(250000); }", "pass"),
    ],
    ids=["hung", "waking each GPU"],
)
def test_a_hang_fails_but_a_start_without_persistence_does_not(
    node, install, monkeypatch, start, status
):
    monkeypatch.setattr("preflight.checks.gpu.vendor_library.CALL_TIMEOUT_SECONDS", 1.2)
    install(H100 | {"nvmlInitWithFlags": f"() {{ {start} return 0; }}"})
    assert only_finding(inspect_with_libraries(node), "gpu.responsive").status == status


@pytest.mark.parametrize(
    ("change", "check", "status"),
    [
        ({"errors": [0, 1]}, "gpu.ecc", "fail"),
        ({"bad_pages": [8, 0, 1]}, "gpu.retired_pages", "fail"),
        ({"celsius": 90}, "gpu.temperature", "fail"),
        ({"slowdowns": {"power brake": 100}, "busy_pct": 100}, "gpu.throttling", "fail"),
        ({"cap_watts": 400}, "gpu.power_cap", "warn"),
        ({"mig": 1, "links": "D" * 18}, "gpu.partition", "warn"),
        ({"memory": [40 * GIB, 80 * GIB]}, "gpu.vram_leak", "warn"),
        ({"pcie_replays": 10**8}, "gpu.pcie_replays", "warn"),
        ({"links": "U" * 17 + "D"}, "gpu.nvlink", "fail"),
        ({"errors": "garbled"}, "gpu.ecc", "unknown"),
    ],
)
def test_nvidia_gpus_get_the_same_checks(node, change, check, status):
    set_library_output(node, "nvml", {GPU: change})
    assert problems(inspect(node)) == {(check, GPU): status}


def test_a_stray_process_warns_even_if_nvml_hides_its_size(node):
    set_library_output(
        node, "nvml", {GPU: {"memory": [9 * GIB, 80 * GIB], "processes": [[900, None]]}}
    )
    node.write("/proc/900", {"cgroup": "0::/user.slice"})
    assert problems(inspect(node)) == {("gpu.processes", "node"): "warn"}


def test_memory_of_processes_that_a_container_cannot_see_is_no_leak(node):
    shutil.rmtree(node.path("/proc/2"))
    set_library_output(node, "nvml", {GPU: {"memory": [40 * GIB, 80 * GIB]}})
    checker = make_inspector(node)
    checker.inspect()
    advance_time(checker, 400)
    assert problems(checker.inspect()) == {("gpu.vram_leak", GPU): "unknown"}


def test_nvlinks_that_are_still_training_after_a_reboot_do_not_fail(node):
    set_library_output(node, "nvml", {GPU: {"links": "D" * 18}})
    node.write("/proc", {"uptime": "95.00 600.00"})
    assert only_finding(inspect(node), "gpu.nvlink", GPU).status == "warn"


@pytest.mark.parametrize(
    ("links", "odd_one", "status"),
    [("D" * 12, None, "skip"), ("UUUUDD" * 3, None, "pass"), ("U" * 12, "U" * 8 + "D" * 4, "warn")],
)
def test_links_that_a_card_lacks_by_design_are_not_applicable(node, links, odd_one, status):
    changes = {gpu: {"links": links} for gpu in map(gpu_address, range(8))}
    for gpu in changes:
        node.write(f"/sys/bus/pci/devices/{gpu}", {"device": "0x2331"})  # H100 PCIe
    set_library_output(node, "nvml", changes | {GPU: {"links": odd_one or links}})
    report = inspect(node)
    assert only_finding(report, "gpu.nvlink", GPU).status == status
    assert statuses(report, "xgmi.mesh") == {"skip"}


@pytest.fixture
def busy_reason(node, monkeypatch):
    monkeypatch.setattr("psutil.process_iter", lambda _: [])
    facts = gather_facts(open_machine(node.root))
    return lambda machine: why_busy(machine, facts, "n001", load_settings())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"memory": [GIB, 80 * GIB]}, GPU),
        ({"busy_pct": 40}, GPU),
        ({"processes": {"error": "Insufficient Permissions"}}, "Insufficient Permissions"),
    ],
)
def test_a_gpu_that_may_be_in_use_is_not_idle(node, busy_reason, change, words):
    set_library_output(node, "nvml", {GPU: change})
    assert words in busy_reason(open_machine(node.root))


@pytest.mark.slow
def test_idleness_is_never_taken_from_cached_nvml_output(install, busy_reason):
    machine = open_machine(None, quick=True)
    install(H100)
    assert busy_reason(machine) is None
    install(H100 | {"ComputeRunningProcesses_v3": ONE_PROCESS})
    assert mentions(busy_reason(machine), 900)
