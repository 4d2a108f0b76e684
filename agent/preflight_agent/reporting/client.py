"""The HTTP client for the server's API, used by the agent and the command line."""

import re
import ssl
import stat
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import SecretStr, ValidationError

from preflight.model.api import Receipt
from preflight.model.base_record import Record, clip
from preflight.model.errors import PreflightError
from preflight.model.report import Report
from preflight.model.settings import DEFAULT_PORT, Settings
from preflight_agent.hooks.admission import CONNECTION_CLOSED, explain_tls_error, tls_context

RecordT = TypeVar("RecordT", bound=Record)

TIMEOUT_SECONDS = 15
KEEPALIVE_SECONDS = 240  # less than the server's. A TLS handshake costs it more than a heartbeat
MAX_RETRY_AFTER_SECONDS = 3600
MAX_TOKEN_LENGTH = 16 << 10
CHECK_ADDRESS_ADVICE = "check the address and the port in --server or PREFLIGHT_SERVER"


class ResponseError(PreflightError):
    """The server answered with an error status. `retry_after` is in seconds."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class RejectedError(ResponseError):
    """The server rejected the request itself, so sending it again will not help."""


class NotFoundError(ResponseError):
    """The server has the route, but no such node, job or run."""


class TlsError(PreflightError):
    """The TLS handshake failed. The message is the cause, then "; ", then the fix."""


class Client:
    """Calls one server's API, and turns each failure into an error that says what to do."""

    def __init__(self, server: str, token: SecretStr | Path | None, ca: Path | None = None) -> None:
        self._server, self._token = server, token
        if token:
            read_token(token)  # rejects a bad one now, and not at every request
        _validate_address(server)
        try:
            context = tls_context(server, str(ca) if ca else None)
        except ValueError as error:
            raise PreflightError(str(error)) from error
        # Without TLS, loading the CA certificates would only waste the agent's memory.
        verify = context or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # A site's proxy variables are for the internet, and a proxy must not see our token.
        self._http = httpx.Client(
            base_url=server,
            headers={"Content-Type": "application/json"},
            auth=self._authorize,
            timeout=TIMEOUT_SECONDS,
            trust_env=False,
            verify=verify,
            limits=httpx.Limits(max_keepalive_connections=1, keepalive_expiry=KEEPALIVE_SECONDS),
        )

    @classmethod
    def of(cls, settings: Settings) -> "Client":
        """Return a client for the server that the settings name."""
        return cls(settings.server, settings.token_source, settings.ca)

    def close(self) -> None:
        """Close the open connections."""
        self._http.close()

    def send(self, report: Report, timeout: float = TIMEOUT_SECONDS) -> Receipt:
        """Post a report, and return its receipt."""
        return self.ask(Receipt, "POST", "reports", content=report.to_json(), timeout=timeout)

    def request(self, method: str, path: str, **options: Any) -> bytes:
        """Call a route under /api/v1/, and return the body. `options` are passed to httpx."""
        try:
            response = self._http.request(method, f"/api/v1/{path}", **options)
        except httpx.HTTPError as error:
            raise self._connection_error(error) from error
        if not response.is_success:
            raise self._response_error(response)
        return response.content

    def ask(self, model: type[RecordT], method: str, path: str, **options: Any) -> RecordT:
        """Call `request`, and parse the response."""
        body = self.request(method, path, **options)
        try:
            return model.model_validate_json(body)
        except ValidationError as error:
            raise PreflightError(
                f"{self._server} does not answer like a Preflight server; {CHECK_ADDRESS_ADVICE}"
            ) from error

    def get_all_pages(self, model: type[RecordT], path: str, items: str, **query: Any) -> RecordT:
        """Return every page of a list as one. `items` names the field that holds the list."""
        first = self.ask(model, "GET", path, params=query)
        page, all_items = dict(first), list(getattr(first, items))
        while page["next"]:
            page = dict(self.ask(model, "GET", path, params=query | {"cursor": page["next"]}))
            all_items += page[items]
        return first.model_copy(update={items: all_items, "next": None})

    def _authorize(self, request: httpx.Request) -> httpx.Request:
        """Add the token. Its file is read each time, since the kubelet replaces it."""
        if self._token:
            request.headers["Authorization"] = f"Bearer {read_token(self._token)}"
        return request

    def _connection_error(self, error: httpx.HTTPError) -> PreflightError:
        if explanation := explain_tls_error(error, self._server):
            return TlsError(f"cannot talk to {self._server}: {explanation}")
        if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
            return PreflightError(
                f"{self._server} accepted the connection, but no answer came in time; "
                "try again, and see the server's log"
            )
        was_closed = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)
        if was_closed and self._server.startswith("http:"):
            return PreflightError(f"no answer from {self._server}: {CONNECTION_CLOSED}")
        cause = re.sub(r"^\[Errno -?\d+\] ", "", str(error)) or type(error).__name__
        return PreflightError(
            f"no answer from {self._server} ({cause}); start "
            "the server, or give its address with --server or PREFLIGHT_SERVER"
        )

    def _response_error(self, response: httpx.Response) -> PreflightError:
        status, detail = response.status_code, _error_detail(response)
        error_type = RejectedError if status in (400, 409, 413, 422) else ResponseError
        if detail is None:
            cause = f"{clip(response.reason_phrase)}; {_advice_without_detail(response)}"
        elif status in (401, 403) and isinstance(self._token, Path):
            cause = f"{detail}; the token came from {self._token}"
        elif status in (401, 403):
            cause = f"{detail}; set PREFLIGHT_TOKEN to one from `preflight token create`"
        else:
            cause = detail
            if status == 404:
                error_type = NotFoundError
        wait = response.headers.get("Retry-After", "").strip()  # not a date: our clock may be wrong
        seconds = min(float(wait), MAX_RETRY_AFTER_SECONDS) if wait.isdecimal() else 0
        return error_type(f"{self._server} answered {status}: {cause}", status, seconds)


def read_token(source: SecretStr | Path) -> str:
    """Return the token that a setting or a file holds. No error shows it."""
    if isinstance(source, SecretStr):
        token = source.get_secret_value().strip()
        if not (token.isascii() and token.isprintable()):
            raise PreflightError("the token contains invalid characters; paste it again")
        return token
    try:
        if not stat.S_ISREG(source.stat().st_mode):  # a pipe may block, and can be read only once
            raise PreflightError(f"token_file: {source} is not a regular file")
        with source.open(encoding="utf-8-sig", errors="replace") as file:
            token = file.read(MAX_TOKEN_LENGTH + 1).strip()
    except OSError as error:
        raise PreflightError(f"token_file: cannot read {source}: {error.strerror}") from error
    if len(token) > MAX_TOKEN_LENGTH or not re.fullmatch(r"[!-~]+", token):
        problem = "must hold one token and nothing else, in UTF-8" if token else "is empty"
        raise PreflightError(f"token_file: {source} {problem}")
    return token


def _validate_address(server: str) -> None:
    try:
        address = httpx.URL(server)
        is_valid = bool(address.host.encode("idna")) and 0 <= (address.port or 0) <= 65535
    except (httpx.InvalidURL, ValueError):
        is_valid = False
    if not is_valid:
        raise PreflightError(
            f"'{clip(server)}' is not a server's address; write it like http://head:{DEFAULT_PORT}"
        )


def _error_detail(response: httpx.Response) -> str | None:
    """Return the message from one of our routes, or None. A bare "Not Found" may be anyone's."""
    try:
        detail = clip(str(response.json()["detail"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return None if detail == response.reason_phrase else detail


def _advice_without_detail(response: httpx.Response) -> str:
    """Return the advice for an error from a proxy, another program or a crashed server."""
    if response.is_server_error and response.status_code != 501:
        return "see the log of the server, or of a proxy in front of it"
    if response.status_code == 413:
        return "raise the request size limit of the proxy in front of the server"
    if response.is_redirect and response.headers.get("Location", "").startswith("https:"):
        return "it redirects to an https:// address, so use that as `server`"
    older = ", or upgrade an older server" if response.status_code == 404 else ""
    return f"that is not a Preflight server's answer, so {CHECK_ADDRESS_ADVICE}{older}"
