"""One example of each body, by the name of its shape. They tell of one node, whose port is down."""

from typing import Any

TIME = "2026-01-05T10:00:00Z"
REPORT_ID, RUN_ID = "5b0e1f0c-6f0a-4c57-9d0e-3a1f6f1b2c4d", "0d9c7a52-3b1e-4f60-8a47-6c2e5b9f1d30"
SEEN = "port 1 is DOWN (Polling), expected ACTIVE"
WHY = f"rdma.link ionic_3: {SEEN}"

PARAMETERS = {"count": "16", "name": "n007", "node": "n007", "nodes": "n[001-064]", "id": RUN_ID}
PARAMETERS |= {"job": "4121", "start": TIME}

_FINDING = {
    "check": "rdma.link",
    "status": "fail",
    "component": "ionic_3",
    "message": SEEN,
    "remedy": "Check the cable.",
}
_REPORT = {
    "schema": 1,
    "id": REPORT_ID,
    "node": "n007",
    "time": TIME,
    "verdict": "fail",
    "findings": [_FINDING],
}
_BLOCKED = {"state": "blocked", "admit": False, "reasons": [WHY], "simulated": False}
_RECEIPT = _BLOCKED | {"id": REPORT_ID, "mode": "enforce", "retest": False}
_NODE = _BLOCKED | {"name": "n007", "last_report": TIME, "hardware": "8 x MI300X"}
_DRAIN = {
    "node": "n007",
    "status": "drained",
    "reason": f"pf:{WHY}",
    "note": "it has yet to pass rdma.link",
    "since": TIME,
    "relapses": 0,
}
_RUN = {"id": RUN_ID, "time": TIME, "backend": "rccl", "bytes": 268435456}
_TESTS = [[1, "n1", "n2", "ok", 48.1], [1, "n3", "n4", "ok", 47.9]]
_FABRIC_RUN = _RUN | {
    "schema": 1,
    "nodes": ["n1", "n2", "n3", "n4"],
    "rails": [{"name": "ionic_0", "tests": _TESTS}],
}
_RUN_SUMMARY = _RUN | {
    "received": TIME,
    "job": "4121",
    "simulated": False,
    "nodes": "n[1-4]",
    "rounds": 1,
    "culprit_count": 0,
    "untested_count": 0,
    "blocked": "",
    "baseline": None,
}
_VERDICT = {
    "rounds": 1,
    "culprits": [],
    "inconclusive": [],
    "untested": [],
    "why_untested": {},
    "fallbacks": [],
    "passing": "n[1-4]",
    "failing": "",
    "rails": [],
    "baseline": None,
    "floor_gbs": None,
    "notes": [],
    "simulated": False,
}
_STRAGGLER = {
    "node": "n012",
    "component": "node",
    "metric": "allreduce.busbw",
    "loss_pct": 12.1,
    "value": 279.5,
    "expected": 318.0,
    "unit": "GB/s",
    "reference": "peers",
    "peers": 63,
    "confirmed": True,
}
_BUDGET = {
    "tripped_at": None,
    "cause": None,
    "window_seconds": 600,
    "in_window": 1,
    "window_limit": 2,
    "in_all": 1,
    "total_limit": 6,
}
_DRAINED = {"id": 41, "time": TIME, "kind": "drained", "node": "n007", "actor": "server"}
_JOB = {"job": "4121", "event": "refused", "time": TIME, "node": "n007", "received": TIME}
_DRIFT = {"group": "8 x MI300X", "subject": "ROCm", "expected": "6.4.1", "found": "6.3.2"}
_OFFENDER = {
    "node": "n007",
    "rank": 1,
    "state": "blocked",
    "risk": 1.0,
    "faults": 1,
    "relapses": 0,
    "reasons": ["rdma.link ionic_3 failed once, and has not cleared"],
    "latest": [
        {
            "node": "n007",
            "check": "rdma.link",
            "component": "ionic_3",
            "serial": "0690:81ff:fe36:a1b0",
            "reason": WHY,
            "began": TIME,
            "ended": None,
        }
    ],
}
_ENFORCING = {"time": TIME, "mode": "enforce", "reconciles": True}
_LAST_PAGE = {"next": None}

EXAMPLES: dict[str, Any] = {
    # What is sent.
    "Report": _REPORT,
    "LeaveRequest": {"report": _REPORT, "job": "4121"},
    "FabricRun": _FABRIC_RUN,
    "AdmissionQuestion": {"nodes": "n[001-064]", "unknown": "admit"},
    "SelectionQuestion": {"count": 16, "nodes": "n[001-064]", "min_busbw": 310},
    "JobQuestion": {"nodes": "n[001-064]", "start": TIME},
    "OffenderQuestion": {"nodes": "n[001-064]"},
    "ForecastQuestion": {"nodes": "n[001-064]", "bytes": 2**30, "checkpoint_seconds": 300},
    "Remark": {"by": "alice", "reason": "cable replaced"},
    "ForceableRemark": {"by": "alice", "reason": "cable replaced", "force": False},
    "TypedNames": {"nodes": "N007,n8"},
    "SilenceRequest": {"owner": "alice", "until": "2027-02-01T00:00:00Z", "check": "rdma.link"},
    "AcceptanceQuestion": {"nodes": "n[001-064]", "max_age": 604800},
    # What is answered.
    "Acceptance": {
        "verdict": "failed",
        "time": TIME,
        "version": "0.1.0",
        "hostlist": "n007",
        "max_age": 604800,
        "benchmarks": [],
        "nodes": [
            {
                "name": "n007",
                "verdict": "failed",
                "simulated": False,
                "last_report": TIME,
                "inventory": None,
                "checks_passed": 61,
                "rails_passed": [],
                "runs": [],
                "remarks": [
                    {
                        "kind": "failed",
                        "check": "rdma.link",
                        "component": "ionic_3",
                        "message": SEEN,
                    }
                ],
                "faults": [],
            }
        ],
        "drift": [],
        "basis": {"oldest": TIME, "newest": TIME, "unseen": [], "simulated": False},
    },
    "Receipt": _RECEIPT,
    "Leave": _RECEIPT | {"granted": True, "reason": f"pf:{WHY}"},
    "Admission": {"admit": False, "exclude": "n007", "draining": "", "nodes": {"n007": _BLOCKED}},
    "Selection": {
        "nodes": ["n005", "n006"],
        "hostlist": "n[005-006]",
        "refusal": None,
        "available": 63,
        "hardware": "8 x MI300X SPX, 8 NICs",
        "slowest": {"node": "n006", "metric": "gemm.bf16", "loss_pct": 0.2},
        "switches": ["leaf1"],
        "differ_in": [],
        "doubts": [],
        "left_out": [{"reason": "blocked: rdma.link", "count": 1, "nodes": "n007"}],
        "basis": {"oldest": TIME, "newest": TIME, "unseen": [], "simulated": False},
    },
    "MatchedNames": {"nodes": ["n007"], "unknown": {"n8": "n008"}},
    "NodePage": {"mode": "enforce", "budget_tripped": False, "nodes": [_NODE], "next": "n007"},
    "NodeDetail": {
        **_NODE,
        "results": [],
        "inventory": {"gpus": [{"pci": "0000:05:00.0", "model": "MI300X"}]},
        "findings": [_FINDING],
        "stragglers": [],
        "retest": False,
        "drain": _DRAIN,
        "silences": [],
        "retired": False,
    },
    "NodeStanding": {
        **_BLOCKED,
        **_ENFORCING,
        "last_report": TIME,
        "role": "agent",
        "may_report": True,
    },
    "NodeProfile": {"group": "mi300x", "digest": "9f2c41d7", "profile": {"gpu": {"count": 8}}},
    "HistoryPage": {"history": [{"received": TIME, "report": _REPORT}], "next": 1207},
    "Forecast": {
        "node_count": 64,
        "exclude": "n007",
        "bytes": 2**30,
        "allreduce": {
            "seconds": 0.0071,
            "busbw_gbs": 301.9,
            "latency_seconds": 0.00018,
            "ranks": 512,
            "backend": "rccl",
            "source": "an all-reduce on 63 nodes, at 2 KiB to 8 GiB",
            "cautions": [],
        },
        "slowest": [],
        "reliability": None,
        "basis": {"oldest": TIME, "newest": TIME, "unseen": [], "simulated": False},
    },
    "Slot": {"granted": True},
    "DrainPage": {
        **_ENFORCING,
        "slurm_trouble": None,
        "budget": _BUDGET,
        "drains": [_DRAIN],
        **_LAST_PAGE,
    },
    "AuditPage": {"audit": [_DRAINED | {"message": f"pf:{WHY}"}], "next": 41},
    "JobPage": {"jobs": [_JOB], **_LAST_PAGE},
    "Diagnosis": {
        "job": {"id": "4121", "user": "alice", "name": "train", "start": TIME, "end": None}
        | {"nodes": "n[001-064]", "node_count": 64, "run": 1, "runs": 1},
        "summary": "n007 stands out.",
        "stands_out": True,
        "exclude": "n007",
        "suspects": [
            {
                "node": "n007",
                "excluded": True,
                "signs": [{"kind": "changed", "check": "rdma.link", "message": WHY}],
            }
        ],
        "suspect_count": 1,
        "shared": [],
        "switch": None,
        "basis": {"oldest": TIME, "newest": TIME, "unseen": [], "simulated": False},
    },
    "StragglerPage": {"stragglers": [_STRAGGLER], "alerts": [], "comparisons": [], **_LAST_PAGE},
    "DriftPage": {"drift": [_DRIFT | {"nodes": "n[031-032]"}], **_LAST_PAGE},
    "OffenderPage": {
        "offenders": [_OFFENDER],
        "total": 1,
        "basis": {"oldest": TIME, "newest": TIME, "unseen": [], "simulated": False},
        **_LAST_PAGE,
    },
    "FabricReceipt": {"id": RUN_ID, "blocked": "", "verdict": _VERDICT},
    "FabricRunPage": {"runs": [_RUN_SUMMARY], **_LAST_PAGE},
    "FabricRunDetail": {"summary": _RUN_SUMMARY, "verdict": _VERDICT, "run": _FABRIC_RUN},
}
