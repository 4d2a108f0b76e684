"""Writes an installation's files, and keeps those that somebody else wrote or has edited.

As with dpkg's conffiles, a file is replaced only while it has the checksum that it was given.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import click

from preflight.machine.files import draft_of
from preflight.model.errors import PreflightError
from preflight.model.settings import DEFAULT_CONFIG
from preflight_cli import shipped

CHECKSUMS = "setup.json"
# The hooks and units of release 0.1.0, which were copied by hand and so have no record.
FIRST_RELEASE = (
    "5e7cc812409e92e5dc1636ad7a10db931259bd8b881438e2dc6f5c106bb4b4cd",  # prolog
    "52d137d4bd480e163a9bdedc9515e207fac7bcca064efeab92dd46b8b49c87ba",  # healthcheck
    "81f7ca1021d241d4f4b608bde087a5378347a3ab339e8e6167ff2424cfa85261",  # hook-client
    "3eaa1321f588d5d1df5de6d0cfd0066945df17b8d0ee7375144742e725987631",  # hook-drain
    "e386e53971ce23e943b1e94ba5475c1c9c822cdb6a1b417de78b9e03926468ec",  # hook-admission
    "02fd49342f3f68dd28c4cebf745ca175e8e715633e2fb4ec827fb93e496a3022",  # agent.service
    "c082a442948bdb1beab9748f2459372238ea944314ca3216b8e0ac9f24f1f76f",  # server.service
)


class Installation:
    """The files of this machine, or those under a prefix."""

    def __init__(self, prefix: Path | None) -> None:
        self.prefix = prefix and Path(os.path.abspath(prefix))
        self.etc = self.path(DEFAULT_CONFIG.parent)
        try:
            self._checksums: dict[str, list[str]] = dict(
                json.loads((self.etc / CHECKSUMS).read_bytes())
            )
        except FileNotFoundError:
            self._checksums = {}
        except (ValueError, TypeError) as error:
            fix = "delete it, and every file that differs will count as edited"
            raise PreflightError(f"{self.etc / CHECKSUMS} is damaged; {fix}") from error

    def path(self, usual: Path | str) -> Path:
        """Return where a file with this usual path goes."""
        return self.prefix / Path(usual).relative_to("/") if self.prefix else Path(usual)

    def is_edited(self, path: Path) -> bool:
        """Return whether something is there that setup did not write, such as a link."""
        if path.is_symlink():
            return True
        ours = (*self._checksums.get(str(path), ()), *FIRST_RELEASE)
        return path.exists() and _checksum(path.read_bytes()) not in ours

    def write(self, path: Path, content: bytes, mode: int, group: int = -1) -> None:
        """Write a file unless it is up to date or edited, and say what was done."""
        present = path.read_bytes() if path.exists() else content
        is_current = path.exists() and present == content
        if not is_current and self.is_edited(path):
            click.echo(f"Kept  {path}, which you wrote or edited")
            return
        if _checksum(content) not in self._checksums.get(str(path), ()):
            # Both are recorded first, so that the file stays ours if this run is interrupted.
            self._checksums[str(path)] = sorted({_checksum(present), _checksum(content)})
            _replace(self.etc / CHECKSUMS, json.dumps(self._checksums, indent=1).encode(), 0o600)
        if not is_current:
            overwrite(path, content, mode, group)

    def write_settings(
        self, name: str, values: Mapping[str, object], mode: int, group: int = -1
    ) -> Path:
        """Set values in a settings file, which starts as the shipped example. None unsets one."""
        path = self.etc / name
        is_reusable = path.exists() and not self.is_edited(path)
        text = (path if is_reusable else shipped.FOLDER / name).read_text()
        for key, value in values.items():
            text = _set_key(text, key, value)
        self.write(path, text.encode(), mode, group)
        return path


def overwrite(path: Path, content: bytes, mode: int, group: int = -1) -> None:
    """Write a file and say so. It is never missing or partial, as a prolog must not be."""
    _replace(path, content, mode, group)
    click.echo(f"Wrote {path}")


def make_folder(path: Path, mode: int = 0o755) -> None:
    """Create a folder and its parents, whatever the umask. One that exists keeps its mode."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir()
        path.chmod(mode)


def _replace(path: Path, content: bytes, mode: int, group: int = -1) -> None:
    make_folder(path.parent)
    with draft_of(path, content) as draft:
        os.chown(draft, -1, group)
        draft.chmod(mode)
        draft.replace(path)


def _set_key(text: str, key: str, value: object) -> str:
    """Set a key on its own line of a TOML text, which may be commented out, or else at the end."""
    if value is None:
        return re.sub(rf"^(?={key} = )", "#", text, flags=re.M)
    line = f"{key} = {json.dumps(value, default=str, ensure_ascii=False)}"
    text, count = re.subn(rf"^#?{key} = .*", lambda _: line, text, count=1, flags=re.M)
    return text if count else f"{text}\n{line}\n"


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
