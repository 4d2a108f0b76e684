"""The kill switch. It is a file, so it needs no server and no agent, and outlasts a reboot."""

import os
from contextlib import suppress
from pathlib import Path

from preflight.errors import PreflightError
from preflight.model import clip
from preflight.private_files import make_private_folder
from preflight.settings import DEFAULT_CONFIG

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
