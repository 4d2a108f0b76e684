"""The agent, the node's name, and PyTorch."""

import difflib
import os
from collections.abc import Iterator

from preflight.bench.plan import Request, make_plan
from preflight.bench.torch_engine import try_starting
from preflight.checks.facts import Facts, gather_facts
from preflight.machine import open_machine
from preflight.machine.readings import Gap
from preflight.model.settings import Settings
from preflight.model.units import counted
from preflight.version import __version__
from preflight_agent.hooks.client import STATE_DIR
from preflight_agent.switches import why_off, why_paused
from preflight_cli.doctor.notes import Note, fail, ok, skip, unknown, warn
from preflight_cli.doctor.situation import RUN_AS_ROOT, Situation, SlurmView

TORCH_SECONDS = 120
RESTART = "systemctl restart preflight-agent"
START = (
    "Run `systemctl enable --now preflight-agent`; `journalctl -u preflight-agent` says why not."
)
NO_NODE = "Slurm runs no jobs on this machine"


def check_agent(here: Situation, has_health_check: bool) -> Iterator[Note]:
    agent, folder = here.agent, here.settings.state_dir
    is_absent = isinstance(agent, FileNotFoundError | ConnectionRefusedError)
    is_roots = os.geteuid() != 0 and str(folder) != STATE_DIR and os.path.exists(STATE_DIR)
    if not isinstance(agent, OSError):
        yield ok("agent", f"it answers in {folder}")
        if agent.version != __version__:
            seen = f"it runs release {agent.version}, but {__version__} is installed"
            yield warn("agent", seen, RESTART)
        if agent.node is None:
            look = "Try again in a minute; `preflight check` shows what is slow."
            yield unknown("agent", "its first pass has not ended", look)
    elif here.is_node is False:
        yield skip("agent", NO_NODE)
        return
    elif isinstance(agent, PermissionError) or (is_absent and is_roots):
        yield unknown("agent", "only the user that it runs as may ask it", RUN_AS_ROOT)
        return
    elif is_absent and has_health_check:
        yield skip("agent", "none is running, and the HealthCheckProgram stands in for it")
    elif is_absent:
        note = fail if here.is_node else unknown
        yield note("agent", f"none is running in {folder}, so jobs start unchecked", START)
    else:
        yield fail("agent", f"no answer in {folder} ({agent}), so jobs start unchecked", RESTART)
    if off := why_off(folder):
        yield fail("kill switch", off, "Run `preflight on`; until then every job is admitted.")
    else:
        yield ok("kill switch", "not set")
    if paused := why_paused(folder):
        yield warn("pause", f"benchmarks are {paused}", "Run `preflight resume`.")


def check_name(here: Situation) -> Iterator[Note]:
    name, slurms = here.node, here.in_slurm
    if not isinstance(here.slurm, SlurmView):
        yield unknown("name", f"cannot tell whether Slurm knows {name}", "Mend `slurm` first.")
    elif not here.is_node:
        yield skip("name", f'{NO_NODE}; if it does, set node = "NAME" in {here.config.path}')
    elif name == slurms and name == here.name:
        yield ok("name", f"Slurm knows {name}" + ", and the agent goes by it" * bool(here.running))
    elif name == slurms:
        seen = f"the agent goes by Slurm's name, {name}, but commands here go by {here.name}"
        yield warn("name", seen, f'Set node = "{name}" in {here.config.path}.')
    else:
        near = slurms or next(iter(difflib.get_close_matches(name, here.slurm.nodes, 1)), None)
        seen = f"Slurm calls this machine {slurms}" if slurms else "Slurm has no such node"
        who = "the agent reports as" if here.running else "this node would report as"
        fix = f'Set node = "{near or "NAME"}" in {here.config.path}, and run `{RESTART}`.'
        if near == here.name:
            fix = f"Run `{RESTART}`, with no --node."
        yield fail("name", f"{who} {name}, but {seen}, so it cannot be drained", fix)


def check_torch(here: Situation) -> Iterator[Note]:
    is_wanted = here.running.bench if here.running else here.settings.bench
    if here.is_node is False:
        yield skip("torch", NO_NODE)
    elif here.config.error or here.config.is_hidden:
        yield unknown("torch", "bench_python is not known", "Mend `config` first.")
    elif not is_wanted:
        yield skip("torch", "benchmarks are turned off")
    else:
        is_alone = here.running.server is None if here.running else here.settings.local
        facts = gather_facts(open_machine(None, quick=True))
        yield judge_torch(facts, here.settings, is_needed=bool(here.is_node) and not is_alone)


def judge_torch(facts: Facts, settings: Settings, is_needed: bool) -> Note:
    """With no server, only the liveness test uses it."""
    plan = make_plan(facts, Request())
    if isinstance(facts.gpus, Gap) or not plan.steps:
        return unknown("torch", plan.left_out[0].message, "Run `preflight check`.")
    if not (is_needed or plan.gpus):
        return skip("torch", "nothing here would use it")
    found = try_starting(facts, plan, settings.bench_python, TORCH_SECONDS)
    if not isinstance(found, str):
        return (fail if is_needed else warn)("torch", *found)
    sees = f"sees this node's {counted(len(plan.gpus), 'GPU')}"
    return ok("torch", f"{found} {sees if plan.gpus else 'starts; this node has no GPU'}")
