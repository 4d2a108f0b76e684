"""Writes and reads what a user pastes into a job to keep it on some nodes, or off them.

For Slurm that is a flag, and for Kubernetes a line of a pod's spec. The line matches names, since
the label kubernetes.io/hostname may differ from a node's name. Such a requirement takes only one
name, and a node must meet all the requirements of any one term.
"""

import json
import re

from preflight.model.hostlist import expand

_FLAG = re.compile(
    r"\A(?:#SBATCH\s+)?(?:--(?:nodelist|exclude)[=\s]|-[wx]\s|(?:Req|Exc)?NodeList=)\s*"
)
_QUOTES = "'\"`\u2018\u2019\u201c\u201d"
_AFFINITY_NAME = re.compile(r'"values":\s*\["([^"]*)"\]')


def require_nodes(hostlist: str, on_kubernetes: bool) -> str:
    """Return the flag or the affinity that keeps a job on these nodes."""
    if not on_kubernetes:
        return f"--nodelist={hostlist}"
    return _affinity([[_requirement("In", name)] for name in expand(hostlist)])


def avoid_nodes(hostlist: str, on_kubernetes: bool) -> str:
    """Return the flag or the affinity that keeps a job off these nodes."""
    if not on_kubernetes:
        return f"--exclude={hostlist}"
    return _affinity([[_requirement("NotIn", name) for name in expand(hostlist)]])


def parse_nodes(pasted: str) -> list[str]:
    """Return the names in a host list, which may have the quotes or the flag that it came with."""
    text = pasted.strip().strip(_QUOTES)
    if text.startswith("affinity:"):
        return expand(",".join(_AFFINITY_NAME.findall(text)))
    return expand(_FLAG.sub("", text).strip(_QUOTES))


def _requirement(operator: str, name: str) -> object:
    return {"key": "metadata.name", "operator": operator, "values": [name]}


def _affinity(terms: list[list[object]]) -> str:
    selector = {"nodeSelectorTerms": [{"matchFields": term} for term in terms]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}
    return f"affinity: {json.dumps(affinity)}"
