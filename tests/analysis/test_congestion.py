"""The congestion on a job's rails, from its nodes' counters."""

import pytest

from preflight.analysis.slow_job.congestion import compare_congestion
from preflight.analysis.slow_job.evidence import CheckReport
from preflight.model.report import PortTelemetry, Telemetry


def reading(minute, boot="b1", simulated=False, **columns):
    telemetry = Telemetry(ports=PortTelemetry(**{"names": ["a"]} | columns))
    return CheckReport(60 * minute, boot, telemetry=telemetry, simulated=simulated)


def steady(rate, **fields):
    return [reading(minute, cnps=[rate * minute], **fields) for minute in (10, 20)]


@pytest.mark.parametrize(
    ("counts", "boots"),
    [
        ([5000, 6000, 20, 1020], "aaaa"),  # a reset
        ([2**32 - 1500, 2**32 - 500, 500, 1500], "aaaa"),  # a wrap
        ([0, 1000, 10**9, 10**9 + 1000], "aabb"),  # a card that keeps its totals over a reboot
        ([0, None, None, 3000], "aaaa"),
        ([None, 10**9, 10**9 + 1000, None], "aaaa"),
    ],
)
def test_a_break_in_a_counter_does_not_distort_its_rate(counts, boots):
    reports = [reading(10 * i, boots[i], cnps=[count]) for i, count in enumerate(counts)]
    (row,), _ = compare_congestion({"n1": reports}, {})
    assert (row.counter, row.job.median) == ("cnps", 100)


def test_what_was_not_read_is_not_zero():
    both = [reading(minute, names=["a", "b"], cnps=[0, None]) for minute in (0, 10)]
    old_agent = [reading(minute, lost=[0]) for minute in (0, 10)]
    too_brief = [reading(0, cnps=[0]), reading(0.1, cnps=[5])]
    job = {"n1": both, "n2": old_agent, "n3": too_brief, "n4": steady(0)}
    (a, b), (on_all, on_some) = compare_congestion(job, {"o1": old_agent})
    assert (a.job.worst, a.job.node_count, a.others, b.job) == (0, 2, None, None)
    assert ("n[1-4]" in on_all, "n[1-3]" in on_some) == (True, True)


@pytest.mark.parametrize(
    ("rates", "outliers"),
    [
        ([10_000] * 7 + [1_000_000], "n7"),
        ([0] * 6 + [10_000] * 2, "n[6-7]"),
        ([10_000] * 7 + [90_000], ""),
        ([0] * 7 + [5000], ""),
        ([10_000, 1_000_000], "n1"),
        ([1_000_000], ""),
    ],
)
def test_a_port_is_pointed_out_only_if_it_is_high_and_far_above_the_rest(rates, outliers):
    job = {f"n{number}": steady(rate) for number, rate in enumerate(rates)}
    (row,), _ = compare_congestion(job, {"idle": steady(0)})
    assert row.outliers == outliers


def test_a_real_job_is_not_compared_with_simulated_nodes():
    others = {"o1": steady(7), "o2": steady(9, simulated=True)}
    (row,), _ = compare_congestion({"n1": steady(1)}, others)
    assert (row.others.worst, row.others.node_count) == (7, 1)
