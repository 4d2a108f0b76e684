"""Preflight tells whether GPU nodes are fit to run a job, and if not, which part is at fault.

The names exported here are the library's public interface. Submodules are internal.
"""

from preflight.checks.runner import check_node
from preflight.model.errors import PreflightError
from preflight.model.report import Finding, Inventory, Measurement, Report, Status
from preflight.version import __version__

__all__ = [
    "Finding",
    "Inventory",
    "Measurement",
    "PreflightError",
    "Report",
    "Status",
    "__version__",
    "check_node",
]
