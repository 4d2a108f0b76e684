"""Sends a command's requests to the server."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import click
from pydantic import ValidationError

from preflight.model import hostlist
from preflight.model.api import MatchedNames
from preflight.model.base_record import Record, clip
from preflight.model.errors import PreflightError
from preflight.model.settings import DEFAULT_CONFIG
from preflight_agent.reporting.client import Client, ResponseError
from preflight_cli import options
from preflight_cli.settings import load_settings

Model = TypeVar("Model", bound=Record)


@contextmanager
def connect(server: str | None) -> Iterator[Client]:
    """Open a client of that server, or of the one in the settings."""
    settings = load_settings(server=server)
    try:
        with closing(Client.of(settings)) as client:
            yield client
    except PreflightError as error:
        is_hidden = os.path.exists(DEFAULT_CONFIG) and not os.access(DEFAULT_CONFIG, os.R_OK)
        if (
            not is_hidden
            or isinstance(error, ResponseError)
            or "server" in settings.model_fields_set
        ):
            raise
        raise PreflightError(
            f"only root may read the server's address in {DEFAULT_CONFIG}; run this as root, or "
            "set PREFLIGHT_SERVER, PREFLIGHT_CA and PREFLIGHT_TOKEN"
        ) from error


def question_from(model: type[Model], **values: object) -> Model:
    """Build a request from the command's parameters, leaving out those that were not given.

    An error names the parameter that has the same name as the invalid field.
    """
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return model.model_validate(given)
    except ValidationError as invalid:
        error, context = invalid.errors()[0], click.get_current_context()
        named = (param for param in context.command.params if param.name in error["loc"])
        parameter = next(named, None)
        unit = " seconds" if parameter and parameter.type is options.SPAN else ""
        raise click.BadParameter(error["msg"] + unit, context, parameter) from None


def ask(
    client: Client, answer_type: type[Model], path: str, question: Record, **request: Any
) -> Model:
    """Post a question to the server, and return its answer."""
    return client.ask(answer_type, "POST", path, json=question.model_dump(mode="json"), **request)


def match_names(client: Client, nodes: str) -> MatchedNames:
    """Ask the server which nodes a host list refers to."""
    return client.ask(MatchedNames, "POST", "hostlist", json={"nodes": nodes})


def refuse_misspelt(client: Client, nodes: str) -> MatchedNames:
    """Like `match_names`, but a name that lacks only a node's leading zeros is an error."""
    matched = match_names(client, nodes)
    for name, suggestion in matched.unknown.items():
        if suggestion:
            raise PreflightError(f"{name} matches no node; did you mean {suggestion}?")
    return matched


def one_node(client: Client, name: str) -> str:
    """Return the node that a name refers to. A list of several is an error."""
    names = hostlist.expand(name)
    if len(names) == 1:
        names = refuse_misspelt(client, names[0]).names
    if len(names) > 1:
        raise PreflightError(f"'{clip(name, 60)}' is a list; name one node")
    return names[0]
