"""Talks to the server, for the agent and the command line."""

import re
import ssl
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import SecretStr, ValidationError

from preflight.model.api import Receipt
from preflight.model.errors import PreflightError
from preflight.model.report import Record, Report, clip
from preflight.model.settings import DEFAULT_PORT, Settings
from preflight_agent.hooks.admission import HUNG_UP, tls_trouble, trust_for

Answer = TypeVar("Answer", bound=Record)

TIMEOUT_SECONDS = 15
LONGEST_RETRY_AFTER_SECONDS = 3600
CHECK_ADDRESS = "check the address and the port in --server or PREFLIGHT_SERVER"


class AnswerError(PreflightError):
    """The server answered, but not with success. It may have said how many seconds to wait."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class RefusedError(AnswerError):
    """The server understood and said no, so sending the same again will not help."""


class NotFoundError(AnswerError):
    """The server has the route, but no such node, job or run."""


class TlsError(PreflightError):
    """Says the cause, then "; ", then the fix."""


class Client:
    def __init__(self, server: str, token: SecretStr | None, ca: Path | None = None) -> None:
        self._server = server
        headers = {"Content-Type": "application/json"}
        if token:
            secret = token.get_secret_value().strip()
            if not (secret.isascii() and secret.isprintable()):
                raise PreflightError("the token holds characters that no token has; paste it again")
            headers["Authorization"] = f"Bearer {secret}"
        _refuse_unless_dialable(server)
        try:
            trust = trust_for(server, str(ca) if ca else None)
        except ValueError as error:
            raise PreflightError(str(error)) from error
        # Without TLS, the authorities' certificates would only take up an agent's memory.
        verify = trust or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # A site's proxy variables are for the internet, and must not be handed our token.
        self._http = httpx.Client(
            base_url=server,
            headers=headers,
            timeout=TIMEOUT_SECONDS,
            trust_env=False,
            verify=verify,
            # An idle TLS connection holds 300 KiB of the server's memory for over 30 s.
            limits=httpx.Limits(max_keepalive_connections=0 if trust else None),
        )

    @classmethod
    def of(cls, settings: Settings) -> "Client":
        return cls(settings.server, settings.token, settings.ca)

    def close(self) -> None:
        self._http.close()

    def send(self, report: Report, timeout: float = TIMEOUT_SECONDS) -> Receipt:
        return self.ask(Receipt, "POST", "reports", content=report.to_json(), timeout=timeout)

    def ask(self, shape: type[Answer], method: str, path: str, **options: Any) -> Answer:
        try:
            response = self._http.request(method, f"/api/v1/{path}", **options)
        except httpx.HTTPError as error:
            raise self._unreachable(error) from error
        if not response.is_success:
            raise self._error(response)
        try:
            return shape.model_validate_json(response.content)
        except ValidationError as error:
            raise PreflightError(
                f"{self._server} does not answer like a Preflight server; {CHECK_ADDRESS}"
            ) from error

    def ask_all(self, shape: type[Answer], path: str, items: str) -> Answer:
        """Every page of a list, as one. `items` is the field that holds the list."""
        first = self.ask(shape, "GET", path)
        page, everything = dict(first), list(getattr(first, items))
        while page["next"]:
            page = dict(self.ask(shape, "GET", path, params={"cursor": page["next"]}))
            everything += page[items]
        return first.model_copy(update={items: everything, "next": None})

    def _unreachable(self, error: httpx.HTTPError) -> PreflightError:
        if trouble := tls_trouble(error, self._server):
            return TlsError(f"cannot talk to {self._server}: {trouble}")
        if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
            return PreflightError(
                f"no answer from {self._server} in time, though it took the call; "
                "try again, and see the server's log"
            )
        has_hung_up = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)
        if has_hung_up and self._server.startswith("http:"):
            return PreflightError(f"no answer from {self._server}: {HUNG_UP}")
        cause = re.sub(r"^\[Errno -?\d+\] ", "", str(error)) or type(error).__name__
        return PreflightError(
            f"no answer from {self._server} ({cause}); start "
            "`preflight server`, or name yours with --server or PREFLIGHT_SERVER"
        )

    def _error(self, response: httpx.Response) -> PreflightError:
        status, detail = response.status_code, _detail(response)
        kind = RefusedError if status in (400, 409, 413, 422) else AnswerError
        if detail is None:
            cause = f"{clip(response.reason_phrase)}; {_fix_for_stranger(response)}"
        elif status in (401, 403):
            cause = f"{detail}; set PREFLIGHT_TOKEN to one from `preflight token create`"
        else:
            cause, kind = detail, NotFoundError if status == 404 else kind
        return kind(f"{self._server} answered {status}: {cause}", status, _retry_after(response))


def _refuse_unless_dialable(server: str) -> None:
    try:
        address = httpx.URL(server)
        is_dialable = bool(address.host.encode("idna")) and 0 <= (address.port or 0) <= 65535
    except (httpx.InvalidURL, ValueError):
        is_dialable = False
    if not is_dialable:
        raise PreflightError(
            f"'{clip(server)}' is not a server's address; write it like http://head:{DEFAULT_PORT}"
        )


def _detail(response: httpx.Response) -> str | None:
    """None unless a route of ours refused. Any FastAPI server has a bare "Not Found"."""
    try:
        detail = clip(str(response.json()["detail"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return None if detail == response.reason_phrase else detail


def _fix_for_stranger(response: httpx.Response) -> str:
    """For an answer from a proxy, from another program, or from a server that has crashed."""
    if response.is_server_error and response.status_code != 501:
        return "see the log of the server, or of a proxy in front of it"
    if response.status_code == 413:
        return "let the proxy in front of the server take larger requests"
    if response.is_redirect and response.headers.get("Location", "").startswith("https:"):
        return "it leads to an https:// address, so write that in `server`"
    return f"that is not a Preflight server's answer, so {CHECK_ADDRESS}"


def _retry_after(response: httpx.Response) -> float:
    """In seconds. The other form, a date, would rest on this node's clock."""
    text = response.headers.get("Retry-After", "").strip()
    return min(float(text), LONGEST_RETRY_AFTER_SECONDS) if text.isdecimal() else 0
