"""An administrator's pause of the agent's benchmarks. It is a file, so it outlasts the agent."""

import math
import time
from pathlib import Path

from preflight.errors import PreflightError
from preflight.private_files import make_private_folder
from preflight.units import duration

FILE_NAME = "pause"


def pause(state_dir: Path, seconds: float | None) -> None:
    try:
        make_private_folder(state_dir)
        (state_dir / FILE_NAME).write_text(f"{time.time() + seconds}\n" if seconds else "")
    except OSError as error:
        raise PreflightError(f"cannot write in {state_dir}: {error.strerror}") from error


def resume(state_dir: Path) -> None:
    try:
        (state_dir / FILE_NAME).unlink(missing_ok=True)
    except OSError as error:
        raise PreflightError(f"cannot write in {state_dir}: {error.strerror}") from error


def why_paused(state_dir: Path) -> str | None:
    """A file that holds anything but an end time pauses until it is removed."""
    try:
        left = float((state_dir / FILE_NAME).read_bytes()) - time.time()
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        left = math.inf
    if not math.isfinite(left):
        return "paused until `preflight resume`"
    return f"paused for another {duration(left)}" if left > 0 else None
