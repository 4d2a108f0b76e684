"""Reads a profile, and holds its names against the checks that exist."""

import json
import sys
from pathlib import Path
from typing import Any

from preflight.checks.catalogue import CATALOGUE
from preflight.errors import PreflightError
from preflight.machine import open_root
from preflight.probes.software import COMPONENTS
from preflight.profile import Profile
from preflight.settings import Settings
from preflight.tomlfile import read_toml, suggest, validate

CENTRAL_COPY = "profile.json"  # in the state folder: the server's profile, as the agent last had it


def own_profile(settings: Settings) -> Profile:
    """What this node's agent goes by: the node's own file, else its copy of the server's."""
    if settings.profile:
        return load_profile(settings.profile)
    try:
        values = central_copy(settings).get("profile")
        return (
            parse_profile(values, str(settings.state_dir / CENTRAL_COPY)) if values else Profile()
        )
    except PreflightError as error:
        print(f"preflight: going on with no profile: {error}", file=sys.stderr)
        return Profile()


def central_copy(settings: Settings) -> dict[str, Any]:
    """Empty if there is none, or it is not for this user to read."""
    path = settings.state_dir / CENTRAL_COPY
    try:
        copy = json.loads(path.read_bytes())
    except OSError:
        return {}
    except (ValueError, RecursionError):
        copy = None
    if not (isinstance(copy, dict) and isinstance(copy.get("profile"), dict)):
        raise PreflightError(f"{path}: it is damaged; restart the agent, which fetches it again")
    return copy


def load_profile(path: Path | None, root: Path | None = None) -> Profile:
    """Without a file: the profile that a snapshot was taken with, else an empty one."""
    if path is not None:
        if not (values := read_toml(path)):  # as a failed `profile learn > FILE` leaves it
            raise PreflightError(f"{path}: the profile is empty; write one with `profile learn`")
        return parse_profile(values, str(path))
    manifest = open_root(root).manifest if root else None
    return parse_profile(manifest.profile, str(root)) if manifest else Profile()


def parse_profile(values: dict[str, Any], source: str) -> Profile:
    if isinstance(values.get("checks"), dict):
        values = values | {"checks": _by_check_id(values["checks"], source)}
    profile = validate(Profile, values, lambda _: source)
    for name in profile.software:
        if name not in COMPONENTS:
            raise _unknown(source, f"software.{name}", suggest(name, COMPONENTS))
    return profile


def _by_check_id(tables: dict[str, Any], source: str) -> dict[str, Any]:
    """TOML reads [checks.gpu.ecc] as nested tables, and [checks."gpu.ecc"] as one. Take both."""
    flat = {}
    for key, table in tables.items():
        if "." not in key and isinstance(table, dict) and table:
            flat.update({f"{key}.{name}": inner for name, inner in table.items()})
        else:
            flat[key] = table
    checks = {check.id: check for check in CATALOGUE}
    for check_id, table in flat.items():
        # A site script's name is in the node's own settings, which a profile cannot see.
        if check_id not in checks and not check_id.startswith("site."):
            raise _unknown(source, f"checks.{check_id}", suggest(check_id, checks))
        valid = ["severity", *(checks[check_id].thresholds if check_id in checks else ())]
        for key in table if isinstance(table, dict) else ():
            if key not in valid:
                raise _unknown(source, f"checks.{check_id}.{key}", suggest(key, valid))
    return flat


def _unknown(source: str, key: str, suggestion: str) -> PreflightError:
    return PreflightError(f"{source}: {key}: unknown key; {suggestion}")
