"""Wrong results within one node. Only exact arithmetic or a clear majority proves one."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from preflight.bench.fork_client import Message
from preflight.bench.launch import WorkerRun
from preflight.bench.outcome import Outcome, corrupted, passed, unknown
from preflight.bench.plan import Step
from preflight.checks.facts import Facts
from preflight.checks.gpu.readings import Gpu
from preflight.machine.readings import known
from preflight.model.report import Checksum, Finding, clip

CANNOT_VOUCH = "Run it again, also with another PyTorch; if one part stays apart, have it tested."


def wrong_sums(step: Step, run: WorkerRun, facts: Facts) -> Outcome | None:
    wrong = next((said for said in run.all("verified", step.name) if said["wrong"]), None)
    if wrong is None:
        return None
    seen = f"{wrong['wrong']} of {wrong['of']} {step.results} were wrong on rank {wrong['rank']}"
    return Outcome([corrupted(step.check, f"{seen}, expected none", facts)])


def judge_checksums(step: Step, run: WorkerRun, facts: Facts, gpus: Sequence[Gpu]) -> Outcome:
    """Returns a finding for each part, and the checksums that were the same in every repeat."""
    # A wrong answer counts even if its rank did not live to finish.
    inexact = {said["part"]: said for said in run.all("computing", step.name) if said["wrong"]}
    findings = [
        corrupted(
            step.check,
            f"{said['wrong']} of {said['repeats']} products of small whole numbers were wrong, "
            "expected none",
            facts,
            part,
        )
        for part, said in inexact.items()
    ]
    done = [said for said in run.all("computed", step.name) if said["part"] not in inexact]
    kinds = {gpu.address: (gpu.device_id, known(gpu.compute_partition)) for gpu in gpus}
    groups = defaultdict(list)
    for said in done:
        groups[kinds.get(said["part"])].append(said)
    findings += [_among(step.check, like, said, facts) for like in groups.values() for said in like]
    version = run.all("started")[0]["torch"]
    computation = clip(f"{step.spec.computation}, side {step.size}, torch {version}")
    checksums = [
        Checksum(component=said["part"], computation=computation, value=said["digest"])
        for said in sorted(done, key=lambda said: said["part"])
        if not said["differing"]
    ]
    return Outcome(sorted(findings, key=lambda finding: finding.component), (), checksums)


def _among(check: str, like: Sequence[Message], own: Message, facts: Facts) -> Finding:
    steady = Counter(said["digest"] for said in like if not said["differing"])
    usual, count = next(iter(steady.most_common(1)), (None, 0))
    has_majority = count >= 2 and 3 * count >= 2 * len(like)
    part = own["part"]
    if not own["differing"] and own["digest"] == usual and (has_majority or len(steady) == 1):
        others = f", on each of {count} like parts" if count > 1 else ""
        return passed(check, f"the same bits in every repeat{others}", part)
    if own["differing"]:
        seen = f"{own['differing']} of {own['repeats']} repeats of one product gave other bits"
    else:
        seen = f"a seeded product gave other bits ({own['digest'][:8]}) than on like parts"
    if has_majority:
        expected = f"expected the same each time, as on {count} like parts ({str(usual)[:8]})"
        return corrupted(check, f"{seen}, {expected}", facts, part)
    why = "no clear majority shows that it is deterministic here"
    return unknown(check, f"{seen}, but {why}", CANNOT_VOUCH, part)
