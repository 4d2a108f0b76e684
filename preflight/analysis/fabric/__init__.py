"""Finds the node, NIC or switch at fault from tests between pairs of nodes.

    fault_model  the parts that a test passes through, and the odds that each is faulty
    evidence     which tests on one rail are bad, and what that says about each part
    planner      which pairs to test next
    findings     what is reported about nodes, switches and the fabric as a whole
    attribution  the verdict on a whole run
    coverage     the rails on which each node of a delivery has passed

A test is *bad* if it was slow, failed or gave a wrong sum. A part is a *suspect* if it is more
likely faulty than not, and its fault is *proven* once the odds are high enough to report it. A bad
test that no suspect explains is a *stray*.
"""
