"""Taints, conditions and events on a real API server, with the rights of the chart's server."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.scheduler.factory import server_scheduler_for
from preflight.scheduler.kubernetes.api_server import ApiError
from preflight.scheduler.protocol import SchedulerError
from preflight_server.features.monitoring import FleetGauges
from tests.support.draining import PORT
from tests.support.kubernetes import PODS, TAINT
from tests.support.reports import busbw, finding
from tests.support.schedulers import our_condition, taint_keys
from tests.support.site import quoted, write_script

pytestmark = pytest.mark.slow

GPU_TAINT = {"key": "amd.com/gpu", "value": "present", "effect": "NoSchedule"}
UNREACHABLE = {"key": "unreachable", "effect": "NoExecute", "timeAdded": "2026-01-05T10:00:00Z"}


@pytest.fixture
def site(kubernetes_site):
    return kubernetes_site


def patch_node(api, name, **patch):
    api.call("PATCH", f"/api/v1/nodes/{name}", patch)


def repair(site, *names):
    for name in names:
        site.post(name, "pass")
        site.operator(name).release("new cable")


def events(api):
    items = api.call("GET", "/api/v1/namespaces/default/events")["items"]
    ordered = sorted(items, key=lambda event: int(event["metadata"]["resourceVersion"]))
    return [(event["involvedObject"]["name"], event["type"], event["reason"]) for event in ordered]


def count_writes(api):
    """Return how many writes to nodes, pods and events the API server has been asked for."""
    lines = re.findall(
        r"^apiserver_request_total\{(.*)\} (\d+)$", api.http.get("/metrics").text, re.M
    )
    wanted = r'resource="(nodes|pods|events)".*verb="(?!GET|LIST|WATCH)'
    return sum(int(count) for labels, count in lines if re.search(wanted, labels))


def test_a_drain_is_one_taint_a_condition_and_an_event_and_changes_nothing_else(
    site, control_plane
):
    others = [GPU_TAINT, UNREACHABLE, {"key": TAINT, "effect": "PreferNoSchedule"}]
    patch_node(control_plane, "n002", spec={"taints": others})
    pod, before = control_plane.add_pod("job", nodeName="n002"), control_plane.node("n002")
    site.post("n002", "fail")
    site.wait()
    node = control_plane.node("n002")
    assert node["spec"] == {"taints": [*others, {"key": TAINT, "effect": "NoSchedule"}]}
    assert (our_condition(node)["status"], our_condition(node)["message"]) == ("True", PORT)
    assert (
        PORT in control_plane.run("kubectl", "describe", "node", "n002").stdout.split("Events:")[1]
    )

    repair(site, "n002")
    site.wait()
    node = control_plane.node("n002")
    assert (node["spec"], our_condition(node)["status"]) == (before["spec"], "False")
    assert before["status"]["conditions"][0] in node["status"]["conditions"]
    assert control_plane.call("GET", f"{PODS}/job") == pod
    assert events(control_plane) == [
        ("n002", "Warning", "Drained"),
        ("n002", "Normal", "ReturnedToService"),
    ]


def test_another_writers_taints_survive_concurrent_changes(site, control_plane):
    def add_and_remove_taints():
        """Add each taint and remove the one before, as a controller would."""
        for number in range(60):
            while True:
                node = control_plane.node("n002")
                theirs = [key for key in taint_keys(node) if key != TAINT]
                assert theirs == ([f"theirs-{number - 1}"] if number else [])
                taints = [each for each in node["spec"].get("taints", ()) if each["key"] == TAINT]
                node["spec"]["taints"] = [*taints, GPU_TAINT | {"key": f"theirs-{number}"}]
                if control_plane.http.put("/api/v1/nodes/n002", json=node).status_code != 409:
                    break

    with ThreadPoolExecutor() as pool:
        other = pool.submit(add_and_remove_taints)
        while not other.done():
            site.scheduler.undrain(["n002"])
            assert TAINT not in taint_keys(control_plane.node("n002"))
            site.scheduler.drain(["n002"], PORT)
            assert TAINT in taint_keys(control_plane.node("n002"))
        other.result()
    assert sorted(taint_keys(control_plane.node("n002"))) == [TAINT, "theirs-59"]


@pytest.mark.parametrize("order", ["drain", "undrain"])
def test_a_change_between_our_read_and_our_write_survives(site, control_plane, monkeypatch, order):
    def change_first(*arguments):
        monkeypatch.setattr(api, "patch", patch)
        for words in ("cordon n002", "taint node n002 theirs:NoSchedule"):
            assert control_plane.run("kubectl", *words.split()).returncode == 0
        return patch(*arguments)

    api, patch = site.scheduler.api, site.scheduler.api.patch
    if order == "undrain":
        site.scheduler.drain(["n002"], PORT)
    monkeypatch.setattr(api, "patch", change_first)
    site.scheduler.drain(["n002"], PORT) if order == "drain" else site.scheduler.undrain(["n002"])
    node = control_plane.node("n002")
    assert set(taint_keys(node)) == ({"theirs", TAINT} if order == "drain" else {"theirs"})
    assert node["spec"]["unschedulable"]


# An undrain and then a drain of two nodes take six patches. Each node's second is its condition.
@pytest.mark.parametrize("patches", [1, 3, 4])
def test_the_right_taints_stand_after_the_api_server_dies_in_mid_drain(
    site, kubernetes_admin, control_plane, monkeypatch, patches
):
    def patch_and_die(*arguments):
        answer = patch(*arguments)
        if next(countdown) == 1:
            control_plane.kill_api_server()
        return answer

    site.restart(drain_at_least=4)
    patch_node(control_plane, "n002", spec={"taints": [GPU_TAINT]})
    site.post("n001", "fail")
    assert site.wait() == {"n001": PORT}
    repair(site, "n001")
    site.post("n002", "fail")
    site.post("n003", "fail")
    patch, countdown = site.scheduler.api.patch, iter(range(patches, -99, -1))
    monkeypatch.setattr(site.scheduler.api, "patch", patch_and_die)
    try:
        site.run_tasks(31)
        assert site.page.slurm_trouble
    finally:
        control_plane.start_api_server()

    assert (site.wait(), site.page.slurm_trouble) == ({"n002": PORT, "n003": PORT}, None)
    assert taint_keys(control_plane.node("n002")) == [GPU_TAINT["key"], TAINT]
    assert our_condition(control_plane.node("n001"))["status"] == "False"
    assert sorted(node for node, _ in site.audit("drained")) == ["n001", "n002", "n003"]


def test_a_node_that_is_still_faulty_is_tainted_before_it_is_uncordoned(site, kubernetes_admin):
    kubernetes_admin.take_out("n002")
    site.post("n002", "fail")
    assert list(site.wait()) == ["n002"]
    kubernetes_admin.put_back("n002")
    assert (site.wait(), site.page.budget.in_all) == ({"n002": PORT}, 1)


def test_a_node_stays_tainted_from_its_reboot_until_it_has_passed(site, control_plane, tmp_path):
    def report(status, boot_id, **fields):
        result = finding(status, "gpu.state", "0000:05:00.0", action="reboot")
        site.post("n002", findings=[result], boot_id=boot_id, seq=int(site.now), **fields)
        return list(site.wait(121))

    def set_ready(status):
        conditions = {"conditions": [{"type": "Ready", "status": status}]}
        control_plane.call("PATCH", "/api/v1/nodes/n002/status", {"status": conditions})

    (calls := tmp_path / "calls").touch()
    command = write_script(tmp_path / "repair", f'echo "$1 $2" >>{quoted(calls)}')
    site.restart(repair=["reboot"], repair_command=[str(command)])
    pod = control_plane.add_pod("daemon", gpus=0, nodeName="n002")
    control_plane.add_pod("database", gpus=0, nodeName="n002")
    owner = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "name": "x",
        "uid": pod["metadata"]["uid"],
    }
    control_plane.call("PATCH", f"{PODS}/daemon", {"metadata": {"ownerReferences": [owner]}})
    assert (report("fail", "first"), report("fail", "first")) == (["n002"], ["n002"])
    assert calls.read_text() == ""
    control_plane.end_pod("database")
    site.wait()

    set_ready("Unknown")
    assert list(site.wait(600)) == ["n002"]
    assert report("fail", "second", uptime=60) == ["n002"]  # its driver's pod has yet to start
    set_ready("True")
    assert [report("pass", "second") for _ in range(3)] == [["n002"]] * 3
    assert report("pass", "second", measurements=[busbw(318)]) == []
    assert calls.read_text() == "reboot n002\n"


def test_a_slurm_hook_may_make_no_drain_that_the_server_could_not_end(site):
    assert (site.ask_permission("n002").granted, site.wait()) == (False, {"n002": PORT})


def test_a_node_that_is_made_anew_under_its_old_name_is_tainted_again(site, control_plane):
    site.post("n002", "fail")
    site.wait()
    control_plane.call("DELETE", "/api/v1/nodes/n002")
    assert (site.wait(), site.page.slurm_trouble) == ({}, None)
    control_plane.add_node("n002")
    assert site.wait() == {"n002": PORT}


def test_only_selected_nodes_are_tainted_and_a_lost_label_strands_no_taint(site, control_plane):
    for name in ("n001", "n002"):
        patch_node(control_plane, name, metadata={"labels": {"pool": "gpu"}})
    site.restart(node_selector=["pool=gpu"])
    site.post("n002", "fail")
    site.post("n003", "fail")
    assert site.wait() == {"n002": PORT}
    patch_node(control_plane, "n002", metadata={"labels": {"pool": None}})
    repair(site, "n002")
    assert site.wait() == {}


def test_a_gpu_pool_that_is_scaled_to_zero_is_no_trouble(site):
    site.restart(node_selector=["pool=gpu"])
    assert (site.wait(), site.page.slurm_trouble) == ({}, None)
    site.wait(site.fleet.settings.silent_after + 1)
    (states,) = (
        each for each in FleetGauges(site.fleet).collect() if each.name == "preflight_nodes"
    )
    assert {sample.value for sample in states.samples} == {0}


def test_switches_are_named_by_the_path_of_labels(site, control_plane):
    for name, block in (("n001", "a"), ("n002", "b"), ("n003", None)):
        patch_node(control_plane, name, metadata={"labels": {"block": block, "rack": "1"}})
    site.restart(topology_labels=["block", "rack"])
    switches = [node.switches for node in site.scheduler.nodes().values()]
    assert switches == [("a/1", "a"), ("b/1", "b"), (), ()]


def test_a_refusal_is_reported_with_the_missing_right(site, control_plane, monkeypatch):
    token = control_plane.token("preflight", "preflight-agent")
    with monkeypatch.context() as patch:
        patch.setenv("KUBECONFIG", str(control_plane.kubeconfig(token, "no-rights")))
        site.restart()
    site.post("n002", "fail")
    assert site.wait() == {}
    assert all(word in site.page.slurm_trouble for word in ("403", "preflight-agent", "nodes"))
    site.restart()
    assert (site.wait(), site.page.slurm_trouble) == ({"n002": PORT}, None)


def test_a_node_whose_patch_is_denied_keeps_no_other_tainted(site, kubernetes_admin, monkeypatch):
    def deny_first(path, *arguments):
        if "n001" in path:
            raise ApiError("an admission webhook denied the request", 403)
        return patch(path, *arguments)

    site.scheduler.drain(["n001", "n002"], "pf:test")
    patch = site.scheduler.api.patch
    monkeypatch.setattr(site.scheduler.api, "patch", deny_first)
    with pytest.raises(ApiError):
        site.scheduler.undrain(["n001", "n002"])
    assert list(kubernetes_admin.reasons) == ["n001"]


def test_two_thousand_nodes_cost_no_write_while_nothing_changes(site, control_plane):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(control_plane.add_node, (f"n{number:04}" for number in range(5, 2001))))
    control_plane.run("kubectl", "cordon", "n003", "n0100")
    for name in ("n002", "n003"):
        site.post(name, "fail")
    at_start = count_writes(control_plane)
    assert list(site.wait()) == ["n002", "n003"]
    assert (settled := count_writes(control_plane)) == at_start + 6

    site.restart()
    for _ in range(5):
        site.post("n002", "fail")
        site.run_tasks(600)
    assert (count_writes(control_plane), len(site.scheduler.nodes())) == (settled, 2000)
    assert site.page.slurm_trouble is None


@pytest.fixture
def troubled_api(tmp_path, monkeypatch):
    """Yield a function that returns a scheduler whose API server always answers so."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            calls.append(self.path)
            status, headers, body, seconds = answer
            if not is_over.wait(seconds):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    def connect(status, headers=None, body=b"", seconds=0):
        answer[:] = status, headers or {}, body, seconds
        return server_scheduler_for(Settings(kubernetes=True), timeout=1), calls

    calls, answer, is_over = [], [], threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        config = {
            "current-context": "x",
            "contexts": [{"name": "x", "context": {"cluster": "x"}}],
            "clusters": [
                {"name": "x", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
            ],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield connect
        is_over.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "expected_calls"),
    [
        ({"status": 429, "headers": {"Retry-After": "30"}}, 1),
        ({"status": 502, "body": b"<html>Bad Gateway</html>"}, 2),
        ({"status": 200, "body": b"<html>Please sign in</html>"}, 2),
        ({"status": 200, "body": b'{"metadata": {}, "items": []}'}, 2),
        ({"status": 200, "seconds": 60}, 2),
    ],
    ids=["throttling", "failing", "a login page", "empty", "slow"],
)
def test_an_api_server_in_trouble_is_an_error_and_is_not_pressed(
    troubled_api, answer, expected_calls
):
    scheduler, calls = troubled_api(**answer)
    for _ in range(2):
        with pytest.raises(SchedulerError):
            scheduler.nodes()
    assert len(calls) == expected_calls


@pytest.mark.parametrize("content", [None, "", "{", "clusters: 7"])
def test_a_bad_kubeconfig_is_named(tmp_path, monkeypatch, content):
    monkeypatch.setenv("KUBECONFIG", str(path := tmp_path / "kubeconfig"))
    if content is not None:
        path.write_text(content)
    with pytest.raises(PreflightError, match=re.escape(str(path))):
        server_scheduler_for(Settings(kubernetes=True))
