"""Turns the memory test's messages and the GPUs' ECC counts into findings."""

from preflight.bench.fork_client import Message
from preflight.bench.outcome import corrupted, passed, unknown
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import ErrorCounts
from preflight.checks.gpu.vendors import get_vendor
from preflight.machine.missing_readings import GapError, known, need
from preflight.model.benchmarks import BENCHMARKS
from preflight.model.remedy import Remedy
from preflight.model.report import Finding, Status
from preflight.model.units import format_size

CHECK = BENCHMARKS["memtest"].check
MIN_SHARE = 0.5  # of the memory; a pass over less must not clear a fault


def evaluate_memory(result: Message, facts: Facts) -> Finding:
    """Return the finding for one part's memory test."""
    part, tested = result["part"], format_size(result["tested"])
    if flip := result["flip"]:
        message = (
            f"the word at virtual address {flip['address']:#x} read {flip['read']:#018x}, expected "
            f"{flip['written']:#018x} (pattern: {flip['pattern']})"
        )
        return corrupted(CHECK, message, facts, part)
    if result["tested"] < MIN_SHARE * result["wanted"]:
        message = f"only {tested} of {format_size(result['wanted'])} could be allocated"
        remedy = Remedy("inspect", "Free this GPU's memory, and run it again.")
        return unknown(CHECK, message, remedy, part)
    return passed(CHECK, f"{tested} held {result['passes']} patterns and their inverses", part)


def add_ecc_counts(finding: Finding, before: Facts, after: Facts) -> Finding:
    """Add the ECC counts to a memory test's finding, and warn if they grew.

    ECC corrects a single flipped bit before the test can read it.
    """
    if finding.check != CHECK or finding.status is Status.SKIP:
        return finding
    old, new = (_memory_errors(facts, finding.component) for facts in (before, after))
    if not (old and new):
        return finding
    message = (
        f"{finding.message}; ECC errors before and after the run: {old.correctable} and "
        f"{new.correctable} corrected, {old.uncorrectable} and {new.uncorrectable} uncorrectable"
    )
    if finding.status is not Status.PASS or new == old:
        return finding.with_changes(message=message)
    remedy = (
        "Run `preflight bench --only memtest` again. If the counts grow again, replace the GPU."
    )
    message += ", expected no more"
    return finding.with_changes(
        status=Status.WARN, message=message, remedy=remedy, action="inspect"
    )


def _memory_errors(facts: Facts, address: str) -> ErrorCounts | None:
    try:
        gpu = next(gpu for gpu in need(facts.gpus).devices if gpu.address == address)
        blocks = need(facts.need_vitals(gpu).errors) or {}
    except (GapError, StopIteration):
        return None
    return known(blocks.get(get_vendor(gpu).memory_block))
