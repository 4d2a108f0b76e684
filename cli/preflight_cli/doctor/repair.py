"""Checks that Slurm and the site's command can carry out the repairs that the server is set to."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from preflight.model.api import NodeCheckup
from preflight.scheduler.protocol import SchedulerConfig
from preflight_cli.doctor.context import Context, SlurmInfo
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
from preflight_cli.doctor.permissions import can_access


def check_repair(context: Context, status: NodeCheckup) -> Iterator[DoctorFinding]:
    """Check only what the server's `repair` setting calls for."""
    if not status.repair:
        yield skip("repair", "the server's `repair` setting is empty")
        return
    yield ok("repair", f"the server's actions are {', '.join(status.repair)}")
    if status.can_run_repair_command is not None:
        yield _check_command(status.can_run_repair_command)
    # Without Slurm, `check_hooks` reports that.
    if "reboot" in status.repair and isinstance(context.slurm, SlurmInfo):
        yield _check_reboot_program(context, context.slurm.config)
        yield _check_resume_timeout(context.slurm.config, math.ceil(status.reboot_timeout))


def _check_command(can_run: bool) -> DoctorFinding:
    if can_run:
        return ok("repair_command", "the server can run it")
    remedy = "Give its full path on the server's host, and let the server's user execute it."
    return fail("repair_command", "the server cannot run it, so each call would fail", remedy)


def _check_reboot_program(context: Context, config: SchedulerConfig) -> DoctorFinding:
    key, harm = "RebootProgram", "so no node can be rebooted"
    if not (value := "".join(config.values(key))):
        return fail(key, f"not set, {harm}", f"Set {key}=/sbin/reboot {RECONFIGURE}")
    if config.has("SlurmctldParameters", "reboot_from_controller"):
        program, user = Path(value), config.name("SlurmUser")  # slurmctld takes it for one word
        runs_here, where = context.is_controller, "the controller"
        form = "a program's full path, with no arguments,"
    else:
        program, user = Path(value.split()[0]), config.name("SlurmdUser") or "root"
        runs_here, where = bool(context.is_compute_node), "a compute node"
        form = "a program's full path"
    if not runs_here:
        return ok(key, f"{value}; to check its file, run this on {where}")
    try:
        if not (program.is_absolute() and program.is_file()):
            return fail(key, f"{program} is missing, {harm}", f"Set {key} to {form} {RECONFIGURE}")
        if not can_access(user, program, os.X_OK):
            remedy = f"Run `chmod 755 {program}`, and let {user} enter the folders above it."
            return fail(key, f"{user} cannot execute {program}, {harm}", remedy)
    except PermissionError:
        return unknown(key, f"no permission to check {program}", RUN_AS_ROOT)
    return ok(key, value)


def _check_resume_timeout(config: SchedulerConfig, reboot_timeout: int) -> DoctorFinding:
    key = "ResumeTimeout"
    if (limit := config.seconds(key)) is None or limit >= reboot_timeout:
        return ok(key, f"at least the server's `reboot_timeout` of {reboot_timeout} s")
    message = (
        f"only {limit} s, and the server's `reboot_timeout` is {reboot_timeout} s, "
        "so Slurm may set a node DOWN while it is still booting"
    )
    return warn(key, message, f"Set {key}={reboot_timeout} {RECONFIGURE}")
