"""Which NICs form each rail, which GPU drives each, and which transport RCCL chose."""

from dataclasses import replace

import pytest

from preflight.bench.logs.transport import RcclLog
from preflight.checks.profile_loading import parse_profile
from preflight.fabric.local_nics import LocalNics
from preflight.fabric.membership import build_membership, name_nodes
from preflight.fabric.messages import Device, Hello
from preflight.fabric.startup import read_rank_info
from preflight.model.errors import PreflightError
from preflight.simulate.node import add_device, add_infiniband_port, gpu_address, make_node
from preflight_cli.commands.fabric import load_profile
from preflight_cli.settings import load_settings
from tests.support.messages import in_order, mentions
from tests.support.nics import RAILS, add_storage_ports, node_for_checks
from tests.support.server import Server

ADDRESS = "192.0.2.1"


def hello(*rails, gpus=2, name="n", interface="eth0", **fields):
    fields = {"cpus": 64} | fields
    devices = [Device(name=rail, is_rdma=True, is_rail=True) for rail in rails]
    devices += [Device(name="docker0", addresses=["198.51.100.1"])]
    devices += [Device(name=interface, addresses=[ADDRESS])]
    return Hello(
        name=name,
        address=ADDRESS,
        leader_address=ADDRESS,
        port=1,
        devices=devices,
        gpus=gpus,
        **fields,
    )


def with_two_normal_nodes(odd, wanted=()):
    return build_membership({"odd": odd, "a": hello("r0", "r1"), "b": hello("r0", "r1")}, wanted)


def devices_for(membership, node):
    return {
        rail: devices[node].name for rail, devices in membership.rails.items() if node in devices
    }


def absences(membership):
    return {(absence.node, absence.rail): absence.reason for absence in membership.absences}


@pytest.mark.parametrize(
    ("own", "expected"),
    [(("r1", "r0"), {"r0": "r0", "r1": "r1"}), (("r1", "x"), {"r0": "r1", "r1": "x"})],
)
def test_rails_match_by_name_and_in_pci_order_where_names_differ(own, expected):
    membership = with_two_normal_nodes(hello(*own))
    assert (devices_for(membership, "odd"), membership.absences, membership.notes) == (
        expected,
        [],
        [],
    )


def with_cards(numbers_by_bus, name="ionic_{}"):
    """Return a hello with these cards. A negative number makes a storage port."""
    cards = [
        Device(name=name.format(n), slot=f"0000:{bus:02x}:00.0/1", is_rdma=True, is_rail=n >= 0)
        for bus, n in numbers_by_bus.items()
    ]
    return hello(gpus=8).with_changes(devices=cards)


def matched(own, wanted=(), name="ionic_{}"):
    """Return the number in the odd node's device name for each of the four normal rails."""
    normal = with_cards({bus: bus for bus in range(4)}, name)
    membership = build_membership({"odd": with_cards(own, name), "a": normal, "b": normal}, wanted)
    found = devices_for(membership, "odd")
    assert list(absences(membership)) == [
        ("odd", rail) for rail in membership.rails if rail not in found
    ]
    return [int(found[rail][-1]) if rail in found else None for rail in membership.rails]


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


def test_a_requested_rail_is_the_card_that_has_its_name_on_most_nodes():
    assert matched({0: 1, 1: 0, 2: 2, 3: 3}, ["ionic_0"]) == [1]
    assert matched({0: 0, 2: 1, 3: 2}, ["ionic_1"]) == [None]


def test_udev_names_are_trusted_where_addresses_differ():
    assert matched({8: 3, 9: 1, 10: 2, 11: 0}, name="mlx5_ib{}") == [0, 1, 2, 3]


def test_a_node_that_lacks_a_rail_is_tested_on_the_others():
    membership = with_two_normal_nodes(hello("r1"))
    assert devices_for(membership, "odd") == {"r1": "r1"}
    assert list(absences(membership)) == [("odd", "r0")]


def test_a_management_interface_never_replaces_a_lost_rail():
    membership = build_membership({"a": hello("r0"), "b": hello(), "c": hello()}, ())
    assert (list(membership.rails), list(absences(membership))) == (
        ["r0"],
        [("b", "r0"), ("c", "r0")],
    )


def test_a_rail_that_few_nodes_have_is_left_out_with_a_note():
    membership = with_two_normal_nodes(hello("r0", "r1", "r2"))
    assert (list(membership.rails), membership.absences) == (["r0", "r1"], [])
    assert mentions(membership.notes[0], "r2", "odd")


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_node_short_of_gpus_is_untested_rather_than_slow(gpus):
    membership = with_two_normal_nodes(hello("r0", "r1", gpus=gpus))
    assert membership.backend == "nccl"
    assert in_order(absences(membership)["odd", None], "torch", gpus)


def test_if_torch_sees_no_gpus_gloo_uses_the_leaders_interface_with_a_warning():
    unseen_gpus = {"gpus": 0, "has_gpus": True}
    membership = build_membership(
        {"n1": hello("r0", **unseen_gpus), "n2": hello(interface="ens5", **unseen_gpus)}, ()
    )
    assert (membership.backend, devices_for(membership, "n2")) == ("gloo", {"eth0": "ens5"})
    assert mentions(membership.notes[0], "NOT TESTED", "RDMA", "bench_python")


def test_a_task_that_is_short_of_cpus_gets_a_note():
    (note,) = with_two_normal_nodes(hello("r0", "r1", cpus=3)).notes
    assert mentions(note, "odd", "2 CPUs", "--cpus-per-task")
    assert with_two_normal_nodes(hello("r0", "r1", cpus=4)).notes == []


def test_a_named_rail_that_no_node_has_is_an_error_with_the_nearest_name():
    with pytest.raises(PreflightError, match=r"'eht0'.*'eth0'"):
        with_two_normal_nodes(hello(), ["r0", "eht0"])


def test_absent_nodes_are_named_from_slurms_list_whatever_the_order_of_ranks():
    variables = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "n3", "MASTER_PORT": "1"}
    arrived = {0: hello(name="n3"), 1: hello(name="n2")}
    in_a_step = read_rank_info(variables | {"SLURM_STEP_NODELIST": "n[1-3]"})
    assert name_nodes(arrived, in_a_step) == (["n3", "n2", "n1"], [])
    assert name_nodes(arrived, read_rank_info(variables)) == (["n3", "n2", "rank2"], [])


def test_each_rail_gets_its_nearest_gpu_whatever_torchs_order(node):
    nics = LocalNics(node_for_checks(node), [gpu_address(slot) for slot in reversed(range(8))])
    configs = nics.rail_workers({rail: rail for rail in RAILS})
    assert [config.gpu for config in configs.values()] == [7, 6, 5, 4, 3, 2, 1, 0]
    assert configs["ionic_3"].environment["NCCL_IB_HCA"] == "=ionic_3:1"


def test_rccl_bootstraps_on_the_leaders_interface_unless_the_job_names_one(node, monkeypatch):
    nics = LocalNics(node_for_checks(node), [gpu_address(0)], hello().interface.name)
    for named, added in ("", "=eth0"), ("bond0", None):
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", named)
        for configs in nics.rail_workers, nics.baseline_workers:
            (config,) = configs({"r": "ionic_0"}).values()
            assert config.environment.get("NCCL_SOCKET_IFNAME") == added


def test_the_interface_in_the_sites_file_is_not_overridden(node):
    node.write("/etc", {"rccl.conf": "NCCL_SOCKET_IFNAME=bond0"})
    nics = LocalNics(node_for_checks(node), [gpu_address(0)], hello().interface.name)
    assert "NCCL_SOCKET_IFNAME" not in nics.rail_workers({"r": "ionic_0"})["r"].environment


def test_workers_use_the_profiles_gid_and_class_unless_the_job_has_its_own(node, monkeypatch):
    profile = parse_profile({"rdma": {"gid_index": 1}, "ainic": {"traffic_class": 104}}, "profile")
    nics = LocalNics(replace(node_for_checks(node), profile=profile), [gpu_address(0)])
    names = ("NCCL_IB_GID_INDEX", "NCCL_IB_TC", "TORCH_NCCL_DUMP_ON_TIMEOUT")
    for own, expected in ("", ["1", "104", "0"]), ("96", ["1", None, "0"]):
        monkeypatch.setenv("NCCL_IB_TC", own)
        for configs in nics.rail_workers, nics.baseline_workers:
            (config,) = configs({"r": "ionic_0"}).values()
            assert [config.environment.get(name) for name in names] == expected


def test_a_user_who_cannot_read_the_agents_profile_gets_it_from_the_server(tmp_path):
    (tmp_path / "profiles.toml").write_text("[common.ainic]\ntraffic_class = 104\n")
    with Server(tmp_path, profiles=tmp_path / "profiles.toml") as server:
        settings = load_settings(node="n001", server=server.url, token=server.token("tester"))
        assert load_profile(settings).ainic.traffic_class == 104


def test_efas_that_one_gpu_uses_together_are_one_rail_with_all_their_names(tmp_path):
    node = make_node(tmp_path, gpus=2, nics=0)
    for slot, number in ((0, 0), (0, 1), (1, 0), (1, 1)):
        address = f"0000:{0x30 + 16 * slot + number:02x}:00.0"
        function = add_device(node, slot, address, (0x1D0F, 0xEFA1, 0x020000), "efa")
        add_infiniband_port(node, f"efa{slot}{number}", function, gbps=100)
    nics = LocalNics(node_for_checks(node), [gpu_address(0), gpu_address(1)])
    rails = {device.name: device.gbps for device in nics.devices() if device.is_rail}
    assert rails == {"efa00+efa01": 200, "efa10+efa11": 200}
    assert [config.gpu for config in nics.rail_workers({r: r for r in rails}).values()] == [0, 1]


def test_rccls_advice_is_not_given_as_the_cause_of_a_dead_rail():
    log, cause = RcclLog(), "NET/IB : Got completion from peer 192.0.2.2 with error 12"
    log.read('n1:7:8 [0] init.cc:1 NCCL WARN Missing "iommu=pt" from kernel command line')
    assert log.warning == ""
    for warning in ("advice of a later release", cause, "Call to ibv_poll_cq failed"):
        log.read(f"n1:7:8 [0] net_ib.cc:1 NCCL WARN {warning}")
    assert log.warning == cause


def test_rails_without_a_near_gpu_spread_over_the_visible_ones(node):
    nics = LocalNics(node_for_checks(node), [gpu_address(0), gpu_address(1)])
    configs = nics.rail_workers({rail: rail for rail in RAILS})
    assert sorted(config.gpu for config in configs.values()) == [0] * 4 + [1] * 4


def test_a_down_rail_is_listed_with_its_problem_and_storage_ports_are_not_rails(node):
    add_storage_ports(node)
    node.set_port("ionic_5", up=False)
    devices = LocalNics(node_for_checks(node), [gpu_address(0)]).devices()
    rails = {device.name: device.problem for device in devices if device.is_rail}
    assert list(rails) == RAILS
    assert in_order(rails.pop("ionic_5"), "ionic_5", "DOWN", "ACTIVE")
    assert set(rails.values()) == {None}


@pytest.mark.parametrize(
    ("lines", "transport"),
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
def test_the_transport_is_read_from_rccls_own_lines(lines, transport):
    log = RcclLog()
    for line in lines:
        log.read(f"n1:70:81 [0] NCCL INFO {line}")
    assert (log.transport, log.is_tcp) == (transport, transport == "Socket")


def test_a_run_on_rocm_is_called_rccl_and_leaves_out_a_node_with_the_cuda_build():
    hellos = {"odd": hello("r0"), "a": hello("r0", is_rocm=True), "b": hello("r0", is_rocm=True)}
    membership = build_membership(hellos, ())
    assert (membership.backend, list(absences(membership))) == ("rccl", [("odd", None)])
    assert in_order(absences(membership)["odd", None], "nccl", "rccl")
