"""Finding and parsing Slurm's topology.conf, topology.yaml and `scontrol show topology`."""

import os
from collections import Counter

import pytest

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.scheduler.factory import batch_scheduler_for, read_topology
from preflight.scheduler.slurm import topology
from tests.support.site import write_script

TREE = "SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n3\nSwitchName=top Switches=a,b\n"
SWITCHES = {"n1": ["a", "top"], "n2": ["a", "top"], "n3": ["b", "top"]}
SCONTROL_OUTPUT = """\
SwitchName=a Level=0 LinkSpeed=1 Nodes=n[1-2]
SwitchName=b Level=0 LinkSpeed=1 Nodes=n3
SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-3] Switches=a,b
"""
YAML_TOPOLOGIES = """\
---
- topology: racks
  block:
    block_sizes: [2, 4]
    blocks:
      - block: 010
        nodes: n[1-3]
      - block: spare
- topology: network
  cluster_default: true
  tree:
    switches:
      - switch: top
        children: a,b
        nodes: ""
      - {switch: a, nodes: "n[1-2]"}
      - switch: b
        nodes: [n3]
"""


def read(folder, text, name="topology.conf"):
    (folder / name).write_text(text)
    return read_topology(folder / name)


def test_the_captured_tree_has_twelve_leaves_of_eight_under_one_root(captures):
    above = read_topology(captures / "slurm/topology-tree.conf")
    assert list(Counter(path[0] for path in above.values()).values()) == [8] * 12
    assert len({switch for path in above.values() for switch in path}) == 19
    assert above["srv5203"] == ["switch.1.10", "switch.2.5", "switch.3.1"]


def test_each_captured_block_is_a_leaf(captures):
    above = read_topology(captures / "slurm/topology-block.conf")
    assert list(Counter(map(tuple, above.values())).values()) == [8] * 12
    assert above["srv5203"] == ["rack52"]


def test_slurms_whole_grammar_is_read(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/leaves").write_text("include last\r\nSWITCHNAME=s1 nodes=n1,\\ # a\r\nn2\r\n")
    (tmp_path / "last").write_text('  SwitchName = s2 LinkSpeed=9 \\\n  Nodes="n3 n4"')
    text = (
        "# SwitchName=s1 Nodes=gone\n\nInclude more/leaves\nSwitchName=empty\n"
        "switchname=MF0;ib\\#1/U1 Switches=s[1-2],empty#both\nSwitchName=top Switches=MF0;ib\\#1/U1"
    )
    leaves = {"n1": "s1", "n2": "s1", "n3": "s2", "n4": "s2"}
    assert read(tmp_path, text) == {n: [leaf, "MF0;ib#1/U1", "top"] for n, leaf in leaves.items()}


def test_saved_output_of_scontrol_is_a_topology_too(tmp_path):
    assert read(tmp_path, SCONTROL_OUTPUT) == SWITCHES
    blocks = "BlockName=b1 BlockIndex=0 Nodes=n1 BlockSize=1\nAggregatedBlock=b[1-2] Nodes=n[1-2]"
    assert read(tmp_path, blocks) == {"n1": ["b1"]}


def test_nodes_on_the_same_leaves_of_a_fat_tree_stay_together_in_any_order(tmp_path):
    lines = [
        *(f"SwitchName=rail{rail}-1 Nodes=n[1-2]" for rail in "ab"),
        *(f"SwitchName=rail{rail}-2 Nodes=n[3-4]" for rail in "ba"),
        "SwitchName=management Nodes=n[1-4]",
        *(f"SwitchName=spine{number} Switches=raila-[1-2],railb-[1-2]" for number in (2, 1)),
    ]
    expected = {f"n{n}": [f"raila-{(n + 1) // 2}", "spine1"] for n in range(1, 5)}
    assert read(tmp_path, "\n".join(lines)) == read(tmp_path, "\n".join(lines[::-1])) == expected


def test_a_very_deep_tree_keeps_its_lowest_levels(tmp_path):
    chain = "".join(f"SwitchName=s{n + 1} Switches=s{n}\n" for n in range(3000))
    assert read(tmp_path, chain + "SwitchName=s0 Nodes=n1") == {"n1": [f"s{n}" for n in range(8)]}


def test_yaml_gives_the_clusters_default_or_else_the_first(tmp_path):
    assert (
        read(tmp_path, YAML_TOPOLOGIES, "topology.yaml")
        == read(tmp_path, YAML_TOPOLOGIES, "saved")
        == SWITCHES
    )
    assert read(tmp_path, YAML_TOPOLOGIES.replace("true", "false"), "topology.yaml")["n3"] == [
        "010"
    ]


@pytest.mark.parametrize(
    "kind",
    ["flat: true", "ring: {rings: [{ring: r, nodes: n1}]}", "torus3d: {toruses: [{name: t}]}"],
)
def test_other_shapes_have_no_switches(tmp_path, kind):
    assert read(tmp_path, f"- topology: t\n  {kind}\n", "topology.yaml") == {}


def yaml_tree(*entries):
    return "- topology: t\n  tree:\n    switches:\n" + "".join(f"    - {e}\n" for e in entries)


BROKEN = {
    "cycle": ("SwitchName=a Switches=b\nSwitchName=b Switches=a", "line 1: .*a > b"),
    "unknown child": (TREE + "SwitchName=c Switches=d", r"line 4: .*\bc\b.*\bd\b"),
    "twice": (TREE + "\\\nSwitchName=a Nodes=n9", r"line 4: .*\ba\b.* twice"),
    "both": ("SwitchName=a Nodes=n1 Switches=b", "line 1: .*Nodes=.*Switches="),
    "misspelt": ("\nSwitchName=a Node=n1", "line 2: .*'node'"),
    "space in list": ("SwitchName=a Nodes=n1, n2", "line 1: .*'n2'"),
    "other file": ("ClusterName=lab", "line 1: .*'ClusterName=lab'.*SwitchName="),
    "open bracket": ("BlockName=a Nodes=n[1-", r"line 1: .*'n\[1-'"),
    "huge list": ("SwitchName=a Nodes=n[1-99999999999]", "line 1: .*100,000"),
    "includes itself": ("Include file", "line 1: .*/file.* twice"),
    "includes nothing": ("Include gone", "line 1: .*/gone"),
    "too large": ("#" * 5_000_000, ".*4 MiB"),
    "yaml syntax": ("- topology: t\n  tree: [\n", "line 3: .*YAML"),
    "yaml control": ("- topology: \0", ".*YAML"),
    "yaml no kind": ("- topology: t\n  trees: 1", "line 1: .*tree.*block"),
    "yaml misspelt": (yaml_tree("{switch: a, node: n1}"), "line 4: .*'node'.*'nodes'"),
    "yaml no name": (yaml_tree("nodes: n1"), "line 4: .* name"),
    "yaml child": (yaml_tree("switch: a", "{switch: b, children: c}"), r"line 5: .*\bb\b.*\bc\b"),
    "yaml shape": (yaml_tree("{switch: a, nodes: {b: c}}"), "line 4: .*host list"),
    "yaml aliases": ("- &a [x, x]\n- &b [*a, *a]\n- [*b, *b]", "line 2: .*alias"),
    "yaml depth": ("- " * 100_000, "line 1: .*nested"),
    "yaml length": ("[" + "a," * 1_000_000, "line 1: .*300,000"),
}


@pytest.mark.parametrize(("text", "expected"), BROKEN.values(), ids=BROKEN)
def test_an_error_in_a_file_is_one_line_with_its_location(tmp_path, text, expected):
    with pytest.raises(PreflightError, match=rf"^{tmp_path}/file: {expected}[^\n]*\Z"):
        read(tmp_path, text, "file")


def test_too_many_links_are_refused_at_the_line_that_exceeds_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("preflight.scheduler.topology.MAX_LINKS", 250)
    with pytest.raises(PreflightError, match=r"line 3: .*\b250\b"):
        read(tmp_path, "".join(f"SwitchName=s{n} Nodes=n[1-100]\n" for n in range(9)))


@pytest.fixture
def find_in_job(tmp_path, monkeypatch):
    """Return a function that finds switches as inside a Slurm job, with a script for scontrol."""
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setattr(topology, "USUAL_FOLDERS", [tmp_path / "cache"])
    (tmp_path / "cache").mkdir()

    def find(script=None, nodes=SWITCHES, file=None):
        if script:
            write_script(tmp_path / "scontrol", script)
        scheduler = batch_scheduler_for(Settings(scontrol=str(tmp_path / "scontrol")))
        return scheduler.find_switches(nodes, file)

    return find


def test_slurms_own_topology_is_used_only_inside_a_job(tmp_path, find_in_job, monkeypatch):
    assert find_in_job() == ({}, [])
    (tmp_path / "topology.conf").write_text(TREE)
    assert find_in_job() == (SWITCHES, [])
    monkeypatch.delenv("SLURM_JOB_ID")
    assert find_in_job() == ({}, [])
    assert find_in_job(file=tmp_path / "topology.conf") == (SWITCHES, [])


def test_yaml_overrides_conf_and_the_partition_chooses_among_its_topologies(
    tmp_path, find_in_job, monkeypatch
):
    (tmp_path / "topology.conf").write_text("SwitchName=old Nodes=n[1-3]")
    (tmp_path / "topology.yaml").write_text(YAML_TOPOLOGIES)
    monkeypatch.setenv("SLURM_JOB_PARTITION", "gpu")
    assert find_in_job("exit 1") == (SWITCHES, [])
    assert find_in_job('[ "$*" = "show partition gpu" ] && echo " Topology=racks"')[0]["n1"] == [
        "010"
    ]


def test_a_users_limit_on_line_length_does_not_reach_scontrol(find_in_job, monkeypatch):
    monkeypatch.setenv("SLURM_TOPO_LEN", "20")
    script = f"printf '{SCONTROL_OUTPUT}' | cut -c 1-${{SLURM_TOPO_LEN:-999}}"
    assert find_in_job(script) == (SWITCHES, [])


def test_the_configless_cache_is_read_unless_the_job_has_another_slurm_conf(tmp_path, find_in_job):
    (tmp_path / "cache/topology.conf").write_text(TREE)
    assert find_in_job() == (SWITCHES, [])
    (tmp_path / "slurm.conf").touch()
    assert find_in_job() == ({}, [])


def test_a_broken_file_is_an_error_only_if_it_was_named(tmp_path, find_in_job):
    (tmp_path / "topology.conf").write_text("SwitchName=a Switches=b")
    switches, (note,) = find_in_job(f"printf '{SCONTROL_OUTPUT}RingName=r Nodes=n1\\n'")
    assert switches == SWITCHES
    assert "topology.conf: line 1" in note
    for name in ("topology.conf", "missing", "cache"):
        with pytest.raises(PreflightError, match=name):
            find_in_job(file=tmp_path / name)


@pytest.mark.parametrize(
    ("script", "expected"), [("exec sleep 60", " 1 s"), ("echo down >&2; exit 1", "down")]
)
def test_a_failure_of_scontrol_becomes_a_note(tmp_path, find_in_job, monkeypatch, script, expected):
    monkeypatch.setattr(topology, "SCONTROL_SECONDS", 1)
    os.mkfifo(tmp_path / "topology.conf")  # reading it would never end
    switches, (note,) = find_in_job(script)
    assert (switches, expected in note) == ({}, True)


def test_only_the_given_nodes_are_returned_and_those_it_lacks_are_named(tmp_path, find_in_job):
    (tmp_path / "topology.conf").write_text(TREE + "SwitchName=c Nodes=n4.lab,n5.lab,n5.other")
    switches, (note,) = find_in_job(nodes=["n1.lab", "n4", "n5", "n6"])
    assert switches == {"n1.lab": ["a", "top"], "n4": ["c"]}
    assert note.endswith(": n[5-6]")
