"""Checks that a node with our taint can still run the pods that it needs in order to recover."""

from collections.abc import Iterator

from preflight.model.errors import PreflightError
from preflight.model.tolerations import Workload
from preflight_cli.doctor.context import Context
from preflight_cli.doctor.findings import DoctorFinding, fail, ok, skip, unknown

CHECK_API_SERVER = (
    "No node is at fault. Check the API server, and that the server has its Helm chart's role."
)
PART = "tolerations"


def check_tolerations(context: Context) -> Iterator[DoctorFinding]:
    """Check the agents', the GPU driver's and the device plugin's tolerations."""
    if (found := context.kubernetes) is None:
        return
    if isinstance(found, PreflightError):
        remedy = "Correct that, or any problem with `server` or `token`."
        yield unknown(PART, f"not checked: {found}", remedy)
        return
    if found.scheduler is None:
        yield skip(PART, "no server runs with --kubernetes, so no node is tainted")
        return
    if found.error:
        yield fail(
            "kubernetes", f"Preflight cannot list DaemonSets: {found.error}", CHECK_API_SERVER
        )
        yield unknown(PART, "not checked", "Fix `kubernetes` first.")
        return
    yield ok("kubernetes", "the API server answers")
    yield from (_check_workload(workload, found.taint) for workload in found.workloads)
    purposes = {workload.purpose for workload in found.workloads}
    remedy = f"If it runs in pods, make sure that they have {_toleration(found.taint)}."
    for purpose in ("agent", "device plugin"):
        if purpose not in purposes:
            yield unknown(PART, f"found no DaemonSet of the {purpose}", remedy)
    if "driver" not in purposes:
        # Beside a vendor's own device plugin, this is the usual way to install a driver.
        report = skip if "device plugin" in purposes else unknown
        yield report(PART, "found no pods that load the driver, so the hosts may load it", remedy)


def _check_workload(workload: Workload, taint: str) -> DoctorFinding:
    name = f"the {workload.purpose}'s {workload.kind} {workload.namespace}/{workload.name}"
    if workload.tolerates:
        return ok(PART, f"{name} tolerates {taint}")
    if workload.tolerates is None:
        module = f"modules.kmm.sigs.x-k8s.io -n {workload.namespace} {workload.name}"
        remedy = f"Make sure that `kubectl get {module} -o yaml` shows {_toleration(taint)}."
        return unknown(PART, f"cannot read {name}: {workload.error}", remedy)
    harm = "a drained node may never recover from a reboot"
    if workload.kind == "Module":
        harm = "KMM would unload the driver from a drained node"
    remedy = f"Add {_toleration(taint)} to {workload.set_in}."
    return fail(PART, f"{name} does not tolerate {taint}, so {harm}", remedy)


def _toleration(taint: str) -> str:
    key, _, effect = taint.partition(":")
    return f"the toleration {{key: {key}, operator: Exists, effect: {effect}}}"
