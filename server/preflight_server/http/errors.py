"""Turns errors into responses, `{"detail": "<field>: <cause>"}`, that never echo the input."""

import logging
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from preflight.model.base_record import clip
from preflight.model.questions.common import NotOnRecordError, QuestionError
from preflight_server.http.report_queue import BusyError
from preflight_server.ingest.reports import ReusedIdError, UnknownReportError
from preflight_server.store.database import UnavailableError

EXPECTED_ERRORS = (
    HTTPException,
    RequestValidationError,
    QuestionError,
    ReusedIdError,
    UnknownReportError,
    BusyError,
    UnavailableError,
)
SHOWN_ERRORS = 5

log = logging.getLogger(__name__)


def install_error_handlers(app: FastAPI) -> None:
    """Make the application answer each expected error with an error response."""

    async def handle(request: Request, error: Exception) -> JSONResponse:
        return error_response(request, error)

    for kind in EXPECTED_ERRORS:
        app.add_exception_handler(kind, handle)


def error_response(request: Request, error: Exception) -> JSONResponse:
    """Build the JSON response for an expected error."""
    status, detail, headers = describe_error(request, error)
    return JSONResponse({"detail": detail}, status, headers)


def describe_error(request: Request, error: Exception) -> tuple[int, str, Mapping[str, str] | None]:
    """Return the HTTP status, the message and any headers for an expected error."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, error.headers
    if isinstance(error, RequestValidationError):
        return 422, "; ".join(map(_describe_invalid_field, error.errors()[:SHOWN_ERRORS])), None
    if isinstance(error, QuestionError):
        return 404 if isinstance(error, NotOnRecordError) else 422, str(error), None
    if isinstance(error, ReusedIdError | UnknownReportError):
        return 409, str(error), None
    _log_once(str(error), minute=time.monotonic() // 60)
    # The cause may name the database's host and user, so only a known caller is shown it.
    caller = getattr(request.state, "caller", None)
    is_private = error.__cause__ and not (caller and caller.bearer)
    detail = "the database failed; see the server's log" if is_private else str(error)
    return 503, detail, {"Retry-After": "5"}


def unknown_token_error(was_sent: bool = True) -> HTTPException:
    """Build the 401 error for a missing or unknown token."""
    cause = "this server does not know that token" if was_sent else "a token is required"
    return HTTPException(401, cause, headers={"WWW-Authenticate": "Bearer"})


@lru_cache(maxsize=16)
def _log_once(message: str, minute: float) -> None:
    """Log a message at most once a minute. The cache remembers it under `minute`."""
    log.error("%s", message)


def _describe_invalid_field(error: Mapping[str, Any]) -> str:
    if isinstance(error.get("input"), bytes):
        return "body: send it with Content-Type: application/json"
    field = ".".join(map(str, error["loc"][1:])) or error["loc"][0]
    problem = f"{field}: {error['msg'].removeprefix('Value error, ')}"
    return clip(problem.encode(errors="replace").decode())
