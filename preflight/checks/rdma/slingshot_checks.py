"""HPE Slingshot's links."""

from preflight.checks.base import Node, NotApplicableError, Outcome, check, fail, ok
from preflight.checks.rdma.slingshot_probe import Interface
from preflight.machine.readings import known, need


def each_interface(node: Node) -> dict[str, Interface]:
    ignored = node.profile.rdma.ignore
    if used := {each.name: each for each in need(node.facts.slingshot) if each.name not in ignored}:
        return used
    raise NotApplicableError("no Slingshot interface found")


@check("rdma.slingshot", each_interface, reads="operstate and speed of each hsnN interface")
def slingshot(interface: Interface, node: Node) -> Outcome:
    """libfabric gives each rank the NIC nearest to it, so a job needs every one."""
    remedy = (
        f"Check its cable and switch port. If it is a spare, add {interface.name} to rdma.ignore."
    )
    if (state := need(interface.state)) not in ("up", "unknown"):
        return fail(f"is {state}, expected up", remedy)
    stated = node.profile.rdma.rate_gbps
    gbps = (need(interface.megabits) if stated else known(interface.megabits) or 0) / 1000
    fastest = max(known(other.megabits) or 0 for other in each_interface(node).values()) / 1000
    if 0 < gbps < (expected := stated or fastest):
        return fail(f"runs at {gbps:g} Gb/s, expected {expected:g}", remedy)
    return ok(f"is {state}")
