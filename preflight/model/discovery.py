"""Imports all the modules in a folder, so that a new check, vendor, feature or page is found."""

import importlib
import pkgutil
from types import ModuleType


def import_submodules(package: str) -> list[ModuleType]:
    """Import the modules directly inside a package, and return them in the order of their names."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    return [importlib.import_module(module.name) for module in found]
