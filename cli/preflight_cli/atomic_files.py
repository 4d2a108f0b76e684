"""Writes files atomically, and replaces none unless asked to."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from preflight.model.errors import PreflightError


def check_writable(paths: Iterable[Path], may_replace: bool) -> None:
    """Raise an error unless each path can be written as a plain file."""
    for path in paths:
        if not os.path.isdir(path.parent):
            raise PreflightError(f"cannot write {path}: there is no folder {path.parent}; make it")
        if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
            raise PreflightError(f"{path} is not a plain file; name a new one")
        if os.path.exists(path) and not may_replace:
            raise PreflightError(f"{path} exists; name a new file, or pass --force to replace it")


def write_atomically(path: Path, content: bytes, may_replace: bool) -> None:
    """Write a file so that it appears complete or not at all."""
    try:
        with tempfile.TemporaryDirectory(prefix=".preflight-", dir=path.parent) as folder:
            draft = Path(folder) / "draft"
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if may_replace:
                draft.replace(path)
                return
            try:
                os.link(draft, path)  # which, unlike a rename, fails if the name has been taken
            except OSError:  # or if the file system has no links
                check_writable([path], may_replace)
                draft.replace(path)
    except OSError as error:
        raise PreflightError(f"cannot write {path}: {error.strerror}") from error
