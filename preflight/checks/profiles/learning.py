# STUB preflight/checks/profile_learning.py
# ruff: noqa
import importlib, sys
from preflight.checks.profile_learning import FOOTER as FOOTER
from preflight.checks.profile_learning import T as T
from preflight.checks.profile_learning import _common_value as _common_value
from preflight.checks.profile_learning import _format_heading as _format_heading
from preflight.checks.profile_learning import _format_software as _format_software
from preflight.checks.profile_learning import _format_table as _format_table
from preflight.checks.profile_learning import _format_value as _format_value
from preflight.checks.profile_learning import _if_readable as _if_readable
from preflight.checks.profile_learning import _is_not_for_jobs as _is_not_for_jobs
from preflight.checks.profile_learning import _learn_gid_index as _learn_gid_index
from preflight.checks.profile_learning import _learn_traffic_class as _learn_traffic_class
from preflight.checks.profile_learning import _nccl_setting as _nccl_setting
from preflight.checks.profile_learning import learn_ainic as learn_ainic
from preflight.checks.profile_learning import learn_gpu as learn_gpu
from preflight.checks.profile_learning import learn_host as learn_host
from preflight.checks.profile_learning import learn_pcie as learn_pcie
from preflight.checks.profile_learning import learn_profile as learn_profile
from preflight.checks.profile_learning import learn_rdma as learn_rdma

sys.modules[__name__] = importlib.import_module("preflight.checks.profile_learning")
