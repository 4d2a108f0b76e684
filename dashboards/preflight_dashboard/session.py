"""Identifies who is viewing a page, and protects forms against cross-site requests."""

import hmac
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, HTTPException, Request

from preflight_server.features.sessions import Identity, find_session
from preflight_server.http.auth import FleetDep, identify

MAX_FIELDS = 32
MAX_QUERY_LENGTH = 4000  # short enough for any proxy


@dataclass(frozen=True)
class Viewer:
    """The person who requested a page, and their rights."""

    request: Request
    identity: Identity | None = None  # None if the viewer may see nothing
    secret: str = ""  # of the session; empty if the viewer has not signed in

    @property
    def fleet(self) -> FleetDep:
        """Return the server's fleet, which every feature takes as its first argument."""
        fleet: FleetDep = self.request.app.state.fleet
        return fleet

    @property
    def may_operate(self) -> bool:
        return self.identity is not None and self.identity.role == "operator"

    @property
    def bearer(self) -> Identity:
        """Return the identity, which every route that takes `TheViewer` has."""
        assert self.identity
        return self.identity

    @property
    def form_token(self) -> str:
        """Return the session's CSRF token. Another site can send the cookie, but not read this."""
        return hmac.new(self.secret.encode(), b"form", "sha256").hexdigest()

    @property
    def form(self) -> dict[str, str]:
        """Return the fields of the form that was refused, if there is one."""
        return getattr(self.request.state, "form", {})

    @property
    def address(self) -> str:
        """Return the page's URL relative to the root. A refused form's fields are its query."""
        fields = {name: text for name, text in self.form.items() if not name.endswith("token")}
        query = urlencode(fields) or self.request.url.query
        path = self.request.scope["path"][1:]
        return f"{path}?{query}" if 0 < len(query) <= MAX_QUERY_LENGTH else path

    @property
    def root(self) -> str:
        """Return the relative URL of the dashboard's root, so a proxy can serve it anywhere."""
        return "../" * (self.request.scope["path"].count("/") - 1) or "./"


def cookie_name(request: Request) -> str:
    """Return the session cookie's name. It has the port, so two servers can share a host."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"preflight_{port}" if port.isascii() and port.isdigit() else "preflight"


def find_viewer(request: Request) -> Viewer:
    """Return who sent a request, who may have no rights at all."""
    secret = request.cookies.get(cookie_name(request))
    if secret and (identity := find_session(request.app.state.fleet, secret)):
        return Viewer(request, identity, secret)
    return Viewer(request, identify(request, None))


def _current_viewer(request: Request) -> Viewer:
    if (viewer := find_viewer(request)).identity is None:
        raise HTTPException(401)
    request.state.viewer = viewer  # for an error page
    return viewer


async def _read_form(request: Request) -> dict[str, str]:
    """Parse a posted form, and refuse one that another site sent."""
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HTTPException(403, "That form came from another site.")
    text = (await request.body()).decode(errors="replace")
    try:
        fields = parse_qsl(text, keep_blank_values=True, max_num_fields=MAX_FIELDS)
    except ValueError:
        raise HTTPException(422, f"A form has at most {MAX_FIELDS} fields.") from None
    return {name: value.strip() for name, value in fields}


async def remember_form(request: Request) -> None:
    """Keep a posted form's fields for `Viewer.form`, so that a refusal can lead back to them."""
    with suppress(HTTPException):
        request.state.form = await _read_form(request)


TheViewer = Annotated[Viewer, Depends(_current_viewer)]
PostedForm = Annotated[dict[str, str], Depends(_read_form)]


async def _question_form(request: Request, form: PostedForm) -> dict[str, str]:
    request.state.question = urlencode(form)
    return form


# A form that changes nothing. A page that answers it stays current by sending it again.
AnyForm = Annotated[dict[str, str], Depends(_question_form)]


async def _verified_form(viewer: TheViewer, form: PostedForm) -> dict[str, str]:
    """Return a form only if it carries the session's CSRF token."""
    if not viewer.secret:
        raise HTTPException(401)
    if not hmac.compare_digest(form.pop("form_token", "").encode(), viewer.form_token.encode()):
        raise HTTPException(403, "That form is from an earlier session.")
    return form


VerifiedForm = Annotated[dict[str, str], Depends(_verified_form)]


async def _operator_form(viewer: TheViewer, form: VerifiedForm) -> dict[str, str]:
    if not viewer.may_operate:
        raise HTTPException(403, "Only an operator can do this. Sign in with an operator token.")
    return form


OperatorForm = Annotated[dict[str, str], Depends(_operator_form)]
