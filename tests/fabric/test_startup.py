"""The start of a fabric run: launcher variables, flags and the leader's address."""

import pytest

from preflight.fabric import control_channel
from preflight.fabric.startup import parse_request, read_rank_info
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.scheduler.factory import batch_scheduler_for
from tests.support.processes import preflight
from tests.support.site import write_script

TORCH_ENV = {"RANK": "9", "WORLD_SIZE": "12", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
SRUN_ENV = {
    "SLURM_STEP_NODELIST": "n[7-9],gpu1",
    "SLURM_NODEID": "3",
    "SLURM_LOCALID": "0",
    "SLURM_JOB_ID": "67108863",
    "SLURM_STEP_ID": "0",
}
NO_FLAGS = dict.fromkeys(["rails", "size", "rounds", "timeout", "topology", "oversubscription"])


def test_under_srun_the_first_nodes_are_candidates_on_ports_unique_to_the_step():
    rank_info, next_step = (
        read_rank_info(SRUN_ENV),
        read_rank_info(SRUN_ENV | {"SLURM_STEP_ID": "1"}),
    )
    assert (rank_info.node_rank, rank_info.node_count) == (3, 4)
    assert [candidate.host for candidate in rank_info.candidates] == ["n7", "n8", "n9"]
    ports = {candidate.port for candidate in (*rank_info.candidates, *next_step.candidates)}
    assert len(ports) == 6
    assert all(1024 < port < 32768 for port in ports)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, (9, 12)),
        (SRUN_ENV, (9, 12)),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "3"}, (3, 4)),
        ({"LOCAL_RANK": "0", "GROUP_RANK": "1", "GROUP_WORLD_SIZE": "2"}, (1, 2)),
        (SRUN_ENV | {"SLURM_STEP_NUM_TASKS": "12"}, (3, 4)),
    ],
)
def test_torch_variables_override_slurms_and_only_nodes_are_counted(more, expected):
    rank_info = read_rank_info(TORCH_ENV | more)
    assert (rank_info.node_rank, rank_info.node_count) == expected
    assert [(candidate.host, candidate.port) for candidate in rank_info.candidates] == [
        ("head", 29500)
    ]


@pytest.mark.parametrize(
    "variables",
    [
        SRUN_ENV | {"SLURM_LOCALID": "1"},
        TORCH_ENV | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"},
        TORCH_ENV | SRUN_ENV | {"SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "12"},
    ],
)
@pytest.mark.slow
def test_a_second_task_on_a_node_exits_quietly(variables):
    done = preflight("fabric", "--json", env=variables)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"RANK": "12"}, r"RANK.*'12'.*\b0\b.*\b11\b"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        ({"MASTER_ADDR": ""}, "^MASTER_ADDR"),
        ({"LOCAL_RANK": "1"}, "set LOCAL_WORLD_SIZE"),
        ({"WORLD_SIZE": "99999"}, "99,?999"),
    ],
)
def test_a_bad_variable_is_named(changes, pattern):
    with pytest.raises(PreflightError, match=pattern):
        read_rank_info(TORCH_ENV | changes)


def test_without_a_launcher_one_line_explains_how_to_launch():
    done = preflight("fabric", env=dict.fromkeys(TORCH_ENV, ""))
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "srun" in line, "MASTER_ADDR" in line) == (2, True, True)


@pytest.mark.parametrize(
    ("text", "count"), [("4MiB", 2**22), ("1.5g", 3 * 2**29), ("2 MB", 2_000_000), ("4099", 4096)]
)
def test_sizes_are_read_as_people_write_them(text, count):
    assert parse_request(**NO_FLAGS | {"size": text}).size == count


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("size", text) for text in ("4", "1TiB", "-4MiB", "lots", "")),
        *(("rails", text) for text in (",", "^mlx5", "a\x1b[0m")),
        *(("timeout", number) for number in (0, float("nan"), float("inf"))),
        ("rounds", 0),
        ("rounds", 65),
        ("oversubscription", 0.5),
    ],
)
def test_a_bad_flag_is_named(flag, value):
    with pytest.raises(PreflightError, match=f"^--{flag} is .*; give "):
        parse_request(**NO_FLAGS | {flag: value})


def test_a_bad_topology_is_refused_before_the_run(tmp_path):
    with pytest.raises(PreflightError, match=r"none\.conf"):
        parse_request(**NO_FLAGS | {"topology": tmp_path / "none.conf"})


@pytest.mark.parametrize(
    ("by_name", "expected"),
    [("192.0.2.1", "192.0.2.1"), ("127.0.1.1", "192.0.2.7"), (None, "192.0.2.7")],
)
def test_slurm_is_asked_only_for_a_name_with_no_useful_address(
    by_name, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(control_channel, "_resolve", lambda host: by_name if host == "n1" else host)
    scontrol = write_script(tmp_path / "scontrol", 'touch "$0.asked"; echo " NodeAddr=192.0.2.7 "')
    scheduler = batch_scheduler_for(Settings(scontrol=str(scontrol)))
    assert control_channel.resolve_node("n1", scheduler) == expected
    assert (tmp_path / "scontrol.asked").exists() == (by_name != expected)
