"""Loads the settings: flags first, then `PREFLIGHT_*` variables, then one TOML file."""

import os
from pathlib import Path
from typing import Any

from pydantic import field_validator

from preflight.model.errors import PreflightError
from preflight.model.settings import DEFAULT_CONFIG, Settings
from preflight.model.toml_files import read_toml, validate
from preflight.policy.enforcement import validate_check_pattern

SERVER_CONFIG = DEFAULT_CONFIG.with_name("server.toml")


class _CheckedSettings(Settings):
    """Settings whose patterns are compared with the checks that exist.

    A misspelt pattern would leave enforced what its writer believes is only observed.
    """

    @field_validator("observe", "enforce")
    @classmethod
    def _match_known_checks(cls, patterns: list[str]) -> list[str]:
        return [validate_check_pattern(pattern) for pattern in patterns]


def load_settings(file: Path | None = None, /, **flags: Any) -> Settings:
    """Load and validate the settings. A flag that is None counts as not given."""
    named = file or os.environ.get("PREFLIGHT_CONFIG")
    path = Path(named) if named else DEFAULT_CONFIG
    # The default file may hold a token, and belongs to root; other users do without it.
    values = read_toml(path) if named or os.access(path, os.R_OK) else {}
    if values.keys() & {"scripts", "bench_python", "bench_tools", "scontrol"}:
        _refuse_if_others_may_write(path)
    sources = dict.fromkeys(values, str(path))
    for key in Settings.model_fields:
        variable = f"PREFLIGHT_{key.upper()}"
        if flags.get(key) is not None:
            values[key], sources[key] = flags[key], "command line"
        elif os.environ.get(variable):
            values[key], sources[key] = os.environ[variable], variable
    if "node" not in values and (slurm_name := os.environ.get("SLURMD_NODENAME")):
        values["node"], sources["node"] = slurm_name, "SLURMD_NODENAME"
    return validate(_CheckedSettings, values, sources.__getitem__)


def load_server_settings(**flags: Any) -> Settings:
    """Load the settings from the server's own file, if there is one and no other is named."""
    is_usual = not os.environ.get("PREFLIGHT_CONFIG") and os.path.exists(SERVER_CONFIG)
    return load_settings(SERVER_CONFIG if is_usual else None, **flags)


def _refuse_if_others_may_write(path: Path) -> None:
    status = path.stat()
    if os.geteuid() == 0 and (status.st_uid != 0 or status.st_mode & 0o022):
        raise PreflightError(
            f"{path} names commands for root to run, but other users can change it; "
            "chown it to root and chmod go-w"
        )
