"""Silent corruption across nodes: like parts with like software must compute the same bits."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from preflight.analysis.stragglers.cohorts import digest, hardware_of
from preflight.analysis.stragglers.columns import Column, Parts, Table
from preflight.model.comparisons import Judged, Mismatch
from preflight.model.report import Checksum, Inventory

MIN_NODES = 3
CAN_SPARE_A_NODE = 5
HEX_DIGITS = 13  # as many as a float holds exactly


class Computed(Parts):
    at, latest, previous = Column(0), Column(1), Column(2)


def checksum_row(checksum: Checksum, before: Sequence[float] | None, at: float) -> list[float]:
    """Results are only ever compared, so a digest stands for each."""
    return [at, int(digest(checksum.value)[:HEX_DIGITS], 16), before[1] if before else math.nan]


def checksum_cohort(checksum: Checksum, inventory: Inventory | None, simulated: bool) -> str:
    """Any other library, driver or firmware may round differently, so all must be equal."""
    software = inventory.software if inventory else {}
    hardware = hardware_of(checksum.component, inventory)
    return digest([checksum.computation, hardware, software, simulated])


def judge_checksums(table: Table, before: Iterable[Judged] = ()) -> list[Judged]:
    """Find the parts whose results differ from their peers'. `before` is the last judgement.

    A part that was blocked stays so until a later result of its agrees with its peers', or with
    what they computed when it was blocked.
    """
    parts = Computed(table)
    odd = _odd_ones(parts)
    found = {place: Judged(each, float(parts.at[place])) for place, each in (odd or {}).items()}
    for block in before:
        was, place = block.suspect, table.place_of(block.suspect.node, block.suspect.component)
        if not (isinstance(was, Mismatch) and was.blocks) or place is None:
            continue
        if odd and place in odd:
            found[place] = found[place]._replace(
                suspect=odd[place].model_copy(update={"confirmed": True})
            )
        elif parts.at[place] <= block.run_at or (
            odd is None and parts.latest[place] != was.peers_result
        ):
            found[place] = block
    return list(found.values())


def _odd_ones(parts: Computed) -> dict[int, Mismatch] | None:
    """Return the mismatches by position, or None if there is no clear majority to go by.

    Corruption is random, so a result that two nodes share is a difference that we do not record.
    """
    results, votes = np.unique(parts.latest[parts.voters], return_counts=True)
    usual = float(results[votes.argmax()])
    differs = parts.latest != usual
    if np.count_nonzero(parts.any_by_node(~differs)) < MIN_NODES - 1:
        return None
    against = np.bincount(parts.node[parts.voters & differs], minlength=1)
    # Or one node could deny the majority that shows another to be wrong.
    spared = against.max() if parts.nodes >= CAN_SPARE_A_NODE else 0
    if votes.max() < 2 / 3 * (votes.sum() - spared):
        return None

    odd, peers = np.flatnonzero(differs), int(np.count_nonzero(~differs))
    _, first, result = np.unique(parts.latest[odd], return_index=True, return_inverse=True)
    shared = result[parts.node[odd] != parts.node[odd[first[result]]]]
    found = {}
    for place in odd[~np.isin(result, shared)].tolist():
        (node, component, serial), previous = parts.identify(place), float(parts.previous[place])
        found[place] = Mismatch(
            node=node,
            component=component,
            peers=peers,
            confirmed=not math.isnan(previous) and previous != usual,
            serial=serial,
            peers_result=usual,
        )
    return found
