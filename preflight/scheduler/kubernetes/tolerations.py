"""Finds the workloads that a tainted node needs in order to recover, and reads their tolerations.

It knows the names and images that AMD's and NVIDIA's operators, charts and manifests use. A
DaemonSet's template is read rather than its pods, since it decides whether a lost pod comes back.
"""

import re
from collections.abc import Iterable

from preflight.model.tolerations import Purpose, Tolerations, Workload
from preflight.scheduler.kubernetes.api_server import ApiServer
from preflight.scheduler.kubernetes.objects import (
    TAINT_EFFECT,
    TAINT_KEY,
    ApiObject,
    Metadata,
    PodSpec,
    Toleration,
)
from preflight.scheduler.protocol import SchedulerError

DAEMON_SETS = "/apis/apps/v1/daemonsets"
KMM_MODULE = "/apis/kmm.sigs.x-k8s.io/v1beta1/namespaces/{}/modules/{}"

# Each is looked for in a DaemonSet's name, service account and images.
_PURPOSES: dict[Purpose, str] = {
    "agent": r"^preflight-agent$",
    # NVIDIA's device plugin waits until its toolkit and its validator have run.
    "driver": r"^nvidia-(v?gpu-driver|driver|container-toolkit|operator-validator)\b"
    r"|\bnvidia/driver[:@]",
    "device plugin": r"^(amd-?gpu|nvidia)\b.*-(device-plugin|dra-driver)\b"
    r"|(^|/)(k8s-device-plugin|k8s-gpu-dra-driver|dra-driver-nvidia-gpu)([:@]|$)",
}
_LABELLER = re.compile("labeller|feature-discovery")  # they share the device plugins' images
# AMD's operator has KMM load the driver, with no DaemonSet. Its device plugin selects this label.
_MODULE_IS_READY = re.compile(r"kmm\.node\.kubernetes\.io/([^.]+)\.(.+)\.ready")
_AMD_FIELDS = {
    "device-plugin": "spec.devicePlugin.devicePluginTolerations",
    "dra-driver": "spec.draDriver.tolerations",
}
_OWNERS_FIELDS = {
    "DeviceConfig": "spec.driver.tolerations",
    "Module": "spec.tolerations",
    "ClusterPolicy": "spec.daemonsets.tolerations",
    "GPUCluster": "spec.daemonsets.tolerations",
    "NVIDIADriver": "spec.tolerations",
}


class Template(ApiObject):
    spec: PodSpec


class DaemonSetSpec(ApiObject):
    template: Template


class DaemonSet(ApiObject):
    metadata: Metadata
    spec: DaemonSetSpec


class Module(ApiObject):
    metadata: Metadata
    spec: PodSpec  # it has tolerations where a pod's has them


def read_tolerations(api: ApiServer) -> Tolerations:
    """Return the agents', GPU drivers' and device plugins' workloads, or why that failed."""
    try:
        daemon_sets = list(api.list(DAEMON_SETS, DaemonSet))
    except SchedulerError as error:
        return Tolerations(scheduler="kubernetes", error=str(error))
    workloads, modules = [], set[tuple[str, str]]()
    for daemon_set in daemon_sets:
        metadata, spec = daemon_set.metadata, daemon_set.spec.template.spec
        if purpose := _find_purpose(metadata.name, spec):
            workloads.append(
                Workload(
                    purpose=purpose,
                    kind="DaemonSet",
                    namespace=metadata.namespace,
                    name=metadata.name,
                    tolerates=tolerates_our_taint(spec.tolerations),
                    set_in=_owners_field(metadata)
                    or "its spec.template.spec.tolerations, or its Helm chart's values",
                )
            )
            labels = filter(None, map(_MODULE_IS_READY.fullmatch, spec.node_selector))
            modules |= {(label[1], label[2]) for label in labels}
    workloads += [_read_module(api, *module) for module in sorted(modules)]
    return Tolerations(
        scheduler="kubernetes", taint=f"{TAINT_KEY}:{TAINT_EFFECT}", workloads=workloads
    )


def tolerates_our_taint(tolerations: Iterable[Toleration]) -> bool:
    """Match as Kubernetes does. An empty key or effect matches any, and our taint has no value."""
    return any(
        each.key in ("", TAINT_KEY)
        and each.effect in ("", TAINT_EFFECT)
        and (each.operator == "Exists" or (each.operator in ("", "Equal") and not each.value))
        for each in tolerations
    )


def _find_purpose(name: str, spec: PodSpec) -> Purpose | None:
    marks = [name, spec.service_account_name, *(container.image for container in spec.containers)]
    for purpose, pattern in _PURPOSES.items():
        if any(re.search(pattern, mark) for mark in marks) and not _LABELLER.search(name):
            return purpose
    return None


def _read_module(api: ApiServer, namespace: str, name: str) -> Workload:
    unread = Workload(
        purpose="driver", kind="Module", namespace=namespace, name=name, tolerates=None
    )
    try:
        module = api.get(KMM_MODULE.format(namespace, name), Module)
    except SchedulerError as error:
        return unread.with_changes(error=str(error))
    if module is None:
        return unread.with_changes(error="the device plugin waits for it, but it does not exist")
    return unread.with_changes(
        tolerates=tolerates_our_taint(module.spec.tolerations),
        set_in=_owners_field(module.metadata) or "its spec.tolerations",
    )


def _owners_field(metadata: Metadata) -> str | None:
    """Name the field from which an operator copies tolerations. It would undo any other edit."""
    if not metadata.owner_references:
        return None
    owner = metadata.owner_references[0]
    field = _OWNERS_FIELDS.get(owner.kind, "the tolerations")
    if owner.kind == "DeviceConfig":  # its Module has its name, and its DaemonSets add to that
        field = _AMD_FIELDS.get(metadata.name.removeprefix(f"{owner.name}-"), field)
    return f"{field} of {owner.kind} {owner.name}"
