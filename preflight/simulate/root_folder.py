"""The folder that holds a made-up node, and ways to write files, links and faults into it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from preflight.machine.root import answer_path


def as_bytes(content: object) -> bytes:
    return content if isinstance(content, bytes) else f"{content}\n".encode()


@dataclass(frozen=True)
class MadeUpNode:
    root: Path

    def path(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def write(self, folder: str, files: Mapping[str, object]) -> None:
        """Each file is replaced in one step, since an agent may be reading."""
        draft = f"{self.root}/.draft"
        for name, content in files.items():
            target = f"{self.root}/{folder}/{name}"  # pathlib would take most of the time
            if not os.path.isdir(parent := os.path.dirname(target)):
                os.makedirs(parent, exist_ok=True)
            with open(draft, "wb") as file:
                file.write(as_bytes(content))
            os.replace(draft, target)

    def link(self, path: str, target: str) -> None:
        link = self.path(path)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(self.path(target), link.parent.resolve()))

    def answer(self, name: str, value: object) -> None:
        """What `Machine.ask(name)` gives."""
        self.write("", {answer_path(name): json.dumps(value)})

    def command(self, name: str, stdout: str, code: int | None = 0, stderr: str = "") -> None:
        """What `Machine.run(name)` gives. A code of None is a hang."""
        self.answer(name, {"code": code, "stdout": stdout, "stderr": stderr})

    def set_port(self, nic: str, *, up: bool) -> None:
        state, physical = ("4: ACTIVE", "5: LinkUp") if up else ("1: DOWN", "2: Polling")
        self.write(f"/sys/class/infiniband/{nic}/ports/1", {"phys_state": physical, "state": state})
