"""`nicloop`, with gloo in place of RCCL, and the lines that RCCL would log."""

import pytest

from preflight.analysis.stragglers.cohorts import select_measurements
from preflight.simulate.node import make_node
from tests.support.benchmarks import after_each_call, bench, fake_gpus, python_with
from tests.support.checking import only_finding, statuses

USING_IB = "NCCL INFO Using network IB"
CHANNEL = "NCCL INFO Channel 00/0 : 0[5000] -> 1[26000] [send] via NET/IB/0/GDRDMA"
NO_ANSWER = "NCCL WARN NET/IB: Got completion from peer 192.0.2.2<4> with status=12 opcode=1 len=0"
ONLY_NICS = "os.environ['NCCL_P2P_DISABLE'] == '1' and 'NCCL_IB_DISABLE' not in os.environ"


def run(tmp_path, lines, then="pass", only=("nicloop",)):
    log = "\n".join(lines)
    statement = f"assert {ONLY_NICS}; print({log!r}, flush=True); {then}"
    python = python_with(fake_gpus(0, 1), after_each_call("dist.init_process_group", statement))
    return bench(make_node(tmp_path / "n", gpus=2, nics=2), python, only=only)


@pytest.mark.slow
def test_the_figure_names_the_transport_that_the_log_confirms(tmp_path):
    (compared,) = select_measurements(run(tmp_path, [USING_IB, CHANNEL]).measurements)
    assert compared.metric == "nicloop.busbw"
    assert (compared.params["transport"], compared.params["rails"]) == ("IB/GDRDMA", 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "lines",
    [
        ["NCCL INFO Using network Socket", CHANNEL.replace("IB/0/GDRDMA", "Socket/0")],
        [USING_IB, CHANNEL, "NCCL INFO Channel 01/0 : 0[5000] -> 1[26000] via P2P/IPC"],
    ],
    ids=["sockets", "xgmi"],
)
def test_any_other_path_gives_no_figure(tmp_path, lines):
    report = run(tmp_path, lines)
    assert (only_finding(report, "bench.nicloop").code, report.measurements) == ("inconclusive", [])


@pytest.mark.slow
def test_rails_that_cannot_reach_each_other_skip_it_and_cost_no_other_result(tmp_path):
    too_late = tmp_path / "too late"
    hang = f"time.sleep(20); open('{too_late}', 'w')"
    report = run(tmp_path, [USING_IB, CHANNEL, NO_ANSWER], hang, only=["hbm", "nicloop"])
    assert (statuses(report, "bench.nicloop"), too_late.exists()) == ({"skip"}, False)
    assert [measurement.metric for measurement in report.measurements] == ["hbm.copy"] * 2
