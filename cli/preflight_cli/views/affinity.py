"""Writes a list of nodes as a line for a pod's spec, in place of `--nodelist` and `--exclude`.

It matches names, since the label kubernetes.io/hostname may differ from a node's name. Such a
requirement takes only one name. A node must meet all the requirements of any one term.
"""

import json
from collections.abc import Iterable


def require_nodes(names: Iterable[str]) -> str:
    """Return the affinity that keeps a pod on these nodes."""
    return _affinity([[_requirement("In", name)] for name in names])


def avoid_nodes(names: Iterable[str]) -> str:
    """Return the affinity that keeps a pod off these nodes."""
    return _affinity([[_requirement("NotIn", name) for name in names]])


def _requirement(operator: str, name: str) -> object:
    return {"key": "metadata.name", "operator": operator, "values": [name]}


def _affinity(terms: Iterable[list[object]]) -> str:
    selector = {"nodeSelectorTerms": [{"matchFields": term} for term in terms]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}
    return f"affinity: {json.dumps(affinity)}"
