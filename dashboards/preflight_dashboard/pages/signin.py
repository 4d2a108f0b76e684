"""Trades a token for a session."""

import re

from fastapi import Request, Response

from preflight_dashboard.rendering import go_to, page_router, render
from preflight_dashboard.session import AnyForm, OwnForm, TheViewer, Viewer, cookie_name
from preflight_server.features.sessions import LIFE_SECONDS, begin_session, end_session
from preflight_server.http.auth import TheFleet, identify

OWN_PAGE = re.compile(r"([a-z]+(/[\w.-]+)*)?(\?[!-~]*)?", re.A)

router = page_router()


@router.get("/signin")
def sign_in(request: Request, fleet: TheFleet, token: str = "", next: str = "") -> Response:
    stranger, wanted = Viewer(request), next if OWN_PAGE.fullmatch(next) else ""
    bearer = identify(request, token) if token else None
    if not (bearer and bearer.may_read):
        status = 401 if token else 200
        return render(stranger, "signin.html", status, refused=bool(token), wanted=wanted)
    secret = begin_session(fleet, bearer)
    response = go_to(stranger, wanted)
    response.set_cookie(
        cookie_name(request),
        secret,
        max_age=LIFE_SECONDS,
        httponly=True,
        samesite="lax",  # so that a link in a chat message opens its page
        secure=request.url.scheme == "https",
    )
    return response


@router.post("/signin")
def sign_in_by_form(request: Request, fleet: TheFleet, form: AnyForm) -> Response:
    return sign_in(request, fleet, form.get("token", ""), form.get("next", ""))


@router.post("/signout")
def sign_out(viewer: TheViewer, _: OwnForm) -> Response:
    end_session(viewer.fleet, viewer.secret)
    response = go_to(viewer, "signin")
    response.delete_cookie(cookie_name(viewer.request))
    return response
