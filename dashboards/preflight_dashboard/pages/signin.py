"""Signing in with a token, and signing out."""

import re

from fastapi import Request, Response

from preflight_dashboard.rendering import PageRouter, redirect, render
from preflight_dashboard.session import AnyForm, TheViewer, VerifiedForm, Viewer, cookie_name
from preflight_server.features.sessions import SESSION_SECONDS, begin_session, end_session
from preflight_server.http.auth import FleetDep

# The only targets of a redirect after signing in, so that it cannot lead to another site.
LOCAL_PATH = re.compile(r"([a-z]+(/[\w.-]+)*)?(\?[!-~]*)?", re.A)

router = PageRouter()


@router.get("/signin")
def sign_in(request: Request, fleet: FleetDep, token: str = "", next: str = "") -> Response:
    """Start a session and go to the page `next`. Without a valid token, show the form."""
    viewer, next_page = Viewer(request), next if LOCAL_PATH.fullmatch(next) else ""
    secret = begin_session(fleet, request, token) if token else None
    if secret is None:
        status = 401 if token else 200
        return render(viewer, "signin.html", status, refused=bool(token), next_page=next_page)
    response = redirect(viewer, next_page)
    response.set_cookie(
        cookie_name(request),
        secret,
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="lax",  # so that a link in a chat message opens its page
        secure=request.url.scheme == "https",
    )
    return response


@router.post("/signin")
def sign_in_by_form(request: Request, fleet: FleetDep, form: AnyForm) -> Response:
    """Sign in with the token from the posted form."""
    return sign_in(request, fleet, form.get("token", ""), form.get("next", ""))


@router.post("/signout")
def sign_out(viewer: TheViewer, _: VerifiedForm) -> Response:
    """End the session and delete its cookie."""
    end_session(viewer.fleet, viewer.secret)
    response = redirect(viewer, "signin")
    response.delete_cookie(cookie_name(viewer.request))
    return response
