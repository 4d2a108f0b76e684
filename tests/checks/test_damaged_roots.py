"""Empties, garbles and removes a healthy node's files. Unreadable must never pass, nor fail."""

import random
from contextlib import ExitStack
from fnmatch import fnmatch

import pytest

from preflight import Report
from preflight.checks.base import Node
from preflight.checks.catalogue import CATALOGUE
from preflight.checks.profile_learning import learn_profile
from preflight.checks.profile_loading import load_profile
from preflight.checks.recorder import Recorder
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.simulate.node import gpu_address, make_node, nic_address
from tests.support.checking import is_bug, make_inspector, problems

GPU, NIC = f"*/{gpu_address(0)}/", f"*/{nic_address(0)}/"
PORT, ANSWER = f"{NIC}infiniband/*/ports/1/", ".preflight/answers/"
GPU_PART, NIC_PART, PORT_PART, NODE = gpu_address(0), nic_address(0), "ionic_0", "node"

# What each check cannot pass without: its component, and its files.
ESSENTIAL = {
    "host.memory": (NODE, "proc/meminfo"),
    "host.ecc": ("mc0", "*/mc0/?e_count"),
    "host.cpus": (NODE, "*/cpu/online"),
    "host.governor": (NODE, "*/scaling_governor", "*/cpu/online"),
    "host.clock": (NODE, f"{ANSWER}clock*"),
    "host.boot_flags": (NODE, "proc/cmdline"),
    "host.iommu": (NODE, "*/iommu_groups/0/type"),
    "host.huge_pages": (NODE, "*/transparent_hugepage/enabled"),
    "host.memlock": ("slurmd", "proc/*/limits"),
    "host.shm": (NODE, f"{ANSWER}stat*shm.json"),
    "host.disk": ("/tmp", f"{ANSWER}stat*tmp.json"),
    "host.mount": ("/dev/shm", "proc/mounts", f"{ANSWER}stat*shm.json"),
    "numa.memory": (NODE, "*/node?/meminfo", "*/node?/cpulist"),
    "numa.balancing": (NODE, "*/numa_balancing"),
    "numa.affinity": (NODE, f"{GPU}numa_node", f"{NIC}numa_node"),
    "numa.pairing": (GPU_PART,),  # reads only links
    "pcie.width": (GPU_PART, f"{GPU}current_link_width", "*/0000:01:00.0/current_link_width"),
    "pcie.speed": (NIC_PART, f"{NIC}current_link_speed", "*/0000:01:00.0/current_link_speed"),
    "pcie.acs": (GPU_PART, "*/0000:02:0?.0/config"),
    "pcie.aer": (GPU_PART, f"{GPU}aer_dev_*", "*/0000:00:01.1/aer_dev_*"),
    "gpu.presence": (NODE, f"{GPU}vendor", f"{GPU}device", f"{GPU}class"),
    "gpu.driver": (GPU_PART, "*/topology/nodes/2/properties"),
    "gpu.responsive": (NODE, f"{GPU}gpu_busy_percent"),
    "gpu.partition": (GPU_PART, f"{GPU}current_compute_partition"),
    "gpu.pcie_replays": (GPU_PART, f"{GPU}pcie_replay_count", f"{ANSWER}amdsmi.json", all),
    "gpu.ecc": (GPU_PART, f"{GPU}ras/umc_err_count"),
    "gpu.retired_pages": (GPU_PART, f"{GPU}ras/gpu_vram_bad_pages"),
    "gpu.vram_leak": (GPU_PART, f"{GPU}mem_info_vram_used"),
    "gpu.processes": (NODE,),  # reads only a folder, which is empty
    "gpu.temperature": (GPU_PART, f"{GPU}hwmon/*/temp?_input"),
    "gpu.throttling": (GPU_PART, f"{ANSWER}amdsmi.json"),
    "gpu.power_cap": (GPU_PART, f"{GPU}hwmon/*/power1_cap"),
    **dict.fromkeys(("gpu.nvlink", "gpu.nvlink_errors", "gpu.fabric"), (GPU_PART,)),  # NVIDIA's
    "xgmi.mesh": (GPU_PART, "*/nodes/2/io_links/1/properties"),
    "xgmi.links": (GPU_PART, f"{ANSWER}amdsmi.json"),
    "xgmi.errors": (GPU_PART, f"{GPU}ras/xgmi_wafl_err_count"),
    "rdma.link": (PORT_PART, f"{PORT}state"),
    "rdma.rate": (PORT_PART, f"{PORT}rate"),
    "rdma.mtu": (PORT_PART, f"{NIC}net/*/mtu"),
    "rdma.flaps": (PORT_PART, f"{NIC}net/*/carrier_down_count"),
    "rdma.errors": (PORT_PART, f"{PORT}hw_counters/*", all),
    "rdma.gid": (PORT_PART, f"{PORT}gids/1", f"{PORT}gid_attrs/types/1"),
    "rdma.verbs": (NODE, f"{ANSWER}verbs*"),
    "rdma.slingshot": (NODE,),  # not on this node
    "rdma.responsive": (NODE,),  # only after a line in the log
    "rdma.selection": (NODE,),  # a setting that is absent is not set
    "rdma.gpu_direct": (NODE, "*/memory_peers/amdkfd/version"),
    "ainic.count": (NODE, f"{NIC}vendor", f"{NIC}device"),
    "ainic.driver": (NIC_PART, f"{NIC}vendor"),
    "ainic.firmware": (NIC_PART, f"{NIC}infiniband/*/fw_ver", f"{ANSWER}nicctl*card*", all),
    "ainic.port": (NIC_PART, f"{ANSWER}nicctl*port%20-j.json"),
    "ainic.fec": (NIC_PART, f"{ANSWER}nicctl*statistics*"),
    "ainic.pfc": (NIC_PART, f"{ANSWER}nicctl*qos.json"),
    "ainic.dcqcn": (NIC_PART, f"{ANSWER}nicctl*dcqcn.json"),
    "ainic.traffic_class": (NIC_PART, f"{ANSWER}nicctl*qos.json"),
    "ainic.heartbeat": (NIC_PART, "dev/kmsg"),
    "software.version": ("kernel", "*/osrelease"),
    **{
        f"kernel.{part}": (NODE, "dev/kmsg")
        for part in ("log", "gpu", "nic", "pcie", "host", "storage")
    },
}
# For these, the damage is itself a valid reading.
MAY_BE_EMPTY = ("*/gpu_vram_bad_pages", "*/cpulist")
MAY_HOLD_ANY_TEXT = ("*/memory_peers/amdkfd/version", "*/fw_ver")
MISSING_IS_A_FAULT = ("*/memory_peers/amdkfd/version",)

DAMAGES = {
    "removed": lambda generator: None,
    "emptied": lambda generator: b"",
    "noise": lambda generator: b"\xff" + generator.randbytes(generator.randrange(200)),
    "words": lambda generator: generator.choice([b"N/A\n", b"Query currently inaccessible\n"]),
    "odd JSON": lambda generator: generator.choice([b"[[]]", b"null", b'{"code": "x"}']),
    "endless": lambda generator: b"9" * 5000,
}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """Return a node, its learnt profile and a plain one, and the files that the probes read."""
    folder = tmp_path_factory.mktemp("damage")
    node = make_node(folder / "n001", gpus=2, nics=2)
    plain = make_inspector(node, host={"mounts": ["/dev/shm"]})
    recorder = Recorder(open_machine(node.root))
    assert problems(plain.inspect(machine=recorder)) == {}
    (folder / "profile.toml").write_text(learn_profile(Node(plain.facts, plain.profile)))
    files = sorted(path.lstrip("/") for path in recorder.files)
    return node, (load_profile(folder / "profile.toml"), plain.profile), files


def check_damaged(node, profile, damages, generator):
    """Check the node with these files damaged, and return each (check, component) that passes."""
    with ExitStack() as undo:
        for file, damage in damages.items():
            path, content = node.path(file), DAMAGES[damage](generator)
            undo.callback(path.write_bytes, path.read_bytes())
            path.unlink() if content is None else path.write_bytes(content)
        report = Inspector(node.root, profile).inspect()

    assert Report.model_validate_json(report.to_json()) == report
    assert [f for f in report.findings if is_bug(f)] == [], damages
    if not any(matches(file, MISSING_IS_A_FAULT) for file in damages):
        assert [f for f in report.findings if f.status == "fail"] == [], damages
    return {(f.check, f.component) for f in report.findings if f.status == "pass"}


def matches(file, patterns):
    return any(fnmatch(file, pattern) for pattern in patterns if isinstance(pattern, str))


def must_not_pass(damages, files):
    """Yield each (check, component) that has lost an essential file.

    `all` among a check's files means that it is only lost when all of them are.
    """
    still_valid = {"emptied": MAY_BE_EMPTY, "removed": (), "noise": ()}
    lost = {
        file
        for file, damage in damages.items()
        if not matches(file, still_valid.get(damage, MAY_HOLD_ANY_TEXT))
    }
    for check, (component, *patterns) in ESSENTIAL.items():
        quantifier = all if all in patterns else any
        if quantifier(file in lost for file in files if matches(file, patterns)):
            yield check, component


def test_every_check_is_covered(healthy):
    node, (learnt, _), files = healthy
    assert set(ESSENTIAL) == {check.id for check in CATALOGUE}
    passing = check_damaged(node, learnt, {}, None)
    for check, (component, *patterns) in ESSENTIAL.items():
        assert not patterns or (check, component) in passing
        assert all(any(matches(f, [p]) for f in files) for p in patterns if p is not all), check


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.slow
def test_no_check_passes_without_its_essential_file(healthy, damage):
    node, (learnt, _), files = healthy
    generator = random.Random(damage)
    for _, *patterns in ESSENTIAL.values():
        chosen = [file for file in files if matches(file, patterns)]
        for damaged_files in [chosen] if all in patterns else [[file] for file in chosen[:3]]:
            damages = dict.fromkeys(damaged_files, damage)
            passing = check_damaged(node, learnt, damages, generator)
            assert passing.intersection(must_not_pass(damages, files)) == set(), damages


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_random_damage_to_many_files_neither_passes_nor_fails(healthy, seed):
    node, profiles, files = healthy
    generator = random.Random(seed)
    for _ in range(15):
        chosen = generator.sample(files, generator.choice([2, 5, 20, 80]))
        damages = {file: generator.choice(sorted(DAMAGES)) for file in chosen}
        # With all three of its counters gone, a hop looks like one that has none.
        counters = [f for f in damages if f.endswith("aer_dev_fatal")]
        damages |= dict.fromkeys(counters, "emptied")
        for file, damage in list(damages.items()):
            folder, _, name = file.rpartition("/")
            if name == "cpulist" and damage == "emptied":  # a node with no CPUs needs no memory
                damages.pop(f"{folder}/meminfo", None)
            if name == "temp2_input" and f"{folder}/temp3_input" in damages:
                damages.pop(f"{folder}/power1_input", None)  # a GPU with no sensor left does fail
        passing = check_damaged(node, generator.choice(profiles), damages, generator)
        assert passing.intersection(must_not_pass(damages, files)) == set(), damages
