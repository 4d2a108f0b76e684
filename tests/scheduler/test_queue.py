"""The jobs of a sweep. tests/system runs them on real Slurm."""

import pytest

from preflight.model.settings import Settings
from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.factory import queue_for
from preflight.scheduler.protocol import SchedulerError
from tests.support.site import quoted, write_script


def open_queue(folder, preemption="preempt/none", **environment):
    config = f"echo 'SlurmUser = root'; echo 'PreemptType = {preemption}'"
    write_script(folder / "sbatch", f'printf "%s\\n" "$@" >{quoted(folder / "arguments")}')
    settings = Settings(scontrol=str(write_script(folder / "scontrol", config)))
    return queue_for(settings, {"PATH": "/usr/bin"} | environment)


@pytest.mark.parametrize(
    ("preemption", "variable"),
    [("preempt/partition_prio", "SBATCH_PARTITION"), ("preempt/qos", "SBATCH_QOS")],
)
def test_where_jobs_can_preempt_the_operator_must_choose_how_they_run(
    tmp_path, preemption, variable
):
    with pytest.raises(SchedulerError, match=variable):
        open_queue(tmp_path, preemption).check_preempts_nothing()
    open_queue(tmp_path, preemption, **{variable: "low"}).check_preempts_nothing()


def test_a_node_outside_the_chosen_partitions_gets_no_job(tmp_path):
    queue = open_queue(tmp_path, SBATCH_PARTITION="a,b")
    nodes = [SchedulerNode("n1", "IDLE", partitions=frozenset(names)) for names in ("bc", "c", "")]
    assert list(map(queue.can_run_on, nodes)) == [True, False, False]


@pytest.mark.parametrize(("chosen", "used"), [({}, "a,b"), ({"SBATCH_PARTITION": "b"}, "b")])
def test_a_job_takes_the_whole_node_with_its_gpus(tmp_path, chosen, used):
    node = SchedulerNode("n1", "IDLE", gpus=8, partitions=frozenset("ab"))
    open_queue(tmp_path, **chosen).submit("sweep", node, ["/my tools/preflight", "bench"], 10)
    assert set((tmp_path / "arguments").read_text().splitlines()) >= {
        *("--nodelist=n1", "--exclusive", "--gres=gpu:8", f"--partition={used}"),
        "--wrap=exec '/my tools/preflight' bench",
    }
