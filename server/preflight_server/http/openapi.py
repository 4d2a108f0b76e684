"""Adds to FastAPI's description of the routes what it cannot see: refusals, tags and examples."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from preflight.model.report import Record
from preflight_server.http.examples import PARAMETERS
from preflight_server.http.routing import API_PREFIX, FeatureRouter

Json = dict[str, Any]

INTRODUCTION = (
    "Which nodes are fit to run a job, and if not, which part is at fault. "
    "Send a token from `preflight token create` as `Authorization: Bearer TOKEN`. "
    "Lists are paged: pass a page's `next` as `cursor`."
)
# Status: what it means, and an example.
REFUSALS = {
    "400": ("The body cannot be read", "body: the sender hung up"),
    "401": ("No token, or one that is unknown or revoked", "a token is required"),
    "403": ("The token's role or nodes do not allow it", "this needs an operator's token"),
    "404": ("There is no such node, job or run", "name: n999 has never reported"),
    "408": ("The body came too slowly", "body: not all here after 60 s"),
    "409": ("The id belongs to something else", "id: already used by another node's report"),
    "413": ("The body is too large", "body: larger than the limit of 4 MiB"),
    "422": ("A field or parameter is invalid", "limit: Input should be a valid integer"),
    "429": ("Too many requests: wait as Retry-After says", "rate: more than 100 requests a second"),
    "503": ("The server is busy, or its database is away or full", "the database is busy"),
}
HEADERS = {"401": "WWW-Authenticate", "429": "Retry-After", "503": "Retry-After"}
WITH_AN_ID = re.compile("/(reports|fabric-runs|leave)$")


class Refusal(Record):
    """Nothing was stored."""

    detail: str = Field(description="The field at fault, if there is one, and the cause.")


def examples_in(routers: Sequence[FeatureRouter]) -> dict[str, object]:
    """Returns the features' examples, by the name of the shape."""
    return {shape.__name__: each for router in routers for shape, each in router.examples.items()}


def complete(document: Json, routers: Sequence[FeatureRouter]) -> Json:
    """Adds the introduction, headings, examples and error responses to the description."""
    tags, examples = sorted({router.tag for router in routers}), examples_in(routers)
    document["info"]["description"] = INTRODUCTION
    document["tags"] = [{"name": name, "description": text} for _, name, text in tags]
    shapes = document["components"]["schemas"]
    for fastapis_own in ("HTTPValidationError", "ValidationError"):
        shapes.pop(fastapis_own, None)
    shapes["Refusal"] = Refusal.model_json_schema()
    for name, shape in shapes.items():
        # FastAPI makes two of a shape that differs between a request and an answer.
        if example := examples.get(name.partition("-")[0]):
            shape["examples"] = [example]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _complete_operation(method, path.removeprefix(API_PREFIX), operation)
    return document


def _complete_operation(method: str, path: str, operation: Json) -> None:
    # Generated clients name their methods by this, so it rests on nothing that could be renamed.
    operation["operationId"] = "_".join([method, *re.findall(r"[a-z]+", path)])
    for parameter in operation.get("parameters", ()):
        own = parameter["schema"].get("examples")
        if example := own[0] if own else PARAMETERS.get(parameter["name"]):
            parameter["example"] = example
    answers = operation["responses"]
    if "200" in answers and "201" in answers:  # a repeat gets the same answer as the first
        answers["200"]["content"] = answers["201"]["content"]
    answers |= {status: _refusal(status) for status in _statuses(method, path, operation)}
    operation["responses"] = dict(sorted(answers.items()))


def _statuses(method: str, path: str, operation: Json) -> list[str]:
    has_body, needs_token = "requestBody" in operation, "security" in operation
    applies = {
        "400": has_body,
        "401": needs_token,
        "403": needs_token,
        "404": "{" in path,
        "408": has_body,
        "409": method == "post" and WITH_AN_ID.search(path),
        "413": has_body,
        "422": has_body or "parameters" in operation,
        "429": needs_token,
    }
    return [status for status in REFUSALS if applies.get(status, True)]


def _refusal(status: str) -> Json:
    meaning, example = REFUSALS[status]
    body = {"schema": {"$ref": "#/components/schemas/Refusal"}, "example": {"detail": example}}
    answer: Json = {"description": meaning, "content": {"application/json": body}}
    if header := HEADERS.get(status):
        answer["headers"] = {header: {"schema": {"type": "string"}}}
    return answer
