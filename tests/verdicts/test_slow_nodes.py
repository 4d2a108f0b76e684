"""Which slow nodes the server blocks and which it only warns of, as a cluster changes."""

import pytest

from preflight.model import hostlist
from preflight_server.features.comparisons import load_straggler_analysis
from tests.support.lifecycle import address, new_gpu


def alerted_nodes(site):
    return [
        set(hostlist.expand(alert.nodes)) for alert in load_straggler_analysis(site.fleet).alerts
    ]


def slow_down(site, names, factor, slots=None):
    for name in names:
        site[name].slow_down(factor, slots)
    site.bench(*names, times=2)


def upgrade(site, names, factor, **versions):
    for name in names:
        site[name].upgrade(factor, **versions)
    site.bench(*names, times=2)


@pytest.mark.parametrize("factor", [0.5, 0.88])
@pytest.mark.slow
def test_a_new_version_does_not_excuse_a_loss_that_came_before_it(cluster, factor):
    site = cluster()
    slow = site.names[:3]
    slow_down(site, slow, factor)
    upgrade(site, slow, 1, bios="2.0")
    site.bench()
    assert site.unwell == dict.fromkeys(slow, "blocked")
    assert {s.version for name in slow for s in site.stragglers(name)} == {None}


@pytest.mark.slow
def test_a_third_slow_node_does_not_clear_two_that_are_blocked(cluster):
    site = cluster()
    slow_down(site, ["n001", "n002"], 0.5)
    site["n003"].slow_down(0.93)
    site.bench("n003")
    assert site.unwell == {"n001": "blocked", "n002": "blocked", "n003": "degraded"}
    assert all(5 < s.loss_pct < 10 for s in site.stragglers("n003"))


@pytest.mark.parametrize(("count", "factor"), [(3, 0.1), (5, 0.75), (3, 0.85)])
@pytest.mark.slow
def test_nodes_that_slow_down_while_their_peers_are_busy_are_blocked(cluster, count, factor):
    site = cluster()
    slow_down(site, site.names[:count], factor)
    assert site.unwell == dict.fromkeys(site.names[:count], "blocked")


@pytest.mark.parametrize(("size", "count", "factor"), [(16, 9, 0.5), (2, 1, 0.1), (12, 7, 0.88)])
@pytest.mark.slow
def test_a_majority_that_was_slow_from_its_first_day_is_not_healthy(cluster, size, count, factor):
    site = cluster(size, runs=0)
    for name in site.names[:count]:
        site[name].slow_down(factor)
    site.bench(times=2)
    assert site.unwell.keys() == set(site.names[:count])
    assert alerted_nodes(site) == [set(site.names[:count])]
    if factor < 0.8:
        assert set(site.unwell.values()) == {"blocked"}


@pytest.mark.slow
def test_a_clearly_slower_gpu_in_an_uneven_fleet_is_named(cluster):
    site = cluster(32, spread=0.02, runs=0)
    slow = site.names[:6]
    for name in slow:
        site[name].gpus[address(2)].speed = 0.9
    site.bench(times=2)
    assert site.unwell.keys() == set(slow)
    assert {s.component for name in slow for s in site.stragglers(name)} == {address(2)}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("factor", [0.955, 0.92, 0.85])
@pytest.mark.slow
def test_the_first_nodes_of_a_slower_upgrade_are_degraded_for_it(cluster, count, factor):
    site = cluster()
    upgrade(site, first := site.names[:count], factor, amdgpu="6.14")
    assert site.unwell == dict.fromkeys(first, "degraded")
    assert {s.version for name in first for s in site.stragglers(name)} == {"amdgpu 6.14"}


@pytest.mark.slow
def test_a_loss_of_four_percent_with_an_upgrade_names_the_version(cluster):
    site = cluster()
    upgrade(site, ["n001"], 0.96, amdgpu="6.14")
    assert site.unwell == {"n001": "degraded"}
    assert [s.version for s in site.stragglers("n001")] == ["amdgpu 6.14"]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.slow
def test_no_upgrade_excuses_a_loss_of_over_a_fifth_that_the_fleet_did_not_share(cluster, count):
    site = cluster()
    upgrade(site, first := site.names[:count], 0.7, amdgpu="6.14")
    assert site.unwell == dict.fromkeys(first, "blocked")


@pytest.mark.parametrize("factor", [1.08, 1.15])
@pytest.mark.slow
def test_the_last_nodes_to_await_a_faster_version_are_degraded_for_it(cluster, factor):
    site = cluster()
    upgrade(site, site.names[:-2], factor, amdgpu="6.14")
    site.bench(*(last := site.names[-2:]), times=2)
    assert site.unwell == dict.fromkeys(last, "degraded")
    versions = {(s.version, s.faster_version) for name in last for s in site.stragglers(name)}
    assert versions == {("amdgpu 6.12", "amdgpu 6.14")}
    upgrade(site, last, factor, amdgpu="6.14")
    assert site.unwell == {}


@pytest.mark.slow
def test_a_new_gpu_does_not_inherit_the_baseline_of_the_one_it_replaced(cluster):
    site = cluster(runs=0)
    site["n001"].gpus[address(0)].speed = 1.025
    site.bench(times=3)
    site["n001"].gpus[address(0)] = new_gpu(0.982)
    site.bench("n001", times=2)
    assert site.unwell == {}


@pytest.mark.slow
def test_a_gpu_takes_its_baseline_to_another_node(cluster):
    site = cluster(runs=0)
    moved = site["n001"].gpus[address(0)] = new_gpu(1.05)
    site.check("n001")
    site.bench(times=3)
    site["n001"].gpus[address(0)], site["n002"].gpus[address(5)] = new_gpu(), moved
    moved.speed = 1
    site.bench("n001", "n002", times=2)
    assert site.unwell == {"n002": "degraded"}
    assert [(s.serial, s.reference) for s in site.stragglers("n002")] == [(moved.serial, "history")]


@pytest.mark.slow
def test_the_fastest_node_is_not_blocked_for_a_loss_that_leaves_it_the_fastest(cluster):
    site = cluster(runs=0)
    site["n001"].slow_down(1.06)
    site.bench(times=3)
    slow_down(site, ["n001"], 0.96)
    assert site.unwell == {"n001": "degraded"}


@pytest.mark.slow
def test_a_warm_rack_is_degraded_and_raises_one_alert(cluster):
    site = cluster(32)
    slow_down(site, rack := site.names[:8], 0.955)
    site.bench()
    assert site.unwell == dict.fromkeys(rack, "degraded")
    assert alerted_nodes(site) == [set(rack)]
    slow_down(site, rack, 1 / 0.955)
    assert (site.unwell, alerted_nodes(site)) == ({}, [])


@pytest.mark.slow
def test_a_part_that_lost_a_tenth_and_is_behind_is_blocked_even_in_an_uneven_fleet(cluster):
    site = cluster(spread=0.023)
    gpus = site["n001"].gpus
    slot = min(range(8), key=lambda slot: abs(gpus[address(slot)].speed - 1.03))
    slow_down(site, ["n001"], 0.89, [slot])
    assert site.unwell == {"n001": "blocked"}


def test_a_new_gpu_is_not_blamed_for_a_neighbour_that_failed_during_an_upgrade(cluster):
    site = cluster(7, spread=0, gpus=2)
    node = site["n001"]
    node.gpus[address(1)] = new_gpu()
    node.gpus[address(0)].speed = 0.6
    upgrade(site, ["n001"], 1, amdgpu="6.14")
    assert [s.component for s in site.stragglers("n001")] == [address(0)]
    node.gpus[address(0)].speed = 1
    site.bench("n001", times=3)
    assert site.unwell == {}
