"""The examples of Kubernetes jobs, and the environment that a kubelet would give their pods."""

import re

import yaml

from tests.support.processes import REPO

EXAMPLES = REPO / "deploy/kubernetes"
IN_CLUSTER = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}  # every container has it


def init_container(example):
    """Return the init container of an example, wherever its kind nests it."""
    values = list(yaml.safe_load_all((EXAMPLES / example).read_text()))
    for value in values:
        if isinstance(value, dict) and "initContainers" in value:
            return value["initContainers"][0]
        values += (
            value.values() if isinstance(value, dict) else value if type(value) is list else ()
        )
    raise AssertionError(f"{example} has no init container")


def environment(container, node, **metadata):
    """Return a container's variables on a node, with the downward API's filled in."""

    def value(variable):
        if "value" in variable:
            return variable["value"]
        path = variable["valueFrom"]["fieldRef"]["fieldPath"]
        if path == "spec.nodeName":
            return node
        kind, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path).groups()
        return metadata[kind][key]

    return IN_CLUSTER | {variable["name"]: value(variable) for variable in container["env"]}
