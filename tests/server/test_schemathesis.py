"""No request, valid or not, makes the server fail or answer other than /openapi.json says.

For a deeper search: FUZZ_EXAMPLES=40 pytest --all -s tests/server/test_schemathesis.py
"""

import os
from collections import Counter
from uuid import UUID

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from preflight_server.http.openapi import PARAMETERS, RUN_ID
from tests.support.fabric_runs import run_json
from tests.support.reports import busbw, finding
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("db")]

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 3))  # for each operation, valid and invalid each
CHECKS = [not_a_server_error, response_schema_conformance]
NODES = [f"n{number:03}" for number in range(1, 9)]
# What a database or a float cannot hold, which a short random search would seldom try.
EXTREME_VALUES = "a\0b", "9" * 400, str(2**63 - 1), str(2**63), "nan"


@pytest.fixture
def server(tmp_path):
    """With a failed check, a straggler, jobs, and a fabric run that blames a node."""
    job = {"job": "7", "event": "start", "time": "2026-01-05T10:00:00Z"}
    with Server(tmp_path, rate_limit=0, mode="enforce") as running:
        for node in NODES:
            running.post(
                node,
                findings=[finding("fail" if node == "n007" else "pass")],
                measurements=[busbw(200 if node == "n002" else 300)],
                jobs=[job],
            )
        run = run_json(slow=["n003"], id=RUN_ID)
        assert running.operator.post("/api/v1/fabric-runs", json=run).json()["blocked"] == "n003"
        yield running


@pytest.fixture
def session(server):
    with requests.Session() as opened:
        opened.trust_env = False
        yield opened


def use_known_names(case, number):
    """Give a request known names and a new id, so that it gets past the 404 and the 409."""
    for key in case.path_parameters or ():
        case.path_parameters[key] = PARAMETERS[key]
    body = case.body if isinstance(case.body, dict) else {}
    report = body.get("report", body)
    if isinstance(report, dict) and "node" in report:
        report |= {"node": PARAMETERS["node"], "id": str(UUID(int=number, version=4))}


def test_generated_requests_get_responses_that_match_the_schema(server, session):
    schema = schemathesis.openapi.from_dict(server.operator.get("/openapi.json").json())
    token = {"Authorization": server.operator.headers["Authorization"]}
    statuses = Counter()

    def fuzz(operation, mode):
        # The server remembers each request, so a failure cannot be replayed to shrink it.
        @settings(
            max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
        )
        @given(operation.as_strategy(mode, headers=token), st.booleans())
        def ask(case, keeps_random_names):
            if not keeps_random_names:
                use_known_names(case, statuses.total())
            response = case.call(server.url, session, token, timeout=60)
            statuses[response.status_code] += 1
            case.validate_response(response, CHECKS)

        ask()

    for result in schema.get_all_operations():
        operation = result.ok()
        fuzz(operation, GenerationMode.POSITIVE)
        if operation.body or operation.query or operation.path_parameters:
            fuzz(operation, GenerationMode.NEGATIVE)
    server.analyse()  # what was stored must not break the work that follows a request

    print(f"{statuses.total()} requests: {dict(sorted(statuses.items()))}")
    assert {200, 201, 422} <= statuses.keys()
    assert not {401, 403, 429} & statuses.keys()


def test_no_extreme_parameter_value_causes_a_server_error(server):
    for path, operations in server.operator.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            for parameter in operation.get("parameters", ()):
                for value in EXTREME_VALUES:
                    in_path, query = dict(PARAMETERS), {"nodes": "n007"}
                    (in_path if parameter["in"] == "path" else query)[parameter["name"]] = value
                    url = path.format(**in_path).replace("\0", "%00")
                    response = server.operator.request(method, url, params=query)
                    assert response.status_code in (200, 404, 422), (method, url, query)
