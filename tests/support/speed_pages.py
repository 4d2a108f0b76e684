"""Posts benchmark results, and reads the pages that chart them."""

import html
import json
import re

from preflight.model.units import GIB, MIB, infer_direction
from preflight_server.ingest.reports import ingest_report
from tests.support.reports import report

GPUS = [f"0000:{bus}5:00.0" for bus in range(8)]


def measured(metric, value, **fields):
    better = infer_direction(fields.get("unit", ""))
    return {"metric": metric, "unit": "GB/s", "samples": [value], "better": better} | fields


def sweep(value):
    """Return all-reduce results at three sizes. The largest has a published floor."""
    return [
        measured("allreduce.busbw", value * share, params={"bytes": size, "ranks": 8})
        for size, share in ((MIB, 0.1), (GIB, 0.9), (8 * GIB, 1))
    ]


def post_results(server, node, *measurements, rocm="6.3", **fields):
    gpus = [{"pci": address, "model": "MI300X"} for address in GPUS]
    fields = {"inventory": {"gpus": gpus, "software": {"rocm": rocm}}} | fields
    ingest_report(server.fleet, report(node, measurements=measurements, **fields))


def get_page(server, path):
    """Return a page as a signed-in reader sees it."""
    client = server.client()
    client.get("/signin", params={"token": server.token("reader")})
    return client.get(path)


def page_text(page):
    assert page.status_code == 200, page.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page.text.replace("</td>", " "))).split())


def charts(page):
    found = re.findall(r"class=\"chart\" id=\"([\w-]+)\"[^>]* data-figure='([^']*)'", page.text)
    return {name: json.loads(figure) for name, figure in found}


def reference_lines(figure):
    return [shape["name"] for shape in figure["layout"]["shapes"] if "name" in shape]
