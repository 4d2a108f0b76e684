import json

import pytest

from tests.support.messages import mentions
from tests.support.processes import PREFLIGHT, preflight, wait_for
from tests.support.reports import finding


@pytest.mark.slow
def test_check_puts_problems_first_and_exits_1(node):
    node.set_port("ionic_3", up=False)
    result = preflight("check", "--root", node.root)
    heading, _, _, first, remedy, *_ = result.stdout.splitlines()
    assert result.returncode == 1
    assert heading.startswith("n001 (simulated): fail")
    assert first.split()[:3] == ["fail", "rdma.link", "ionic_3"]
    assert "cable" in remedy


@pytest.mark.slow
def test_a_warning_exits_1_only_when_strict(node):
    node.write("/proc/sys/kernel", {"numa_balancing": 1})
    codes = [preflight("check", "--root", node.root, *f).returncode for f in ([], ["--strict"])]
    assert codes == [0, 1]


@pytest.mark.slow
def test_this_machines_own_report_is_accepted_by_a_server(server):
    report = json.loads(preflight("check", "--json").stdout)
    assert server.operator.post("/api/v1/reports", json=report).status_code == 201
    assert not report["simulated"]
    assert {"host.memory", "numa.memory"} <= {f["check"] for f in report["findings"]}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("check --root /no/such/folder", "/no/such/folder"),
        ("check --profile /no/such.toml", "No such file"),
        ("check --only gpus", "'gpu'"),
        ("check --jsn", "--json"),
        ("agent", "PREFLIGHT_TOKEN"),
        ("pick 4 --from=", "empty"),
        ("status --server http://127.0.0.1:0", "127.0.0.1:0"),
        ("token create --role agent", "--nodes"),
        ("server --db server.db", "sqlite:///"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_one_line_and_exit_2(arguments, cause):
    result = preflight(*arguments.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


@pytest.mark.slow
def test_status_admit_node_and_release(server):
    env = {"PREFLIGHT_SERVER": server.url, "PREFLIGHT_TOKEN": server.token("operator")}
    for name in ("n1", "n2", "n3"):
        server.post(name, findings=[finding("pass")])
    server.post("n3", findings=[finding("fail", message="[bold]down\x1b[2J", event="e1")])

    status = preflight("status", env=env).stdout
    assert mentions(status, "3 nodes", "1 blocked", "2 healthy")
    assert "n[1-2]" in status
    assert "[bold]down [2J" in status
    assert len(json.loads(preflight("status", "--json", env=env).stdout)["nodes"]) == 3

    refused = preflight("admit", "n[1-4]", env=env)
    assert (refused.returncode, refused.stdout.split()[-1]) == (1, "--exclude=n[3-4]")
    assert preflight("node", "n3", env=env).stdout.startswith("n3: blocked")
    server.post("n3", findings=[finding("pass")])
    assert preflight("release", "--force", "n3", env=env).returncode == 0
    assert preflight("admit", "n[1-4]", "--unknown", "admit", env=env).returncode == 0


@pytest.mark.slow
def test_an_agent_keeps_the_server_up_to_date(server, node, processes):
    flags = ["--server", server.url, "--root", node.root, "--interval", 0.1]
    env = {"PREFLIGHT_TOKEN": server.token("agent", "n001")}
    agent = processes.start("agent", PREFLIGHT, "agent", *flags, env=env)
    for up, state in [(True, "healthy"), (False, "blocked"), (True, "healthy")]:
        node.set_port("ionic_3", up=up)
        wait_for(lambda state=state: server.state() == state, state)
    second = preflight("agent", *flags, env=env)
    assert (second.returncode, mentions(second.stderr, "agent", "PREFLIGHT_STATE_DIR")) == (2, True)
    agent.stop()
    assert agent.process.returncode == 0


@pytest.mark.slow
def test_a_node_goes_by_slurms_name_and_else_by_its_short_host_name(node):
    def name(*flags, **env):
        return json.loads(preflight("check", "--json", *flags, env=env).stdout)["node"]

    node.write("/proc/sys/kernel", {"hostname": "n001.cluster.example.org"})
    assert name("--root", node.root, SLURMD_NODENAME="another") == "n001"
    assert name(SLURMD_NODENAME="gpu-7") == "gpu-7"
