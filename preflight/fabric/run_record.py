"""The leader's record of a run in progress: its pair tests, transports and absent nodes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean

from preflight.fabric.membership import Membership
from preflight.fabric.messages import WorkerResult
from preflight.model.benchmarks import bus_factor
from preflight.model.fabric import Absence, FabricRun, Outcome, PairTest, Rail
from preflight.model.record import MAX_TEXT, clip

FALLBACK_MESSAGE = (
    "RCCL used TCP sockets instead of RDMA{}; run `preflight check` in the job's environment, and "
    "check NCCL_IB_DISABLE, NCCL_NET and the container's /dev/infiniband"
)


def evaluate_group(results: Sequence[WorkerResult], size: int) -> tuple[Outcome, float]:
    """Return the outcome and bus bandwidth in GB/s of an all-reduce, from its ranks' results."""
    if any(result.state == "wrong" for result in results):
        return "wrong", 0
    times = [result.seconds for result in results if result.state == "ok" and result.seconds]
    if len(times) < len(results):
        return "failed", 0
    return "ok", size * bus_factor("allreduce", len(results)) / mean(times) / 1e9


class RunRecord:
    """Collects results as they arrive, and turns them into a `FabricRun`."""

    def __init__(self, header: FabricRun, membership: Membership) -> None:
        self.header = header  # the run without its rails and absences
        self.membership = membership
        self.absences = {(absence.node, absence.rail): absence for absence in membership.absences}
        self._tests: dict[str, list[PairTest]] = defaultdict(list)
        self._transports: dict[str, dict[str, str]] = defaultdict(dict)
        self._errors: dict[str, dict[str, str]] = defaultdict(dict)

    def mark_absent(
        self, node: str, rail: str | None, reason: str, is_fallback: bool = False
    ) -> None:
        """Take a node off one rail, or off all if `rail` is None. The first reason is kept."""
        reason = clip(reason, MAX_TEXT)
        absence = Absence(node=node, rail=rail, reason=reason, is_fallback=is_fallback)
        self.absences.setdefault((node, rail), absence)

    def is_present(self, node: str, rail: str | None = None) -> bool:
        """Return whether the node still takes part, and does so on `rail` if one is given."""
        return (node, None) not in self.absences and (node, rail) not in self.absences

    def devices_for(self, node: str) -> dict[str, str]:
        """Return the node's device on each rail on which it takes part."""
        rails = self.membership.rails.items()
        return {rail: devices[node].name for rail, devices in rails if self.is_present(node, rail)}

    def add_results(self, results: Mapping[str, Mapping[str, WorkerResult]]) -> None:
        """Record each worker's transport, and mark those absent that cannot test their rail."""
        for node, by_rail in results.items():
            for rail, result in by_rail.items():
                may_replace = result.transport != "unknown" or node not in self._transports[rail]
                if result.transport and may_replace:
                    self._transports[rail][node] = result.transport
                if result.state == "unfit":
                    self.mark_absent(node, rail, result.error)
                elif result.state == "fallback":
                    cause = f" ({result.error})" if result.error else ""
                    self.mark_absent(node, rail, FALLBACK_MESSAGE.format(cause), is_fallback=True)

    def add_test(
        self, round_number: int, rail: str, ends: Mapping[str, WorkerResult | None]
    ) -> PairTest | None:
        """Record and return the test of one pair, given the result at each end.

        If one end dropped out, the test says nothing about the other, and None is returned.
        """
        present = {node: end for node, end in ends.items() if end and self.is_present(node, rail)}
        if len(present) < 2:
            return None
        first, second = present
        outcome, gbs = evaluate_group([*present.values()], self.header.bytes)
        self._errors[rail] |= {node: end.error for node, end in present.items() if end.error}
        test = PairTest(round_number, first, second, outcome, gbs)
        self._tests[rail].append(test)
        return test

    def to_run(self) -> FabricRun:
        """Return the run as it stands."""
        rails = [self._to_rail(name) for name in self.membership.rails]
        return self.header.model_copy(
            update={"rails": rails, "absences": list(self.absences.values())}
        )

    def _to_rail(self, name: str) -> Rail:
        devices = self.membership.rails[name]
        rates = Counter(device.gbps for device in devices.values() if device.gbps)
        # TCP between CPUs does not fill an RDMA port, so its rate would be an unfair reference.
        is_comparable = rates and self.membership.backend != "gloo"
        return Rail(
            name=name,
            link_gbps=max(rates, key=lambda rate: (rates[rate], rate)) if is_comparable else None,
            devices={node: device.name for node, device in devices.items() if device.name != name},
            transports=Counter(self._transports[name].values()),
            errors=self._errors[name],
            tests=self._tests[name],
        )
