"""Whether Slurm runs our hooks, and is set up to suit them."""

import glob
import os
import pwd
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from preflight.model.api import DrainPage
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.model.toml_files import read_toml, validate
from preflight.scheduler.protocol import SchedulerConfig
from preflight_agent.hooks import client as hook_client
from preflight_agent.server_client import Client
from preflight_cli.doctor import hook_files
from preflight_cli.doctor.hook_files import FOLDER, HEALTH_CHECK, HOOKS_PATH
from preflight_cli.doctor.notes import Note, fail, ok, skip, unknown, warn
from preflight_cli.doctor.server import SECONDS, tls_note
from preflight_cli.doctor.situation import Situation, SlurmView

RECONFIGURE = "in slurm.conf, and run `scontrol reconfigure`."
DIALLING = ("server", "token", "ca")
CONFIGLESS = "/run/slurm/conf"


@dataclass(frozen=True)
class Hook:
    key: str
    name: str
    harm: str  # of a program that Slurm cannot run
    seconds: int = 0  # by when it has ended


PROLOG = Hook("Prolog", "preflight-prolog", "Slurm drains this node at its next job", 5)
EPILOG = Hook("Epilog", "preflight-epilog", "Slurm drains this node after its next job", 20)
CONTROLLER = Hook("PrologSlurmctld", "preflight-prolog-slurmctld", "Slurm requeues every job", 4)
HEALTH = Hook("HealthCheckProgram", HEALTH_CHECK, "it checks nothing")


def ours_of(hook: Hook, config: SchedulerConfig) -> Path | None:
    return hook_files.find_ours(_programs(hook, config), hook.name)


def check_hooks(here: Situation, has_health_check: bool) -> Iterator[Note]:
    if not isinstance(here.slurm, SlurmView):
        fix = f"If this site has Slurm, check slurmctld, and `scontrol` in {here.config.path}."
        is_missing = here.slurm.is_not_installed
        is_unused = is_missing and "scontrol" not in here.settings.model_fields_set
        yield (unknown if is_unused else fail)("slurm", str(here.slurm), fix)
        yield unknown("hooks", "not looked at", "Mend `slurm` first.")
        return
    config = here.slurm.config
    yield ok("slurm", f"release {config.name('SLURM_VERSION')} answers")
    needs_hooks = bool(here.running) or not has_health_check
    for hook in (PROLOG, EPILOG, CONTROLLER, HEALTH):
        is_here = here.is_controller if hook is CONTROLLER else bool(here.is_node)
        ours = ours_of(hook, config)
        if ours is None and (hook in (CONTROLLER, HEALTH) or not needs_hooks):
            continue
        notes = list(_check_files(hook, config, ours) if is_here else ())
        if ours is None:
            yield from dict.fromkeys([*notes, _absent(hook, config, is_here)])
            continue
        notes += _check_limits(hook, config)
        notes += _check_controllers_token(config) if hook is CONTROLLER and is_here else ()
        elsewhere = "; run this where it runs, to check the files" * (not is_here)
        yield from dict.fromkeys(notes) or [ok(hook.key, f"{ours}{elsewhere}")]
        if hook is PROLOG:
            yield from _check_flags(config)
            yield from _check_scontrol(here) if is_here else ()


def _programs(hook: Hook, config: SchedulerConfig) -> list[Path]:
    """A pattern that matches nothing stands for itself, and so is missing."""
    conf = os.environ.get("SLURM_CONF") or config.name("SLURM_CONF")
    folder = Path(conf).parent if os.path.exists(conf) else Path(CONFIGLESS)
    patterns = [str(folder / value) for value in config.values(hook.key)]
    return [Path(path) for each in patterns for path in sorted(glob.glob(each)) or [each]]


def _check_files(hook: Hook, config: SchedulerConfig, ours: Path | None) -> Iterator[Note]:
    programs = _programs(hook, config)
    for program in dict.fromkeys([*programs, *filter(None, [ours])]):
        yield from hook_files.check_runnable(hook.key, program, hook.harm)
    if ours and os.path.isfile(ours):
        yield from hook_files.check_copy(hook.key, ours, hook.name)


def _absent(hook: Hook, config: SchedulerConfig, is_here: bool) -> Note:
    programs, ours = _programs(hook, config), FOLDER / hook.name
    loss = "no job is checked" if hook is PROLOG else "what a job leaves behind is found late"
    note = fail if hook is PROLOG else warn
    if not programs:
        return note(hook.key, f"not set, so {loss}", f"Set {hook.key}={ours} {RECONFIGURE}")
    listed = ", ".join(config.values(hook.key))
    if not is_here and not all(map(os.path.exists, programs)):
        return skip(hook.key, f"{listed} is not on this machine; run this on a node")
    fix = f"Call {ours} from it, and pass on the exit code."
    if any(map(hook_files.is_opaque, programs)):
        return unknown(hook.key, f"cannot tell whether {listed} calls {hook.name}", fix)
    return note(hook.key, f"found no call of {hook.name} in {listed}, so {loss}", fix)


def _check_limits(hook: Hook, config: SchedulerConfig) -> Iterator[Note]:
    if hook is HEALTH:
        if not config.seconds("HealthCheckInterval"):
            fix = f"Set HealthCheckInterval=300 {RECONFIGURE}"
            yield fail(hook.key, "HealthCheckInterval is 0, so it never runs", fix)
        return
    own_key = "EpilogTimeout" if hook is EPILOG else "PrologTimeout"  # from 25.05 on
    key = own_key if config.values(own_key) else "PrologEpilogTimeout"
    if (limit := config.seconds(key)) is not None and 0 < limit <= hook.seconds:
        seen = f"{key} is {limit} s, but ours may take {hook.seconds}, and then {hook.harm}"
        yield fail(hook.key, seen, f"Set {key}=60 {RECONFIGURE}")
    if hook is PROLOG:
        # Slurm calls a prolog hung two seconds before MessageTimeout.
        for key, least in (("BatchStartTimeout", 6), ("MessageTimeout", 8)):
            if (limit := config.seconds(key)) is not None and limit < least:
                seen = f"{key} is {limit} s, and ours may take {hook.seconds}"
                yield warn(hook.key, seen, f"Set {key}=10 {RECONFIGURE}")
        if (user := config.name("SlurmdUser")) not in ("", "root"):
            seen = f"it runs as {user}, but only root may ask the agent"
            yield fail(hook.key, seen, f"Set SlurmdUser=root {RECONFIGURE}")


def _check_flags(config: SchedulerConfig) -> Iterator[Note]:
    flags = ["Alloc", "DeferBatch"] if config.release >= (22, 5) else ["Alloc"]
    wishes = (
        ("PrologFlags", flags, "a job can start before all of its nodes are checked"),
        ("SchedulerParameters", ["nohold_on_prolog_fail"], "a refused job is held, not requeued"),
    )
    for key, wanted, harm in wishes:
        if lacking := ",".join(word for word in wanted if not config.has(key, word)):
            yield warn(key, f"no {lacking}, so {harm}", f"Add {lacking} to {key} {RECONFIGURE}")
        else:
            yield ok(key, f"has {','.join(wanted)}")


def _check_scontrol(here: Situation) -> Iterator[Note]:
    """Slurm gives a hook none of our PATH."""
    scontrol = here.settings.scontrol
    if not here.config.is_hidden and not shutil.which(scontrol, path=HOOKS_PATH):
        seen = f"hooks do not find {scontrol} in {HOOKS_PATH}, so they can record no drain reason"
        yield fail(
            "Prolog", seen, f'Set scontrol = "{shutil.which(scontrol)}" in {here.config.path}.'
        )


def _check_controllers_token(config: SchedulerConfig) -> Iterator[Note]:
    path, user, key = hook_client.SLURMCTLD_CONFIG, config.name("SlurmUser"), CONTROLLER.key
    fix = f"Put `server` and a reader's `token` in {path}, owned by {user} with mode 600."
    if os.path.exists(path) and not os.access(path, os.R_OK):
        yield unknown(key, f"cannot read {path}", "Run this as root.")
    elif not os.path.exists(path) or not _may_read(user, Path(path)):
        yield fail(key, f"{user} cannot read {path}, so jobs start unchecked", fix)
    else:
        try:
            found = {k: v for k, v in read_toml(Path(path)).items() if k in DIALLING}
            settings = validate(Settings, found, lambda _: "a bad setting")
            if settings.ca and settings.ca.exists() and not _may_read(user, settings.ca):
                seen = f"{user} cannot read {settings.ca}, so jobs start unchecked"
                yield fail(key, seen, "Let every user read it: it is no secret.")
            with closing(Client.of(settings)) as client:
                page = client.ask(DrainPage, "GET", "drains", params={"limit": 1}, timeout=SECONDS)
        except PreflightError as error:
            seen = f"with {path}: {str(error).partition('; ')[0]}"
            yield tls_note(key, error, f"with {path}: ") or fail(key, seen, fix)
        else:
            if not page.reconciles:
                seen = "it refuses only nodes that the server drains, and the server drains none"
                yield warn(key, seen, "Start the server with --slurm.")


def _may_read(user: str, path: Path) -> bool:
    account = pwd.getpwnam(user)
    groups = os.getgrouplist(user, account.pw_gid)

    def allows(each: Path, bit: int) -> bool:
        status = each.stat()
        shift = 6 if status.st_uid == account.pw_uid else 3 if status.st_gid in groups else 0
        return account.pw_uid == 0 or bool(status.st_mode >> shift & bit)

    return allows(path, os.R_OK) and all(allows(folder, os.X_OK) for folder in path.parents)
