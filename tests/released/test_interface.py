"""A program that was written against a release goes on working."""

from typing import Literal

import click
import pytest
from fastapi import FastAPI
from pydantic import BaseModel, create_model

from tests.released import interface


def test_the_interface_is_the_recorded_one(tmp_path):
    recorded, current = interface.recorded(), interface.current(tmp_path)
    assert sorted(recorded - current) == [], "released, so it may be neither removed nor changed"
    new = interface.unrecorded(current, recorded)
    assert sorted(new) == [], "if it is to be public: python -m tests.released"


def lost(before, after):
    return set(before) - set(after)


def table(**fields):
    usual = {"mode": (Literal["a", "b"], "a"), "count": (int, 1)}
    kept = {name: field for name, field in (usual | fields).items() if field}
    return interface.toml_keys("settings", create_model("Table", __base__=BaseModel, **kept))


@pytest.mark.parametrize(
    "change",
    [
        {"count": None},
        {"count": (str, "1")},
        {"count": (int, 2)},
        {"mode": (Literal["a", "c"], "a")},
        {"new": (int, ...)},
    ],
    ids=["removed", "retyped", "other default", "lost choice", "newly required"],
)
def test_a_break_loses_an_item(change):
    assert lost(table(), table(**change))


def test_an_addition_loses_none():
    assert not lost(table(), table(new=(int, 0), mode=(Literal["a", "b", "c"], "a")))


def test_a_command_may_gain_only_what_is_optional():
    def command(*parameters):
        return interface.commands(click.Command("x", params=list(parameters)), "x")

    size = click.Option(["--size"])
    assert not lost(command(size), command(size, click.Option(["--new"])))
    assert lost(command(size), command(size, click.Argument(["new"])))
    assert lost(command(size), command(click.Option(["--size"], is_flag=True)))
    assert lost(command(size), command())


def route(name, **fields):
    """Returns the pairs of a route whose reply holds a list of objects of this class."""
    app = FastAPI()
    page = create_model("Page", nodes=(list[create_model(name, **fields)], ...))
    app.add_api_route("/nodes", lambda: None, response_model=page)
    return set(interface.routes(app.openapi()))


def test_a_reply_may_rename_its_classes_but_not_lose_a_nested_field():
    before = route("Node", state=(str, ...), admit=(bool, ...))
    assert route("Renamed", state=(str, ...), admit=(bool, ...)) == before
    assert lost(before, route("Node", state=(str, ...)))
