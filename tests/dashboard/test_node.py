"""A node's page: its drawing, problems, timeline and forms."""

import html
import re
from datetime import datetime, timezone

import pytest

from preflight.model.parts import NodeParts
from preflight.model.report import Inventory
from preflight.policy.part_attribution import attribute_to_parts
from preflight.simulate.node import gpu_address, make_node, nic_address, swap_in_h100s
from preflight_dashboard.pages.node.drawing import NumberedProblem, find_parts, lay_out
from tests.support.checking import inspect
from tests.support.fabric_runs import run_json
from tests.support.messages import in_order, mentions
from tests.support.reports import busbw, finding
from tests.support.server import Server

GPU, OTHER_GPU = gpu_address(2), gpu_address(5)
MARKUP = "<img src=x>"


class Browser:
    def __init__(self, server, role="operator"):
        self.client = server.client()
        self.client.post("/signin", data={"token": server.token(role)})

    def page(self, name, query=""):
        answer = self.client.get(f"/nodes/{name}{query}")
        assert answer.status_code == 200, answer.text
        return answer.text

    def submit(self, name, action, **fields):
        token = re.search(r'name="form_token" value="(\w+)"', self.page(name))[1]
        form = {"form_token": token, "action": action, **fields}
        return self.client.post(f"/nodes/{name}", data=form, follow_redirects=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Shared, so each test has nodes of its own."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="module")
def browser(server):
    return Browser(server)


@pytest.fixture(scope="module")
def inventory(tmp_path_factory):
    return inspect(make_node(tmp_path_factory.mktemp("node"))).inventory


def page_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def problems(page):
    """Return the component and the text of each problem, in order."""
    found = re.findall(
        r'<article id="problem[^>]*data-component="(.*?)".*?>(.*?)</article>', page, re.S
    )
    assert all('class="remedy"' in body for _, body in found)
    return [(html.unescape(component), page_text(body)) for component, body in found]


def marked_parts(page):
    """Return the link and the text of each marked part of the drawing."""
    found = re.findall(r'href="([^"]*)" data-part="(.*?)">.*?</title>(.*?)</a>', page, re.S)
    return {html.unescape(part): (link, page_text(body)) for link, part, body in found}


def older_link(page):
    return html.unescape(re.search(r'rel="next" href="(.*?)#', page)[1])


def fault(check, part):
    return NumberedProblem(
        code="condition", check=check, component=part, severity="blocked", message=""
    )


def drawing_with_faults(inventory, *components):
    faults = [fault("bench.straggler", component) for component in components]
    return lay_out(find_parts(inventory, Inventory(), faults))


def test_linked_gpus_are_joined_and_each_is_beside_its_nic(inventory):
    assert inventory.gpus[2].xgmi_peers == [0, 1, 3, 4, 5, 6, 7]
    drawing = drawing_with_faults(inventory)
    row_of = {box.part.address: box.y for box in drawing.boxes}
    assert len(set(row_of.values())) == 8
    assert all(row_of[gpu_address(slot)] == row_of[nic_address(slot)] for slot in range(8))
    assert (len(drawing.bands), drawing.links.count("A")) == (2, 28)


def test_nvidia_gpus_are_drawn_without_xgmi_links(node):
    swap_in_h100s(node)
    drawing = drawing_with_faults(inspect(node).inventory)
    assert (len(drawing.boxes), drawing.links) == (16, "")


@pytest.mark.parametrize(("gpus", "nics"), [(0, 1), (1, 0), (3, 7), (256, 1024)])
def test_any_count_of_parts_is_drawn_apart_and_the_faulty_one_is_kept(gpus, nics):
    inventory = Inventory(
        gpus=[
            {"pci": f"g{n}", "numa_node": n % 3 - 1, "xgmi_peers": [-1, 0, 300]}
            for n in range(gpus)
        ],
        nics=[{"name": f"nic{n}", "numa_node": 7} for n in range(nics)],
    )
    last = f"nic{nics - 1}" if nics else f"g{gpus - 1}"
    drawing = drawing_with_faults(inventory, last)
    boxes = drawing.boxes
    assert len({(box.x, box.y) for box in boxes}) == len(boxes) == gpus + nics - drawing.left_out
    assert all(b.x + b.width < drawing.width and b.y + b.height < drawing.height for b in boxes)
    assert [box.part.name for box in boxes if box.part.problems] == [last]


@pytest.mark.parametrize(
    ("check", "component", "part"),
    [
        ("gpu.ecc", GPU, GPU),
        ("rdma.link", "ionic_3", "ionic_3"),
        ("rdma.link", "ionic_3:2", "ionic_3"),
        ("pcie.width", nic_address(3), "ionic_3"),
        ("bench.xgmi", f"{GPU}>{OTHER_GPU}", f"{GPU}>{OTHER_GPU}"),
        ("bench.hostmem", "numa1", "numa1"),
        ("rdma.link", "ionic_9", "ionic_9"),
    ],
)
def test_a_faulty_part_is_marked_in_words_and_linked_to_its_remedy(
    server, browser, inventory, check, component, part
):
    name = re.sub(r"\W", "-", check + component)
    found = [
        finding("warn", "host.clock", "node"),
        finding("fail", check, component, remedy="Mend."),
    ]
    server.post(name, inventory=inventory.model_dump(), findings=found)
    page = browser.page(name)
    assert [component for component, _ in problems(page)] == [component, "node"]
    assert "Mend." in problems(page)[0][1]
    ((shown, (link, text)),) = marked_parts(page).items()
    assert (shown, link) == (part, "#problem-1")
    assert ("Not listed" if part == "ionic_9" else "Failed") in text


@pytest.mark.parametrize(
    ("kind", "check", "part"), [("gpus", "gpu.presence", GPU), ("nics", "ainic.count", "ionic_2")]
)
def test_a_part_that_has_vanished_is_drawn_until_its_loss_is_accepted(
    server, browser, inventory, kind, check, part
):
    fewer = inventory.model_dump()
    del fewer[kind][2]
    server.post(kind, inventory=inventory.model_dump(), findings=[finding("pass", check, "node")])
    for status in ("fail", "pass"):
        server.post(kind, inventory=fewer, findings=[finding(status, check, "node")])
        ((link, label),) = marked_parts(browser.page(kind)).values()
        assert (link, label.startswith(f"{part} Missing")) == ("#problem-1", True)
    server.operator.post(f"/api/v1/nodes/{kind}/rebaseline", json={"force": True})
    assert f'data-part="{part}"' not in browser.page(kind)


@pytest.mark.parametrize(("slots", "links"), [((2,), 0), ((2, 5), 1), ((1, 2, 5), 0)])
def test_a_dead_link_is_marked_only_if_its_two_ends_are_clear(inventory, slots, links):
    faults = [fault("xgmi.links", gpu_address(slot)) for slot in slots]
    faults = attribute_to_parts(faults, NodeParts(inventory))
    drawing = lay_out(find_parts(inventory, Inventory(), faults))
    assert [link.ends for link in drawing.faulty_links] == [[GPU, OTHER_GPU]] * links
    assert drawing.links.count("A") == 28 - links


def test_a_link_from_the_drawing_finds_a_problem_on_a_later_page(server, browser, inventory):
    mounts = [finding("fail", "host.mount", f"/data{n}") for n in range(25)]
    server.post("many", inventory=inventory.model_dump(), findings=[*mounts, finding("warn")])
    assert marked_parts(browser.page("many"))["ionic_3"][0] == "?page=2#problem-26"
    for query in ("?page=2", "?page=9"):
        assert [component for component, _ in problems(browser.page("many", query))] == ["ionic_3"]


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        (
            "event",
            {"findings": [finding("fail", "gpu.ecc", event="1")]},
            "bench.allreduce or bench.gemm",
        ),
        ("held", {"findings": [finding("pass")], "agent": {"hold": "job 7"}}, "liveness"),
        ("unchecked", {}, "checked"),
        ("unseen", None, "spelling"),
    ],
)
def test_each_kind_of_reason_is_explained(server, browser, name, fields, expected):
    if fields is not None:
        server.post(name, **fields)
    ((_, text),) = problems(browser.page(name))
    assert expected in text


def test_a_straggler_and_a_mismatch_have_remedies(server, browser):
    def run(name, speed=1.0, bits="same"):
        gemm = busbw(600 * speed, metric="gemm.bf16", component=GPU)
        checksum = {"component": OTHER_GPU, "computation": "gemm", "value": bits}
        server.post(name, measurements=[gemm], checksums=[checksum])

    for peer in range(5):
        run(f"peer{peer}")
    run("slow", 0.7, "odd")
    assert mentions(dict(problems(browser.page("slow")))[GPU], "retest")
    run("slow", 0.7, "odder")
    text = dict(problems(browser.page("slow")))
    assert (mentions(text[GPU], "cooling"), mentions(text[GPU], "chance")) == (True, False)
    assert "diagnostics" in text[OTHER_GPU]


def test_a_fabric_fault_is_shown_for_a_node_that_only_the_run_named(server, browser):
    server.operator.post("/api/v1/fabric-runs", json=run_json("f[1-8]", slow=["f3:ib1"]))
    (rail, fault), (_, unseen) = problems(browser.page("f3"))
    assert (rail, "preflight fabric" in fault, "preflight doctor" in unseen) == ("ib1", True, True)


def test_a_node_that_stopped_reporting_is_not_shown_as_fit(tmp_path):
    with Server(tmp_path) as server:
        server.post(findings=[finding("pass")])
        server.run_for(int(server.fleet.settings.silent_after) + 60)
        page = Browser(server).page("n001")
    assert "agent.silent" in problems(page)[0][1]
    assert in_order(page_text(page), "findings", "last")


def test_markup_from_a_node_is_escaped_and_an_unchanged_page_is_identical(server, browser):
    job = {"job": "1", "event": "start", "time": "2026-01-05T10:00:00Z", "name": MARKUP}
    server.post(
        "markup",
        inventory={"gpus": [{"pci": MARKUP, "model": MARKUP}], "nics": [{"name": f'">{MARKUP}'}]},
        findings=[
            finding("fail", "gpu.ecc", MARKUP, message=MARKUP, remedy=f"`{MARKUP}` {MARKUP}"),
            finding("pass", message=MARKUP),
        ],
        jobs=[job],
    )
    page = browser.page("markup")
    assert (MARKUP in page, MARKUP in problems(page)[0][1]) == (False, True)
    assert browser.page("markup") == page


def test_the_timeline_merges_jobs_with_the_audit_log_and_pages_lose_nothing(server, browser):
    expected = []
    for number in range(15):
        time = datetime.fromtimestamp(server.fleet.clock(), timezone.utc).isoformat()
        server.post("busy", jobs=[{"job": str(number), "event": "end", "time": time}])
        server.operator.post("/api/v1/nodes/busy/release", json={"reason": f"try {number}"})
        expected += [f"{number} ended", f"try {number}"]
    first = browser.page("busy")
    server.operator.post("/api/v1/nodes/busy/release", json={"reason": "try 99"})
    second = browser.page("busy", older_link(first))
    assert re.findall(r"\d+ ended|try \d+", first + second) == expected[::-1]
    assert 'rel="next"' not in second


def test_a_job_that_is_reported_late_is_placed_by_its_own_time(server, browser):
    server.post("late", findings=[finding("pass")])
    jobs = [{"job": str(n), "event": "end", "time": "2026-01-05T10:00:00Z"} for n in range(25)]
    server.post("late", jobs=jobs)
    first = browser.page("late")
    assert first.index("unknown -&gt;") < first.index("24 ended")
    listed = re.findall(r"(\d+) ended", first + browser.page("late", older_link(first)))
    assert listed == [job["job"] for job in reversed(jobs)]


def test_an_operator_blocks_releases_and_retests(server, browser):
    server.post("acted", findings=[finding("pass")])
    page = browser.submit("acted", "block", by="ana", reason="new fan").text
    assert mentions(problems(page)[0][1], "blocked", "ana", "new fan")
    assert (server.state("acted"), 'id="drain"' in page) == ("blocked", True)
    assert problems(browser.submit("acted", "release", by="", reason="").text) == []
    assert server.state("acted") == "healthy"
    assert 'id="retest"' in browser.submit("acted", "retest").text
    server.operator.post("/api/v1/nodes/acted/retire")
    assert mentions(problems(browser.page("acted"))[0][1], "retired")


def test_an_operator_silences_a_check_and_lifts_the_silence(server, browser):
    server.post("known", findings=[finding("fail")])
    page = browser.submit("known", "silence", check="rdma.*", span="1 day", owner="ana").text
    assert mentions(problems(page)[0][1], "silenced", "ana")
    assert server.state("known") == "degraded"
    assert browser.submit("known", "lift").status_code == 422  # and not every silence
    browser.submit("known", "lift", check="rdma.*")
    assert server.state("known") == "blocked"


@pytest.mark.parametrize(
    ("name", "action", "fields", "cause"),
    [
        ("strict", "silence", {"check": "rdma"}, "'rdma.*'"),
        ("strict", "silence", {"check": "*", "owner": " "}, "name"),
        ("strict", "silence", {"check": "*", "span": "for ever"}, "end"),
        ("strict", "block", {"reason": "x" * 257}, "256"),
        ("strict", "silence", {"check": "gpu.ecc, gpu.eec"}, "gpu.eec"),
        ("strict", "reboot", {}, "action"),
        ("misspelt", "release", {}, "misspelt"),
    ],
)
def test_a_refused_form_says_why_and_changes_nothing(server, browser, name, action, fields, cause):
    server.post("strict", findings=[finding("pass")])
    before = server.get("audit")
    form = {"owner": "ana", "span": "1 day", "reason": "typed"} | fields
    answer = browser.submit(name, action, **form)
    assert (answer.status_code, server.get("audit")) == (422, before)
    (alert,) = re.findall(r'role="alert">([^<]+)', answer.text)
    assert mentions(page_text(alert), cause)
    assert (f'value="{form["reason"]}"' in answer.text) == (action != "reboot")


def test_only_an_operators_own_form_acts(server, browser):
    reader = Browser(server, "reader")
    assert "token create --role operator" in reader.page("guarded")
    assert 'name="action"' not in reader.page("guarded")
    assert reader.submit("guarded", "block").status_code == 403
    assert browser.submit("guarded", "block", form_token="stale").status_code == 403
    assert server.state("guarded") == "unknown"
