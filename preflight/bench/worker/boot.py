"""Starts the worker from the source text that the launcher sent."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import os
import sys
from typing import Any

PACKAGE = "preflight_worker"


class SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the worker's modules from their text, given by module name."""

    def __init__(self, files: dict[str, str]) -> None:
        self.files = files
        self.sources = {PACKAGE: "", **{f"{PACKAGE}.{name}": files[name] for name in files}}

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self.sources:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=name == PACKAGE)

    def exec_module(self, module: Any) -> None:
        exec(compile(self.sources[module.__name__], module.__name__, "exec"), vars(module))


def find_function(name: str) -> Any:
    """Return the worker's function that is named as `module.function`."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{PACKAGE}.{module}"), function)


def boot(files: dict[str, str], function: str, arguments: dict[str, Any]) -> None:
    """Make the worker's files importable, and call one of their functions."""
    sys.meta_path.insert(0, SourceImporter(files))
    find_function(function)(**arguments)


def python_arguments(descriptor: int) -> list[str]:
    """Return the arguments that make Python read one JSON line from a file and boot from it.

    The closing comment marks the process as a worker, and says whose.
    """
    read = f"import json;job=json.loads(open({descriptor},closefd=False).readline())"
    return ["-c", f"{read};exec(job[0]['boot']);boot(*job)  {own_marker()}"]


def own_marker() -> str:
    """Return the text that ends the command line of every worker that this process starts."""
    return f"# preflight worker of {os.getpid()}."
