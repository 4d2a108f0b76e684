"""One broken part is one problem, however many checks saw it."""

import shutil

import pytest

from preflight.model.operator_overrides import Overrides, Silence
from preflight.model.report import Report
from preflight.model.settings import Settings
from preflight.model.units import to_datetime
from preflight.policy.drain_state import DrainState
from preflight.policy.node_evidence import Evidence, apply_report
from preflight.policy.problems import assess
from preflight.policy.verdict import MAX_REASONS, build_verdict
from preflight.simulate.node import (
    KFD_NODES,
    PCI_DEVICES,
    Pollara,
    bridges_above,
    gpu_address,
    nic_address,
    set_library_output,
    set_nicctl,
)
from tests.support.checking import inspect
from tests.support.kernel_logs import KernelRingBuffer
from tests.support.messages import mentions
from tests.support.reports import finding, report

GPU, OTHER_GPU, NIC = gpu_address(2), gpu_address(5), nic_address(3)
BRIDGE = bridges_above(2, GPU)[-1]
PROFILE = {
    "gpu": {"count": 8, "xgmi_peers": 7},
    "ainic": {"count": 8},
    "rdma": {"rails": [f"ionic_{slot}" for slot in range(8)]},
}
GPUS = [{"pci": gpu_address(slot), "serial": f"serial-{slot}7"} for slot in range(8)]
NICS = [{"name": f"ionic_{n}", "pci": nic_address(n), "serial": f"guid-{n}7"} for n in range(8)]
SETTINGS = Settings(boot_grace=0)


def assessment_of(*reports: Report, silences=()):
    evidence = Evidence(overrides=Overrides(silences=silences))
    for each in reports:
        evidence, _ = apply_report(evidence, each, 1, 300)
    return assess(evidence, [], 1, 1, SETTINGS)


def verdict_of(*reports, **options):
    return build_verdict(assessment_of(*reports, **options), DrainState(), 1, SETTINGS)


def checked(*findings, gpus=GPUS, nics=NICS):
    return report(findings=findings, inventory={"gpus": gpus, "nics": nics})


def checks(problem):
    return {symptom.check for symptom in problem.unmerged}


def drop_links(node, slots):
    down = {gpu_address(slot): {"links": "XUUDUUUU"} for slot in slots}
    set_library_output(node, "amdsmi", down)


def gpu_falls_off_the_bus(node):
    node.path(f"{PCI_DEVICES}/{GPU}").unlink()
    drop_links(node, range(8))
    fatal = "PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer"
    lines = f"amdgpu {GPU}: amdgpu: device lost from bus!", f"pcieport {BRIDGE}: {fatal}"
    KernelRingBuffer(node).log(*lines)


def gpu_dies_but_stays_listed(node):
    node.write(f"{PCI_DEVICES}/{GPU}", {"current_link_width": 63})
    drop_links(node, range(8))
    KernelRingBuffer(node).log(f"amdgpu {GPU}: amdgpu: device lost from bus!")


def node_boots_without_the_gpu(node):
    node.path(f"{PCI_DEVICES}/{GPU}").unlink()
    shutil.rmtree(node.path(f"{KFD_NODES}/4"))


def memory_fails(node):
    node.write(f"{PCI_DEVICES}/{GPU}", {"ras/umc_err_count": "ue: 2\nce: 0\nde: 0"})
    error = "socket: 2, die: 0, 1 new uncorrectable hardware errors detected in umc block"
    KernelRingBuffer(node).log(f"amdgpu {GPU}: amdgpu: {error}")


def link_trains_badly(node):
    for end in (GPU, BRIDGE):
        link = {"current_link_width": 8, "current_link_speed": "16.0 GT/s PCIe"}
        node.write(f"{PCI_DEVICES}/{end}", link)


def xgmi_link_dies(node):
    drop_links(node, (2, 5))


def port_dies(node):
    node.set_port("ionic_3", up=False)
    set_nicctl(node, [Pollara(slot, status="DOWN" if slot == 3 else "UP") for slot in range(8)])
    KernelRingBuffer(node).log(*[f"ionic {NIC} benic4p1: Link down"] * 6, at=863_000)


def nic_falls_off_the_bus(node):
    node.path(f"{PCI_DEVICES}/{NIC}").unlink()
    node.path("/sys/class/infiniband/ionic_3").unlink()
    set_nicctl(node, [Pollara(slot) for slot in range(8) if slot != 3])


@pytest.mark.parametrize(
    ("fault", "address", "seen_by"),
    [
        (gpu_falls_off_the_bus, GPU, "gpu.missing gpu.presence kernel.gpu kernel.pcie xgmi.links"),
        (gpu_dies_but_stays_listed, GPU, "kernel.gpu xgmi.links pcie.width"),
        (node_boots_without_the_gpu, GPU, "gpu.missing gpu.presence xgmi.mesh"),
        (memory_fails, GPU, "gpu.ecc kernel.gpu"),
        (link_trains_badly, GPU, "pcie.width pcie.speed"),
        (xgmi_link_dies, GPU, "xgmi.links"),
        (port_dies, NIC, "rdma.link ainic.port kernel.nic"),
        (nic_falls_off_the_bus, NIC, "rdma.missing rdma.link ainic.count numa.pairing"),
    ],
)
def test_an_ordinary_fault_is_one_problem_that_names_its_part(node, fault, address, seen_by):
    before = inspect(node, **PROFILE)
    fault(node)
    (problem,) = verdict_of(before, inspect(node, **PROFILE)).problems
    assert (problem.severity, problem.part.pci) == ("blocked", address)
    assert (problem.part.index, problem.part.name) in ((2, None), (None, "ionic_3"))
    assert checks(problem) == set(seen_by.split())
    assert problem.symptoms[0].reason == problem.reason
    assert problem.component in ("node", address, "ionic_3")


@pytest.mark.parametrize(
    ("fault", "address"), [(gpu_falls_off_the_bus, GPU), (node_boots_without_the_gpu, None)]
)
def test_a_gpu_that_was_gone_before_the_first_report_is_one_problem(node, fault, address):
    fault(node)
    (problem,) = (p for p in verdict_of(inspect(node, **PROFILE)).problems if p.component != BRIDGE)
    assert (problem.part.pci, problem.part.index, problem.part.is_missing) == (address, None, True)


def test_two_broken_parts_stay_two_and_the_drain_rules_see_every_check(node):
    before = inspect(node)
    port_dies(node)
    gpu_falls_off_the_bus(node)
    reports = before, inspect(node)
    verdict = verdict_of(*reports)
    assert sorted(problem.part.pci for problem in verdict.problems) == [GPU, NIC]
    causes = assessment_of(*reports).causes
    assert {p.reason for p in causes} == {p.reason for p in verdict.unmerged}
    assert {p.part.pci for p in causes} == {GPU, NIC}


def test_each_of_two_missing_gpus_is_named():
    rest = [gpu for gpu in GPUS if gpu["pci"] not in (GPU, OTHER_GPU)]
    verdict = verdict_of(checked(), checked(finding("fail", "gpu.presence", "node"), gpus=rest))
    assert [(p.part.index, p.part.serial) for p in verdict.problems] == [
        (2, "serial-27"),
        (5, "serial-57"),
    ]


def test_a_latched_fault_stays_with_a_missing_nic_whose_name_another_has_taken():
    renamed = [nic | {"name": f"ionic_{n}"} for n, nic in enumerate(NICS[:3] + NICS[4:])]
    verdict = verdict_of(
        checked(finding("fail", "kernel.nic")), checked(finding("warn", "rdma.rate"), nics=renamed)
    )
    assert [(problem.part.serial, checks(problem)) for problem in verdict.problems] == [
        ("guid-37", {"kernel.nic", "rdma.missing"}),
        ("guid-47", {"rdma.rate"}),
    ]


@pytest.mark.parametrize(
    "components",
    [
        [("rdma.link", "ionic_3"), ("rdma.link", "ionic_3:2")],
        [("xgmi.links", gpu_address(slot)) for slot in range(4)],
        [("gpu.nvlink", GPU), ("gpu.nvlink", OTHER_GPU)],
        [("gpu.ecc", GPU), ("kernel.pcie", BRIDGE)],
        [("host.memory", "node"), ("host.cpus", "node")],
    ],
)
def test_what_may_be_several_faults_is_not_merged(components):
    verdict = verdict_of(checked(*(finding("fail", *each) for each in components)))
    assert sorted((p.check, p.component) for p in verdict.problems) == sorted(components)


@pytest.mark.parametrize(
    ("failing", "warning", "actions"),
    [
        ("inspect", "inspect", ["inspect"]),
        ("inspect", "none", ["inspect"]),
        ("reboot", "reset", ["reboot"]),
        ("replace", "inspect", ["replace"]),
        ("reboot", "inspect", ["reboot", "inspect"]),
        ("reboot", "replace", ["reboot", "replace"]),
        ("replace", "configure", ["replace", "configure"]),
        ("none", "inspect", ["none", "inspect"]),
    ],
)
def test_an_action_that_would_still_be_needed_is_not_hidden(failing, warning, actions):
    warn = finding("warn", "gpu.driver", GPU, action=warning)
    verdict = verdict_of(checked(warn, finding("fail", "gpu.ecc", GPU, action=failing)))
    assert (verdict.state, [problem.action for problem in verdict.problems]) == ("blocked", actions)


def test_a_silenced_symptom_stays_apart():
    silence = Silence(check="ainic.*", owner="ada", until=to_datetime(1e9))
    sent = checked(finding("fail"), finding("fail", "ainic.port", NIC))
    problems = verdict_of(sent, silences=[silence]).problems
    assert [(p.check, bool(p.silence)) for p in problems] == [
        ("rdma.link", False),
        ("ainic.port", True),
    ]


def test_what_clears_a_merged_problem_covers_every_symptom():
    lost = finding("fail", "kernel.gpu", GPU, action="none")
    (problem,) = verdict_of(checked(lost, finding("fail", "pcie.width", GPU))).problems
    assert (problem.check, problem.action) == ("pcie.width", "inspect")
    assert mentions(problem.cleared_by, "bench.gemm", "pcie.width")


def test_a_brief_verdict_limits_symptoms():
    many = (finding("fail", f"site.c{number}") for number in range(100))
    (problem,) = verdict_of(checked(*many)).brief().problems
    assert len(problem.symptoms) == MAX_REASONS
