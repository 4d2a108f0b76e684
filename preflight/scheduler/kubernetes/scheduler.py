"""Implements `Scheduler` for Kubernetes. A drain is a taint, and a node condition has its reason.

The taint is written first and removed first, since it alone decides where pods go.
"""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from http import HTTPStatus

from preflight.model.base_record import NODE_NAME, clip
from preflight.policy.drain_state import REASON_PREFIX, TEMPORARY_PREFIX, SchedulerNode
from preflight.scheduler.kubernetes.api_server import ApiError, ApiServer
from preflight.scheduler.kubernetes.objects import (
    CONDITION,
    TAINT_EFFECT,
    TAINT_KEY,
    ApiObject,
    Node,
    Pod,
)
from preflight.scheduler.protocol import SchedulerError

NODES = "/api/v1/nodes"
EVENTS = "/api/v1/namespaces/default/events"  # where `kubectl describe node` looks
PATCH_TRIES = 20
BUSY_CPU_SHARE = 0.1
NO_REASON = f"{REASON_PREFIX}tainted, with no reason in its {CONDITION} condition"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kubernetes:
    """Reads nodes and their pods, and changes only our own taint and condition."""

    api: ApiServer
    node_selector: Sequence[str] = ()  # labels, each as `key=value`
    topology_labels: Sequence[str] = ()  # keys, the widest first

    def nodes(self, names: Collection[str] = ()) -> dict[str, SchedulerNode]:
        """Return the named nodes, or all.

        Listing a whole cluster's pods would be a heavy load. So a node counts as busy, unless it
        is named or has our taint.
        """
        named = (self.api.get(_path(name), Node) for name in names)
        listed = list(filter(None, named) if names else self.api.list(NODES, Node))
        found = list(filter(self._is_selected, listed))
        if not (found if names else listed):  # the GPU nodes may have been scaled to zero
            which = f" named {clip(', '.join(names), 100)}" if names else ""
            labels = f" with {','.join(self.node_selector)}" if listed else ""
            raise SchedulerError(f"Kubernetes has no node{which}{labels}")
        return {
            node.metadata.name: self._translate(node, bool(names) or node.is_tainted)
            for node in found
        }

    def drain(self, names: Collection[str], reason: str) -> None:
        self._set_drains(names, reason)

    def undrain(self, names: Collection[str]) -> None:
        self._set_drains(names, "")

    def has_jobs(self, name: str) -> bool:
        return not all(pod.is_daemon for pod in self._pods(name))

    def _is_selected(self, node: Node) -> bool:
        """Return whether a node is ours to watch. Losing a label must not strand our taint."""
        labels = {f"{key}={value}" for key, value in node.metadata.labels.items()}
        return labels.issuperset(self.node_selector) or node.is_tainted or bool(node.reason)

    def _translate(self, node: Node, with_pods: bool) -> SchedulerNode:
        """Translate a node into the terms that all schedulers share.

        Other people's taints are ignored: most GPU nodes have one, to keep ordinary pods off.
        """
        name, labels = node.metadata.name, node.metadata.labels
        jobs = self._count_jobs(node) if with_pods else None
        is_cordoned = node.spec.unschedulable
        description = "cordoned" if is_cordoned else "" if node.is_ready else "not ready"
        domains = [labels.get(key, "") for key in self.topology_labels]
        return SchedulerNode(
            name=name,
            state=("Ready" if node.is_ready else "NotReady") + ",SchedulingDisabled" * is_cordoned,
            reason=node.reason or (NO_REASON if node.is_tainted else ""),
            is_drained=node.is_tainted,
            is_drain_separate=True,
            is_out_of_service=node.is_tainted or bool(description),
            is_someone_elses=bool(description),
            description=description and f"it is {description} in Kubernetes",
            is_busy=jobs != 0,
            is_idle=jobs == 0,
            is_responding=node.is_ready,
            has_one_job=jobs == 1,
            switches=_name_switches(domains),
        )

    def _pods(self, name: str) -> list[Pod]:
        """Return the pods that are bound to a node and have not ended, started or not."""
        fields = f"spec.nodeName={_checked(name)},status.phase!=Succeeded,status.phase!=Failed"
        return list(self.api.list("/api/v1/pods", Pod, fieldSelector=fields))

    def _count_jobs(self, node: Node) -> int:
        """Count the pods with GPUs, and the rest as one if they would slow a benchmark."""
        pods = self._pods(node.metadata.name)
        cpus = sum(pod.cpus for pod in pods if not (pod.uses_gpus or pod.is_daemon))
        return sum(pod.uses_gpus for pod in pods) + (cpus > BUSY_CPU_SHARE * node.cpus)

    def _set_drains(self, names: Collection[str], reason: str) -> None:
        """Drain nodes, or with no reason undrain them. One that is refused stops no other."""
        refusals = []
        for name in names:
            try:
                if node := self._set_taint(name, bool(reason)):
                    self._set_reason(node, reason)
            except SchedulerError as error:
                if error.is_unavailable:
                    raise
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def _set_taint(self, name: str, is_wanted: bool) -> Node | None:
        """Add or remove our taint, and return the node unless it has been deleted.

        A patch replaces everyone's taints, so it applies only to the version that was read.
        """
        for _ in range(PATCH_TRIES):
            node = self.api.get(_path(name), Node)
            if node is None or node.is_tainted == is_wanted:
                return node
            taints = [taint.model_dump() for taint in node.spec.taints if not taint.is_ours]
            taints += [{"key": TAINT_KEY, "effect": TAINT_EFFECT}] if is_wanted else []
            version = {"resourceVersion": node.metadata.resource_version}
            patch = {"metadata": version, "spec": {"taints": taints}}
            try:
                return self.api.patch(_path(name), Node, patch)
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT:
                    raise
        raise SchedulerError(
            f"others changed {name} during each of {PATCH_TRIES} tries to patch it"
        )

    def _set_reason(self, node: Node, reason: str) -> None:
        """Write the condition and an event. The condition is true unless the drain is temporary."""
        if reason == node.reason:
            return
        if not reason:
            status, code = "False", "ReturnedToService"
        elif reason.startswith(TEMPORARY_PREFIX):
            status, code = "False", "TemporarilyDrained"
        else:
            status, code = "True", "Drained"
        now, before = _timestamp(), node.condition(CONDITION)
        condition = {"type": CONDITION, "status": status, "reason": code, "message": reason}
        condition["lastHeartbeatTime"] = now
        if before is None or before.status != status:
            condition["lastTransitionTime"] = now
        patch = {"status": {"conditions": [condition]}}
        self.api.patch(f"{_path(node.metadata.name)}/status", ApiObject, patch)
        message = reason or f"the drain reason was {node.reason}"
        self._add_event(node, "Warning" if status == "True" else "Normal", code, message)

    def _add_event(self, node: Node, kind: str, code: str, message: str) -> None:
        name, uid, now = node.metadata.name, node.metadata.uid, _timestamp()
        event = {
            "metadata": {"generateName": f"{name}-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid},
            "source": {"component": "preflight"},
            "type": kind,
            "reason": code,
            "message": message,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            self.api.create(EVENTS, ApiObject, event)
        except SchedulerError as error:  # the drain stands, and the audit log has it
            log.warning("cannot record an event for %s: %s", name, error)


def _name_switches(domains: Sequence[str]) -> tuple[str, ...]:
    """Return a node's switches, its leaf first, or none if it lacks one of the labels.

    Each is named by its whole path, since every block may have a `rack-1`.
    """
    paths = ("/".join(domains[:depth]) for depth in range(len(domains), 0, -1))
    return tuple(paths) if all(domains) else ()


def _path(name: str) -> str:
    return f"{NODES}/{_checked(name)}"


def _checked(name: str) -> str:
    """Refuse a name that would change the meaning of a path or a selector."""
    if not re.fullmatch(NODE_NAME, name):
        raise SchedulerError(f"'{clip(name, 60)}' is not the name of one node")
    return name


def _timestamp() -> str:
    return f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
