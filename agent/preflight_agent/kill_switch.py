"""The kill switch (`preflight off`) and the benchmark pause (`preflight pause`).

Each is a file, so it needs no server and no agent, and lasts through a reboot.
"""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from preflight.machine.files import make_private_folder
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.settings import DEFAULT_CONFIG
from preflight.model.units import format_duration

OFF_FILE = "off"
PAUSE_FILE = "pause"


def why_off_or_paused(state_dir: Path) -> str | None:
    """Return how an administrator has stopped this node's benchmarks, or None."""
    return why_off(state_dir) or why_paused(state_dir)


def why_off(state_dir: Path) -> str | None:
    """Describe the kill switch with its reason, or return None if it is not set."""
    for path in _off_paths(state_dir):
        if os.path.lexists(path):
            reason = ""
            with suppress(OSError):
                reason = clip(path.read_text(errors="replace")) if path.is_file() else ""
            return "switched off until `preflight on`" + (f": {reason}" if reason else "")
    return None


def switch_off(state_dir: Path | None, reason: str) -> Path:
    """Set the kill switch, and return its path: in the state folder, or else by the settings."""
    failures = []
    for path in _off_paths(state_dir):
        try:
            make_private_folder(path.parent)
            path.touch()
        except OSError as error:
            failures.append(f"{path} ({error.strerror})")
            continue
        with suppress(OSError):  # a full disk takes only an empty file, which is enough
            path.write_text(f"{clip(reason)}\n", errors="replace")
        return path
    paths = " or ".join(failures) or "the kill switch's file"
    raise PreflightError(f"cannot create {paths}; run this as root")


def switch_on(state_dir: Path) -> None:
    """Remove the kill switch, wherever it is."""
    for path in _off_paths(state_dir):
        try:
            path.lstat()  # on a read-only disk, unlink fails even for a file that does not exist
            path.unlink()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise PreflightError(f"cannot remove {path}: {error.strerror}") from error


def why_paused(state_dir: Path) -> str | None:
    """Describe the pause, or return None if there is none. One with no end time never ends."""
    try:
        remaining = float((state_dir / PAUSE_FILE).read_bytes()) - time.time()
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        remaining = math.inf
    if not math.isfinite(remaining):
        return "paused until `preflight resume`"
    return f"paused for another {format_duration(remaining)}" if remaining > 0 else None


def pause(state_dir: Path, seconds: float | None) -> None:
    """Pause benchmarks for some seconds or, with None, until `resume`."""
    try:
        make_private_folder(state_dir)
        (state_dir / PAUSE_FILE).write_text(f"{time.time() + seconds}\n" if seconds else "")
    except OSError as error:
        raise PreflightError(f"cannot write in {state_dir}: {error.strerror}") from error


def resume(state_dir: Path) -> None:
    """End the pause."""
    try:
        (state_dir / PAUSE_FILE).unlink(missing_ok=True)
    except OSError as error:
        raise PreflightError(f"cannot write in {state_dir}: {error.strerror}") from error


def config_path() -> Path:
    """Return the path of the settings file."""
    return Path(os.environ.get("PREFLIGHT_CONFIG") or DEFAULT_CONFIG)


def _off_paths(state_dir: Path | None) -> list[Path]:
    config = config_path()
    folders = (state_dir, None if str(config) == os.devnull else config.parent)
    return [folder / OFF_FILE for folder in folders if folder]
