"""The router that each feature declares its routes on, and how they read parameters and bodies.

All bodies go through one JSON parser, and so have one limit on nesting.
"""

import inspect
from collections.abc import Callable, Container, Coroutine, Mapping
from types import ModuleType
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import Strict, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from preflight.model.base_record import NODE_NAME, Record
from preflight.model.discovery import import_submodules
from preflight.model.questions.common import HostList

API_PREFIX = "/api/v1"
MAX_DEPTH = 200  # the JSON parser's own limit on nesting

T = TypeVar("T")
Shape = TypeVar("Shape", bound=Record)
Function = TypeVar("Function", bound=Callable[..., Record])

NodeNameParam = Annotated[str, Path(pattern=NODE_NAME)]
OptionalNodeName = Annotated[str | None, Query(pattern=NODE_NAME)]
PageLimit = Annotated[int, Query(ge=1, le=1000)]
PageCursor = Annotated[int | None, Query(ge=0, lt=2**63, description="The previous page's `next`")]


# A URL has no arrays, so there a host list is one string.
_TYPE_IN_URL: dict[object, object] = {HostList: str, HostList | None: str | None}


class Tag(NamedTuple):
    """A heading in the API reference."""

    order: int
    name: str
    description: str


class _JsonRoute(APIRoute):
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


class FeatureRouter(APIRouter):
    """One feature's routes, with their heading and an example of each body that they carry."""

    def __init__(
        self, tag: Tag, access: Callable[..., object] | None = None, prefix: str = API_PREFIX
    ) -> None:
        """Create a router. `access` checks the token for every route; without it, each must."""
        checks = [Depends(access)] if access else []
        super().__init__(
            prefix=prefix, tags=[tag.name], dependencies=checks, route_class=_JsonRoute
        )
        self.tag = tag
        self.examples: Mapping[type[Record], object] = {}

    def question(self, path: str) -> Callable[[Function], Function]:
        """Serve a function by both GET and POST, and return it unchanged for pages to call.

        Its parameter `question` is the request model: GET reads that from the query, and POST from
        the body. Its other parameters are read as in any FastAPI route.
        """

        def serve(function: Function) -> Function:
            by_body = inspect.signature(function)
            parameters = dict(by_body.parameters)
            question = parameters["question"]
            reader = _query_reader(question.annotation, exclude=parameters)
            parameters["question"] = question.replace(
                annotation=Annotated[question.annotation, Depends(reader)]
            )
            by_query = by_body.replace(parameters=list(parameters.values()))
            for method, signature, description in (
                ("get", by_query, inspect.getdoc(function)),
                ("post", by_body, "The same as GET, for a host list too long for a URL."),
            ):
                self.add_api_route(
                    path,
                    _json_endpoint(function, signature),
                    methods=[method],
                    name=f"{method}_{path.rpartition('/')[2]}",
                    description=description,
                    response_model=signature.return_annotation,
                )
            return function

        return serve


def modules_with_routers(package: ModuleType) -> list[ModuleType]:
    """Import the modules of a package, and return those that have a `router`."""
    return [module for module in import_submodules(package.__name__) if hasattr(module, "router")]


def paginate(items: list[T], limit: int, cursor: int | None) -> tuple[list[T], int | None]:
    """Return one page of a list, and the cursor of the next page if there is one."""
    end = (cursor or 0) + limit
    return items[cursor:end], end if items[end:] else None


def openapi_body(shape: str) -> dict[str, Any]:
    """Return the OpenAPI entry of a body that its route parses itself, outside the event loop."""
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{shape}"}}}
    return {"requestBody": {"required": True, "content": content}}


async def read_body(request: Request, limit_mib: int | None = None) -> bytes:
    """Read a request's body. Raise its limit to `limit_mib` only after checking the token."""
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
        raise _to_request_error("body", invalid) from None


def _json_endpoint(
    function: Callable[..., Record], signature: inspect.Signature
) -> Callable[..., Response]:
    def endpoint(**arguments: object) -> Response:
        # Given the model itself, FastAPI would go to another thread to validate it again.
        return Response(function(**arguments).model_dump_json(), media_type="application/json")

    endpoint.__signature__ = signature  # type: ignore[attr-defined]
    return endpoint


def _query_reader(model: type[Record], exclude: Container[str]) -> Callable[..., object]:
    """Return a dependency that has one query parameter for each of the model's fields."""

    async def read(**values: object) -> Record:
        try:
            return model.model_validate(values)
        except ValidationError as invalid:  # from a rule that involves several fields
            raise _to_request_error("query", invalid) from None

    fields = model.model_fields.items()
    parameters = [_query_parameter(name, field) for name, field in fields if name not in exclude]
    read.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return read


def _query_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kind = _TYPE_IN_URL.get(field.annotation, field.annotation)
    limits = [limit for limit in field.metadata if not isinstance(limit, Strict)]  # a query is text
    query = Query(description=field.description, examples=field.examples)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else field.default,
        annotation=Annotated[(kind, *limits, query)],
    )


def _to_request_error(location: str, invalid: ValidationError) -> RequestValidationError:
    """Convert pydantic's error to FastAPI's. `location` is "body" or "query"."""
    errors = invalid.errors(include_url=False, include_input=False)
    return RequestValidationError([error | {"loc": (location, *error["loc"])} for error in errors])


def _invalid_json(cause: str) -> HTTPException:
    if cause.startswith("recursion limit"):
        return HTTPException(422, f"body: nested more than {MAX_DEPTH} levels deep")
    return HTTPException(422, f"body: not JSON: {cause}")
