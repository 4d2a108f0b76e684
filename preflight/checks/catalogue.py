"""Finds every check in this package, and runs them."""

import importlib
import pkgutil
from collections.abc import Collection

import preflight.checks
from preflight.checks.base import Check, Node, run_check
from preflight.checks.site import script_checks
from preflight.model import AREAS, Finding


def _discover() -> list[Check]:
    found = pkgutil.walk_packages(preflight.checks.__path__, "preflight.checks.")
    modules = (importlib.import_module(module.name) for module in found)
    members = (member for module in modules for member in vars(module).values())
    checks = {member.id: member for member in members if isinstance(member, Check)}
    return sorted(checks.values(), key=lambda check: AREAS.index(check.area))


CATALOGUE = _discover()


def run_checks(node: Node, areas: Collection[str] = ()) -> list[Finding]:
    """Runs the checks of the named areas, or of all areas if none is named."""
    checks = (*CATALOGUE, *script_checks(node))
    chosen = (check for check in checks if not areas or check.area in areas)
    return [finding for check in chosen for finding in run_check(check, node)]
