"""How commands ask the server."""

from contextlib import AbstractContextManager, closing
from typing import Any, TypeVar

import click
from pydantic import ValidationError

from preflight.model import hostlist
from preflight.model.api import MatchedNames
from preflight.model.errors import PreflightError
from preflight.model.report import Record, clip
from preflight_agent.server_client import Client
from preflight_cli import options
from preflight_cli.settings import load_settings

Shape = TypeVar("Shape", bound=Record)


def connect(server: str | None) -> AbstractContextManager[Client]:
    """Opens a client of that server, or of the one in the settings, for a `with` block."""
    return closing(Client.of(load_settings(server=server)))


def question_from(model: type[Shape], **values: object) -> Shape:
    """Builds a request from the command's parameters, leaving out those that were not given.

    An error names the parameter that has the same name as the field at fault.
    """
    try:
        return model.model_validate(
            {name: each for name, each in values.items() if each is not None}
        )
    except ValidationError as invalid:
        error, context = invalid.errors()[0], click.get_current_context()
        named = (each for each in context.command.params if each.name in error["loc"])
        parameter = next(named, None)
        unit = " seconds" if parameter and parameter.type is options.SPAN else ""
        raise click.BadParameter(error["msg"] + unit, context, parameter) from None


def ask(client: Client, shape: type[Shape], path: str, question: Record, **request: Any) -> Shape:
    """Posts a question to the server, and returns its answer."""
    return client.ask(shape, "POST", path, json=question.model_dump(mode="json"), **request)


def match_names(client: Client, nodes: str) -> MatchedNames:
    """Asks the server which nodes a host list means."""
    return client.ask(MatchedNames, "POST", "hostlist", json={"nodes": nodes})


def one_node(client: Client, name: str) -> str:
    """Return the node that a name means. A list is refused, before the server is asked."""
    names = hostlist.expand(name)
    if len(names) == 1:
        matched = match_names(client, names[0])
        if meant := matched.unknown.get(name):
            raise PreflightError(f"{name} matches no node; did you mean {meant}?")
        names = [*matched.nodes, *matched.unknown]
    if len(names) > 1:
        raise PreflightError(f"'{clip(name, 60)}' is a list; name one node")
    return names[0]
