"""Reads the one file in which a site keeps a profile for each group of nodes."""

import hashlib
import json
import re
import sys
from pathlib import Path
from typing import Any

from preflight.checks.catalogue import CATALOGUE
from preflight.checks.software.probe import COMPONENTS
from preflight.machine import open_root
from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.profile import Profile
from preflight.model.report import Record, clip
from preflight.model.settings import Settings
from preflight.model.toml_files import read_toml, suggest, validate

# MERGED: Reads a profile, and holds its names against the checks that exist.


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


GROUP_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
MAX_GROUPS = 1000
THE_REST = "*"

Values = dict[str, Any]


class Group(Record):
    name: str | None  # None for the common values alone
    nodes: list[str] | None  # None for every node that no other group has
    profile: Values  # with the common values in it
    digest: str


def read_groups(path: Path) -> list[Group]:
    """No node is in two of them."""
    document = read_toml(path)
    for key in sorted(document.keys() - {"common", "groups"}):
        raise _wrong(path, key, _where_it_belongs(key))
    common = _profile_at(path, "common", _table(path, "common", document.get("common", {})))
    tables = _table(path, "groups", document.get("groups", {}))
    if not (common or tables):  # as an editor leaves it for a moment
        raise PreflightError(
            f"{path}: it holds no profile; add one with `preflight profile learn --group NAME`"
        )
    if len(tables) > MAX_GROUPS:
        raise _wrong(path, "groups", f"more than {MAX_GROUPS:,}; merge those that are alike")
    groups, owners = [], dict[str, str]()
    for name, table in tables.items():
        groups.append(group := _group(path, name, table, common))
        _claim(path, name, group.nodes or [THE_REST], owners)
    if common and THE_REST not in owners:
        groups.append(Group(name=None, nodes=None, profile=common, digest=_digest(None, common)))
    return groups


def _group(path: Path, name: str, table: object, common: Values) -> Group:
    key = f"groups.{name}"
    if not GROUP_NAME.fullmatch(name):
        raise _wrong(path, key, "a group's name is up to 64 letters, digits, _ and -")
    values = dict(_table(path, key, table))
    listed = values.pop("nodes", None)
    for other in sorted(values.keys() - Profile.model_fields.keys()):
        fix = suggest(other, ["nodes", *Profile.model_fields])
        raise _wrong(path, f"{key}.{other}", f"unknown key; {fix}")
    nodes = _nodes(path, f"{key}.nodes", listed)
    profile = _laid_over(common, _profile_at(path, key, values))
    return Group(name=name, nodes=nodes, profile=profile, digest=_digest(name, profile))


def _nodes(path: Path, key: str, listed: object) -> list[str] | None:
    parts: list[Any] = listed if isinstance(listed, list) else [listed]
    if not all(isinstance(part, str) for part in parts):
        raise _wrong(path, key, f'give a host list like "n[001-064]", or "{THE_REST}" for the rest')
    if (text := ",".join(parts).strip()) == THE_REST:
        return None
    try:
        return hostlist.expand(text)
    except PreflightError as error:
        raise _wrong(path, key, str(error)) from error


def _claim(path: Path, name: str, nodes: list[str], owners: dict[str, str]) -> None:
    key = f"groups.{name}.nodes"
    if other := next((owners[node] for node in nodes if node in owners), None):
        both = clip(hostlist.fold(node for node in nodes if owners.get(node) == other), 100)
        raise _wrong(path, key, f"{both} is in groups.{other} too; take it out of one of them")
    owners.update(dict.fromkeys(nodes, name))
    if len(owners) - (THE_REST in owners) > hostlist.MAX_HOSTS:
        raise _wrong(path, key, f"the groups name more than {hostlist.MAX_HOSTS:,} nodes in all")


def _profile_at(path: Path, key: str, values: Values) -> Values:
    """Only what was written, in one spelling, so that one profile can be laid over another."""
    try:
        profile = parse_profile(values, "")
    except PreflightError as error:
        raise PreflightError(f"{path}: {key}.{str(error).removeprefix(': ')}") from error
    return profile.model_dump(mode="json", exclude_unset=True)


def _laid_over(under: Values, over: Values) -> Values:
    """Key by key. A list replaces a list."""
    return under | {
        key: _laid_over(under.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in over.items()
    }


def _digest(name: str | None, profile: Values) -> str:
    return hashlib.sha256(json.dumps([name, profile], sort_keys=True).encode()).hexdigest()[:16]


def _table(path: Path, key: str, value: object) -> Values:
    if not isinstance(value, dict):
        example = "groups.NAME" if key == "groups" else clip(key)
        raise _wrong(path, key, f"must be a table; write it as [{example}]")
    return value


def _where_it_belongs(key: str) -> str:
    """Taking a pasted [gpu] for every node's would fail all those of another kind."""
    if key in Profile.model_fields:
        return f"write [groups.NAME.{key}] for one group, or [common.{key}] for every node"
    return f"unknown key; {suggest(key, ['common', 'groups'])}"


def _wrong(path: Path, key: str, problem: str) -> PreflightError:
    return PreflightError(f"{path}: {clip(key)}: {problem}")
