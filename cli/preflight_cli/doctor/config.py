"""The settings: whether they load, and what can still be gone by if they do not."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from preflight.checks.profiles.loading import central_copy, load_profile
from preflight.model.errors import PreflightError
from preflight.model.settings import DEFAULT_CONFIG, Settings
from preflight_agent.hooks.client import read_settings
from preflight_cli.doctor.notes import Note, fail, ok, unknown, warn
from preflight_cli.settings import load_settings

SALVAGED = ("state_dir", "server", "token", "ca", "node", "scontrol")


@dataclass(frozen=True)
class Config:
    path: Path
    settings: Settings
    error: str | None = None

    @property
    def is_hidden(self) -> bool:
        """It is root's, and we are not."""
        try:
            self.path.open("rb").close()
        except OSError as error:
            return isinstance(error, PermissionError)
        return False


def config_path() -> Path:
    return Path(os.environ.get("PREFLIGHT_CONFIG") or DEFAULT_CONFIG)


def read_config(**flags: str | None) -> Config:
    path = config_path()
    try:
        return Config(path, load_settings(**flags))
    except PreflightError as error:
        # The hooks' own reader gets what it can from any file.
        found = read_settings(str(path)) | {key: value for key, value in flags.items() if value}
        kept = {}
        for key in found.keys() & SALVAGED:
            with suppress(ValidationError):
                Settings.model_validate({key: found[key]})
                kept[key] = found[key]
        return Config(path, Settings.model_validate(kept), str(error))


def check_config(config: Config) -> Iterator[Note]:
    path, settings = config.path, config.settings
    if config.is_hidden:
        yield unknown("config", f"only root may read {path}", "Run this as root.")
    elif config.error:
        yield fail("config", config.error, "Correct it: until then no agent or server can start.")
    elif not path.is_file():
        yield ok("config", f"there is no {path}, so variables and defaults apply")
    elif settings.token and path.stat().st_mode & 0o004 and _holds_token(path, settings):
        yield warn("config", f"{path} holds a token that any user can read", f"chmod o-r {path}")
    else:
        yield ok("config", str(path))
    if settings.profile:
        try:
            load_profile(settings.profile)
        except PreflightError as error:
            yield fail("profile", str(error), "Correct it: until then the agent cannot start.")
        else:
            yield ok("profile", str(settings.profile))
    else:
        yield from _central_profile(settings)


def _central_profile(settings: Settings) -> Iterator[Note]:
    try:
        copy = central_copy(settings)
    except PreflightError as error:
        yield warn("profile", str(error).partition(";")[0], "Restart the agent, to fetch it again.")
        return
    if unreadable := copy.get("unreadable"):
        yield warn("profile", f"the agent cannot read {unreadable}", "Upgrade this node's agent.")
    elif copy.get("digest"):
        yield ok("profile", f"the server's, for {copy.get('group') or 'all nodes'}")


def _holds_token(path: Path, settings: Settings) -> bool:
    return bool(settings.token and settings.token.get_secret_value().encode() in path.read_bytes())
