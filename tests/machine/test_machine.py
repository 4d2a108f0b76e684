"""Tests reading files and following links under a root folder."""

import pytest

from preflight import PreflightError
from preflight.machine import open_machine
from preflight.machine.missing_readings import Gap


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root/sys").mkdir(parents=True)
    return tmp_path / "root"


def test_absent_unreadable_and_zero_differ(root):
    (root / "sys/zero").write_text("0\n")
    (root / "sys/garbled").write_text("N/A\n")
    (root / "sys/empty").write_text("")
    machine = open_machine(root)
    assert machine.number("/sys/zero") == 0
    assert machine.number("/sys/missing").kind == "absent"
    assert {machine.number(f"/sys/{name}").kind for name in ("garbled", "empty", "")} == {
        "unreadable"
    }


def test_a_gap_cannot_be_mistaken_for_a_truth_value():
    with pytest.raises(TypeError):
        bool(Gap("absent", "/sys/x"))


@pytest.mark.parametrize("target", ["{outside}", "../../outside", "../../../../../..{outside}"])
def test_no_link_leads_out_of_a_root(root, target):
    outside = root.parent / "outside"
    outside.write_text("the live machine")
    (root / "sys/link").symlink_to(target.format(outside=outside))
    assert open_machine(root).text("/sys/link").kind == "absent"


def test_an_absolute_link_leads_within_the_root(root):
    (root / "sys/real").write_text("inside")
    (root / "sys/link").symlink_to("/sys/real")
    assert open_machine(root).text("/sys/link") == "inside"


def test_a_loop_of_links_is_unreadable(root):
    (root / "sys/loop").symlink_to("loop")
    assert open_machine(root).text("/sys/loop").kind == "unreadable"


def test_a_dangling_link_still_has_a_name(root):
    (root / "sys/driver").symlink_to("../bus/pci/drivers/ionic")
    assert open_machine(root).link_name("/sys/driver") == "ionic"


def test_names_come_in_natural_order(root):
    for name in ("mlx5_10", "mlx5_2"):
        (root / "sys" / name).touch()
    assert open_machine(root).list_dir("/sys") == ["mlx5_2", "mlx5_10"]


def test_a_folder_without_sys_or_proc_is_refused(tmp_path):
    with pytest.raises(PreflightError, match=r"sys/.*proc/"):
        open_machine(tmp_path)
