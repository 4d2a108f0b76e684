"""Checks that Slurm runs our hooks, with sound files and settings, and that no burn-in is left."""

import glob
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from preflight.machine.commands import CommandRunner
from preflight.machine.missing_readings import known
from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.model.toml_files import read_toml, validate
from preflight.scheduler.factory import reservations_for
from preflight.scheduler.protocol import SchedulerConfig
from preflight_agent.hooks import client as hook_client
from preflight_agent.reporting.client import Client, TlsError
from preflight_cli.burn_in.reservations import find_dead_owners
from preflight_cli.doctor.context import SLURM_SECONDS, Context, SlurmInfo
from preflight_cli.doctor.findings import (
    RECONFIGURE,
    RUN_AS_ROOT,
    DoctorFinding,
    fail,
    ok,
    skip,
    unknown,
    warn,
)
from preflight_cli.doctor.permissions import can_access, find_writable_by_others
from preflight_cli.doctor.server import fetch_drains, tls_finding
from preflight_cli.shipped import HOOK_FOLDER, HOOK_HELPERS, HOOKS, command_path

CONNECTION_SETTINGS = ("server", "token", "ca")
CONFIGLESS_FOLDER = Path("/run/slurm/conf")
HOOK_SEARCH_PATH = "/usr/local/bin:/usr/bin:/bin:/opt/slurm/bin"  # as the hooks set it
NEEDED_FLAGS = {
    "PrologFlags": ["Alloc", "DeferBatch"],
    "SchedulerParameters": ["nohold_on_prolog_fail"],
}
MAX_SCRIPT_BYTES = 1 << 18
MAX_PROGRAMS = 200
MAX_CALL_DEPTH = 3
# It does not match what follows a variable, as in "$dir"/name.
_ABSOLUTE_PATH = re.compile(r'(?<![\w}).*/-])(?<![\w})]")/[\w.+@*/-]+')
_COMMENT = re.compile(r"(^|\s)#.*")


@dataclass(frozen=True)
class Hook:
    """One of the programs that slurm.conf can name, and ours for it."""

    key: str  # in slurm.conf
    file_name: str
    harm: str  # what happens if Slurm cannot run it
    max_seconds: int = 0


PROLOG = Hook("Prolog", "preflight-prolog", "Slurm drains this node at its next job", 5)
EPILOG = Hook("Epilog", "preflight-epilog", "Slurm drains this node after its next job", 20)
CONTROLLER = Hook("PrologSlurmctld", "preflight-prolog-slurmctld", "Slurm requeues every job", 4)
HEALTH_CHECK = Hook("HealthCheckProgram", "preflight-healthcheck", "no health check runs")


def check_hooks(context: Context) -> Iterator[DoctorFinding]:
    """Check that Slurm answers, and then each hook's files and settings."""
    if context.slurm is None:
        return
    if not isinstance(context.slurm, SlurmInfo):
        is_configured = "scontrol" in context.settings.model_fields_set
        report = unknown if context.slurm.is_not_installed and not is_configured else fail
        path = context.config.path
        remedy = f"If this site has Slurm, check slurmctld, and `scontrol` in {path}."
        yield report("slurm", str(context.slurm), remedy)
        yield unknown("hooks", "not checked", "Fix `slurm` first.")
        return
    config = context.slurm.config
    yield ok("slurm", f"Slurm {config.name('SLURM_VERSION')} answers")
    needs_job_hooks = bool(context.running_agent) or not context.has_health_check
    for hook in (PROLOG, EPILOG, CONTROLLER, HEALTH_CHECK):
        ours = find_hook(hook, config)
        if ours or (hook in (PROLOG, EPILOG) and needs_job_hooks):
            yield from _check_hook(hook, ours, context, config)


def check_burn_ins(context: Context) -> Iterator[DoctorFinding]:
    """Report each burn-in that was killed and still keeps nodes reserved."""
    if not isinstance(context.slurm, SlurmInfo):
        return  # `check_hooks` reports that
    reservations = reservations_for(context.settings, SLURM_SECONDS).by_name()
    for owner in find_dead_owners(reservations):
        if guard := reservations.get(owner.guard_reservation):
            nodes = hostlist.fold(guard.nodes)
            remedy = (
                f"Run `preflight burn-in '{nodes}'` again. Or make sure that each node is drained, "
                f"and run `scontrol delete reservation={guard.name}`."
            )
            yield fail("burn-in", f"a burn-in did not finish, and keeps {nodes} reserved", remedy)


def _check_hook(
    hook: Hook, ours: Path | None, context: Context, config: SchedulerConfig
) -> Iterator[DoctorFinding]:
    runs_here = context.is_controller if hook is CONTROLLER else bool(context.is_compute_node)
    problems = list(_check_files(hook, config, ours)) if runs_here else []
    if ours is None:
        problems.append(_explain_missing_hook(hook, config, runs_here))
    else:
        problems += _check_hook_settings(hook, config)
        if hook is CONTROLLER and runs_here:
            problems += _check_controller_token(config)
    yield from dict.fromkeys(problems)
    if not problems:
        note = "" if runs_here else "; to check its files, run this on a machine where it runs"
        yield ok(hook.key, f"{ours}{note}")
    if ours and hook is PROLOG:
        yield from _check_prolog_flags(config)
        if runs_here:
            yield from _check_scontrol_path(context)


def _configured_programs(hook: Hook, config: SchedulerConfig) -> list[Path]:
    """Expand a hook's paths. A pattern that matches nothing is kept, to be reported as missing."""
    slurm_conf = os.environ.get("SLURM_CONF") or config.name("SLURM_CONF")
    folder = Path(slurm_conf).parent if os.path.exists(slurm_conf) else CONFIGLESS_FOLDER
    patterns = [str(folder / value) for value in config.values(hook.key)]
    return [Path(path) for pattern in patterns for path in sorted(glob.glob(pattern)) or [pattern]]


def _check_files(hook: Hook, config: SchedulerConfig, ours: Path | None) -> Iterator[DoctorFinding]:
    programs = _configured_programs(hook, config)
    for program in dict.fromkeys([*programs, ours] if ours else programs):
        try:
            mode = program.stat().st_mode
        except PermissionError:
            yield unknown(hook.key, f"no permission to check {program}", RUN_AS_ROOT)
        except OSError:
            is_ours = program.name.startswith("preflight-")
            remedy = _install_command(program.parent) if is_ours else "Restore it."
            yield fail(hook.key, f"{program} is missing, so {hook.harm}", remedy)
        else:
            if not (stat.S_ISREG(mode) and mode & stat.S_IXUSR):
                message = f"{program} is not executable, so {hook.harm}"
                yield fail(hook.key, message, f"chmod 755 {program}")
    if ours and os.path.isfile(ours):
        yield from _check_installed_files(hook, ours)


def _explain_missing_hook(hook: Hook, config: SchedulerConfig, runs_here: bool) -> DoctorFinding:
    programs, ours = _configured_programs(hook, config), HOOK_FOLDER / hook.file_name
    harm = "no job is checked" if hook is PROLOG else "faults that a job leaves are found late"
    report = fail if hook is PROLOG else warn
    if not programs:
        return report(hook.key, f"not set, so {harm}", f"Set {hook.key}={ours} {RECONFIGURE}")
    listed = ", ".join(config.values(hook.key))
    if not runs_here and not all(map(os.path.exists, programs)):
        return skip(hook.key, f"{listed} is not on this machine; run this on a compute node")
    remedy = f"Call {ours} from it, and pass on the exit code."
    if any(map(_is_binary_or_unreadable, programs)):
        return unknown(hook.key, f"cannot tell whether {listed} calls {hook.file_name}", remedy)
    return report(hook.key, f"found no call of {hook.file_name} in {listed}, so {harm}", remedy)


def _check_hook_settings(hook: Hook, config: SchedulerConfig) -> Iterator[DoctorFinding]:
    if hook is HEALTH_CHECK:
        if not config.seconds("HealthCheckInterval"):
            remedy = f"Set HealthCheckInterval=300 {RECONFIGURE}"
            yield fail(hook.key, "HealthCheckInterval is 0, so it never runs", remedy)
        return
    needed = f"our hook may take {hook.max_seconds} s"
    key = "EpilogTimeout" if hook is EPILOG else "PrologTimeout"
    if not config.values(key):  # before Slurm 25.05
        key = "PrologEpilogTimeout"
    if (limit := config.seconds(key)) is not None and 0 < limit <= hook.max_seconds:
        message = f"{key} is {limit} s, but {needed}, and then {hook.harm}"
        yield fail(hook.key, message, f"Set {key}=60 {RECONFIGURE}")
    if hook is PROLOG:
        # Slurm considers a prolog hung two seconds before MessageTimeout.
        for key, minimum in (("BatchStartTimeout", 6), ("MessageTimeout", 8)):
            if (limit := config.seconds(key)) is not None and limit < minimum:
                message = f"{key} is only {limit} s, and {needed}"
                yield warn(hook.key, message, f"Set {key}=10 {RECONFIGURE}")
        if (user := config.name("SlurmdUser")) not in ("", "root"):
            message = f"it runs as {user}, but only root may connect to the agent"
            yield fail(hook.key, message, f"Set SlurmdUser=root {RECONFIGURE}")


def missing_flags(key: str, config: SchedulerConfig) -> list[str]:
    """Return the flags that a key of `NEEDED_FLAGS` lacks, and that this release of Slurm has."""
    known_flags = (f for f in NEEDED_FLAGS[key] if f != "DeferBatch" or config.release >= (22, 5))
    return [flag for flag in known_flags if not config.has(key, flag)]


def _check_prolog_flags(config: SchedulerConfig) -> Iterator[DoctorFinding]:
    for key, harm in (
        ("PrologFlags", "a job can start before all of its nodes are checked"),
        ("SchedulerParameters", "a refused job is held, not requeued"),
    ):
        if missing := ",".join(missing_flags(key, config)):
            yield warn(key, f"lacks {missing}, so {harm}", f"Add {missing} to {key} {RECONFIGURE}")
        else:
            yield ok(key, "has the flags that the prolog needs")


def _check_scontrol_path(context: Context) -> Iterator[DoctorFinding]:
    """Check that the hooks find `scontrol`. Slurm does not give them our PATH."""
    scontrol = context.settings.scontrol
    if not context.config.needs_root and not shutil.which(scontrol, path=HOOK_SEARCH_PATH):
        harm = "so the hooks cannot record a drain reason"
        remedy = f'Set scontrol = "{shutil.which(scontrol)}" in {context.config.path}.'
        yield fail("Prolog", f"{scontrol} is not in {HOOK_SEARCH_PATH}, {harm}", remedy)


def _check_controller_token(config: SchedulerConfig) -> Iterator[DoctorFinding]:
    """Check that PrologSlurmctld can read its settings, and reach the server with them."""
    path, user, key = hook_client.SLURMCTLD_CONFIG, config.name("SlurmUser"), CONTROLLER.key
    remedy = f"Put `server` and a reader `token` in {path}, owned by {user} with mode 600."
    if os.path.exists(path) and not os.access(path, os.R_OK):
        yield unknown(key, f"cannot read {path}", RUN_AS_ROOT)
        return
    if not os.path.exists(path) or not can_access(user, Path(path), os.R_OK):
        yield fail(key, f"{user} cannot read {path}, so jobs start unchecked", remedy)
        return
    try:
        toml = read_toml(Path(path))
        values = {name: value for name, value in toml.items() if name in CONNECTION_SETTINGS}
        settings = validate(Settings, values, lambda _: "a bad setting")
        if settings.ca and settings.ca.exists() and not can_access(user, settings.ca, os.R_OK):
            message = f"{user} cannot read {settings.ca}, so jobs start unchecked"
            yield fail(key, message, "Let every user read it: a CA certificate is not secret.")
        with closing(Client.of(settings)) as client:
            page = fetch_drains(client)
    except TlsError as error:
        yield tls_finding(key, error, f"with {path}: ")
    except PreflightError as error:
        yield fail(key, f"with {path}: {str(error).partition('; ')[0]}", remedy)
    else:
        if not page.reconciles:
            message = "it refuses only nodes that the server drains, and the server drains none"
            yield warn(key, message, "Start the server with --slurm.")


def find_hook(hook: Hook, config: SchedulerConfig) -> Path | None:
    """Return our program for a hook, if Slurm runs it under any name or through a site's script."""
    programs, name = _configured_programs(hook, config), hook.file_name
    mark = '"$preflight" healthcheck' if hook is HEALTH_CHECK else '"$bin/preflight-hook-client"'
    for _ in range(MAX_CALL_DEPTH):
        called: list[Path] = []
        for program in programs[:MAX_PROGRAMS]:
            script = _COMMENT.sub("", _read_script(program))
            if mark in script or program.name == name:
                return program
            paths = [Path(path) for path in _ABSOLUTE_PATH.findall(script)]
            if name in script and not any(path.name == name for path in paths):
                # Its folder is in a variable, so try the likely ones.
                if (program.parent / name).exists():
                    paths.append(program.parent / name)
                paths.append(HOOK_FOLDER / name)
            called += [callee for path in paths for callee in _programs_at(path, name)]
        programs = sorted(dict.fromkeys(called), key=lambda path: path.name != name)
    return None


def _is_binary_or_unreadable(program: Path) -> bool:
    try:
        with program.open("rb") as file:
            return b"\0" in file.read(1024)
    except OSError as error:
        return isinstance(error, PermissionError)


def _check_installed_files(hook: Hook, ours: Path) -> Iterator[DoctorFinding]:
    """Check that a hook and its helpers are complete, current, runnable and root's alone."""
    part, name, target = hook.key, hook.file_name, ours.resolve()
    folder = target.parent
    sources = {target: HOOKS[name]}
    if hook is not HEALTH_CHECK:
        sources |= {folder / helper: source for helper, source in HOOK_HELPERS.items()}
    if missing := [path.name for path in sources if not path.is_file()]:
        message = f"{folder} lacks {', '.join(missing)}, so jobs start unchecked"
        yield fail(part, message, _install_command(folder))
        return
    if unsafe := find_writable_by_others([ours.parent, *sources]):
        remedy = f"chown root {unsafe} && chmod go-w {unsafe}"
        yield fail(part, f"a non-root user can change {unsafe}, and so what Slurm runs", remedy)
        return
    if outdated := [p.name for p in sources if p.read_bytes() != sources[p].read_bytes()]:
        message = f"files in {folder} differ from this release: {', '.join(outdated)}"
        yield fail(part, message, _install_command(folder))
    elif hook is HEALTH_CHECK:
        if not shutil.which("preflight", path=f"{folder}:{HOOK_SEARCH_PATH}:/usr/sbin:/sbin"):
            remedy = f"ln -s {command_path()} {folder}/"
            yield fail(part, "there is no `preflight` command beside it or on its PATH", remedy)
    else:
        yield from _check_python(part, folder)
        if (folder.parent / "pyvenv.cfg").exists():
            message = f"{folder} is in a Python environment; if that is removed, Slurm drains nodes"
            remedy = f"{_install_command(HOOK_FOLDER)}, and use those paths in slurm.conf"
            yield warn(part, message, remedy)


def _install_command(folder: Path) -> str:
    return f"install -D -m 755 -t {folder} {command_path()}-*"


def _check_python(part: str, folder: Path) -> Iterator[DoctorFinding]:
    remedy = f"Link a Python 3.8 or later, on local disk, as {folder}/python3."
    python = shutil.which("python3", path=f"{folder}:{HOOK_SEARCH_PATH}")
    if python is None:
        yield fail(part, f"there is no python3 in {folder} or {HOOK_SEARCH_PATH}", remedy)
    elif unsafe := find_writable_by_others([Path(python).resolve()]):
        yield fail(part, f"a non-root user can change {unsafe}, and so the hooks' Python", remedy)
    else:
        code = "import _socket,sys;[compile(open(f,'rb').read(),f,'exec') for f in sys.argv[1:]]"
        helpers = [str(folder / name) for name in HOOK_HELPERS]
        result = known(CommandRunner().run("python3", [python, "-IS", "-c", code, *helpers], 5))
        if result is None or result.code:
            yield fail(part, f"{python} cannot run the hooks, so jobs start unchecked", remedy)


def _programs_at(path: Path, name: str) -> list[Path]:
    """Return the programs that a path in a script may run: a file, a pattern or a folder."""
    if path.name == name:
        return [path]
    if path.parts[1:2] in (("dev",), ("proc",), ("sys",)) or len(path.parts) < 3:
        return []
    # Folders of hooks are named like `prolog.d`. Others, such as /usr/bin, are not searched.
    is_hook_folder = re.search(r"prolog|epilog|health|\.d$", path.name) and os.path.isdir(path)
    matches = sorted(glob.glob(str(path / "*" if is_hook_folder else path)))
    return [Path(match) for match in matches[:MAX_PROGRAMS] if os.access(match, os.X_OK)]


def _read_script(path: Path) -> str:
    try:
        if not path.is_file():  # opening a pipe would block
            return ""
        with path.open("rb") as file:
            data = file.read(MAX_SCRIPT_BYTES)
    except OSError:
        return ""
    return "" if b"\0" in data else data.decode(errors="replace")
