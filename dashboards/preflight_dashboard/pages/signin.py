"""Signing in with a token, and signing out."""

import re

from fastapi import Request, Response

from preflight_dashboard.rendering import PageRouter, redirect, render
from preflight_dashboard.session import PostedForm, TheViewer, VerifiedForm, Viewer, cookie_name
from preflight_server.features.sessions import SESSION_SECONDS, begin_session, end_session
from preflight_server.http.auth import FleetDep

# The only targets of a redirect after signing in, so that it cannot lead to another site.
LOCAL_PATH = re.compile(r"([a-z]+(-[a-z]+)*(/[\w.-]+)*)?(\?[!-~]*)?", re.A)
REFUSED = "This server does not know that token, or it is an agent token, which cannot sign in."
RESEND = "You are signed in. Nothing was done before that, so send the form again."

router = PageRouter()


@router.get("/signin")
def sign_in(
    request: Request, fleet: FleetDep, token: str = "", next: str = "", resend: bool = False
) -> Response:
    """Start a session and go to the page `next`. Without a valid token, show the form.

    `resend` means that `next` holds a form that was refused for want of a session.
    """
    viewer, next_page = Viewer(request), next if LOCAL_PATH.fullmatch(next) else ""
    secret = begin_session(fleet, request, token) if token else None
    if secret is None:
        status, error = (401, REFUSED) if token else (200, "")
        values = {"error": error, "next_page": next_page, "is_resent": resend}
        return render(viewer, "signin.html", status, **values)
    response = redirect(viewer, next_page, RESEND if resend else "", has_effect=False)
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
def sign_in_by_form(request: Request, fleet: FleetDep, form: PostedForm) -> Response:
    """Sign in with the token from the posted form."""
    return sign_in(request, fleet, form.get("token", ""), form.get("next", ""), "resend" in form)


@router.post("/signout")
def sign_out(viewer: TheViewer, _: VerifiedForm) -> Response:
    """End the session and delete its cookie."""
    end_session(viewer.fleet, viewer.secret)
    response = redirect(viewer, "signin")
    response.delete_cookie(cookie_name(viewer.request))
    return response
