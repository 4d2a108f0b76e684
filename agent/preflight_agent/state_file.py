"""Keeps state on disk across restarts, and tolerates a full disk or a damaged file."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import ValidationError

from preflight.machine.files import make_private_folder, open_private
from preflight.model.base_record import Record
from preflight_agent.log_once import RecurringError

TEMP_SUFFIX = ".new"

RecordT = TypeVar("RecordT", bound=Record)

log = logging.getLogger(__name__)


class StateFile(Generic[RecordT]):
    """One record in a JSON file. With no folder, nothing is read or written."""

    def __init__(self, folder: Path | None, name: str, default: RecordT) -> None:
        self._path = folder / name if folder else None
        self._saved = default
        self._write_error = RecurringError(f"save {self._path}")

    def load(self) -> RecordT:
        """Return the stored record, or the default if the file is missing or unreadable."""
        try:
            if self._path:
                self._saved = self._saved.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValidationError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            log.warning("ignoring %s: %s", self._path, cause)
        return self._saved

    def save(self, state: RecordT) -> bool:
        """Write the record if it has changed. Return False if the write failed."""
        if self._path is None or state == self._saved:
            return True
        try:
            make_private_folder(self._path.parent)
            write_atomically(self._path, state.model_dump_json().encode())
        except OSError as error:
            self._write_error.log(error.strerror)
            return False
        self._saved = state
        self._write_error.clear()
        return True


def write_atomically(path: Path, data: bytes) -> None:
    """Write a private file that appears complete or not at all, even after a power cut."""
    temporary = path.with_name(path.name + TEMP_SUFFIX)
    try:
        with open(temporary, "wb", opener=open_private) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
