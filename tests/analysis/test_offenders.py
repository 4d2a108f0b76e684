"""Tests the risk ranking, how faults follow parts, and the replay of a real trace."""

import importlib.util
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.analysis.offenders import (
    DAY,
    Fault,
    PartPeriod,
    build_part_history,
    explain_risk,
    rank_by_risk,
    responsible_node,
)
from tests.support.messages import mentions, numbers

NOW = 100 * DAY
CLAIMS = st.tuples(st.integers(0, 20), st.integers(0, 9), st.booleans())


def fault(node, days_ago, hours=1, **fields):
    began = NOW - days_ago * DAY
    return Fault(node, "rdma.link", "ionic_3", began, hours and began + hours * 3600)._replace(
        **fields
    )


def risks(*faults):
    return {item.node: item.risk for item in rank_by_risk(faults, {}, NOW)}


def test_one_recent_fault_outranks_several_old_ones():
    found = risks(fault("old", 30), fault("old", 40), fault("new", 10), fault("forgotten", 91))
    assert list(found.items()) == [("new", 0.5), ("old", 0.125 + 0.0625)]


def test_a_relapse_is_counted_from_the_end_of_the_last_fault():
    faults = [fault("a", 20, hours=230), fault("a", 10), fault("b", 20), fault("b", 10)]
    relapsed, other = rank_by_risk(faults, {}, NOW)
    assert (relapsed.risk, relapsed.relapses, other.risk, other.relapses) == (1, 1, 0.75, 0)
    cause, relapses = explain_risk(relapsed, {})
    assert mentions(cause, "rdma.link ionic_3", "twice", "10 d")
    assert mentions(relapses, "day", "once")


def test_an_open_fault_never_expires_and_one_in_the_future_counts_only_once():
    found = risks(fault("lasting", 99, hours=None), fault("ahead", -5000))
    assert list(found) == ["ahead", "lasting"]
    assert found["ahead"] == 1


def test_reasons_name_the_commonest_causes_and_count_the_rest():
    faults = [
        fault("a", 3 * n + 1, check=f"gpu.{c}", component="node") for n, c in enumerate("abcdd")
    ]
    commonest, second, third, rest = explain_risk(rank_by_risk(faults, {}, NOW)[0], {})
    assert mentions(commonest, "gpu.d", "twice", "2 h")
    assert mentions(second, "gpu.a", "once", "60 min")
    assert mentions(third, "gpu.b", "once", "60 min")
    assert numbers(rest) == [1]


@pytest.mark.parametrize(
    ("stays", "holder"),
    [
        ([("a", 0, 5)], "a"),  # it is only missing
        ([("a", 0, 5, True)], None),
        ([("a", 0, 5, True), ("a", 7, 9)], "a"),
        ([("a", 0, 5), ("b", 6, 9)], "b"),
        ([("a", 0, 5), ("b", 6, 7), ("c", 8, 9)], "c"),
        ([("a", 0, 5), ("b", 6, 7, True)], None),
        ([("a", 0, 9), ("b", 6, 7, True)], "a"),
        ([("b", 0, 6), ("a", 3, 5), ("b", 7, 9)], "a"),
    ],
)
def test_a_fault_follows_its_part(stays, holder):
    assert (
        responsible_node("a", build_part_history([PartPeriod(*item) for item in stays])) == holder
    )


@settings(max_examples=60)
@given(st.lists(CLAIMS, min_size=1, max_size=4))
def test_no_claim_puts_a_fault_on_the_node_that_had_the_part_all_along(claims):
    stays = [PartPeriod("liar", start, start + span, replaced) for start, span, replaced in claims]
    part = build_part_history([PartPeriod("owner", 0, 30), *stays])
    assert responsible_node("liar", part) != "owner"
    assert responsible_node("owner", part) == "owner"


@pytest.fixture(scope="module")
def replay():
    path = Path(__file__).parents[2] / "benchmarks/offenders.py"
    spec = importlib.util.spec_from_file_location("replay", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_replay_does_not_see_the_day_that_it_predicts(replay):
    times = (0.5, 1.5, 1.501, 1.6, 1.7)  # the second start is the first fault's flap
    events = [replay.Event(t * DAY, "a", n % 2 == 0) for n, t in enumerate((*times, 2.5))]
    days = list(replay.days_of(events))
    known = [[(f.began_at / DAY, f.ended_at and f.ended_at / DAY) for f in d.faults] for d in days]
    assert known == [[], [(0.5, None)], [(0.5, 1.6), (1.7, None)]]
    assert replay.share_caught(days[:1], replay.shipped) == 0.05  # all 400 tie


def test_the_top_5_per_cent_of_a_real_fleet_have_28_of_the_next_days_faults(replay, captures):
    periods = replay.periods_of(replay.read_trace(captures / "fleet/fault-trace-400-servers.json"))
    assert sum(len(day.failing) for day in periods["whole"]) == 584
    assert replay.share_caught(periods["whole"], replay.shipped) >= 0.28
    unseen = periods["second half"]
    ours, plain = (replay.share_caught(unseen, by) for by in (replay.shipped, replay.plain_count))
    assert ours > 2 * plain
