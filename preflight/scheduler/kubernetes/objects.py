"""The fields that we read of Kubernetes' objects, and the names of our taint and condition."""

import re
from typing import Generic, TypeVar

from kubernetes.utils import parse_quantity
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

TAINT_KEY, TAINT_EFFECT = "preflight-unhealthy", "NoSchedule"
CONDITION = "PreflightUnhealthy"
# Partitions have names of their own, such as `amd.com/cpx_nps4` and `nvidia.com/mig-1g.10gb`.
_GPU_RESOURCE = re.compile(r"^(amd|nvidia)\.com/|gpu")


class ApiObject(BaseModel):
    """The base of everything that the API server sends. Other fields are ignored."""

    model_config = ConfigDict(frozen=True, alias_generator=to_camel)


T = TypeVar("T", bound=ApiObject)


class Status(ApiObject):
    """The body of an error."""

    message: str = ""


class ListMetadata(ApiObject):
    next_page: str = Field("", alias="continue")


class Page(ApiObject, Generic[T]):
    """One page of a collection."""

    metadata: ListMetadata
    items: list[T]


class Owner(ApiObject):
    kind: str
    name: str


class Metadata(ApiObject):
    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    owner_references: list[Owner] = []


class Taint(ApiObject):
    """A node's taint. It keeps its other fields, since we write other people's taints back."""

    model_config = ConfigDict(extra="allow")

    key: str
    effect: str

    @property
    def is_ours(self) -> bool:
        return (self.key, self.effect) == (TAINT_KEY, TAINT_EFFECT)


class Condition(ApiObject):
    type: str
    status: str
    message: str = ""


class NodeSpec(ApiObject):
    unschedulable: bool = False
    taints: list[Taint] = []


class NodeStatus(ApiObject):
    conditions: list[Condition] = []
    allocatable: dict[str, str] = {}


class Node(ApiObject):
    metadata: Metadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    @property
    def is_tainted(self) -> bool:
        """Whether it has our taint."""
        return any(taint.is_ours for taint in self.spec.taints)

    @property
    def is_ready(self) -> bool:
        """Whether it is Ready. As for kube-scheduler, a node with no such condition is."""
        ready = self.condition("Ready")
        return ready is None or ready.status == "True"

    @property
    def cpus(self) -> float:
        """How many CPUs its pods may request in all."""
        return _cpus(self.status.allocatable)

    @property
    def reason(self) -> str:
        """The drain reason in our condition, or an empty string."""
        return ours.message if (ours := self.condition(CONDITION)) else ""

    def condition(self, kind: str) -> Condition | None:
        """Return the condition of this type, if the node has one."""
        return next((each for each in self.status.conditions if each.type == kind), None)


class Resources(ApiObject):
    limits: dict[str, str] = {}  # a container that asks for a device must set its limit
    requests: dict[str, str] = {}


class Container(ApiObject):
    image: str = ""
    resources: Resources = Resources()


class Toleration(ApiObject):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class PodSpec(ApiObject):
    containers: list[Container] = []
    init_containers: list[Container] = []
    resource_claims: list[ApiObject] = []
    tolerations: list[Toleration] = []
    service_account_name: str = ""
    node_selector: dict[str, str] = {}


class Pod(ApiObject):
    metadata: Metadata
    spec: PodSpec

    @property
    def is_daemon(self) -> bool:
        """Whether it belongs to its node, as a DaemonSet's pod or a static pod does."""
        return any(owner.kind in ("DaemonSet", "Node") for owner in self.metadata.owner_references)

    @property
    def cpus(self) -> float:
        """How many CPUs it requests."""
        return sum(_cpus(container.resources.requests) for container in self.spec.containers)

    @property
    def uses_gpus(self) -> bool:
        """Whether it asks for a GPU or a part of one, or claims any device."""
        return bool(self.spec.resource_claims) or any(
            _GPU_RESOURCE.search(resource) and amount != "0"
            for container in (*self.spec.init_containers, *self.spec.containers)
            for resource, amount in container.resources.limits.items()
        )


def _cpus(resources: dict[str, str]) -> float:
    return float(parse_quantity(resources.get("cpu", "0")))  # type: ignore[no-untyped-call]
