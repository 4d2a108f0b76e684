"""`verify` and `fabric` in Kubernetes pods, with the variables of the shipped examples.

JobSet's and Trainer's controllers do not run here. What they add is written out from their source.
"""

import os
import random
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from preflight.fabric import control_channel, leader
from preflight.fabric.messages import Finish, Hello
from preflight.fabric.startup import FabricRequest, read_rank_info
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_cli.commands.fabric import fetch_switches
from preflight_server.store import topology
from tests.support.messages import mentions
from tests.support.pods import IN_CLUSTER, environment, init_container
from tests.support.processes import BIN, free_port
from tests.support.server import Server

NODES = ["gpu-0.eu.internal", "10.0.1.7", "10.0.1.8", "gpu-3.eu.internal"]


def indexed_job(rank):
    variables = environment(init_container("indexed-job.yaml"), NODES[rank])
    return variables | {"JOB_COMPLETION_INDEX": str(rank)}


def jobset(rank, per_job=2):
    job, index = divmod(rank, per_job)
    labels = {"job-index": str(job), "replicatedjob-replicas": "2"}
    labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in labels.items()}
    variables = environment(init_container("jobset.yaml"), NODES[rank], labels=labels)
    return variables | {"JOB_COMPLETION_INDEX": str(index)}


def trainjob(rank):
    return environment(init_container("trainjob.yaml"), NODES[rank]) | {
        "JOB_COMPLETION_INDEX": str(rank),
        "PET_NODE_RANK": str(rank),
        "PET_NNODES": "4",
        "PET_NPROC_PER_NODE": "auto",
        "PET_MASTER_ADDR": "train-node-0-0.train",
        "PET_MASTER_PORT": "29500",
    }


def read(variables):
    return read_rank_info(variables, variables.get("PREFLIGHT_NODE"), may_be_alone=True)


@pytest.mark.parametrize("launcher", [indexed_job, jobset, trainjob])
def test_the_pods_have_a_rank_each_and_meet_at_one_port_that_is_not_the_trainers(launcher):
    pods = [read(launcher(rank)) for rank in range(4)]
    assert [(pod.node_rank, pod.node_count) for pod in pods] == [(rank, 4) for rank in range(4)]
    (port,) = {candidate.port for pod in pods for candidate in pod.candidates}
    other_job = read(launcher(0) | {"PET_MASTER_ADDR": "other-0.other"})
    assert port not in (29400, 29500, other_job.candidates[0].port)


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        (indexed_job(1) | {"PREFLIGHT_NODE": ""}, ["PREFLIGHT_NODE", "spec.nodeName"]),
        (indexed_job(1) | {"JOB_COMPLETION_INDEX": ""}, ["completionMode"]),
        (indexed_job(3) | {"PET_NNODES": "2"}, ["JOB_COMPLETION_INDEX", "'3'"]),
        (jobset(1) | {"JOBSET_REPLICAS": ""}, ["JOBSET_REPLICAS"]),
        (jobset(1) | {"PET_NNODES": "3"}, ["PET_NNODES"]),
        (trainjob(1) | {"PET_NNODES": "2:4"}, ["PET_NNODES"]),
        (IN_CLUSTER | {"JOB_COMPLETION_INDEX": "1"}, ["PET_NNODES", "PET_MASTER_ADDR"]),
        (IN_CLUSTER | {"RANK": "1"}, ["envInjection"]),
    ],
)
def test_what_a_pod_lacks_is_named(variables, named):
    with pytest.raises(PreflightError) as raised:
        read(variables)
    assert mentions(str(raised.value), *named)
    assert "srun" not in str(raised.value)


def test_a_lone_pod_and_slurm_in_pods_need_nothing_added():
    assert read(IN_CLUSTER).node_count == 1
    assert read(IN_CLUSTER | {"JOB_COMPLETION_INDEX": "7", "PET_NNODES": "1"}).node_count == 1
    step = {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_NODEID": "1", "SLURM_JOB_ID": "7"}
    assert read(IN_CLUSTER | step) == read(step)


def test_a_leaders_name_that_resolves_late_is_waited_for(monkeypatch):
    answers = iter([None, None, "127.0.0.1"])
    monkeypatch.setattr(control_channel, "_resolve", lambda _: next(answers))
    pod = read(indexed_job(1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        first = pod.candidates[0].with_changes(port=listener.getsockname()[1])
        assert control_channel.find_leader([first], pod, 30, None).address == "127.0.0.1"


@pytest.mark.parametrize(("names", "is_fault"), [((), False), (NODES, True)])
def test_a_pod_that_never_started_is_no_fault_but_one_that_was_seen_is(
    names, is_fault, monkeypatch
):
    monkeypatch.setattr(leader, "grace_seconds", lambda *_: 0)
    addresses = {"address": "127.0.0.1", "leader_address": "127.0.0.1", "port": 1}
    hardware = {"devices": [], "gpus": 0, "cpus": 1, "is_rocm": False, "has_gpus": False}
    hellos = {rank: Hello(name=NODES[rank], **addresses, **hardware) for rank in range(3)}
    arrivals, absences = iter([hellos]), {}
    channel = SimpleNamespace(
        fetch=lambda *_: next(arrivals, {}), broadcast=id, collect=lambda *_: {}
    )

    def run_tests(dispatcher):
        absences.update(dispatcher.record.absences)
        return Finish(exit_code=0)

    pod, request = (
        replace(read(indexed_job(0)), names=names),
        FabricRequest((), None, 1, 0.02, None, 1),
    )
    leader.Leader(channel, pod, request, lambda _: ({}, []), print).lead(run_tests)
    assert absences[NODES[3] if names else "rank3", None].is_fault == is_fault


def test_without_an_answer_from_the_server_the_run_has_a_note_and_no_switches():
    switches, notes = fetch_switches(Settings(server=f"http://127.0.0.1:{free_port()}"), NODES)
    assert (switches, len(notes)) == ({}, 1)


def run_two_pods(processes, pods, *command):
    """Return each pod's exit code and log. The first pod's address stands in for its DNS name."""
    address = "127.0.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))  # sets the port
    shared = {
        "PET_NNODES": 2,
        "PET_MASTER_ADDR": address,
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PREFLIGHT_MIN_LOSS_PCT": 99.9,
        "PREFLIGHT_BENCH_ONLY": "allreduce",
    }
    started = [processes.start(f"pod{n}", *command, env=pod | shared) for n, pod in enumerate(pods)]
    codes = [pod.process.wait(240) for pod in started]
    print(*(pod.output for pod in started))
    return codes, [pod.output for pod in started]


@pytest.mark.slow
def test_a_fault_fails_every_init_container_and_each_log_names_the_node(processes, tmp_path):
    (profile := tmp_path / "profile.toml").write_text("[gpu]\ncount = 8\n")
    pods = trainjob(0), trainjob(1) | {"PREFLIGHT_PROFILE": profile}
    codes, logs = run_two_pods(processes, pods, *init_container("trainjob.yaml")["command"])
    assert codes == [1, 1]
    assert NODES[1] in logs[1]
    (selector,) = yaml.safe_load(logs[0].splitlines()[-1])["affinity"]["nodeAffinity"].values()
    avoided = {"key": "metadata.name", "operator": "NotIn", "values": [NODES[1]]}
    assert selector == {"nodeSelectorTerms": [{"matchFields": [avoided]}]}


@pytest.mark.slow
@pytest.mark.parametrize("example", ["indexed-job.yaml", "jobset.yaml", "trainjob.yaml"])
def test_our_own_failure_lets_the_trainer_start(example, processes):
    pod = indexed_job(0) | {"PREFLIGHT_NODE": ""}
    (code,), (log,) = run_two_pods(processes, [pod], *init_container(example)["command"])
    assert (code, "PREFLIGHT_NODE" in log) == (0, True)


@pytest.mark.slow
def test_a_jobsets_fabric_run_is_stored_with_its_nodes_and_the_servers_switches(
    processes, tmp_path
):
    switches = {NODES[0]: ["a/1", "a"], NODES[1]: ["a/2", "a"]}
    with Server(tmp_path) as server:
        with server.database.write() as connection:
            topology.save_from_scheduler(connection, switches)
        access = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("tester")}
        pods = [jobset(rank, per_job=1) | access for rank in range(2)]
        codes, _ = run_two_pods(
            processes, pods, "preflight", "fabric", "--size=64KiB", "--rounds=1"
        )
        (summary,) = server.get("fabric-runs")["runs"]
        run = server.get(f"fabric-runs/{summary['id']}")["run"]
    assert (codes, run["nodes"], run["switches"]) == ([0, 0], NODES[:2], switches)
