"""The leader's record of a run, as it grows."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean

from preflight.fabric.membership import Roster
from preflight.fabric.messages import Result
from preflight.model.benchmarks import bus_factor
from preflight.model.fabric import Absence, FabricRun, Outcome, PairTest, Rail
from preflight.model.report import MAX_TEXT, clip

FALLBACK = (
    "RCCL used TCP sockets instead of RDMA{}; run `preflight check` in the job's environment, and "
    "look at NCCL_IB_DISABLE, NCCL_NET and the container's /dev/infiniband"
)


def judge_group(results: Sequence[Result], size: int) -> tuple[Outcome, float]:
    """The outcome and bus bandwidth of an all-reduce, from what each of its ranks said."""
    if any(result.state == "wrong" for result in results):
        return "wrong", 0
    times = [result.seconds for result in results if result.state == "ok" and result.seconds]
    if len(times) < len(results):
        return "failed", 0
    return "ok", size * bus_factor("allreduce", len(results)) / mean(times) / 1e9


class Ledger:
    def __init__(self, heading: FabricRun, roster: Roster) -> None:
        """`heading` has everything but rails and absences."""
        self.heading, self.roster = heading, roster
        self.absences = {(each.node, each.rail): each for each in roster.absences}
        self._tests: dict[str, list[PairTest]] = defaultdict(list)
        self._transports: dict[str, dict[str, str]] = defaultdict(dict)
        self._errors: dict[str, dict[str, str]] = defaultdict(dict)

    def excuse(self, node: str, rail: str | None, reason: str, is_fallback: bool = False) -> None:
        reason = clip(reason, MAX_TEXT)
        absence = Absence(node=node, rail=rail, reason=reason, is_fallback=is_fallback)
        self.absences.setdefault((node, rail), absence)

    def is_present(self, node: str, rail: str | None = None) -> bool:
        return (node, None) not in self.absences and (node, rail) not in self.absences

    def devices_of(self, node: str) -> dict[str, str]:
        rails = self.roster.rails.items()
        return {rail: on[node].name for rail, on in rails if self.is_present(node, rail)}

    def note(self, results: Mapping[str, Mapping[str, Result]]) -> None:
        """What each node's workers, one for each rail, said about themselves."""
        for node, by_rail in results.items():
            for rail, result in by_rail.items():
                if result.transport and (
                    result.transport != "unknown" or node not in self._transports[rail]
                ):
                    self._transports[rail][node] = result.transport
                if result.state == "unfit":
                    self.excuse(node, rail, result.error)
                elif result.state == "fallback":
                    why = f" ({result.error})" if result.error else ""
                    self.excuse(node, rail, FALLBACK.format(why), is_fallback=True)

    def record(self, number: int, rail: str, ends: Mapping[str, Result | None]) -> PairTest | None:
        """A test with an end that dropped out says nothing about the other, and is left out."""
        said = {node: end for node, end in ends.items() if end and self.is_present(node, rail)}
        if len(said) < 2:
            return None
        first, second = said
        outcome, gbs = judge_group([*said.values()], self.heading.bytes)
        self._errors[rail] |= {node: end.error for node, end in said.items() if end.error}
        self._tests[rail].append(test := PairTest(number, first, second, outcome, gbs))
        return test

    def run(self) -> FabricRun:
        rails = [self._rail(name) for name in self.roster.rails]
        return self.heading.model_copy(
            update={"rails": rails, "absences": list(self.absences.values())}
        )

    def _rail(self, name: str) -> Rail:
        devices = self.roster.rails[name]
        rates = Counter(device.gbps for device in devices.values() if device.gbps)
        # TCP between CPUs does not fill an RDMA port, so its rate would be no fair yardstick.
        is_comparable = rates and self.roster.backend != "gloo"
        return Rail(
            name=name,
            link_gbps=max(rates, key=lambda rate: (rates[rate], rate)) if is_comparable else None,
            devices={node: device.name for node, device in devices.items() if device.name != name},
            transports=Counter(self._transports[name].values()),
            errors=self._errors[name],
            tests=self._tests[name],
        )
