"""The kill switch. It is a file, so it needs no server and no agent, and outlasts a reboot."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from preflight.machine.private_files import make_private_folder
from preflight.model.errors import PreflightError
from preflight.model.report import clip
from preflight.model.settings import DEFAULT_CONFIG
from preflight.model.units import duration

FILE_NAME = "off"


def why_off(state_dir: Path) -> str | None:
    for path in _places(state_dir):
        if os.path.lexists(path):
            reason = ""
            with suppress(OSError):
                reason = clip(path.read_text(errors="replace")) if path.is_file() else ""
            return "switched off until `preflight on`" + (f": {reason}" if reason else "")
    return None


def switch_off(state_dir: Path | None, reason: str) -> Path:
    """Where the switch is. The state folder may be unknown, full or read-only."""
    causes = []
    for path in _places(state_dir):
        try:
            make_private_folder(path.parent)
            path.touch()
        except OSError as error:
            causes.append(f"{path} ({error.strerror})")
            continue
        with suppress(OSError):  # a full disk takes an empty file, and that is enough
            path.write_text(f"{clip(reason)}\n", errors="replace")
        return path
    raise PreflightError(f"cannot make {' or '.join(causes) or 'the switch'}; run it as root")


def switch_on(state_dir: Path) -> None:
    for path in _places(state_dir):
        try:
            path.lstat()  # a read-only folder refuses to remove even what it does not hold
            path.unlink()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise PreflightError(f"cannot remove {path}: {error.strerror}") from error


def _places(state_dir: Path | None) -> list[Path]:
    config = Path(os.environ.get("PREFLIGHT_CONFIG") or DEFAULT_CONFIG)
    folders = (state_dir, None if str(config) == os.devnull else config.parent)
    return [folder / FILE_NAME for folder in folders if folder]


# MERGED: An administrator's pause of the agent's benchmarks. It is a file, so it outlasts the
# agent.


PAUSE_FILE_NAME = "pause"


def pause(state_dir: Path, seconds: float | None) -> None:
    try:
        make_private_folder(state_dir)
        (state_dir / PAUSE_FILE_NAME).write_text(f"{time.time() + seconds}\n" if seconds else "")
    except OSError as error:
        raise PreflightError(f"cannot write in {state_dir}: {error.strerror}") from error


def resume(state_dir: Path) -> None:
    try:
        (state_dir / PAUSE_FILE_NAME).unlink(missing_ok=True)
    except OSError as error:
        raise PreflightError(f"cannot write in {state_dir}: {error.strerror}") from error


def why_paused(state_dir: Path) -> str | None:
    """A file that holds anything but an end time pauses until it is removed."""
    try:
        left = float((state_dir / PAUSE_FILE_NAME).read_bytes()) - time.time()
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        left = math.inf
    if not math.isfinite(left):
        return "paused until `preflight resume`"
    return f"paused for another {duration(left)}" if left > 0 else None
