"""The OpenAPI document and the `/docs` page."""

import re

import jsonschema_rs
import pytest

from preflight_server.app import feature_routers
from preflight_server.http.openapi import collect_examples
from tests.support.server import Server

EXAMPLES = collect_examples(feature_routers())


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("described")) as server:
        return server.client().get("/openapi.json").json()


def operations(document):
    paths = document["paths"]
    return [(method, path, paths[path][method]) for path in paths for method in paths[path]]


def body_schema(body):
    return body.get("content", {}).get("application/json", {}).get("schema", {})


def body_example(document, body):
    name = body_schema(body)["$ref"].rpartition("/")[2]
    return document["components"]["schemas"][name]["examples"][0]


def validate(document, schema, value):
    jsonschema_rs.validate(schema | {"components": document["components"]}, value)


def test_every_body_has_an_example_that_fits_its_schema(document):
    shown = []
    for _, path, operation in operations(document):
        successes = [body for status, body in operation["responses"].items() if status < "300"]
        for body in filter(None, [operation.get("requestBody"), *successes]):
            if path.startswith("/api/") and "application/gzip" not in body["content"]:
                shown.append(body_example(document, body))
                validate(document, body_schema(body), shown[-1])
    assert [name for name, example in EXAMPLES.items() if example not in shown] == []


@pytest.mark.usefixtures("db")
def test_each_routes_examples_make_a_request_that_is_answered_as_described(server, document):
    for method, path, operation in operations(document):
        given = {p["name"]: p["example"] for p in operation.get("parameters", ()) if "example" in p}
        body = operation.get("requestBody") and body_example(document, operation["requestBody"])
        answer = server.operator.request(method, path.format(**given), params=given, json=body)
        assert answer.is_success, (method, path, answer.text)
        if schema := body_schema(operation["responses"][str(answer.status_code)]):
            validate(document, schema, answer.json())


def test_real_error_responses_are_described(server, document):
    agent = server.client(server.token("agent", "other"))
    server.post("n001", id=EXAMPLES["Report"]["id"])
    reports = "post", "/api/v1/reports"
    attempts = {
        401: (server.client(), *reports, {}),
        403: (agent, "get", "/metrics", {}),
        404: (server.operator, "post", "/api/v1/nodes/{name}/release", {}),
        409: (server.operator, *reports, {"json": EXAMPLES["Report"]}),
        422: (server.operator, "post", "/api/v1/fabric-runs", {"json": {}}),
    }
    for status, (client, method, path, options) in attempts.items():
        answer = client.request(method, path.format(name="n999"), **options)
        assert answer.status_code == status
        described = document["paths"][path][method]["responses"][str(status)]
        assert body_schema(described)["$ref"].endswith("/Refusal")
        validate(document, body_schema(described), answer.json())
    assert "ValidationError" not in str(document)


def test_operation_ids_are_unique_and_follow_from_the_route(document):
    ids = {operation["operationId"]: operation for _, _, operation in operations(document)}
    assert len(ids) == len(operations(document))
    assert ids["put_nodes_name_bench_slot"]["tags"] == ["Agents"]
    assert {"413", "429", "503"} < ids["post_reports"]["responses"].keys()


def test_the_docs_page_needs_no_token_fetches_nothing_and_shows_every_route(server, document):
    page = server.client().get("/docs")
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none'")
    anchors = set(re.findall(r' id="(.*?)"', page.text))
    targets = set(re.findall(r' (?:href|src)="(.*?)"', page.text))
    assert targets - {f"#{anchor}" for anchor in anchors} == {"data:,", "openapi.json"}
    assert {operation["operationId"] for _, _, operation in operations(document)} <= anchors
    assert "Check the cable." in page.text
