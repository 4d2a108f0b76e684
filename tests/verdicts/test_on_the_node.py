"""What a node must see by itself: links that flap, VRAM that a job left, and its own settings."""

import json
import random
import shutil
import tarfile

import pytest

from preflight import PreflightError, check_node
from preflight.checks.gpu.kfd import NODES
from preflight.checks.snapshot import save_snapshot
from preflight.model.toml_files import read_toml
from preflight.model.units import GIB
from preflight.simulate.gpus import add_gpu_process
from preflight.simulate.node import gpu_address
from preflight.simulate.pci import nic_address
from preflight_agent.hooks.client import read_settings
from preflight_cli.settings import load_settings
from tests.support import checking, gating, nics
from tests.support.checking import inspector, problems, wait
from tests.support.gating import ALL_GPUS, end_process
from tests.support.hooks import Hook
from tests.support.nics import set_interface, set_port_files

rig = gating.rig

FLAPPING = ("rdma.flaps", "ionic_3")
UPTIME = 864_000


def set_uptime(node, seconds):
    node.write("/proc", {"uptime": f"{seconds}.0 1.0"})


def look(watcher, after=0):
    wait(watcher, after)
    return problems(watcher.inspect(["rdma"]))


def log_flaps(node, down, up, times=10, ago=0):
    lines = [down, up] * times
    began = UPTIME - ago - len(lines) * 3
    log = [f"6,{n},{(began + 3 * n) * 10**6},-;{line}" for n, line in enumerate(lines)]
    node.write("/dev", {"kmsg": "\n".join([*log, f"6,{len(log)},{UPTIME * 10**6},-;now"])})


def test_an_agent_that_starts_after_the_flaps_warns_until_it_has_watched_the_port(node):
    set_interface(node, 3, carrier_down_count=11)
    watcher = inspector(node)
    assert look(watcher) == look(watcher, 10) == look(watcher, 60) == {FLAPPING: "warn"}
    assert look(watcher, 400) == {}


def test_flaps_while_booting_outlast_the_end_of_the_boot(node):
    watcher = inspector(node)
    for uptime in (230, 290, 350, 410):
        set_uptime(node, uptime)
        assert look(watcher, 60) == ({} if uptime == 230 else {FLAPPING: "warn"})
        set_interface(node, 3, carrier_down_count=11)


@pytest.mark.parametrize(("uptime", "drops"), [(100, 4), (400, 4), (200 * 86400, 30)])
def test_bring_up_and_years_of_switch_reboots_are_no_flaps(node, uptime, drops):
    set_uptime(node, uptime)
    for slot in range(8):
        set_interface(node, slot, carrier_down_count=drops + slot % 2)
    assert problems(nics.inspect(node)) == {}


@pytest.mark.parametrize(("ago", "expected"), [(0, {FLAPPING: "warn"}), (86400, {})])
def test_the_kernel_log_tells_a_single_check_when_the_flaps_were(node, ago, expected):
    set_interface(node, 3, carrier_down_count=11)
    nic = f"ionic {nic_address(3)} benic4p1"
    log_flaps(node, f"{nic}: Link down", f"{nic}: Link up - 400 Gbps", ago=ago)
    assert problems(nics.inspect(node)) == expected


def test_flaps_count_although_link_downed_stands_still(node):
    set_port_files(node, "ionic_3", {"counters/link_downed": 0})
    watcher = inspector(node)
    look(watcher)
    set_interface(node, 3, carrier_down_count=11)
    assert look(watcher, 60) == {FLAPPING: "fail"}


@pytest.mark.parametrize("readings", [(0, 10, 0), (8, 10), (40, 10)])
def test_clearing_the_counter_hides_no_flap(node, readings):
    watcher = inspector(node)
    for count in readings:
        set_port_files(node, "ionic_3", {"counters/link_downed": count})
        found = look(watcher, 60)
    assert found == {FLAPPING: "warn" if readings == (8, 10) else "fail"}


@pytest.mark.parametrize(
    ("line", "down", "up", "part"),
    [
        ("mlx5_core 0000:06:00.0 eth2: Link {}", "down", "up", "0000:06:00.0"),
        ("bnxt_en 0000:06:00.0 eth2: NIC Link is {}", "Down", "Up", "0000:06:00.0"),
        ("infiniband mlx5_3: Port: 1 Link {}", "DOWN", "ACTIVE", "mlx5_3"),
        ("mlx5_core 0000:06:00.0 mlx5_3: Port: 1 Link {}", "DOWN", "ACTIVE", "0000:06:00.0"),
    ],
)
def test_the_kernel_log_shows_flaps_that_no_counter_does(node, line, down, up, part):
    for times, expected in ((2, {}), (10, {("kernel.nic", part): "warn"})):
        log_flaps(node, line.format(down), line.format(up), times)
        assert problems(inspector(node).inspect(["kernel"])) == expected


V1 = "/slurm/uid_1234/job_4711/step_batch"
V2 = "/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0"
SLUID = "/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0"
DOCKER = "/system.slice/docker-4f2a.scope"
ESCAPED = "/system.slice/slurmd.service"
EVERY_GPU = set(map(gpu_address, range(8)))


def fill(node, cgroup, slots=range(8)):
    for slot in slots:
        add_gpu_process(node, 900 + slot, slot, 171 * GIB, cgroup)


def end_steps(node):
    for name in node.path("/proc").glob("*/comm"):
        if name.read_text() == "slurmstepd\n":
            shutil.rmtree(name.parent)


def slurm_runs(rig, job, gres="gpu:1"):
    shown = f"JobId={job}\n   JobState=RUNNING Reason=None\n   TresPerNode=gres:{gres}\n"
    rig.slurm.set(**{f"job-{job}": shown})


@pytest.mark.parametrize("cgroup", [V1, V2, SLUID])
@pytest.mark.slow
def test_a_process_is_a_jobs_only_while_slurm_runs_a_step_of_it(node, tmp_path, cgroup):
    fill(node, cgroup, [3])
    fill(node, V2.replace("4711", "4712"), [4])
    for name, expected in (("running", {}), ("ended", {("gpu.processes", "node"): "warn"})):
        report = save_snapshot(inspector(node), tmp_path / name)
        assert problems(report) == expected
        assert check_node(root=tmp_path / name).findings == report.findings
        with tarfile.open(tmp_path / name) as tar:
            kept = [tar.extractfile(m).read() for m in tar if m.isfile() and "proc/" in m.name]
        assert not any(word in b"".join(kept) for word in (b"_471", b"_1234", b"s5K1", b"stepd"))
        end_steps(node)
        fill(node, V2.replace("4711", "4712"), [4])


@pytest.mark.parametrize("cgroup", [V2, SLUID, DOCKER, ESCAPED])
@pytest.mark.slow
def test_an_exclusive_job_is_refused_until_a_cancelled_jobs_memory_is_back(rig, node, cgroup):
    fill(node, cgroup)  # and its slurmstepd is stuck
    assert rig.in_local_mode().prolog(ALL_GPUS).action == "refuse"
    assert rig.check().start().agent.pending_tests.by_gpu.keys() == EVERY_GPU
    for slot in range(8):
        end_process(node, 900 + slot, slot)
    assert (rig.check().slurm.reason, rig.prolog(ALL_GPUS).action) == ("", "admit")


@pytest.mark.parametrize("cgroup", [V1, SLUID, DOCKER])
def test_the_epilog_sees_what_its_job_left_although_the_agent_restarted(rig, node, cgroup):
    fill(node, cgroup, [3])
    fill(node, DOCKER, [5])
    assert rig.in_local_mode().epilog("3", job="4711").action == "refuse"
    assert rig.agent.pending_tests.by_gpu.keys() == {gpu_address(3)}
    assert rig.prolog("3", job="4711").action == "refuse"  # it was requeued


def test_a_shared_node_refuses_only_the_job_whose_gpu_is_taken(rig, node):
    fill(node, V2, [3])
    end_steps(node)
    fill(node, V2.replace("4711", "4712"), [0])
    fill(node, DOCKER, [5])
    slurm_runs(rig, 4712)
    rig.in_local_mode()
    assert rig.prolog("1", job="1").action == rig.epilog("1", job="1").action == "admit"
    assert rig.prolog("3", job="2").action == rig.prolog("5", job="3").action == "refuse"
    assert rig.agent.pending_tests.by_gpu.keys() == {gpu_address(3), gpu_address(5)}


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
def test_without_gres_a_job_that_has_the_whole_node_has_its_gpus(rig, node, hook):
    rig.slurm.set(gres="(null)", state="ALLOCATED" if hook == "prolog" else "IDLE+COMPLETING")
    fill(node, V2)
    end_steps(node)
    assert (
        getattr(rig.in_local_mode(), hook)(job="4711" if hook == "epilog" else "41").action
        == "refuse"
    )


@pytest.mark.parametrize("cgroup", [V1, SLUID, DOCKER])
@pytest.mark.slow
def test_a_prolog_that_runs_late_or_again_leaves_its_job_alone(rig, node, cgroup):
    rig.in_local_mode().prolog(ALL_GPUS, job="4711")
    fill(node, cgroup)
    assert rig.prolog(ALL_GPUS, job="4711").action == "admit"
    add_gpu_process(node, 800, 0, 0, SLUID)  # its batch step
    assert rig.start().prolog(ALL_GPUS, job="4711").action == "admit"


@pytest.mark.parametrize(("cgroup", "gpus"), [(V2, "3"), (V2, ALL_GPUS), (DOCKER, "3")])
def test_jobs_that_share_a_gpu_are_not_in_each_others_way(rig, node, cgroup, gpus):
    add_gpu_process(node, 800, 0, 0, V2)
    fill(node, cgroup, [3])
    slurm_runs(rig, 4711, "shard:4")
    assert rig.in_local_mode().prolog(gpus).action == rig.epilog(gpus).action == "admit"


def test_a_container_on_a_partitioned_gpu_may_be_another_jobs(rig, node):
    shutil.copytree(node.path(f"{NODES}/9"), node.path(f"{NODES}/10"))
    rig.in_local_mode().prolog("8", job="4711")
    slurm_runs(rig, 4711)
    fill(node, DOCKER, [7])
    assert rig.prolog(ALL_GPUS).action == "admit"


def test_many_small_processes_add_up(rig, node):
    for pid in range(900, 910):
        add_gpu_process(node, pid, 3, GIB, DOCKER)
    assert rig.in_local_mode().prolog(ALL_GPUS).action == "refuse"


def test_pods_on_a_node_with_no_slurm_are_no_fault(rig, node):
    fill(node, "/kubepods.slice/kubepods-burstable.slice/cri-containerd-4f2a.scope")
    assert problems(checking.inspect(node)) == {}
    assert not rig.in_local_mode().check().agent.pending_tests.by_gpu


HOOK_KEYS = ("state_dir", "scontrol", "server", "token", "ca")
PIECES = [
    *"a/ \t#=[]{},.é\u2028\x85😀",
    '"',
    '""',
    "'",
    "''",
    "\\",
    "\n",
    '\nca = "/x"\n',
    "\n[t]\n",
]


def spell(chance, text, is_key=False):
    """One of the ways in which TOML can write a string."""

    def escaped(letter, is_multi_line):
        ways = [json.dumps(letter, ensure_ascii=False)[1:-1]] * 6 + [f"\\U{ord(letter):08x}"]
        ways += [f"\\u{ord(letter):04X}"] * (ord(letter) < 1 << 16)
        if is_multi_line:
            ways += [f"\\ \n\n\t {ways[0]}", *[letter] * 6 * (letter != "\\")]
        return chance.choice(ways)

    quote = chance.choice(['"', "'"]) * (1 if is_key else chance.choice([1, 3]))
    if quote[0] == '"':
        text = "".join(escaped(letter, len(quote) == 3) for letter in text)
    return quote + "\n" * (len(quote) == 3) * chance.randrange(2) + text + quote


def random_settings(chance):
    def text():
        return "/" + "".join(chance.choices(PIECES, k=chance.randrange(5)))

    def gap():
        return chance.choice(["\n", "\n\n", f" # {text()!r}\n", " #'''\n", '\n#"""\n\t'])

    def value(depth=0):
        return chance.choice(
            [
                lambda: spell(chance, text()),
                lambda: chance.choice(["1", "true", "1979-05-27 07:32:00", "[]"]),
                lambda: f"[{gap()}{value(depth + 1)},{gap()}{value(depth + 1)}]",
                lambda: f"{{ state_dir = {value(depth + 1)} }}",
            ][: 4 if depth < 2 else 2]
        )()

    lines = [f"other{n}{chance.choice(['', '.ca'])} = {value()}" for n in range(2)]
    lines += [chance.choice(["", "", "[scripts]", " [[ca2]]", f"{spell(chance, '#=[', True)}=1"])]
    for key in chance.sample(HOOK_KEYS, 2):
        name = chance.choice([key, spell(chance, key, is_key=True)])
        lines += [name + chance.choice(["=", " = ", "\t=\t"]) + spell(chance, text())]
    chance.shuffle(lines)
    whole = chance.choice(["", "\ufeff"]) + "".join(gap() + line for line in lines)
    return whole.replace("\n", chance.choice(["\n", "\r\n"]))


@pytest.mark.slow
def test_the_hook_reads_every_file_that_the_agent_accepts_as_the_agent_does(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFLIGHT_STATE_DIR")
    chance, config, accepted = random.Random(1), tmp_path / "preflight.toml", 0
    config.touch(0o600)
    for _ in range(2000):
        config.write_bytes((text := random_settings(chance)).encode())
        by_hook = read_settings(str(config))  # which no broken file may crash
        try:
            by_agent = read_toml(config)
        except PreflightError:
            continue
        accepted += 1
        assert [*map(by_hook.get, HOOK_KEYS)] == [*map(by_agent.get, HOOK_KEYS)], text
    assert accepted > 1000


def test_the_hook_finds_the_agent_by_a_triple_quoted_state_folder(tmp_path):
    hook = Hook(tmp_path / "hook")
    hook.config.write_text(f'observe = [\n["a"],\n]\nstate_dir = """{hook.state_dir}"""')
    # Should the file be misread, the agent of a real installation is still not asked.
    hook.client.write_text(hook.client.read_text().replace("/var/lib/preflight", str(tmp_path)))
    with hook.agent_saying("refuse pf:rdma.link ionic_3\n"):
        assert hook.run(PREFLIGHT_STATE_DIR="").returncode == 1


@pytest.mark.parametrize(
    "line", ['state_dir = "pf"', 'state_dir = ""', 'ca = "ca.pem"', 'scontrol = "bin/scontrol"']
)
def test_a_path_that_depends_on_who_reads_it_is_refused(tmp_path, monkeypatch, line):
    (config := tmp_path / "preflight.toml").touch(0o600)
    config.write_text(line)
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(config))
    with pytest.raises(PreflightError, match=line.split()[0]):
        load_settings()
