"""Runs first, and makes the other files importable from the text that came with it."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from typing import Any

PACKAGE = "preflight_worker"


class SentFiles(importlib.abc.MetaPathFinder, importlib.abc.Loader):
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
    """Returns the worker's function that is named as `module.function`."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{PACKAGE}.{module}"), function)


def boot(files: dict[str, str], function: str, arguments: dict[str, Any]) -> None:
    """Makes the worker's files importable, and calls one of their functions."""
    sys.meta_path.insert(0, SentFiles(files))
    find_function(function)(**arguments)


def python_arguments(descriptor: int) -> list[str]:
    """Returns the arguments with which Python reads one JSON line from a file and boots from it.

    The closing comment tells the `gpu.processes` check that the process is ours.
    """
    read = f"import json;job=json.loads(open({descriptor},closefd=False).readline())"
    return ["-c", f"{read};exec(job[0]['boot']);boot(*job)  # preflight worker"]
