"""Simulates the congestion counters of a node's ports. The rates are a guess, not measured."""

import random

from preflight.model.report import Telemetry

USUAL_PER_SECOND = {
    "rx_pauses": 200,
    "tx_pauses": 30,
    "ecn_marks": 5000,
    "cnps": 1500,
    "retransmits": 0.5,
}
NODE_SPREAD, PORT_SPREAD = 0.5, 0.3  # standard deviations of a rate's logarithm


class SimulatedCongestion:
    """The steady rate at which each counter rises on each of a node's ports."""

    def __init__(self, rng: random.Random, ports: int) -> None:
        load = rng.lognormvariate(0, NODE_SPREAD)
        self.per_second = {
            counter: [usual * load * rng.lognormvariate(0, PORT_SPREAD) for _ in range(ports)]
            for counter, usual in USUAL_PER_SECOND.items()
        }

    def add_to(self, telemetry: Telemetry, uptime: float) -> Telemetry:
        """Return the telemetry with the totals that the counters have at this uptime."""
        totals = {
            counter: [round(rate * uptime) for rate in rates]
            for counter, rates in self.per_second.items()
        }
        return telemetry.with_changes(ports=telemetry.ports.with_changes(**totals))
