"""Builds small fabric runs without noise, as an outside program would write them."""

import uuid

from preflight.model import hostlist


def run_json(nodes="n[001-008]", *, slow=(), rails="ib0 ib1 ib2", gbs=40.0, speed=None, **fields):
    """Return a run in which every pair of nodes is tested on every rail.

    `slow` lists the nodes, or `node:rail`, that run at half speed. `speed` gives a further factor
    for each pair.
    """
    names = hostlist.expand(nodes)

    def measure(rail, first, second):
        is_slow = {first, second, f"{first}:{rail}", f"{second}:{rail}"} & set(slow)
        return gbs * (0.5 if is_slow else 1) * (speed(first, second) if speed else 1)

    def tests(rail):
        return [[number, *pair, "ok", measure(rail, *pair)] for number, pair in _round_robin(names)]

    return {
        "schema": 1,
        "id": str(uuid.uuid4()),
        "time": "2026-01-05T10:00:00Z",
        "backend": "rccl",
        "bytes": 2**26,
        "nodes": names,
        "rails": [{"name": rail, "tests": tests(rail)} for rail in rails.split()],
    } | fields


def _round_robin(names):
    """Yield each round's number and pairs. There are at least three rounds, so pairs may repeat."""
    circle = [*names, None][: len(names) + len(names) % 2]
    for number in range(1, max(len(circle), 4)):
        pairs = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        yield from ((number, pair) for pair in pairs if None not in pair)
        circle.insert(1, circle.pop())
