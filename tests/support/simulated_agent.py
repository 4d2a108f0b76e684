"""`preflight agent --root FOLDER`, with benchmarks and liveness tests from the simulator.

The shipped agent tests nothing under `--root`, as it would measure the wrong machine. Here only the
workers are replaced: when to run, the slot, the checks under load and the report are the agent's.
"""

import random
import sys
from pathlib import Path

from preflight.bench import gpu_liveness, runner
from preflight.bench.outcome import passed
from preflight.checks.runner import Inspector
from preflight.machine import open_machine
from preflight.simulate.benchmarks import SimulatedBench
from preflight_agent.kill_switch import why_off_or_paused
from preflight_agent.loop import agent, liveness
from preflight_cli.main import main


def simulate_tests(root):
    bench = SimulatedBench(random.Random(str(root)))  # so its parts keep their speeds over a reboot

    def run_steps(run, *_):
        yield bench.run(run.facts, [step.name for step in run.plan.steps])

    def check_gpu_liveness(facts, addresses, *_):
        return [passed(gpu_liveness.CHECK, "simulated", address) for address in addresses]

    def why_tests_disabled(self):
        return why_off_or_paused(self.settings.state_dir) if self.settings.bench else "turned off"

    for owner, name, replacement in (
        (runner, "_run_steps", run_steps),
        (agent, "check_gpu_liveness", check_gpu_liveness),
        (liveness, "check_gpu_liveness", check_gpu_liveness),
        (agent.Agent, "why_tests_disabled", why_tests_disabled),
        # The agent opens the live machine to benchmark it, and to see whether its GPUs are in use.
        (agent, "Inspector", lambda _, *rest: Inspector(root, *rest)),
        (agent, "open_machine", lambda _, *rest, **flags: open_machine(root, *rest, **flags)),
    ):
        assert hasattr(owner, name), f"{owner.__name__} no longer has {name}"
        setattr(owner, name, replacement)


if __name__ == "__main__":
    simulate_tests(Path(sys.argv[sys.argv.index("--root") + 1]))
    main()
