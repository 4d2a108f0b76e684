"""A little state that outlasts the process where it can. The disk may be full, or the file torn."""

import logging
import os
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import ValidationError

from preflight.machine.private_files import make_private_folder, open_private
from preflight.model.report import Record
from preflight_agent.log_once import Trouble

Kept = TypeVar("Kept", bound=Record)

log = logging.getLogger(__name__)


class Memo(Generic[Kept]):
    """With no folder, nothing is kept."""

    def __init__(self, folder: Path | None, name: str, empty: Kept) -> None:
        self._path, self._saved = folder / name if folder else None, empty
        self._trouble = Trouble(f"keep {self._path}")

    def load(self) -> Kept:
        try:
            if self._path:
                self._saved = self._saved.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValidationError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            log.warning("starting without %s: %s", self._path, cause)
        return self._saved

    def save(self, state: Kept) -> bool:
        """Whether it is kept. Only a change is written."""
        if self._path is None or state == self._saved:
            return True
        draft = self._path.with_suffix(".new")
        try:
            make_private_folder(draft.parent)
            with open(draft, "wb", opener=open_private) as file:
                file.write(state.model_dump_json().encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            self._trouble.began(error.strerror)
            return False
        self._saved = state
        self._trouble.ended()
        return True
