"""Tests the planner and the attribution together, on simulated fabrics."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.analysis.fabric.attribution import attribute_faults, cleared_rails
from preflight.analysis.fabric.evidence import evaluate_rails
from preflight.analysis.fabric.planner import plan_next_round
from preflight.model import hostlist
from preflight.model.fabric import Absence, FabricRun, FinalAllReduce, PairTest, Rail
from preflight.model.units import GIB
from preflight.simulate.fabric import SimulatedFabric, leaf_switches, node_names
from tests.support.fabric_runs import run_json
from tests.support.messages import in_order, mentions, numbers

TWO_RAILS = ("ionic_0", "ionic_5")


EIGHT_RAILS = [f"ionic_{number}" for number in range(8)]


def fabric(count, rails=TWO_RAILS, leaf=None, **faults):
    nodes = node_names(count)
    return SimulatedFabric(nodes, rails, leaf_switches(nodes, leaf) if leaf else {}, **faults)


def run_and_evaluate(simulated, **options):
    return attribute_faults(simulated.run(**options), 6)


def faulty_parts(culprits):
    return [(finding.kind, finding.node, finding.component) for finding in culprits]


def all_pairs(count, pair_gbs):
    """Return a run in which every pair was tested once, as in a folder of imported logs."""
    run = fabric(count, ["r"]).run(max_rounds=0)
    for first, second in combinations(range(count), 2):
        gbs, pair = pair_gbs(first, second), (run.nodes[first], run.nodes[second])
        run.rails[0].tests.append(PairTest(1, *pair, "ok" if gbs else "failed", gbs))
    return run


@pytest.mark.parametrize("count", [2, 4, 5, 7, 8, 65])
@pytest.mark.parametrize("leaf", [None, 3])
def test_a_clean_fabric_takes_two_rounds_and_covers_every_node(count, leaf):
    verdict = run_and_evaluate(fabric(count, leaf=leaf))
    assert (verdict.rounds, verdict.culprits, verdict.inconclusive) == (2, [], [])
    assert (verdict.untested, verdict.failing) == ([], "")
    assert hostlist.expand(verdict.passing) == node_names(count)


def test_three_nodes_take_three_rounds_since_any_two_of_their_pairs_share_a_node():
    assert run_and_evaluate(fabric(3)).rounds == 3


def test_a_slow_rail_is_named_with_its_evidence():
    verdict = run_and_evaluate(fabric(16, losses={("n003", "ionic_5"): 0.48}, spread=0))
    (culprit,) = verdict.culprits
    assert in_order(str(culprit), "n003", "ionic_5", "48%", "4 partners", 25, "48 GB/s")
    assert (verdict.passing, verdict.failing, verdict.rounds) == ("n[001-002,004-016]", "n003", 4)
    assert len(hostlist.expand(verdict.culprits[0].partners)) == 4


@pytest.mark.parametrize("count", [3, 4, 5, 8, 9, 33])
@pytest.mark.parametrize("loss", [0.25, 0.5, 1])
def test_one_bad_rail_or_node_is_found_at_any_size(count, loss):
    rail = run_and_evaluate(fabric(count, losses={("n002", "ionic_5"): loss}))
    node = run_and_evaluate(fabric(count, losses={"n002": loss}))
    assert faulty_parts(rail.culprits) == [("rail", "n002", "ionic_5")]
    assert faulty_parts(node.culprits) == [("node", "n002", "node")]
    assert rail.failing == node.failing == "n002"
    assert ("failing" in node.culprits[0].message) == (loss == 1)


def test_a_rail_is_reported_under_the_nodes_own_device_name():
    run = fabric(8, losses={("n003", "ionic_5"): 0.5}).run()
    run.rails[1].devices["n003"] = "rocep68s0"
    assert faulty_parts(attribute_faults(run, 6).culprits) == [("rail", "n003", "rocep68s0")]


def test_bad_nodes_are_found_among_randomly_slow_pairs():
    bad = node_names(256)[::50]
    verdict = run_and_evaluate(fabric(256, ["r"], losses=dict.fromkeys(bad, 0.4), stray_share=0.1))
    assert [finding.node for finding in verdict.culprits] == bad
    assert verdict.rounds == 6
    assert in_order(verdict.notes[0], 77, 768)


def test_two_bad_nodes_of_eight_are_both_named():
    verdict = run_and_evaluate(fabric(8, losses={"n002": 0.5, "n003": 0.5}))
    assert verdict.failing == "n[002-003]"


@pytest.mark.parametrize("seed", range(8))
def test_two_slow_nodes_of_four_are_always_reported(seed):
    verdict = run_and_evaluate(fabric(4, ["r"], losses={"n001": 0.5, "n003": 0.5}, seed=seed))
    if verdict.rounds == 2:  # the two good nodes never met, so every pair was as slow as the next
        assert "--size" in verdict.notes[0]
    else:
        assert verdict.passing == "n[002,004]"


def test_the_remedy_for_a_node_alone_on_its_leaf_mentions_the_uplink():
    (culprit,) = run_and_evaluate(fabric(9, leaf=4, losses={"n009": 0.5})).culprits
    assert culprit.node == "n009"
    assert mentions(culprit.remedy, "leaf2", "uplinks")


def test_a_node_that_is_slow_with_most_partners_is_named():
    run = all_pairs(17, lambda first, second: 20 if first == 0 and second > 4 else 48)
    (culprit,) = attribute_faults(run, 6).culprits
    assert (culprit.node, numbers(culprit.message)[:3]) == ("n001", [58, 12, 16])


def test_a_node_with_a_few_slow_partners_is_not_named():
    run = all_pairs(17, lambda first, second: 20 if first == 0 and second > 12 else 48)
    verdict = attribute_faults(run, 6)
    assert (verdict.culprits, verdict.inconclusive, verdict.failing) == ([], [], "")


def test_too_few_rounds_leave_a_suspect_that_neither_passes_nor_fails():
    verdict = run_and_evaluate(fabric(8, losses={("n003", "ionic_5"): 0.5}), max_rounds=2)
    assert (verdict.culprits, faulty_parts(verdict.inconclusive)) == (
        [],
        [("rail", "n003", "ionic_5")],
    )
    assert (verdict.passing, verdict.failing) == ("n[001-002,004-008]", "")
    assert (verdict.exclude, verdict.status) == ("n003", "warn")


def test_one_pair_that_is_slow_again_and_again_blames_neither_end():
    run = all_pairs(8, lambda first, second: 20 if (first, second) == (0, 1) else 48)
    run.rails[0].tests.extend([run.rails[0].tests[0]] * 50)
    assert attribute_faults(run, 6).culprits == []


def test_many_slow_pairs_are_the_fabrics_fault():
    verdict = run_and_evaluate(fabric(32, stray_share=0.4))
    assert faulty_parts(verdict.culprits) == [("fabric", None, "fabric")]
    assert mentions(verdict.culprits[0].subject, "fabric")
    assert verdict.failing == ""


def test_a_longer_path_that_costs_a_tenth_is_not_a_fault():
    run = all_pairs(12, lambda first, second: 48 if (first < 9) == (second < 9) else 43.5)
    assert attribute_faults(run, 6).culprits == []
    assert run_and_evaluate(fabric(16, leaf=4, losses={f"leaf{n}": 0.1 for n in range(4)})).is_clean


def test_with_two_nodes_the_ends_cannot_be_told_apart():
    verdict = run_and_evaluate(fabric(2, losses={("n001", "ionic_5"): 0.5}))
    assert faulty_parts(verdict.culprits) == [("fabric", None, "ionic_5")]
    assert "two nodes" in verdict.notes[0]
    assert verdict.failing == ""


def test_two_nodes_that_cannot_talk_do_not_pass():
    verdict = run_and_evaluate(fabric(2, losses={"n001": 1}))
    assert faulty_parts(verdict.culprits) == [("fabric", None, "fabric")]
    assert (verdict.untested, verdict.passing, verdict.rounds) == (["n001", "n002"], "", 2)


def test_a_whole_rail_is_not_blamed_for_less_than_min_loss_pct():
    run = fabric(8, losses={(node, "ionic_5"): 0.4 for node in node_names(8)}).run()
    assert (attribute_faults(run, 30).is_clean, attribute_faults(run, 50).is_clean) == (False, True)


def test_rails_with_different_link_rates_are_not_compared():
    run = fabric(8, losses={(node, "ionic_5"): 0.5 for node in node_names(8)}).run()
    assert faulty_parts(attribute_faults(run, 6).culprits) == [("fabric", None, "ionic_5")]
    run.rails[1] = run.rails[1].model_copy(update={"link_gbps": 200})
    assert attribute_faults(run, 6).culprits == []


@pytest.mark.parametrize(
    ("count", "leaf", "switch"),
    [(4, 2, "leaf0,leaf1"), (8, 4, "leaf0,leaf1"), (12, 4, "leaf1"), (130, 16, "leaf1")],
)
def test_a_slow_uplink_is_blamed_rather_than_its_nodes(count, leaf, switch):
    verdict = run_and_evaluate(fabric(count, leaf=leaf, losses={"leaf1": 0.5}))
    assert faulty_parts(verdict.culprits) == [("switch", None, switch)]
    assert (verdict.inconclusive, verdict.failing) == ([], "")


def test_the_only_node_on_another_leaf_is_not_blocked_for_what_may_be_the_uplink():
    verdict = run_and_evaluate(fabric(5, leaf=4, losses={"leaf1": 0.3}))
    assert (faulty_parts(verdict.culprits), verdict.failing) == ([("switch", None, "leaf0")], "")
    assert mentions(verdict.culprits[0].remedy, "n005")
    assert (verdict.passing, verdict.exclude) == ("", "n[001-005]")


def test_a_bad_node_is_found_behind_a_bad_uplink():
    verdict = run_and_evaluate(fabric(32, leaf=8, losses={"leaf0": 0.5, ("n002", "ionic_0"): 0.3}))
    assert faulty_parts(verdict.culprits) == [
        ("rail", "n002", "ionic_0"),
        ("switch", None, "leaf0"),
    ]


def test_the_uplink_of_a_middle_switch_is_blamed_rather_than_its_leaves():
    simulated = fabric(48, losses={"pod1": 0.5})
    for index, node in enumerate(simulated.nodes):
        simulated.switches[node] = [f"leaf{index // 4}", f"pod{index // 16}", "core"]
    (culprit,) = run_and_evaluate(simulated).culprits
    assert (culprit.component, culprit.nodes) == ("pod1", "n[017-032]")


def test_one_bad_round_does_not_prove_a_switch_faulty():
    run = fabric(32, leaf=8, losses={"leaf1": 0.5}).run(max_rounds=2)
    verdict = attribute_faults(run, 6)
    assert (verdict.culprits, faulty_parts(verdict.inconclusive)) == (
        [],
        [("switch", None, "leaf1")],
    )
    assert plan_next_round(run, 6, 6)


def test_oversubscription_is_the_spines_fault_unless_it_is_declared():
    run = fabric(32, leaf=8, losses={f"leaf{number}": 0.5 for number in range(4)}).run()
    assert faulty_parts(attribute_faults(run, 6).culprits) == [("switch", None, "spine")]
    assert attribute_faults(run.model_copy(update={"oversubscription": 2}), 6).is_clean


@pytest.mark.parametrize(("count", "leaf"), [(8, 4), (12, 4), (64, 8), (64, 3)])
@pytest.mark.parametrize("seed", range(4))
def test_without_a_topology_a_slow_uplink_still_blames_no_node(count, leaf, seed):
    simulated = fabric(count, leaf=leaf, losses={"leaf1": 0.5}, seed=seed)
    verdict = run_and_evaluate(simulated, knows_switches=False)
    assert verdict.culprits
    assert verdict.failing == ""


def test_one_wrong_sum_is_never_put_down_to_chance():
    run = fabric(8).run()
    test = run.rails[0].tests[0] = run.rails[0].tests[0]._replace(outcome="wrong", gbs=0)
    (culprit,) = attribute_faults(run, 6).culprits
    assert mentions(culprit.message, "wrong", hostlist.fold(test[1:3]))


def test_absent_nodes_are_listed_and_paired_no_more():
    run = fabric(8).run(max_rounds=1)
    run.absences.append(Absence(node="n004", reason="stopped answering"))
    run.absences.append(Absence(node="n006", rail="ionic_5", reason="TCP", is_fallback=True))
    paired = {rail: {*sum(pairs, ())} for rail, pairs in plan_next_round(run, 6, 6).items()}
    assert "n004" not in paired["ionic_0"]
    assert paired["ionic_5"] == set(run.nodes) - {"n004", "n006"}

    verdict = attribute_faults(run, 6)
    why = verdict.why_untested
    assert (why.keys(), why["n004"]) == ({"n004", "n006"}, "stopped answering")
    assert mentions(why["n006"], "ionic_5", "TCP")
    assert [(finding.node, finding.component) for finding in verdict.fallbacks] == [
        ("n006", "ionic_5")
    ]
    assert (verdict.culprits, verdict.failing, verdict.is_clean) == ([], "n[004,006]", False)


def test_a_node_without_a_partner_is_untested_unless_it_is_the_whole_run():
    run = FabricRun.model_validate(run_json("n1"))
    assert attribute_faults(run, 6).is_clean
    run = run.with_changes(nodes=["n1", "n2"], absences=[Absence(node="n2", reason="gone")])
    assert attribute_faults(run, 6).untested == ["n1", "n2"]


@pytest.mark.parametrize(
    ("changes", "floor", "message"),
    [
        ({}, 304, None),
        ({"gbs": 250}, 304, ["250 GB/s", 304]),
        ({"gbs": 250, "nodes": 4, "ranks": 32}, None, None),
        ({"gbs": 250, "bytes": GIB}, None, None),
        ({"gbs": None, "error": "timed out"}, 304, ["timed out"]),
    ],
)
def test_the_final_allreduce_has_a_floor_only_for_the_published_workload(changes, floor, message):
    baseline = {"nodes": 2, "ranks": 16, "bytes": 8 * GIB, "gbs": 330, "gpu_model": "MI300X"}
    run = (
        fabric(2, EIGHT_RAILS)
        .run()
        .model_copy(update={"baseline": FinalAllReduce(**baseline | changes)})
    )
    verdict = attribute_faults(run, 6)
    assert verdict.floor_gbs == floor
    assert [mentions(c.message, *message or ()) for c in verdict.culprits] == [True] * bool(message)


@pytest.mark.parametrize(("rails", "gbps"), [(2, 400), (8, 200)])
def test_the_two_node_floor_is_only_for_eight_400g_rails(rails, gbps):
    baseline = FinalAllReduce(nodes=2, ranks=16, bytes=8 * GIB, gbs=90, gpu_model="MI300X")
    run = fabric(2, EIGHT_RAILS[:rails]).run()
    run = run.with_changes(
        baseline=baseline, rails=[rail.with_changes(link_gbps=gbps) for rail in run.rails]
    )
    assert (attribute_faults(run, 6).floor_gbs, attribute_faults(run, 6).culprits) == (None, [])


def test_a_whole_rail_at_half_speed_is_named_in_a_run_that_gives_no_link_rate():
    run = FabricRun.model_validate(run_json(slow=[f"n00{n}:ib1" for n in range(1, 9)]))
    assert faulty_parts(attribute_faults(run, 6).culprits) == [("fabric", None, "ib1")]


def test_only_rails_that_were_seen_to_be_fine_are_cleared():
    run = fabric(8, losses={("n003", "ionic_5"): 0.5}, spread=0).run()
    cleared = cleared_rails(evaluate_rails(run, 6))
    assert len(cleared) == 15
    assert ("n003", "ionic_5") not in cleared
    assert cleared["n003", "ionic_0"] == 48


NODES = node_names(6)
SPEEDS = st.sampled_from([0, 1e-300, 1, 24, 47, 48, 1e30])
TESTS = st.builds(
    lambda number, nodes, outcome, gbs: PairTest(number, *nodes[:2], outcome, gbs),
    st.integers(1, 3),
    st.permutations(NODES),
    st.sampled_from(["ok", "ok", "ok", "failed", "wrong"]),
    SPEEDS,
)
PATHS = st.lists(st.sampled_from(["a", "b", "c", "top"]), max_size=3)


@settings(max_examples=150)
@given(
    st.lists(st.lists(TESTS, max_size=20), max_size=2),
    st.dictionaries(st.sampled_from(NODES), PATHS),
    st.sets(st.sampled_from(NODES), max_size=2),
)
@pytest.mark.slow
def test_any_run_accounts_for_every_node_and_gets_a_valid_plan(rails, switches, absent):
    changes = {
        "rails": [Rail(name=f"r{n}", link_gbps=400, tests=tests) for n, tests in enumerate(rails)],
        "switches": switches,
        "absences": [Absence(node=node, reason="gone") for node in absent],
    }
    run = FabricRun.model_validate(dict(fabric(6).run(max_rounds=0)) | changes, by_name=True)
    verdict = attribute_faults(run, 6)
    passing, failing, exclude = (
        set(hostlist.expand(text) if text else ())
        for text in (verdict.passing, verdict.failing, verdict.exclude)
    )
    assert passing == set(NODES) - exclude
    assert exclude >= failing >= absent
    explained = [name for nodes, _ in verdict.excluded_groups for name in hostlist.expand(nodes)]
    assert sorted(explained) == sorted(exclude)
    for rail in run.rails:
        assert passing <= {node for test in rail.tests if test.gbs for node in test[1:3]}
    for pairs in plan_next_round(run, 6, 6).values():
        paired = sum(pairs, ())
        assert len(set(paired) - absent) == len(paired) >= len(NODES) - len(absent) - 1


@pytest.mark.parametrize("seed", range(4))
def test_a_slow_node_is_found_after_one_of_four_drops_out(seed):
    simulated = fabric(4, ["r"], losses={"n003": 0.5}, seed=seed)
    run = simulated.run(max_rounds=1)
    run.absences.append(Absence(node="n001", reason="stopped answering"))
    while plan := plan_next_round(run, 6, 6):
        run.rails[0].tests.append(simulated.measure("r", *plan["r"][0], run.rounds + 1))
    assert faulty_parts(attribute_faults(run, 6).culprits) == [("node", "n003", "node")]


@pytest.mark.parametrize("seed", range(4))
def test_a_node_that_the_topology_lacks_is_not_blocked_for_a_slow_uplink(seed):
    actual = fabric(16, ["r"], leaf=4, losses={"leaf0": 0.5}, seed=seed)
    known = fabric(16, ["r"], leaf=4, seed=seed)
    del known.switches["n001"]
    known.measure = actual.measure
    verdict = run_and_evaluate(known)
    assert (faulty_parts(verdict.culprits), verdict.failing) == ([("switch", None, "leaf0")], "")


@pytest.mark.parametrize("seed", range(4))
def test_no_slow_node_passes_when_half_the_nodes_are_slow(seed):
    bad = node_names(16)[::2]
    verdict = run_and_evaluate(fabric(16, ["r"], losses=dict.fromkeys(bad, 0.5), seed=seed))
    assert {part.node for part in (*verdict.culprits, *verdict.inconclusive)} - {None} == set(bad)
    assert set(hostlist.expand(verdict.exclude)) >= set(bad)
