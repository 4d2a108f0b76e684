"""Values that the API's examples share. They describe one node, whose port is down."""

TIME = "2026-01-05T10:00:00Z"
REPORT_ID, RUN_ID = "5b0e1f0c-6f0a-4c57-9d0e-3a1f6f1b2c4d", "0d9c7a52-3b1e-4f60-8a47-6c2e5b9f1d30"
MESSAGE = "port 1 is DOWN (Polling), expected ACTIVE"
REASON = f"rdma.link ionic_3: {MESSAGE}"

FINDING = {
    "check": "rdma.link",
    "status": "fail",
    "component": "ionic_3",
    "message": MESSAGE,
    "remedy": "Check the cable.",
}
REPORT = {
    "schema": 1,
    "id": REPORT_ID,
    "node": "n007",
    "time": TIME,
    "verdict": "fail",
    "findings": [FINDING],
}
BLOCKED = {"state": "blocked", "admit": False, "reasons": [REASON], "simulated": False}
DRAIN = {
    "node": "n007",
    "status": "drained",
    "reason": f"pf:{REASON}",
    "note": "it has yet to pass rdma.link",
    "since": TIME,
    "relapses": 0,
}
ENFORCING = {"time": TIME, "mode": "enforce", "reconciles": True}
BASIS = {"oldest": TIME, "newest": TIME, "unseen": [], "simulated": False}

# Examples of the parameters that many routes take. Other parameters declare their own.
PARAMETERS = {"name": "n007", "node": "n007", "nodes": "n[001-064]", "id": RUN_ID, "job": "4121"}
