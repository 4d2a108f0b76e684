"""Serves the API reference: /openapi.json, and /docs, a page with no script that loads nothing.

It adds error responses, headings and examples to the document that FastAPI generates.
"""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape
from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.heartbeat import Heartbeat
from preflight.model.snapshots import SnapshotUpload
from preflight_server.http.routing import API_PREFIX, FeatureRouter

Json = dict[str, Any]

INTRODUCTION = (
    "This API tells you whether nodes are fit to run a job, and if not, which part is at fault. "
    "Send a token from `preflight token create` as `Authorization: Bearer TOKEN`. "
    "Lists are paged: pass a page's `next` as `cursor`."
)
# For each HTTP status, its meaning and an example of `detail`.
ERROR_RESPONSES = {
    "400": ("The body cannot be read", "body: the sender disconnected"),
    "401": ("The token is missing, unknown or revoked", "a token is required"),
    "403": ("The token does not allow this", "this request needs an operator's token"),
    "404": ("There is no such node, job or run", "name: n999 has never reported"),
    "408": ("The body arrived too slowly", "body: still incomplete after 60 s"),
    "409": (
        "The id is in use, or `same_as` is not stored",
        "id: already used by another node's report",
    ),
    "413": ("The body is too large", "body: larger than the limit of 4 MiB"),
    "422": ("A field or parameter is invalid", "limit: Input should be a valid integer"),
    "429": ("Too many requests: wait as Retry-After says", "rate: more than 100 requests a second"),
    "503": ("The server is busy, or its database is down or full", "the database is busy"),
}
ERROR_HEADERS = {"401": "WWW-Authenticate", "429": "Retry-After", "503": "Retry-After"}
IDEMPOTENT_PATHS = re.compile("/(reports|heartbeats|fabric-runs|leave)$")

PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
}
LIMITS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "maxLength": "up to {} characters",
    "maxItems": "up to {} items",
    "maxProperties": "up to {} keys",
}

# Values that the features' examples share. They describe one node, whose port is down.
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


class Refusal(Record):
    """An error response. Nothing was stored."""

    detail: str = Field(description="The field at fault, if there is one, and the cause.")


def add_docs(app: FastAPI, routers: Sequence[FeatureRouter]) -> None:
    """Serve /openapi.json and /docs. Each is built on its first request."""
    generate = app.openapi
    document = cache(lambda: _complete_document(generate(), routers))
    page = cache(lambda: _render(document()))
    app.openapi = document  # type: ignore[method-assign]  # FastAPI's own way to extend it

    @app.get("/docs", include_in_schema=False)
    def get_docs() -> HTMLResponse:
        return HTMLResponse(page(), headers=PAGE_HEADERS)


def collect_examples(routers: Sequence[FeatureRouter]) -> dict[str, object]:
    """Return the features' examples, by model name."""
    return {shape.__name__: body for router in routers for shape, body in router.examples.items()}


def _complete_document(document: Json, routers: Sequence[FeatureRouter]) -> Json:
    """Add the introduction, headings, examples and error responses to the document."""
    tags, examples = sorted({router.tag for router in routers}), collect_examples(routers)
    document["info"]["description"] = INTRODUCTION
    document["tags"] = [{"name": name, "description": text} for _, name, text in tags]
    shapes = document["components"]["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):
        shapes.pop(unused, None)
    shapes["Refusal"] = Refusal.model_json_schema()
    for model in (Heartbeat, SnapshotUpload):  # their routes parse them, so FastAPI lists neither
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        shapes |= schema.pop("$defs") | shapes | {model.__name__: schema}
    for name, shape in shapes.items():
        # FastAPI lists a model twice, as X-Input and X-Output, if the two differ.
        if example := examples.get(name.partition("-")[0]):
            shape["examples"] = [example]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _complete_operation(method, path.removeprefix(API_PREFIX), operation)
    return document


def _complete_operation(method: str, path: str, operation: Json) -> None:
    # Generated clients name their methods by this, so it must not use a Python name.
    operation["operationId"] = "_".join([method, *re.findall(r"[a-z]+", path)])
    for parameter in operation.get("parameters", ()):
        declared = parameter["schema"].get("examples")
        if example := declared[0] if declared else PARAMETERS.get(parameter["name"]):
            parameter["example"] = example
    responses = operation["responses"]
    if "200" in responses and "201" in responses:  # a repeat gets the same answer as the first
        responses["200"]["content"] = responses["201"]["content"]
    for status in _error_statuses(method, path, operation):
        responses[status] = _error_response(status)
    operation["responses"] = dict(sorted(responses.items()))


def _error_statuses(method: str, path: str, operation: Json) -> list[str]:
    has_body, needs_token = "requestBody" in operation, "security" in operation
    applies = {
        **dict.fromkeys(("400", "408", "413"), has_body),
        **dict.fromkeys(("401", "403", "429"), needs_token),
        "404": "{" in path,
        "409": method == "post" and IDEMPOTENT_PATHS.search(path),
        "422": has_body or "parameters" in operation,
    }
    return [status for status in ERROR_RESPONSES if applies.get(status, True)]


def _error_response(status: str) -> Json:
    meaning, example = ERROR_RESPONSES[status]
    body = {"schema": {"$ref": "#/components/schemas/Refusal"}, "example": {"detail": example}}
    response: Json = {"description": meaning, "content": {"application/json": body}}
    if header := ERROR_HEADERS.get(status):
        response["headers"] = {header: {"schema": {"type": "string"}}}
    return response


def _render(document: Json) -> str:
    shapes = document["components"]["schemas"]

    def format_example(schema: Json) -> str:
        examples = shapes.get(_referenced_name(schema), {}).get("examples")
        return json.dumps(examples[0], indent=2) if examples else ""

    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    templates.filters |= {
        "kind": _format_type,
        "limits": _format_limits,
        "prose": _format_prose,
        "example": format_example,
    }
    operations = [
        operation | {"method": method.upper(), "path": path}
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    return templates.get_template("docs_page.html").render(
        document, operations=operations, shapes=dict(sorted(shapes.items())), errors=ERROR_RESPONSES
    )


def _referenced_name(schema: Json) -> str:
    return str(schema.get("$ref", "").rpartition("/")[2])


def _format_type(schema: Json) -> Markup:
    """Describe a schema's type in a few words, with a link to any model that it names."""
    if name := _referenced_name(schema):
        return Markup('<a href="#{0}">{0}</a>').format(name)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return Markup(" or ").join(map(_format_type, choices))
    if "enum" in schema or "const" in schema:
        return escape(" | ".join(map(json.dumps, schema.get("enum") or [schema["const"]])))
    if "prefixItems" in schema:
        return "[" + Markup(", ").join(map(_format_type, schema["prefixItems"])) + "]"
    if "items" in schema:
        return "list of " + _format_type(schema["items"])
    values = [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]
    if typed := [value for value in values if isinstance(value, dict)]:
        return "map of " + _format_type(typed[0])
    return escape(schema.get("format") or schema.get("type", "anything"))


def _format_limits(schema: Json) -> str:
    phrases = [
        phrase.format(f"{variant[key]:,}".removesuffix(".0"))
        for variant in (schema, *schema.get("anyOf", ()))
        for key, phrase in LIMITS.items()
        if key in variant and abs(variant[key]) < 2**53  # larger is a type's own limit
    ]
    if schema.get("default") not in (None, "", [], {}):
        phrases.append(f"default {json.dumps(schema['default'])}")
    return ", ".join(phrases)


def _format_prose(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
