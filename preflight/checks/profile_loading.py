"""Loads and validates profiles: one node's own, and the server's file with one for each group."""

import hashlib
import json
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from preflight.checks.catalogue import CATALOGUE
from preflight.checks.software.probe import COMPONENTS
from preflight.machine import open_root
from preflight.model import hostlist
from preflight.model.base_record import Record, clip
from preflight.model.errors import PreflightError
from preflight.model.profile import Profile
from preflight.model.settings import Settings
from preflight.model.toml_files import read_toml, suggest, validate

CENTRAL_COPY = "profile.json"  # in the state folder: the agent's copy of the server's profile
GROUP_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
GROUP_NAME_RULE = "a group name may have up to 64 letters, digits, _ and -"
MAX_GROUPS = 1000
OTHER_NODES = "*"  # as the `nodes` of a group: every node that is in no other group

Values = dict[str, Any]


class ProfileGroup(Record):
    """A group of nodes in the server's profiles file, and the profile that they share."""

    name: str | None  # None for the group that has only the [common] values
    nodes: list[str] | None  # None for every node that is in no other group
    profile: Values  # merged with the [common] values
    digest: str


def load_node_profile(settings: Settings) -> Profile:
    """Load this node's profile: its own file, or else the agent's copy of the server's."""
    if settings.profile:
        return load_profile(settings.profile)
    try:
        values = read_central_copy(settings).get("profile")
        return parse_profile(values or {}, str(settings.state_dir / CENTRAL_COPY))
    except PreflightError as error:
        print(f"preflight: continuing without a profile: {error}", file=sys.stderr)
        return Profile()


def read_central_copy(settings: Settings) -> dict[str, Any]:
    """Read the agent's copy of the server's profile. It is empty if missing or unreadable."""
    path = settings.state_dir / CENTRAL_COPY
    try:
        copy = json.loads(path.read_bytes())
    except OSError:
        return {}
    except (ValueError, RecursionError):
        copy = None
    if not (isinstance(copy, dict) and isinstance(copy.get("profile"), dict)):
        raise PreflightError(f"{path}: the file is damaged; restart the agent to fetch it again")
    return copy


def load_profile(path: Path | None, root: Path | None = None) -> Profile:
    """Load a profile file. Without one, return the profile of the snapshot at `root`, if any."""
    if path is not None:
        if not (values := read_toml(path)):  # a failed `profile learn > FILE` leaves it empty
            advice = "write one with `preflight profile learn`"
            raise PreflightError(f"{path}: the profile is empty; {advice}")
        return parse_profile(values, str(path))
    manifest = open_root(root).manifest if root else None
    return parse_profile(manifest.profile, str(root)) if manifest else Profile()


def parse_profile(values: dict[str, Any], source: str) -> Profile:
    """Validate a profile, including the names of its checks, thresholds and software."""
    if isinstance(values.get("checks"), dict):
        values = values | {"checks": _flatten_check_tables(values["checks"], source)}
    profile = validate(Profile, values, lambda _: source)
    _reject_unknown_keys(source, "software", profile.software, COMPONENTS)
    return profile


def read_profile_groups(path: Path) -> list[ProfileGroup]:
    """Read the server's profiles file, and return its groups. No node is in two of them."""
    document = read_toml(path)
    if unknown_keys := sorted(document.keys() - {"common", "groups"}):
        key = unknown_keys[0]
        advice = f"unknown key; {suggest(key, ['common', 'groups'])}"
        if key in Profile.model_fields:  # applied to all nodes, a pasted [gpu] would fail many
            advice = f"write [groups.NAME.{key}] for one group, or [common.{key}] for every node"
        raise _key_error(path, key, advice)
    common_table = _require_table(path, "common", document.get("common", {}))
    common = _normalise_profile(path, "common", common_table)
    tables = _require_table(path, "groups", document.get("groups", {}))
    if not (common or tables):  # an editor may empty the file for a moment as it saves
        advice = "add one with `preflight profile learn --group NAME`"
        raise PreflightError(f"{path}: the file has no profile; {advice}")
    if len(tables) > MAX_GROUPS:
        raise _key_error(path, "groups", f"over {MAX_GROUPS:,} groups; merge similar ones")
    groups = []
    group_by_node: dict[str, str] = {}
    for name, table in tables.items():
        group = _parse_group(path, name, table, common)
        groups.append(group)
        _assign_nodes(path, name, group.nodes or [OTHER_NODES], group_by_node)
    if common and OTHER_NODES not in group_by_node:
        groups.append(_make_group(None, None, common))
    return groups


def _flatten_check_tables(tables: dict[str, Any], source: str) -> dict[str, Any]:
    """Key the `checks` tables by check id, and reject unknown ids and thresholds.

    TOML reads [checks.gpu.ecc] as nested tables, and [checks."gpu.ecc"] as one. Both are accepted.
    """
    flat = {}
    for key, table in tables.items():
        if "." not in key and isinstance(table, dict) and table:
            flat.update({f"{key}.{name}": inner for name, inner in table.items()})
        else:
            flat[key] = table
    checks = {check.id: check for check in CATALOGUE}
    # A site script's name is in the node's own settings, which a profile cannot see.
    built_in = (check_id for check_id in flat if not check_id.startswith("site."))
    _reject_unknown_keys(source, "checks", built_in, checks)
    for check_id, table in flat.items():
        valid = ["severity", *(checks[check_id].thresholds if check_id in checks else ())]
        if isinstance(table, dict):
            _reject_unknown_keys(source, f"checks.{check_id}", table, valid)
    return flat


def _parse_group(path: Path, name: str, table: object, common: Values) -> ProfileGroup:
    key = f"groups.{name}"
    if not GROUP_NAME.fullmatch(name):
        raise _key_error(path, key, GROUP_NAME_RULE)
    values = dict(_require_table(path, key, table))
    _reject_unknown_keys(path, key, values, ["nodes", *Profile.model_fields])
    nodes = _parse_nodes(path, f"{key}.nodes", values.pop("nodes", None))
    return _make_group(name, nodes, _merge(common, _normalise_profile(path, key, values)))


def _make_group(name: str | None, nodes: list[str] | None, profile: Values) -> ProfileGroup:
    digest = hashlib.sha256(json.dumps([name, profile], sort_keys=True).encode()).hexdigest()[:16]
    return ProfileGroup(name=name, nodes=nodes, profile=profile, digest=digest)


def _parse_nodes(path: Path, key: str, host_list: object) -> list[str] | None:
    parts: list[Any] = host_list if isinstance(host_list, list) else [host_list]
    if not all(isinstance(part, str) for part in parts):
        advice = f'give a host list like "n[001-064]", or "{OTHER_NODES}" for all other nodes'
        raise _key_error(path, key, advice)
    if (text := ",".join(parts).strip()) == OTHER_NODES:
        return None
    try:
        return hostlist.expand(text)
    except PreflightError as error:
        raise _key_error(path, key, str(error)) from error


def _assign_nodes(path: Path, name: str, nodes: list[str], group_by_node: dict[str, str]) -> None:
    """Add a group's nodes to `group_by_node`, and reject any that are in another group."""
    key = f"groups.{name}.nodes"
    if other := next((group_by_node[node] for node in nodes if node in group_by_node), None):
        overlap = hostlist.fold(node for node in nodes if group_by_node.get(node) == other)
        problem = f"{clip(overlap, 100)} is also in groups.{other}; remove it from one group"
        raise _key_error(path, key, problem)
    group_by_node.update(dict.fromkeys(nodes, name))
    if len(group_by_node) - (OTHER_NODES in group_by_node) > hostlist.MAX_HOSTS:
        raise _key_error(path, key, f"the groups name over {hostlist.MAX_HOSTS:,} nodes in total")


def _normalise_profile(path: Path, key: str, values: Values) -> Values:
    """Validate a profile, and return only the keys that it sets, in a form that can be merged."""
    try:
        profile = parse_profile(values, "")
    except PreflightError as error:
        raise PreflightError(f"{path}: {key}.{str(error).removeprefix(': ')}") from error
    return profile.model_dump(mode="json", exclude_unset=True)


def _merge(base: Values, overrides: Values) -> Values:
    """Merge nested tables, key by key. A list replaces a list."""
    return base | {
        key: _merge(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in overrides.items()
    }


def _require_table(path: Path, key: str, value: object) -> Values:
    if not isinstance(value, dict):
        example = "groups.NAME" if key == "groups" else clip(key)
        raise _key_error(path, key, f"must be a table; write it as [{example}]")
    return value


def _key_error(path: Path | str, key: str, problem: str) -> PreflightError:
    return PreflightError(f"{path}: {clip(key)}: {problem}")


def _reject_unknown_keys(
    source: Path | str, table: str, keys: Iterable[str], valid: Collection[str]
) -> None:
    for key in keys:
        if key not in valid:
            raise _key_error(source, f"{table}.{key}", f"unknown key; {suggest(key, valid)}")
