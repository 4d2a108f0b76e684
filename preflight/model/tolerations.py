"""Whether the pods that a Kubernetes node needs in order to recover tolerate Preflight's taint."""

from typing import Literal

from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.settings import SchedulerName

Purpose = Literal["agent", "driver", "device plugin"]


class Workload(Record):
    """A DaemonSet that a tainted node still needs, or the KMM Module that loads its GPU driver."""

    purpose: Purpose
    kind: Literal["DaemonSet", "Module"]
    namespace: str
    name: str
    tolerates: bool | None = Field(description="Null if it could not be read.")
    set_in: str = Field("", description="The field that its tolerations come from.")
    error: str | None = None


class Tolerations(Record):
    """Every such workload that was found. Only Kubernetes has any."""

    scheduler: SchedulerName | None
    taint: str = Field("", description="Its key and its effect, as `key:effect`.")
    workloads: list[Workload] = Field([])
    error: str | None = Field(None, description="Why the DaemonSets could not be listed.")
