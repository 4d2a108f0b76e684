"""Parses topology.yaml. No objects are built from it: every value stays text, with its line."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.toml_files import suggest
from preflight.scheduler.topology import Switch

MAX_DEPTH = 16
MAX_EVENTS = 300_000
KINDS = ("tree", "block", "flat", "ring", "torus3d")

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# For each kind that has switches: the key of their list, of one's name, and of what is below it.
_KEYS = {"tree": ("switches", "switch", "nodes", "children"), "block": ("blocks", "block", "nodes")}


@dataclass(frozen=True)
class _YamlValue:
    """A YAML node that can name its file and line in an error."""

    source: str
    node: yaml.Node

    @property
    def location(self) -> str:
        return _format_location(self.source, self.node.start_mark)

    def items(self, expected: str) -> list["_YamlValue"]:
        """Return the items of a list."""
        if not isinstance(self.node, yaml.SequenceNode):
            raise PreflightError(
                f"{self.location}: expected a list of {expected}, each after a '- '"
            )
        return [_YamlValue(self.source, item) for item in self.node.value]

    def fields(self) -> dict[str, "_YamlValue"]:
        """Return a mapping's fields, without empty ones, which `scontrol show topoconf` prints."""
        if not isinstance(self.node, yaml.MappingNode):
            raise PreflightError(f"{self.location}: expected 'key: value'; check the indentation")
        return {
            _YamlValue(self.source, key).text().lower(): _YamlValue(self.source, value)
            for key, value in self.node.value
            if value.value and not value.tag.endswith(":null")
        }

    def text(self) -> str:
        """Return a scalar's text, or a list of names joined into a host list."""
        parts = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        if not all(isinstance(part, yaml.ScalarNode) for part in parts):
            raise PreflightError(
                f"{self.location}: expected a name or a host list, like n[001-064]"
            )
        return ",".join(part.value for part in parts)


def parse_yaml(text: str, source: str, preferred: Callable[[], str | None]) -> Iterator[Switch]:
    """Yield the switches of the `preferred` topology, else of the default, else of the first."""
    document = _compose(text, source)
    topologies = _YamlValue(source, document).items("topologies") if document else []
    if not topologies:
        return
    name = preferred() if len(topologies) > 1 else None
    chosen = max(topologies, key=lambda topology: _precedence(topology, name))
    fields = chosen.fields()
    if not fields.keys() & KINDS:
        raise PreflightError(f"{chosen.location}: a topology needs one of {', '.join(KINDS)}")
    for kind in _KEYS:
        if kind in fields:
            yield from _parse_switches(fields[kind], *_KEYS[kind])


def _precedence(topology: _YamlValue, name: str | None) -> tuple[bool, bool]:
    """Return a sort key that ranks the named topology first, and then the cluster's default."""
    fields = topology.fields()
    own_name, default = (
        fields[key].text() if key in fields else "" for key in ("topology", "cluster_default")
    )
    return own_name == name, default.lower() in ("true", "yes", "on", "t", "y", "1")


def _parse_switches(topology: _YamlValue, list_key: str, *keys: str) -> Iterator[Switch]:
    listed = topology.fields().get(list_key)
    if listed is None:
        raise PreflightError(f"{topology.location}: '{list_key}' is missing or empty; list them")
    for entry in listed.items(list_key):
        fields = entry.fields()
        if unknown := fields.keys() - set(keys):
            key = clip(min(unknown), 40)
            raise PreflightError(f"{entry.location}: unknown key '{key}'; {suggest(key, keys)}")
        switch = Switch(
            entry.location, *(fields[key].text() if key in fields else "" for key in keys)
        )
        yield switch._replace(children="") if switch.nodes else switch  # as Slurm does


def _compose(text: str, source: str) -> yaml.Node | None:
    try:
        _check_limits(text, source)
        document: yaml.Node | None = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        location = _format_location(source, error.problem_mark)
        problem = clip(f"{error.context or ''} {error.problem}")
        raise PreflightError(f"{location}: not valid YAML: {problem}") from error
    except yaml.YAMLError as error:
        raise PreflightError(f"{source}: not valid YAML: {clip(str(error))}") from error
    return document


def _check_limits(text: str, source: str) -> None:
    """Refuse YAML that could take too much memory or time to load."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, _LOADER)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if isinstance(event, yaml.AliasEvent):
            problem = "a YAML alias, which Slurm does not read either; write the value out"
        elif depth > MAX_DEPTH:
            problem = f"nested more than {MAX_DEPTH} deep, so it is not a topology"
        elif count > MAX_EVENTS:
            problem = f"more than {MAX_EVENTS:,} values; write nodes as ranges, like n[001-064]"
        else:
            continue
        raise PreflightError(f"{_format_location(source, event.start_mark)}: {problem}")


def _format_location(source: str, mark: Any) -> str:
    return f"{source}: line {mark.line + 1}" if mark else source
