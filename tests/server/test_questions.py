"""One request model gives a question its query, its body and its form."""

from pathlib import Path

import httpx
import pytest
from fastapi import FastAPI
from pydantic import Field, model_validator

import preflight_dashboard
from preflight.model.base_record import Record
from preflight.model.questions.common import HostList, expand_host_list
from preflight_server.http.errors import install_error_handlers
from preflight_server.http.routing import FeatureRouter, Tag
from preflight_server.http.serving import listen, serving


class Question(Record):
    nodes: HostList
    least: int = Field(1, strict=True, ge=1)
    most: int = 5

    @model_validator(mode="after")
    def _in_order(self):
        if self.least > self.most:
            raise ValueError("least is above most")
        return self


class Answer(Record):
    names: list[str]
    least: int


@pytest.fixture(scope="module")
def client():
    router, app = FeatureRouter(Tag(1, "Test", "")), FastAPI()

    @router.question("/echo")
    def echo(question: Question) -> Answer:
        return Answer(names=expand_host_list(question.nodes), least=question.least)

    install_error_handlers(app)
    app.include_router(router)
    with (
        serving(app, listen("127.0.0.1", 0)) as address,
        httpx.Client(base_url=address, trust_env=False) as opened,
    ):
        yield opened


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"nodes": "n[1-2]"}, 200),
        ({"nodes": "n1", "least": 3}, 200),
        ({"nodes": "n1", "least": 0}, 422),
        ({"nodes": "n[1"}, 422),
        ({}, 422),
    ],
)
def test_the_query_and_the_body_get_the_same_answer(client, fields, status):
    by_query = client.get("/api/v1/echo", params=fields)
    by_body = client.post("/api/v1/echo", json=fields)
    assert (by_query.status_code, by_body.status_code) == (status, status)
    assert by_query.json() == by_body.json()


def test_a_rule_about_two_fields_refuses_a_query(client):
    assert client.get("/api/v1/echo?nodes=n1&least=6").status_code == 422


def test_a_strict_field_takes_no_text_in_a_body(client):
    assert client.post("/api/v1/echo", json={"nodes": "n1", "least": "3"}).status_code == 422


def test_no_page_opens_a_transaction():
    """import-linter cannot see this, as the database is an attribute of the fleet."""
    sources = Path(preflight_dashboard.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if ".database" in path.read_text()] == []
