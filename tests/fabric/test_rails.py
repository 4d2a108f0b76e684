"""Which NICs form each rail, which GPU drives each, and what RCCL made of it."""

from dataclasses import replace

import pytest

from preflight.checks.profiles.loading import parse_profile
from preflight.fabric.local_nics import Local
from preflight.fabric.membership import draw_up, name_nodes
from preflight.fabric.messages import Device, Hello
from preflight.fabric.rank_info import find_place
from preflight.fabric.worker_pool import RcclLog
from preflight.model.errors import PreflightError
from preflight.simulate.node import add_infiniband_port, gpu_address, make_node
from preflight.simulate.pci import add_device
from preflight_cli.commands.fabric import _profile
from preflight_cli.settings import load_settings
from tests.support.messages import in_order, mentions
from tests.support.nics import RAILS, add_storage_ports, seen_by_checks
from tests.support.server import Server

ADDRESS = "192.0.2.1"


def hello(*rails, gpus=2, name="n", interface="eth0", **fields):
    fields = {"cpus": 64} | fields
    devices = [Device(name=rail, is_rdma=True, is_rail=True) for rail in rails]
    devices += [Device(name="docker0", addresses=["198.51.100.1"])]
    devices += [Device(name=interface, addresses=[ADDRESS])]
    return Hello(
        name=name, address=ADDRESS, dialled=ADDRESS, port=1, devices=devices, gpus=gpus, **fields
    )


def beside_two_usual_nodes(odd, wanted=()):
    return draw_up({"odd": odd, "a": hello("r0", "r1"), "b": hello("r0", "r1")}, wanted)


def devices_of(roster, node):
    return {rail: on[node].name for rail, on in roster.rails.items() if node in on}


def absences(roster):
    return {(each.node, each.rail): each.reason for each in roster.absences}


@pytest.mark.parametrize(
    ("own", "expected"),
    [(("r1", "r0"), {"r0": "r0", "r1": "r1"}), (("r1", "x"), {"r0": "r1", "r1": "x"})],
)
def test_rails_match_by_name_and_in_pci_order_where_names_differ(own, expected):
    roster = beside_two_usual_nodes(hello(*own))
    assert (devices_of(roster, "odd"), roster.absences, roster.notes) == (expected, [], [])


def with_cards(numbers_by_bus, name="ionic_{}"):
    """A number under 0 is a storage port."""
    cards = [
        Device(name=name.format(n), slot=f"0000:{bus:02x}:00.0/1", is_rdma=True, is_rail=n >= 0)
        for bus, n in numbers_by_bus.items()
    ]
    return hello(gpus=8).but(devices=cards)


def matched(own, wanted=(), name="ionic_{}"):
    """For each of the usual node's four rails, the number in the odd node's name for it."""
    usual = with_cards({bus: bus for bus in range(4)}, name)
    roster = draw_up({"odd": with_cards(own, name), "a": usual, "b": usual}, wanted)
    found = devices_of(roster, "odd")
    assert list(absences(roster)) == [("odd", rail) for rail in roster.rails if rail not in found]
    return [int(found[rail][-1]) if rail in found else None for rail in roster.rails]


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        pytest.param({0: 1, 1: 0, 2: 2, 3: 3}, [1, 0, 2, 3], id="two names swapped"),
        pytest.param({0: 0, 2: 1, 3: 2}, [0, None, 1, 2], id="a card absent"),
        pytest.param({3: 0}, [None, None, None, 0], id="most cards absent"),
        pytest.param({0: 0, 1: 1, 2: 2, 3: -9, 4: 3}, [0, 1, 2, 3], id="a card one bus further"),
        pytest.param({8: 3, 9: 1, 10: 2, 11: 0}, [3, 1, 2, 0], id="another layout"),
        pytest.param({8: 0, 10: 1, 11: 2}, [None] * 4, id="another layout, and a card absent"),
    ],
)
def test_rails_match_by_pci_address_whatever_their_names(own, expected):
    assert matched(own) == expected


def test_a_named_rail_is_the_card_that_most_nodes_call_so():
    assert matched({0: 1, 1: 0, 2: 2, 3: 3}, ["ionic_0"]) == [1]
    assert matched({0: 0, 2: 1, 3: 2}, ["ionic_1"]) == [None]


def test_names_that_udev_gave_stand_where_addresses_differ():
    assert matched({8: 3, 9: 1, 10: 2, 11: 0}, name="mlx5_ib{}") == [0, 1, 2, 3]


def test_a_node_that_lacks_a_rail_is_tested_on_the_others():
    roster = beside_two_usual_nodes(hello("r1"))
    assert devices_of(roster, "odd") == {"r1": "r1"}
    assert list(absences(roster)) == [("odd", "r0")]


def test_a_management_interface_never_stands_in_for_a_lost_rail():
    roster = draw_up({"a": hello("r0"), "b": hello(), "c": hello()}, ())
    assert (list(roster.rails), list(absences(roster))) == (["r0"], [("b", "r0"), ("c", "r0")])


def test_a_rail_that_few_nodes_have_is_said_to_be_left_out():
    roster = beside_two_usual_nodes(hello("r0", "r1", "r2"))
    assert (list(roster.rails), roster.absences) == (["r0", "r1"], [])
    assert mentions(roster.notes[0], "r2", "odd")


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_node_short_of_gpus_is_untested_rather_than_slow(gpus):
    roster = beside_two_usual_nodes(hello("r0", "r1", gpus=gpus))
    assert roster.backend == "nccl"
    assert in_order(absences(roster)["odd", None], "torch", gpus)


def test_gpus_that_no_torch_sees_give_gloo_on_the_way_to_the_leader_and_a_loud_note():
    blind = {"gpus": 0, "has_gpus": True}
    roster = draw_up({"n1": hello("r0", **blind), "n2": hello(interface="ens5", **blind)}, ())
    assert (roster.backend, devices_of(roster, "n2")) == ("gloo", {"eth0": "ens5"})
    assert mentions(roster.notes[0], "NOT TESTED", "RDMA", "bench_python")


def test_a_task_that_is_short_of_cpus_gets_a_note():
    (note,) = beside_two_usual_nodes(hello("r0", "r1", cpus=3)).notes
    assert mentions(note, "odd", "2 CPUs", "--cpus-per-task")
    assert beside_two_usual_nodes(hello("r0", "r1", cpus=4)).notes == []


def test_a_named_rail_that_no_node_has_is_an_error_with_the_nearest_name():
    with pytest.raises(PreflightError, match=r"'eht0'.*'eth0'"):
        beside_two_usual_nodes(hello(), ["r0", "eht0"])


def test_absent_nodes_are_named_from_slurms_list_whatever_the_order_of_ranks():
    variables = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "n3", "MASTER_PORT": "1"}
    arrived = {0: hello(name="n3"), 1: hello(name="n2")}
    in_a_step = find_place(variables | {"SLURM_STEP_NODELIST": "n[1-3]"})
    assert name_nodes(arrived, in_a_step) == (["n3", "n2", "n1"], [])
    assert name_nodes(arrived, find_place(variables)) == (["n3", "n2", "rank2"], [])


def test_each_rail_gets_the_gpu_beside_it_whatever_torchs_order(node):
    local = Local(seen_by_checks(node), [gpu_address(slot) for slot in reversed(range(8))])
    posts = local.rail_posts({rail: rail for rail in RAILS})
    assert [post.gpu for post in posts.values()] == [7, 6, 5, 4, 3, 2, 1, 0]
    assert posts["ionic_3"].environment["NCCL_IB_HCA"] == "=ionic_3:1"


def test_ranks_meet_on_the_interface_that_reaches_the_leader_unless_the_job_names_one(
    node, monkeypatch
):
    local = Local(seen_by_checks(node), [gpu_address(0)], hello().interface.name)
    for named, added in ("", "=eth0"), ("bond0", None):
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", named)
        for posts in local.rail_posts, local.baseline_posts:
            (post,) = posts({"r": "ionic_0"}).values()
            assert post.environment.get("NCCL_SOCKET_IFNAME") == added


def test_the_interface_in_the_sites_file_is_not_overridden(node):
    node.write("/etc", {"rccl.conf": "NCCL_SOCKET_IFNAME=bond0"})
    local = Local(seen_by_checks(node), [gpu_address(0)], hello().interface.name)
    assert "NCCL_SOCKET_IFNAME" not in local.rail_posts({"r": "ionic_0"})["r"].environment


def test_workers_use_the_profiles_gid_and_class_unless_the_job_has_its_own(node, monkeypatch):
    profile = parse_profile({"rdma": {"gid_index": 1}, "ainic": {"traffic_class": 104}}, "profile")
    local = Local(replace(seen_by_checks(node), profile=profile), [gpu_address(0)])
    names = ("NCCL_IB_GID_INDEX", "NCCL_IB_TC", "TORCH_NCCL_DUMP_ON_TIMEOUT")
    for own, expected in ("", ["1", "104", "0"]), ("96", ["1", None, "0"]):
        monkeypatch.setenv("NCCL_IB_TC", own)
        for posts in local.rail_posts, local.baseline_posts:
            (post,) = posts({"r": "ionic_0"}).values()
            assert [post.environment.get(name) for name in names] == expected


def test_a_user_who_cannot_read_the_agents_profile_gets_it_from_the_server(tmp_path):
    (tmp_path / "profiles.toml").write_text("[common.ainic]\ntraffic_class = 104\n")
    with Server(tmp_path, profiles=tmp_path / "profiles.toml") as server:
        settings = load_settings(node="n001", server=server.url, token=server.token("tester"))
        assert _profile(settings).ainic.traffic_class == 104


def test_efas_that_one_gpu_uses_together_are_one_rail_with_all_their_names(tmp_path):
    node = make_node(tmp_path, gpus=2, nics=0)
    for slot, number in ((0, 0), (0, 1), (1, 0), (1, 1)):
        address = f"0000:{0x30 + 16 * slot + number:02x}:00.0"
        function = add_device(node, slot, address, (0x1D0F, 0xEFA1, 0x020000), "efa")
        add_infiniband_port(node, f"efa{slot}{number}", function, gbps=100)
    local = Local(seen_by_checks(node), [gpu_address(0), gpu_address(1)])
    rails = {device.name: device.gbps for device in local.devices() if device.is_rail}
    assert rails == {"efa00+efa01": 200, "efa10+efa11": 200}
    assert [post.gpu for post in local.rail_posts({r: r for r in rails}).values()] == [0, 1]


def test_rccls_advice_is_not_given_as_the_cause_of_a_dead_rail():
    log, cause = RcclLog(), "NET/IB : Got completion from peer 192.0.2.2 with error 12"
    log.read('n1:7:8 [0] init.cc:1 NCCL WARN Missing "iommu=pt" from kernel command line')
    assert log.warning == ""
    for warning in ("advice of a later release", cause, "Call to ibv_poll_cq failed"):
        log.read(f"n1:7:8 [0] net_ib.cc:1 NCCL WARN {warning}")
    assert log.warning == cause


def test_rails_with_no_gpu_beside_them_spread_over_those_that_are_visible(node):
    local = Local(seen_by_checks(node), [gpu_address(0), gpu_address(1)])
    posts = local.rail_posts({rail: rail for rail in RAILS})
    assert sorted(post.gpu for post in posts.values()) == [0] * 4 + [1] * 4


def test_a_rail_that_is_down_is_offered_with_its_trouble_and_storage_ports_are_no_rails(node):
    add_storage_ports(node)
    node.set_port("ionic_5", up=False)
    devices = Local(seen_by_checks(node), [gpu_address(0)]).devices()
    rails = {device.name: device.problem for device in devices if device.is_rail}
    assert list(rails) == RAILS
    assert in_order(rails.pop("ionic_5"), "ionic_5", "DOWN", "ACTIVE")
    assert set(rails.values()) == {None}


@pytest.mark.parametrize(
    ("said", "transport"),
    [
        (["NET/IB : No device found.", "Using network Socket"], "Socket"),
        (["NET/Socket : Using [0]eth0:192.0.2.1<0>", "Using network IB"], "IB"),
        (["Using network AWS Libfabric"], "AWS Libfabric"),
        (
            ["Channel 01/0 : 0[5000] -> 1[5000] [send] via NET/RCCL-ANP/0(2)/GDRDMA comm 0x1"],
            "RCCL-ANP/GDRDMA",
        ),
        (["Bootstrap : Using eth0:192.0.2.1<0>"], "unknown"),
    ],
)
def test_the_transport_is_read_from_rccls_own_lines(said, transport):
    log = RcclLog()
    for line in said:
        log.read(f"n1:70:81 [0] NCCL INFO {line}")
    assert (log.transport, log.is_tcp) == (transport, transport == "Socket")


def test_a_run_on_rocm_is_called_rccl_and_leaves_out_a_node_with_the_cuda_build():
    hellos = {"odd": hello("r0"), "a": hello("r0", is_rocm=True), "b": hello("r0", is_rocm=True)}
    roster = draw_up(hellos, ())
    assert (roster.backend, list(absences(roster))) == ("rccl", [("odd", None)])
    assert in_order(absences(roster)["odd", None], "nccl", "rccl")
