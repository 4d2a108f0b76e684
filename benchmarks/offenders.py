"""Replays a real fault trace day by day through the ranking that `preflight offenders` uses.

    python benchmarks/offenders.py fault_trace.json [--tune]

The trace is StepFun's, of 400 GPU servers over 349 days: `fault_trace.json` of
https://github.com/stepfun-ai/InfiniteHBD-Trace (commit 7aacdc8, Apache-2.0).

At the start of each day the ranking sees only earlier events, joined into faults as the server
joins them. It is then scored on every fault that starts that day, a node's first ones too. Nodes
that tie for the last places share them, which is the mean over all ways to break the tie.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

from preflight.analysis.offenders import DAY, WEIGHTS, Fault, Weights, rank_by_risk
from preflight.policy.fault_counting import SAME_FAULT_SECONDS

NODES, TOP, TARGET = 400, 20, 0.28


class Event(NamedTuple):
    time: float
    node: str
    is_start: bool


class Day(NamedTuple):
    start: float
    faults: list[Fault]  # as they were known then
    counts: Counter[str]  # of the trace's own faults until then
    failing: list[str]  # the node of each fault that starts today


Ranking = Callable[[Day], Mapping[str, float]]


def read_trace(path: Path) -> list[Event]:
    events = (
        Event(each["event_time"] * DAY, each["node_id"], each["event_type"] == "fault_start")
        for each in json.loads(path.read_text())
    )
    return sorted(events, key=lambda event: event.time)


def days_of(events: Sequence[Event]) -> Iterator[Day]:
    faults, counts, lasting = list[Fault](), Counter[str](), Counter[str]()
    last: dict[str, int] = {}  # the place of each node's latest fault
    for day, group in groupby(events, key=lambda event: event.time // DAY):
        todays = list(group)
        failing = [event.node for event in todays if event.is_start]
        yield Day(day * DAY, faults.copy(), counts.copy(), failing)
        counts.update(failing)
        for time, node, is_start in todays:
            lasting[node] += 1 if is_start else -1
            if node not in last or (is_start and _is_over(faults[last[node]], time)):
                last[node] = len(faults)
                faults.append(Fault(node, "site.trace", "node", time, None))
            ended_at = None if lasting[node] else time
            faults[last[node]] = faults[last[node]]._replace(ended_at=ended_at)


def shipped(day: Day, weights: Weights = WEIGHTS) -> dict[str, float]:
    return {each.node: each.risk for each in rank_by_risk(day.faults, {}, day.start, weights)}


def plain_count(day: Day) -> Counter[str]:
    return day.counts


def chance_of_top(node: str, scores: Mapping[str, float]) -> float:
    everyone, own = [*scores.values(), *[0] * (NODES - len(scores))], scores.get(node, 0)
    places_left = TOP - sum(score > own for score in everyone)
    return min(max(places_left / everyone.count(own), 0), 1)


def share_caught(days: Sequence[Day], ranking: Ranking) -> float:
    chances = []
    for day in days:
        scores = ranking(day) if day.failing else {}
        chances += [chance_of_top(node, scores) for node in day.failing]
    return sum(chances) / len(chances)


def periods_of(events: Sequence[Event]) -> dict[str, list[Day]]:
    days, middle = list(days_of(events)), events[-1].time / 2
    first = [day for day in days if day.start < middle]
    return {"whole": days, "first half": first, "second half": days[len(first) :]}


def _is_over(fault: Fault, time: float) -> bool:
    return fault.ended_at is not None and time - fault.ended_at > SAME_FAULT_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--tune", action="store_true", help="try other weights, on the first half")
    arguments = parser.parse_args()
    try:
        periods = periods_of(read_trace(arguments.trace))
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot read a trace from {arguments.trace}: {error!r}")
    if arguments.tune:
        for days, relapse in product((1, 3, 7, 10, 14, 30), (1, 1.5, 2, 3)):
            ranking = partial(shipped, weights=Weights(days * DAY, relapse))
            share = share_caught(periods["first half"], ranking)
            print(f"half-life {days:2} d, relapse {relapse:3}: {share:.1%}")
        return 0
    print(f"The next day's faults on the top {TOP} of {NODES} nodes (chance: {TOP / NODES:.0%})")
    for name, period in periods.items():
        ours, plain = share_caught(period, shipped), share_caught(period, plain_count)
        faults = sum(len(day.failing) for day in period)
        print(f"{name:12} {faults} faults: {ours:.1%}, by a plain count {plain:.1%}")
    return int(share_caught(periods["whole"], shipped) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
