# STUB preflight/checks/gpu/probe.py
# ruff: noqa
import importlib, sys
from preflight.checks.gpu.probe import PROCESSES_HIDDEN as PROCESSES_HIDDEN
from preflight.checks.gpu.probe import ProcessOwner as ProcessOwner
from preflight.checks.gpu.probe import SlurmStep as SlurmStep
from preflight.checks.gpu.probe import VramHolder as VramHolder
from preflight.checks.gpu.probe import WORKER_MARKER as WORKER_MARKER
from preflight.checks.gpu.probe import _CGROUP_MANAGERS as _CGROUP_MANAGERS
from preflight.checks.gpu.probe import _SLURM_JOB as _SLURM_JOB
from preflight.checks.gpu.probe import _UNMANAGED as _UNMANAGED
from preflight.checks.gpu.probe import _ZOMBIE_STATUS as _ZOMBIE_STATUS
from preflight.checks.gpu.probe import _find_holders as _find_holders
from preflight.checks.gpu.probe import _find_owner as _find_owner
from preflight.checks.gpu.probe import _find_owner_and_job as _find_owner_and_job
from preflight.checks.gpu.probe import _first_match as _first_match
from preflight.checks.gpu.probe import _keep_cgroup_manager as _keep_cgroup_manager
from preflight.checks.gpu.probe import _keep_zombie_status as _keep_zombie_status
from preflight.checks.gpu.probe import _read_job_cgroup as _read_job_cgroup
from preflight.checks.gpu.probe import list_slurm_steps as list_slurm_steps
from preflight.checks.gpu.probe import sees_every_process as sees_every_process

sys.modules[__name__] = importlib.import_module("preflight.checks.gpu.probe")
