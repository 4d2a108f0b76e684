"""Builds fakes of the vendors' C libraries, so that their real Python bindings can run here."""

import shutil
import subprocess

import pytest

from preflight.machine import ProbeState
from preflight.machine.root_folder import FolderMachine
from tests.support.checking import make_inspector


def compile_library(path, source):
    """Compile C source into a shared library, or skip the test if there is no compiler."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    path.parent.mkdir(parents=True, exist_ok=True)
    headers = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "string", "unistd"))
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-o", path, "-"]
    subprocess.run(command, input=headers + source, text=True, check=True)


class WithRealLibraries(FolderMachine):
    """A simulated node's files, with this machine's amdsmi, NVML and libibverbs."""

    def ask(self, name, question):
        is_real = name in ("amdsmi", "nvml") or name.startswith("verbs ionic")
        return question() if is_real else super().ask(name, question)


def inspect_with_libraries(node):
    """Run the GPU and XGMI checks on a simulated node, through the real bindings."""
    return make_inspector(node).inspect(["gpu", "xgmi"], WithRealLibraries(node.root, ProbeState()))
