"""Checksums of several computations and seeds: what finds a fault, and what clears it."""

import pytest
from sqlalchemy import func, select, update

from preflight.analysis.stragglers.cohorts import digest
from preflight_server.store.tables import cohorts, members
from tests.support.reports import finding

GPUS = ["0000:05:00.0", "0000:26:00.0"]
BF16, FP64, TRAINING = "bf16 product 1", "fp64 product 3", "training 1"
PEERS = "n1", "n2", "n3"


def compute(server, node, names, wrong=(), torch="2.9", **fields):
    """Report these computations. The second GPU gets one bit wrong in those of `wrong`."""
    checksums = [
        {
            "component": gpu,
            "computation": f"{name}, side 4096, torch {torch}",
            "value": f"{name} {torch} {int(name in wrong and gpu == GPUS[1])}",
        }
        for name in names
        for gpu in GPUS
    ]
    inventory = {"gpus": [{"pci": gpu, "model": "MI300X"} for gpu in GPUS]}
    server.post(node, checksums=checksums, inventory=inventory, **fields)
    return server.state(node)


@pytest.mark.parametrize("failed", [FP64, TRAINING])
def test_only_the_computation_that_differed_confirms_and_clears_it(server, failed):
    for node in PEERS:
        compute(server, node, [BF16, failed])
    assert compute(server, "n4", [BF16, failed, failed], wrong=[failed]) == "degraded"
    assert compute(server, "n4", [BF16, "fp64 product 4"]) == "degraded"
    assert compute(server, "n4", [BF16, failed], wrong=[failed]) == "blocked"
    (problem,) = server.get("nodes/n4")["problems"]
    assert (problem["component"], failed in problem["message"]) == (GPUS[1], True)
    assert compute(server, "n4", [BF16, "fp64 product 4"]) == "blocked"
    assert compute(server, "n4", [BF16, failed]) == "healthy"


def test_a_gpu_that_gets_everything_wrong_is_one_problem_until_all_of_it_passes(server):
    names = [BF16, FP64, TRAINING]
    for node in PEERS:
        compute(server, node, names)
    compute(server, "n4", names, wrong=names)
    assert compute(server, "n4", names[1:], wrong=names) == "blocked"
    assert len(server.get("nodes/n4")["problems"]) == 1
    assert [compute(server, "n4", [name]) for name in names] == ["blocked", "blocked", "healthy"]


@pytest.mark.usefixtures("db")
def test_a_block_from_before_there_were_several_clears_even_with_new_software(server):
    for node in (*PEERS, "n4", "n4"):
        compute(server, node, [BF16], wrong=[BF16] * (node == "n4"))
    with server.fleet.database.write() as connection:
        connection.execute(update(members).values(purpose=digest(["checksum", False])))
    for node in PEERS:
        compute(server, node, [BF16, FP64], torch="3.0")
    assert compute(server, "n4", [FP64], torch="3.0") == "blocked"
    assert compute(server, "n4", [BF16, FP64], torch="3.0") == "healthy"


def test_a_node_is_in_one_cohort_for_each_computation_however_often_it_is_upgraded(server):
    for day in range(12):
        compute(server, "n1", [BF16, f"bf16 product {2 + day % 4}"], torch=f"2.{day}")
    with server.fleet.database.read() as connection:
        assert connection.scalar(select(func.count(cohorts.c.id))) == 5


def test_a_fault_that_the_node_found_itself_clears_only_with_the_same_seed(server):
    fault = finding("fail", "bench.checksum", GPUS[1], event=f"boot:7|{FP64}")
    passes = [finding("pass", "bench.checksum", gpu) for gpu in GPUS]
    assert compute(server, "n1", [BF16], findings=[fault]) == "blocked"
    assert compute(server, "n1", [BF16, "fp64 product 4"], findings=passes) == "blocked"
    assert compute(server, "n1", [BF16, FP64], findings=passes) == "healthy"
