"""Finds silent corruption: GPUs of one model with the same software must agree on a checksum."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from preflight.analysis.stragglers.cohort_arrays import CohortTable, Column, Parts, Software
from preflight.analysis.stragglers.cohorts import digest, hardware_key
from preflight.model.benchmarks import computation_name
from preflight.model.comparisons import DatedSuspect, Mismatch
from preflight.model.report import Checksum, Inventory

MIN_NODES = 3  # two that agree, and one that differs
MIN_NODES_TO_IGNORE_ONE = 5
HEX_DIGITS = 13  # as many as a float holds exactly
FIRST_COMPUTATION = "bf16 product 1"  # once the only one, so its stored purpose has no name


class ChecksumColumns(Parts):
    """Each part's last two checksums, and the time of the latest."""

    at, latest, previous = Column(0), Column(1), Column(2)


def checksum_row(checksum: Checksum, old_row: Sequence[float] | None, at: float) -> list[float]:
    """Return a part's row in the table. Checksums are only compared, so a hash stands for each."""
    latest = int(digest(checksum.value)[:HEX_DIGITS], 16)
    return [at, latest, old_row[1] if old_row else math.nan]


def checksum_cohort_id(checksum: Checksum, inventory: Inventory | None, simulated: bool) -> str:
    """Return the id of the cohort in which this checksum is compared.

    Any other library, driver or firmware may round differently, so all versions must be equal.
    """
    software = inventory.software if inventory else {}
    hardware = hardware_key(checksum.component, inventory)
    return digest([checksum.computation, hardware, software, simulated])


def checksum_purpose(checksum: Checksum, simulated: bool) -> str:
    """Return a hash of the work and its seed, whatever the software. Only that ends a block."""
    name = computation_name(checksum)
    return digest(["checksum", simulated, *([] if name == FIRST_COMPUTATION else [name])])


def checksum_software(checksum: Checksum) -> Software:
    """Return what a member of a cohort of checksums runs, so that a mismatch can name it."""
    return Software({"computation": computation_name(checksum)})


def evaluate_checksums(
    table: CohortTable, previous: Iterable[DatedSuspect] = ()
) -> list[DatedSuspect]:
    """Find the parts whose checksums differ from their peers'.

    `previous` is what the last evaluation found. A part that it blocked stays blocked until a later
    checksum agrees with its peers', or with what they computed when it was blocked.
    """
    parts = ChecksumColumns(table)
    mismatches = _find_mismatches(parts)
    has_majority = mismatches is not None
    mismatches = mismatches or {}
    results = {i: DatedSuspect(found, float(parts.at[i])) for i, found in mismatches.items()}
    for earlier in previous:
        suspect = earlier.suspect
        part = table.find_part(suspect.node, suspect.component)
        if not (isinstance(suspect, Mismatch) and suspect.blocks) or part is None:
            continue
        has_no_new_run = parts.at[part] <= earlier.run_at
        if part in mismatches:
            confirmed = mismatches[part].with_changes(confirmed=True)
            results[part] = results[part]._replace(suspect=confirmed)
        elif has_no_new_run or (not has_majority and parts.latest[part] != suspect.peers_result):
            results[part] = earlier
    return list(results.values())


def _find_mismatches(parts: ChecksumColumns) -> dict[int, Mismatch] | None:
    """Return the mismatches by part, or None if no checksum has a two-thirds majority."""
    checksums, votes = np.unique(parts.latest[parts.is_voter], return_counts=True)
    majority = float(checksums[votes.argmax()])
    differs = parts.latest != majority
    if np.count_nonzero(parts.any_by_node(~differs)) < MIN_NODES - 1:
        return None
    # The node that dissents most is ignored, or it could deny the majority against another node.
    dissent_by_node = np.bincount(parts.node[parts.is_voter & differs], minlength=1)
    ignored_votes = dissent_by_node.max() if parts.node_count >= MIN_NODES_TO_IGNORE_ONE else 0
    if votes.max() < 2 / 3 * (votes.sum() - ignored_votes):
        return None

    # Corruption is random. A checksum that two nodes share comes from some difference in their
    # software that the inventory does not record.
    outliers = np.flatnonzero(differs)
    _, first, value = np.unique(parts.latest[outliers], return_index=True, return_inverse=True)
    first_node_with_value = parts.node[outliers[first[value]]]
    shared_values = value[parts.node[outliers] != first_node_with_value]
    peer_count = int(np.count_nonzero(~differs))
    mismatches = {}
    for part in outliers[~np.isin(value, shared_values)].tolist():
        node, component, serial = parts.identify(part)
        previous = float(parts.previous[part])
        mismatches[part] = Mismatch(
            node=node,
            component=component,
            peers=peer_count,
            confirmed=not math.isnan(previous) and previous != majority,
            serial=serial,
            peers_result=majority,
            computation=parts.table.software[parts.node[part]].now.get("computation", ""),
        )
    return mismatches
