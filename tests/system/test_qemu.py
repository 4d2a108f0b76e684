"""The real command on a real kernel. One guest is booted, and made worse step by step."""

from types import SimpleNamespace

import pytest

from preflight import check_node
from preflight.model.report import Report
from tests.support.checking import only_finding, problems
from tests.support.processes import Processes, preflight
from tests.support.qemu import NICS, ROOT_PORTS, Guest

pytestmark = pytest.mark.slow

FORGERY = "NVRM: Xid (PCI:0000:43:00): 79, GPU has fallen off the bus."
LOOPBACK = """python - <<'END'
from threading import Event
from preflight.bench import perftest
from preflight.checks.base import Node
from preflight.checks.facts import gather_facts
from preflight.machine import open_machine
from preflight.checks.rdma.software_probe import probe_nic_firmware
from preflight.model.profile import Profile
from preflight.checks.report_builder import make_report

perftest.MESSAGE_BYTES = 16384  # an emulated NIC takes too long over larger ones
facts = gather_facts(open_machine(None))
assert probe_nic_firmware(open_machine(None), ["rxe0"]) == {"rxe0": None}
outcome = perftest.measure_loopback(Node(facts, Profile()), 4, 120, Event())
print(make_report(facts, None, outcome.findings, outcome.measurements).to_json())
END
"""


def loopback(guest):
    done = guest.run(LOOPBACK)
    assert done.returncode == 0, done.stderr
    assert guest.run("grep -l '^ib_write_bw' /proc/[0-9]*/comm").stdout == ""
    return Report.model_validate_json(done.stdout)


def with_retries(get_report):
    """Try again if libibverbs missed its deadline, as it can when the emulator is short of CPU."""
    for _ in range(3):
        report = get_report()
        if problems(report).get(("rdma.verbs", "node")) != "unknown":
            break
    return report


def check(guest):
    def run():
        done = guest.run("preflight check --json")
        assert done.stdout, done.stderr
        report = Report.model_validate_json(done.stdout)
        assert done.returncode == ("fail" in problems(report).values())
        return report

    return with_retries(run)


def save_snapshot(guest):
    def run():
        saved = guest.run(f"rm -f /exchange/{file.name}; preflight snapshot /exchange/{file.name}")
        assert saved.returncode == 0, saved.stderr
        return check_node(root=file)

    file = guest.exchange / "snapshot.tar.gz"
    with_retries(run)
    return file


def wait_until(guest, condition):
    assert guest.run(f"until {condition}; do sleep 0.2; done", timeout=60).returncode == 0


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What the guest reported at each step."""
    folder = tmp_path_factory.mktemp("qemu")
    with Processes(folder / "logs") as processes:
        guest = Guest(folder, processes)
        assert guest.run(f"echo '<0>{FORGERY}' >/dev/kmsg").returncode == 0
        healthy, measured = check(guest), loopback(guest)

        guest.monitor("set_link nic1 off")
        wait_until(guest, "grep -q DOWN /sys/class/infiniband/rxe1/ports/1/state")
        link_down = check(guest)

        guest.monitor("pcie_aer_inject_error nic1 POISON_TLP")
        guest.monitor("pcie_aer_inject_error rp0 MALF_TLP")
        wait_until(guest, "[ $(dmesg | grep -c 'AER: device recovery') -ge 2 ]")
        errors, snapshot = check(guest), save_snapshot(guest)
    return SimpleNamespace(
        healthy=healthy, measured=measured, link_down=link_down, errors=errors, snapshot=snapshot
    )


def test_a_healthy_guest_has_no_failure_even_if_root_forges_one_in_the_log(seen):
    assert "fail" not in problems(seen.healthy).values()
    assert [numa.id for numa in seen.healthy.inventory.numa_nodes] == [0, 1]
    for name, address in NICS.items():
        for rdma in ("link", "rate", "mtu", "gid", "flaps", "errors"):
            assert only_finding(seen.healthy, f"rdma.{rdma}", name).status.value == "pass"
        for pcie in ("width", "speed", "aer"):
            assert only_finding(seen.healthy, f"pcie.{pcie}", address).status.value == "pass"
    assert {f.status.value for f in seen.healthy.findings if f.area == "kernel"} == {"pass"}


def test_perftest_measures_each_rail_in_loopback(seen):
    assert problems(seen.measured) == {}, "\n".join(f.message for f in seen.measured.findings)
    assert [each.component for each in seen.measured.measurements] == list(NICS)
    for each in seen.measured.measurements:
        assert (each.metric, each.params["memory"]) == ("rdma.write_bw", "host")
        assert only_finding(seen.measured, "bench.rdma", each.component).status.value == "pass"


def test_a_downed_link_fails_that_port_alone(seen):
    failed = [key for key, status in problems(seen.link_down).items() if status == "fail"]
    assert failed == [("rdma.link", "rxe1")]
    assert "Polling" in only_finding(seen.link_down, "rdma.link", "rxe1").message


def test_a_non_fatal_pcie_error_warns(seen):
    for name in ("pcie.aer", "kernel.pcie"):
        assert problems(seen.errors)[name, NICS["rxe1"]] == "warn"
    assert ("kernel.pcie", ROOT_PORTS["rxe1"]) not in problems(seen.errors)


def test_a_fatal_error_at_a_root_port_fails_the_nic_below_it(seen):
    counted = only_finding(seen.errors, "pcie.aer", NICS["rxe0"])
    logged = only_finding(seen.errors, "kernel.pcie", ROOT_PORTS["rxe0"])
    assert counted.status.value == logged.status.value == "fail"
    assert ROOT_PORTS["rxe0"] in counted.message
    assert counted.event
    assert logged.event


def test_a_snapshot_from_the_guest_gives_the_same_findings_on_the_host(seen):
    def lasting(report):
        """Messages hold ages and free memory, which moved on between the two commands."""
        return [(f.check, f.component, f.status, f.event, f.remedy) for f in report.findings]

    done = preflight("check", "--root", seen.snapshot, "--json")
    replayed = Report.model_validate_json(done.stdout)
    assert lasting(replayed) == lasting(seen.errors)
    assert replayed.inventory == seen.errors.inventory
