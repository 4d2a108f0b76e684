"""Reads JSON request bodies, all with one parser and so with one limit on nesting."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from preflight.model.record import Record

Shape = TypeVar("Shape", bound=Record)

MAX_DEPTH = 200  # the parser's own


class JsonRoute(APIRoute):
    """A route whose body is parsed by pydantic's JSON parser rather than Python's."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            return await handle(_JsonRequest(request.scope, request.receive))

        return handler


class _JsonRequest(Request):
    async def json(self) -> Any:
        try:
            return from_json(await self.body())
        except ValueError as error:
            raise _invalid_json(str(error)) from None


def openapi_body(shape: str) -> dict[str, Any]:
    """Return the OpenAPI description of a body that a route reads for itself.

    Such a route parses its body outside the event loop.
    """
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{shape}"}}}
    return {"requestBody": {"required": True, "content": content}}


async def read_body(request: Request, limit_mib: int | None = None) -> bytes:
    """Read a request's body.

    `limit_mib` raises the size limit. Give it only after the caller's token has been checked.
    """
    if limit_mib:
        request.state.caller.body_limit_mib = limit_mib
    try:
        return await request.body()
    except ClientDisconnect as error:
        raise HTTPException(400, "body: the sender disconnected") from error


def parse_body(shape: type[Shape], body: bytes) -> Shape:
    """Parse a body into a model, or raise an error that becomes a 422 response."""
    try:
        return shape.model_validate_json(body)
    except ValidationError as invalid:
        first = invalid.errors(include_url=False, include_input=False)[0]
        if first["type"] == "json_invalid":
            raise _invalid_json(first["ctx"]["error"]) from None
        raise to_request_error("body", invalid) from None


def to_request_error(location: str, invalid: ValidationError) -> RequestValidationError:
    """Convert pydantic's error to FastAPI's. `location` is "body" or "query"."""
    errors = invalid.errors(include_url=False, include_input=False)
    return RequestValidationError([error | {"loc": (location, *error["loc"])} for error in errors])


def _invalid_json(cause: str) -> HTTPException:
    if cause.startswith("recursion limit"):
        return HTTPException(422, f"body: nested more than {MAX_DEPTH} levels deep")
    return HTTPException(422, f"body: not JSON: {cause}")
