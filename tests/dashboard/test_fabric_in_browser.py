"""The Fabric page in Chromium."""

from itertools import pairwise

import pytest
from playwright.sync_api import expect

from preflight.model import hostlist
from preflight.simulate.fabric import leaf_switches
from tests.support.browser import copy
from tests.support.deliveries import fabric

pytestmark = pytest.mark.slow

LONG = "gpu-node.hall-two.row-seventeen.cluster.example.organisatio"


def test_the_open_page_follows_the_latest_real_run(operator, server):
    operator.goto("/fabric")
    fabric(server, "n[1-8]", slow=["n3"])
    expect(operator.locator("h1 .badge")).to_have_text("fail")
    fabric(server, "n[1-8]", days_ago=20)
    fabric(server, "n[1-8]", simulated=True)
    expect(operator.locator("#runs .badge")).to_have_text(["pass", "fail", "pass"])
    expect(operator.locator("h1 .badge")).to_have_text("fail")


def test_the_copied_lists_leave_out_a_bad_switch_and_our_forms_take_them(operator, server):
    nodes = hostlist.expand("n[01-12]")
    behind = set(nodes[4:8])

    def speed(first, second):
        return 0.5 if (first in behind) != (second in behind) else 1

    fabric(server, "n[01-12]", switches=leaf_switches(nodes, 4), speed=speed)
    operator.goto("/fabric")
    lists = [copy(button) for button in operator.locator("#host-lists [data-copy]").all()]
    assert lists == ["--nodelist=n[01-04,09-12]", "--exclude=n[05-08]"]
    operator.locator("[name=at]").fill(lists[1])
    operator.get_by_role("button", name="Show").click()
    expect(operator.locator(".heat-map .chosen")).to_have_count(4)


@pytest.mark.parametrize("pattern", [LONG + "{}", "{}" + LONG, LONG[:30] + "{}" + LONG[30:]])
def test_long_names_differ_on_the_map_and_fit_it(operator, server, pattern):
    names = [pattern.format(f"n{number}") for number in range(1, 9)]
    switches = {name: [pattern.format(f"s{index // 4}")] for index, name in enumerate(names)}
    fabric(server, ",".join(names), switches=switches)
    operator.set_viewport_size({"width": 360, "height": 800})
    operator.goto("/fabric")
    labels = operator.locator(".heat-map a text")
    assert len(set(labels.all_text_contents())) == 8
    edge, boxes = (
        operator.locator(".heat-map").bounding_box(),
        [x.bounding_box() for x in labels.all()],
    )
    assert all(box["x"] >= edge["x"] for box in boxes)
    assert all(upper["y"] + upper["height"] <= lower["y"] for upper, lower in pairwise(boxes))
    assert operator.evaluate("document.documentElement.scrollWidth") <= 360
