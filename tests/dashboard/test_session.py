"""Signing in, and the protection of pages and forms."""

import re

import pytest

from preflight_dashboard.app import PAGES
from preflight_server.store import tokens
from preflight_server.store.tokens import revoke_token
from tests.support.reports import finding

ROUTES = [
    (method, re.sub(r"{\w+(:\w+)?}", "n007", route.path))
    for page in PAGES
    for route in page.router.routes
    for method in route.methods
    if route.path != "/signin"
]
MUTATING_PATHS = [
    path
    for method, path in ROUTES
    if method == "POST"
    and path not in ("/acceptance", "/admission", "/forecast", "/pick", "/projection")
]


def signed_in(server, token, **form):
    browser = server.client()
    return browser, browser.post("/signin", data={"token": token, **form}, follow_redirects=True)


def form_token(page):
    return re.search(r'name="form_token" value="(\w+)"', page.text)[1]


def test_no_page_opens_without_a_token_that_may_read(server):
    server.post("n007", findings=[finding("fail", message="private")])
    for browser in (server.client(), signed_in(server, server.token("agent", "n007"))[0]):
        for method, path in ROUTES:
            page = browser.request(method, path)
            assert (page.status_code, "private" in page.text) == (401, False), path
            assert "default-src 'none'" in page.headers["content-security-policy"]


def test_the_cookie_is_no_token_and_opens_no_route_of_the_api(server):
    token = server.token("operator")
    browser, page = signed_in(server, token)
    cookie = page.history[0].headers["set-cookie"]
    assert ("HttpOnly" in cookie, "SameSite=lax" in cookie, token in cookie) == (True, True, False)
    assert browser.get("/api/v1/nodes").status_code == 401
    (secret,) = browser.cookies.values()
    assert server.client(secret).get("/api/v1/nodes").status_code == 401


@pytest.mark.parametrize("end", ["revoked", "expired", "signed out"])
def test_a_session_ends(server, end):
    token = server.token("reader")
    browser, page = signed_in(server, token)
    stolen = "; ".join(map("=".join, browser.cookies.items()))
    assert server.client().get("/", headers={"Cookie": stolen}).status_code == 200
    if end == "revoked":
        with server.database.write() as connection:
            revoke_token(connection, token)
    elif end == "expired":
        server.set_date_ahead(tokens.SESSION_SECONDS)
    else:
        browser.post("/signout", data={"form_token": form_token(page)})
    assert server.client().get("/", headers={"Cookie": stolen}).status_code == 401


def test_a_change_needs_an_operators_own_form(server):
    server.post("n007", findings=[finding("pass")])
    (operator, own), (reader, readers) = (
        signed_in(server, server.token(role)) for role in ("operator", "reader")
    )
    before = server.get("audit")
    for path in MUTATING_PATHS:
        attempts = [
            operator.post(path),
            operator.post(path, data={"form_token": form_token(readers)}),
            operator.post(
                path, data={"form_token": form_token(own)}, headers={"Sec-Fetch-Site": "same-site"}
            ),
        ]
        if path != "/signout":
            attempts.append(reader.post(path, data={"form_token": form_token(readers)}))
        assert {attempt.status_code for attempt in attempts} == {403}, path
    assert server.get("audit") == before
    block = {"form_token": form_token(own), "action": "block"}
    assert operator.post("/nodes/n007", data=block).status_code == 303
    assert server.get("audit") != before


def test_signing_in_redirects_to_the_requested_page_but_never_to_another_site(server):
    signin_page = server.client().get("/audit?node=n007").text
    next_page = re.search(r'name="next" value="(.*?)"', signin_page)[1]
    token = server.token("reader")
    assert signed_in(server, token, next=next_page)[1].url == f"{server.url}/audit?node=n007"
    for elsewhere in ("//example.invalid", "https://example.invalid", "\\x", "../x", "a\r\nb: c"):
        answer = server.client().post("/signin", data={"token": token, "next": elsewhere})
        assert answer.headers["location"] == "./"
