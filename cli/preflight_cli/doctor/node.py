"""Checks this machine's settings, profile, agent, node name and PyTorch."""

import difflib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from preflight.bench.plan import BenchRequest, make_plan
from preflight.bench.torch_engine import probe_torch
from preflight.checks.facts import Facts, gather_facts
from preflight.checks.profile_loading import load_profile, read_central_copy
from preflight.machine import open_machine
from preflight.machine.missing_readings import Gap
from preflight.model.errors import PreflightError
from preflight.model.settings import DEFAULT_CONFIG, Settings
from preflight.model.units import format_count
from preflight.version import __version__
from preflight_agent.hooks.client import STATE_DIR
from preflight_agent.kill_switch import why_off, why_paused
from preflight_cli.doctor.context import Config, Context, SlurmInfo
from preflight_cli.doctor.findings import RUN_AS_ROOT, DoctorFinding, fail, ok, skip, unknown, warn
from preflight_cli.settings import SERVER_CONFIG, load_settings

TORCH_SECONDS = 120
NOT_A_COMPUTE_NODE = "this machine is not a compute node"


def check_config(config: Config) -> Iterator[DoctorFinding]:
    """Check that the settings and the profile load, and that the token is private."""
    path, settings = config.path, config.settings
    if config.needs_root:
        yield unknown("config", f"only root may read {path}", RUN_AS_ROOT)
    elif config.error:
        yield fail("config", config.error, "Correct it: until then no agent or server can start.")
    elif not path.is_file():
        yield ok("config", f"there is no {path}, so environment variables and defaults apply")
    elif _exposes_token(path, settings):
        yield warn("config", f"{path} holds a token that any user can read", f"chmod o-r {path}")
    else:
        yield ok("config", str(path))
    yield from _check_profile(settings)
    if path == DEFAULT_CONFIG and os.access(SERVER_CONFIG, os.R_OK):
        try:
            load_settings(SERVER_CONFIG)
            yield ok("config", str(SERVER_CONFIG))
        except PreflightError as error:
            yield fail("config", str(error), "Correct it: until then the server cannot restart.")


def check_agent(context: Context) -> Iterator[DoctorFinding]:
    """Check that the agent answers, and is neither switched off nor paused."""
    agent, state_dir = context.agent, context.settings.state_dir
    is_absent = isinstance(agent, FileNotFoundError | ConnectionRefusedError)
    may_run_as_root = os.geteuid() and str(state_dir) != STATE_DIR and os.path.exists(STATE_DIR)
    if not isinstance(agent, OSError):
        yield ok("agent", f"it answers on its socket in {state_dir}")
        if agent.version != __version__:
            message = f"it runs release {agent.version}, but {__version__} is installed"
            yield warn("agent", message, context.advice.restart_agent)
        if agent.node is None:
            remedy = "Try again in a minute; `preflight check` shows what is slow."
            yield unknown("agent", "its first check run has not ended", remedy)
    elif context.is_compute_node is False:
        yield skip("agent", NOT_A_COMPUTE_NODE)
        return
    elif isinstance(agent, PermissionError) or (is_absent and may_run_as_root):
        yield unknown("agent", "only the agent's own user may connect to it", RUN_AS_ROOT)
        return
    elif is_absent and context.has_health_check:
        yield skip("agent", "no agent is running; the HealthCheckProgram checks this node instead")
    elif is_absent:
        report = fail if context.is_compute_node else unknown
        message = f"no agent is listening in {state_dir}, so jobs start unchecked"
        yield report("agent", message, context.advice.start_agent)
    else:
        message = f"it does not answer in {state_dir} ({agent}), so jobs start unchecked"
        yield fail("agent", message, context.advice.restart_agent)
    if off := why_off(state_dir):
        yield fail("kill switch", off, "Run `preflight on`; until then every job is admitted.")
    else:
        yield ok("kill switch", "not set")
    if paused := why_paused(state_dir):
        yield warn("pause", f"benchmarks are {paused}", "Run `preflight resume`.")


def check_name(context: Context) -> Iterator[DoctorFinding]:
    """Check that this machine reports under the name that Slurm has for it."""
    if context.slurm is None:
        return  # only the server can ask Kubernetes, so `check_server` does this
    name, slurm_name, path = context.reported_name, context.slurm_name, context.config.path
    configured_name, restart = context.configured_name, context.advice.restart_agent
    if not isinstance(context.slurm, SlurmInfo):
        yield unknown("name", f"cannot tell whether Slurm knows {name}", "Fix `slurm` first.")
    elif not context.is_compute_node:
        yield skip("name", f'{NOT_A_COMPUTE_NODE}; if it is one, set node = "NAME" in {path}')
    elif name == slurm_name == configured_name:
        agent_note = ", and the agent reports under that name" if context.running_agent else ""
        yield ok("name", f"Slurm knows {name}{agent_note}")
    elif name == slurm_name:
        message = f"the agent uses Slurm's name, {name}, but commands here use {configured_name}"
        yield warn("name", message, f'Set node = "{name}" in {path}.')
    else:
        similar = difflib.get_close_matches(name, context.slurm.nodes, 1)
        best_name = slurm_name or next(iter(similar), None)
        ours = "the agent reports as" if context.running_agent else "this node would report as"
        slurms = f"calls this machine {slurm_name}" if slurm_name else "has no such node"
        if best_name == configured_name:
            remedy = f"Run `{restart}`, with no --node."
        else:
            remedy = f'Set node = "{best_name or "NAME"}" in {path}, and run `{restart}`.'
        yield fail("name", f"{ours} {name}, but Slurm {slurms}, so it cannot be drained", remedy)


def check_torch(context: Context) -> Iterator[DoctorFinding]:
    """Check PyTorch, if this machine would run benchmarks."""
    agent, settings = context.running_agent, context.settings
    if context.is_compute_node is False:
        yield skip("torch", NOT_A_COMPUTE_NODE)
    elif context.config.error or context.config.needs_root:
        yield unknown("torch", "the `bench_python` setting is not known", "Fix `config` first.")
    elif not (agent.bench if agent else settings.bench):
        yield skip("torch", "benchmarks are turned off")
    else:
        is_local = agent.server is None if agent else settings.local  # only liveness tests use it
        facts = gather_facts(open_machine(None, quick=True))
        yield try_torch(facts, settings, is_required=bool(context.is_compute_node) and not is_local)


def try_torch(facts: Facts, settings: Settings, is_required: bool) -> DoctorFinding:
    """Check that PyTorch starts and sees every GPU."""
    plan = make_plan(facts, BenchRequest())
    if isinstance(facts.gpus, Gap) or not plan.steps:
        return unknown("torch", plan.left_out[0].message, "Run `preflight check`.")
    if not (is_required or plan.gpus):
        return skip("torch", "nothing on this machine would use it")
    result = probe_torch(facts, plan, settings.bench_python, TORCH_SECONDS)
    if not isinstance(result, str):
        report = fail if is_required else warn
        message, remedy = result
        return report("torch", message, remedy.text)
    if plan.gpus:
        return ok("torch", f"{result} sees this node's {format_count(len(plan.gpus), 'GPU')}")
    return ok("torch", f"{result} starts; this node has no GPU")


def _check_profile(settings: Settings) -> Iterator[DoctorFinding]:
    if settings.profile:
        try:
            load_profile(settings.profile)
            yield ok("profile", str(settings.profile))
        except PreflightError as error:
            yield fail("profile", str(error), "Correct it: until then the agent cannot start.")
        return
    try:
        cached = read_central_copy(settings)
    except PreflightError as error:
        yield warn("profile", str(error).partition(";")[0], "Restart the agent, to fetch it again.")
        return
    if unreadable := cached.get("unreadable"):
        yield warn("profile", f"the agent cannot read {unreadable}", "Upgrade this node's agent.")
    elif cached.get("digest"):
        yield ok("profile", f"the server's profile for {cached.get('group') or 'all nodes'}")


def _exposes_token(path: Path, settings: Settings) -> bool:
    if not (settings.token and path.stat().st_mode & stat.S_IROTH):
        return False
    return settings.token.get_secret_value().encode() in path.read_bytes()
