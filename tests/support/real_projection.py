"""Projects a model's training on this machine, and then really trains it."""

import json
import sys
from pathlib import Path

from preflight.analysis.projection.answer import project
from preflight.analysis.projection.cluster import cluster_from_reports
from preflight.model.benchmarks import QUICK
from preflight.model.questions.projection import ProjectionQuestion
from preflight.simulate.node import make_node
from tests.support.benchmarks import bench, on_hosts
from tests.support.model_configs import CONFIGS, SMALL_CONFIGS
from tests.support.network import must, private_network
from tests.support.processes import Processes, free_port

SEQ, MICRO_BATCH = 256, 4
TRAINER = sys.executable, Path(__file__).with_name("real_training.py")
DEADLINE_SECONDS = 300
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def compare_memory(cluster, cases):
    """Return the projected and the real bytes of tensors, for each model and recomputation."""
    jobs = [_job(name, micro_batches=2, recompute=recompute) for name, recompute in cases]
    real = json.loads(
        must(*TRAINER, "memory", json.dumps(jobs), env=OFFLINE, timeout=DEADLINE_SECONDS)
    )
    said = [_project(job, cluster, 1).memory_gib.total * 2**30 for job in jobs]
    return list(zip(said, real, strict=True))


def compare_step_time(folder, names, megabits):
    """Return the projection and the real step time of two gloo ranks, for each model.

    The projection knows only what `preflight bench` measured over the same link.
    """
    jobs = [_job(name, micro_batches=1) for name in names]
    with private_network(["switch", "a", "b"]) as (_, *hosts), Processes(folder) as processes:
        for host in hosts:
            host.limit("eth0", megabits, burst_kb=512)
        node = make_node(folder / "node", gpus=0, nics=0)
        report = bench(node, on_hosts(hosts), ["allreduce", "gemm", "hostmem"], QUICK)
        group = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts[0].address, "MASTER_PORT": free_port()}
        group |= {"GLOO_SOCKET_IFNAME": "eth0", **OFFLINE}
        command = *TRAINER, "time", json.dumps(jobs)
        ranks = [
            processes.start(host.name, *host.launcher, *command, env=group | {"RANK": rank})
            for rank, host in enumerate(hosts)
        ]
        assert not any(rank.process.wait(DEADLINE_SECONDS) for rank in ranks), ranks[0].output
        real = json.loads(ranks[0].output.splitlines()[-1])
    said = [_project(job, cluster_from_reports([report]), 2) for job in jobs]
    return list(zip(said, real, strict=True))


def compare_on_gpu(cluster, cases):
    """Return the projection, and the real step time and bytes of tensors, for each case."""
    jobs = [{"config": CONFIGS[name], "micro_batches": 4, **more} for name, more in cases]
    real = json.loads(
        must(*TRAINER, "gpu", json.dumps(jobs), env=OFFLINE, timeout=DEADLINE_SECONDS)
    )
    return [(_project(job, cluster, 1), *each) for job, each in zip(jobs, real, strict=True)]


def _job(name, **more):
    return {"config": SMALL_CONFIGS[name], "seq": SEQ, "micro_batch": MICRO_BATCH, **more}


def _project(job, cluster, ranks):
    question = ProjectionQuestion(
        **job,
        gpus=ranks,
        global_batch=ranks * job["micro_batch"] * job["micro_batches"],
        shard="none",
        precision="bf16",
    )
    return project(question, cluster)
