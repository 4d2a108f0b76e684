"""Who is looking at a page, and whether a form is really theirs."""

import hmac
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, HTTPException, Request

from preflight_server.features.sessions import Bearer, find_session
from preflight_server.http.auth import TheFleet, identify
from preflight_server.ingest.fleet import Fleet

MAX_FIELDS = 32


@dataclass(frozen=True)
class Viewer:
    request: Request
    bearer: Bearer | None = None  # None for one who may see nothing
    secret: str = ""  # empty for one who has not signed in

    @property
    def fleet(self) -> Fleet:
        fleet: Fleet = self.request.app.state.fleet
        return fleet

    @property
    def may_operate(self) -> bool:
        return self.bearer is not None and self.bearer.role == "operator"

    @property
    def actor(self) -> str:
        return self.bearer.label if self.bearer else ""

    @property
    def form_token(self) -> str:
        """Another site can make the browser send the cookie, but cannot read this."""
        return hmac.new(self.secret.encode(), b"form", "sha256").hexdigest()

    @property
    def root(self) -> str:
        """Relative, so that a proxy may serve the dashboard under any path."""
        return "../" * (self.request.scope["path"].count("/") - 1) or "./"


def cookie_name(request: Request) -> str:
    """A demo and a real server on one host must not sign each other's viewers out."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"preflight_{port}" if port.isascii() and port.isdigit() else "preflight"


def _viewer(request: Request, fleet: TheFleet) -> Viewer:
    viewer = Viewer(request, identify(request, None))
    secret = request.cookies.get(cookie_name(request))
    if secret and (bearer := find_session(fleet, secret)):
        viewer = Viewer(request, bearer, secret)
    if viewer.bearer is None:
        raise HTTPException(401)
    request.state.viewer = viewer  # for an error page
    return viewer


async def _form(request: Request) -> dict[str, str]:
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HTTPException(403, "That form came from another site, so nothing was done.")
    text = (await request.body()).decode(errors="replace")
    try:
        fields = parse_qsl(text, keep_blank_values=True, max_num_fields=MAX_FIELDS)
    except ValueError:
        raise HTTPException(422, f"A form has at most {MAX_FIELDS} fields.") from None
    return {name: value.strip() for name, value in fields}


TheViewer = Annotated[Viewer, Depends(_viewer)]
AnyForm = Annotated[dict[str, str], Depends(_form)]  # for one that changes nothing


async def _own_form(viewer: TheViewer, form: AnyForm) -> dict[str, str]:
    sent = form.pop("form_token", "").encode()
    if not (viewer.secret and hmac.compare_digest(sent, viewer.form_token.encode())):
        raise HTTPException(403, "That form is out of date. Sign in, load it again, and resend it.")
    return form


OwnForm = Annotated[dict[str, str], Depends(_own_form)]


async def _operators_form(viewer: TheViewer, form: OwnForm) -> dict[str, str]:
    if not viewer.may_operate:
        raise HTTPException(403, "This needs an operator's token. Sign in with one.")
    return form


OperatorsForm = Annotated[dict[str, str], Depends(_operators_form)]
