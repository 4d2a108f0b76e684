"""Creating, listing and revoking tokens."""

import pytest

from preflight.model.errors import PreflightError
from preflight_server.store import tokens
from tests.support.messages import mentions
from tests.support.processes import wait_for
from tests.support.reports import report_json
from tests.support.server import database_url
from tests.support.tokens import token_command

pytestmark = pytest.mark.usefixtures("db")


@pytest.fixture
def token(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_DB", database_url(tmp_path))
    monkeypatch.setenv("SUDO_USER", "alice")
    return token_command


def test_a_token_is_listed_revoked_and_audited_under_one_id(server, token):
    secret = token("create", "--role", "operator", "--name", "on call").removesuffix("\n")
    client = server.client(secret)
    assert client.post("/api/v1/nodes/n001/block").status_code == 200
    (listed,) = token("list", "--name", "on call", "--json")["tokens"]
    label = f"operator token {listed['id']}"
    assert token("list").splitlines()[-1].split()[:2] == [listed["id"], "operator"]

    assert mentions(token("revoke", listed["id"]), "revoked", label, "on call")
    wait_for(lambda: client.get("/api/v1/nodes").status_code == 401, "the token to be refused")
    logged = [(e["actor"], e["message"]) for e in server.get("audit")["audit"]]
    by_alice = [message for actor, message in logged if mentions(actor, "alice", "database")]
    for action in ("created", "revoked"):
        assert any(mentions(message, action, label, "on call") for message in by_alice)
    assert label in dict(logged)
    assert secret not in str(logged)


def test_each_node_gets_a_token_that_reports_only_for_itself(server, token):
    printed = token("create", "--role", "agent", "--nodes", "n[001-300]", "--each")
    by_node = dict(map(str.split, printed.splitlines()))
    assert len(set(by_node.values())) == 300
    agent = server.client(by_node["n007"])
    answers = [agent.post("/api/v1/reports", json=report_json(node)) for node in ("n007", "n008")]
    assert [answer.status_code for answer in answers] == [201, 403]
    assert [t["nodes"] for t in token("list", "--nodes", "n007", "--json")["tokens"]] == ["n007"]
    logged = [e["message"] for e in server.get("audit")["audit"] if e["kind"] == "operator"]
    assert [mentions(each, "created", 300, "agent", "n[001-300]") for each in logged] == [True]


def test_tokens_and_ids_on_standard_input_are_revoked_all_or_none(token):
    a, b, c = token("create", "--role", "agent", "--nodes", "a,b,c", "--each", "--json")["tokens"]
    for bad in ("pf_never_issued", c["token"][1:]):
        with pytest.raises(PreflightError, match="token list") as error:
            token("revoke", "-", stdin=f"{a['token']}\n{bad}\n")
        assert bad not in str(error.value)
    revoked = token("revoke", "-", "--json", stdin=f"{a['token']}\r\n{b['id']}\n")["revoked"]
    assert [each["nodes"] for each in revoked] == ["a", "b"]
    assert [each["id"] for each in token("list", "--json")["tokens"]] == [c["id"]]


def test_a_token_whose_id_is_taken_is_generated_again(token, monkeypatch):
    generated = iter(["one", "one", "two", "two", "three"])
    monkeypatch.setattr(tokens.secrets, "token_urlsafe", lambda _: next(generated))
    assert token("create", "--role", "reader") == "pf_one\n"
    printed = token("create", "--role", "agent", "--nodes", "a,b", "--each")
    assert printed == "a pf_two\nb pf_three\n"


def test_a_name_with_control_characters_is_rejected(token):
    with pytest.raises(PreflightError, match="printable"):
        token("create", "--role", "reader", "--name", "\x1b[2J")
    assert token("list", "--json")["tokens"] == []
