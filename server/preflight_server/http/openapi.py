"""Adds error responses, headings and examples to the OpenAPI document that FastAPI generates."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from preflight.model.record import Record
from preflight_server.http.examples import PARAMETERS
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
    "409": ("The id is already in use", "id: already used by another node's report"),
    "413": ("The body is too large", "body: larger than the limit of 4 MiB"),
    "422": ("A field or parameter is invalid", "limit: Input should be a valid integer"),
    "429": ("Too many requests: wait as Retry-After says", "rate: more than 100 requests a second"),
    "503": ("The server is busy, or its database is down or full", "the database is busy"),
}
HEADERS = {"401": "WWW-Authenticate", "429": "Retry-After", "503": "Retry-After"}
IDEMPOTENT_PATHS = re.compile("/(reports|fabric-runs|leave)$")


class Refusal(Record):
    """An error response. Nothing was stored."""

    detail: str = Field(description="The field at fault, if there is one, and the cause.")


def collect_examples(routers: Sequence[FeatureRouter]) -> dict[str, object]:
    """Return the features' examples, by model name."""
    return {
        shape.__name__: example for router in routers for shape, example in router.examples.items()
    }


def complete_document(document: Json, routers: Sequence[FeatureRouter]) -> Json:
    """Add the introduction, headings, examples and error responses to the document."""
    tags, examples = sorted({router.tag for router in routers}), collect_examples(routers)
    document["info"]["description"] = INTRODUCTION
    document["tags"] = [{"name": name, "description": text} for _, name, text in tags]
    shapes = document["components"]["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):
        shapes.pop(unused, None)
    shapes["Refusal"] = Refusal.model_json_schema()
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
    responses |= {
        status: _error_response(status) for status in _error_statuses(method, path, operation)
    }
    operation["responses"] = dict(sorted(responses.items()))


def _error_statuses(method: str, path: str, operation: Json) -> list[str]:
    has_body, needs_token = "requestBody" in operation, "security" in operation
    applies = {
        "400": has_body,
        "401": needs_token,
        "403": needs_token,
        "404": "{" in path,
        "408": has_body,
        "409": method == "post" and IDEMPOTENT_PATHS.search(path),
        "413": has_body,
        "422": has_body or "parameters" in operation,
        "429": needs_token,
    }
    return [status for status in ERROR_RESPONSES if applies.get(status, True)]


def _error_response(status: str) -> Json:
    meaning, example = ERROR_RESPONSES[status]
    body = {"schema": {"$ref": "#/components/schemas/Refusal"}, "example": {"detail": example}}
    response: Json = {"description": meaning, "content": {"application/json": body}}
    if header := HEADERS.get(status):
        response["headers"] = {header: {"schema": {"type": "string"}}}
    return response
