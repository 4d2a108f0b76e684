"""Finds every check in this package, and runs them."""

import importlib
import pkgutil
from collections.abc import Collection

from preflight.checks.base import Check, Node, run_check
from preflight.checks.site.checks import script_checks
from preflight.model.report import AREAS, Finding


def _submodules(package: str) -> list[str]:
    folders = importlib.import_module(package).__path__
    return [module.name for module in pkgutil.iter_modules(folders, f"{package}.")]


def _discover() -> list[Check]:
    subjects = [each for each in _submodules("preflight.checks") if each.split(".")[-1] in AREAS]
    modules = [importlib.import_module(name) for each in subjects for name in _submodules(each)]
    members = (member for module in modules for member in vars(module).values())
    checks = {member.id: member for member in members if isinstance(member, Check)}
    return sorted(checks.values(), key=lambda check: AREAS.index(check.area))


CATALOGUE = _discover()


def run_checks(node: Node, areas: Collection[str] = ()) -> list[Finding]:
    """Runs the checks of the named areas, or of all areas if none is named."""
    checks = (*CATALOGUE, *script_checks(node))
    chosen = (check for check in checks if not areas or check.area in areas)
    return [finding for check in chosen for finding in run_check(check, node)]
