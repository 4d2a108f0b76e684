"""The dashboard in Chromium, over a real server, real agents, a real fabric run and real Slurm."""

import contextlib

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, copy, watched_page
from tests.support.cluster import ALL
from tests.support.fabric import MEGABITS, ON_RAILS, RAILS
from tests.support.messages import mentions
from tests.support.network import add_rail
from tests.support.processes import BIN, REPO, require
from tests.support.slurm import Job

pytestmark = [pytest.mark.slow, pytest.mark.alone]

# Faults drain nothing, so only the pasted flag keeps a job off a node. The browser may reach only
# loopback, and every address here is within the head node's namespace.
SETTINGS = {"observe": ["rdma.*", "bench.*"], "host": "0.0.0.0"}
ADDRESS = "http://127.0.0.1:8420"


@pytest.fixture(scope="module")
def browser(cluster):
    """Chromium on the head node."""
    with contextlib.ExitStack() as stack:
        with cluster.head.host.entered():
            running = stack.enter_context(chromium())
        yield running


@pytest.fixture
def page(browser, cluster):
    """An operator's page, on four healthy and idle nodes."""
    cluster.reset(**SETTINGS)
    cluster.slurm.wait_until_idle(len(ALL))
    with watched_page(browser, ADDRESS, permissions=["clipboard-read", "clipboard-write"]) as page:
        page.goto(f"/signin?token={cluster.token}")
        yield page


def copy_flag(within, flag):
    return copy(within.locator(".copyable", has_text=f"{flag}=").get_by_role("button"))


def hosts_of_a_job(cluster, flags):
    """Paste the flags into a shell's `sbatch` line, and return the hosts on which its job ran."""
    assert cluster.slurm.drained() == {}
    line = f"sbatch --parsable {flags} --wrap='srun hostname'"
    hosts = Job(cluster.slurm, cluster.slurm.must("bash", "-c", line)).hosts_at_completion()
    cluster.slurm.wait_until_idle(len(ALL))
    return hosts


def test_a_fault_appears_on_the_open_fleet_page_and_its_exclude_keeps_a_job_off(page, cluster):
    page.goto("/")
    expect(page.locator("#map").get_by_role("link", name="n002, healthy")).to_be_visible()
    page.evaluate("window.isSamePage = true")
    assert hosts_of_a_job(cluster, "--nodes=2") == ["n001", "n002"]

    cluster.break_port("n001", "n002")
    for name in ("n001", "n002"):
        expect(page.locator("#map").get_by_role("link", name=f"{name}, blocked")).to_be_visible()
    expect(page.locator("#problems")).to_contain_text("rdma.link")
    assert page.evaluate("window.isSamePage")

    flag = copy_flag(page.locator("#problems"), "--exclude")
    assert hosts_of_a_job(cluster, f"--nodes=2 {flag}") == ["n003", "n004"]


def test_the_lists_of_admission_and_pick_put_a_job_on_fit_nodes(page, cluster):
    cluster.break_port("n001")
    page.goto("/admission")
    page.get_by_role("textbox", name="Nodes", exact=True).fill("n[001-003]")
    page.get_by_role("button", name="Check").click()
    flag = copy_flag(page.locator("#replacements"), "--nodelist")
    assert hosts_of_a_job(cluster, flag) == ["n002", "n003", "n004"]

    page.goto("/pick")
    page.get_by_label("Number of nodes").fill("2")
    page.get_by_label("GPU model").fill("MI300X")
    page.get_by_label("Pick from").fill("n[001,003-004]")
    page.get_by_role("button", name="Pick").click()
    flag = copy_flag(page.locator("#answer"), "--nodelist")
    assert hosts_of_a_job(cluster, flag) == ["n003", "n004"]


def test_block_drains_the_node_in_slurm_and_release_returns_it(page, cluster):
    def act(verb, reason):
        form = page.locator(f"#act-{verb}")
        form.locator("summary").click()
        form.get_by_label("Reason").fill(reason)
        with page.expect_navigation():
            form.get_by_role("button").click()

    page.goto("/nodes/n001")
    act("block", "new fans")
    assert mentions(cluster.slurm.wait_until_drained("n001")["n001"], "pf:blocked", "new fans")
    waiting = cluster.slurm.submit("--nodelist=n001")
    assert cluster.slurm.submit("--nodes=3").hosts_at_completion() == ["n002", "n003", "n004"]
    assert waiting.fields["JobState"] == "PENDING"

    act("release", "fans fitted")
    cluster.slurm.wait_until_drained()
    assert waiting.hosts_at_completion() == ["n001"]
    expect(page.get_by_role("heading", level=1)).to_contain_text("healthy")


def test_a_fabric_run_shows_its_slow_link_and_its_lists_keep_a_job_off_it(page, cluster):
    require("tc")
    hosts = [node.host for node in cluster.nodes.values()]
    for number, rail in enumerate(RAILS):
        add_rail(cluster.head.host, [hosts], number)
        for host in hosts:
            host.limit(rail, MEGABITS)
    cluster.nodes["n002"].host.limit("rail1", MEGABITS // 3)
    page.goto("/fabric")

    token = cluster.folder / "tester-token"
    token.write_text(cluster.token)
    settings = f"PREFLIGHT_TOKEN_FILE={token}", f"PATH={BIN}:/usr/bin:/bin"
    submit = "sbatch", "--parsable", "--nodes=4", "--output=slurm-%j.out"
    sweep = REPO / "deploy/slurm/preflight-fabric.sbatch", *ON_RAILS, "--server", cluster.url
    job = Job(cluster.slurm, cluster.slurm.must("env", *settings, *submit, *sweep))
    job.wait_for(JobState="FAILED", ExitCode="1:0", timeout=150)
    print(job.output)

    expect(page.locator("#cases article")).to_have_count(1)
    assert mentions(page.locator("#cases h2").inner_text(), "faulty", "n002", "rail1")
    assert mentions(page.locator("#verdict").inner_text(), "gloo", job.id)
    cluster.slurm.wait_until_idle(len(ALL))
    for flag in ("--nodelist", "--exclude"):
        copied = copy_flag(page.locator("#host-lists"), flag)
        assert copied in job.output.splitlines()
        assert hosts_of_a_job(cluster, f"--nodes=3 {copied}") == ["n001", "n003", "n004"]
