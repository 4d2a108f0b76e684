"""What the request models share: host lists, and the errors for a request that has no answer."""

from typing import Annotated

from pydantic import Field

from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.report import Bulk

# It is expanded on demand and not during validation, which runs on the server's event loop.
HostList = str | Annotated[Bulk[list[str]], Field(max_length=hostlist.MAX_HOSTS)]


class QuestionError(PreflightError):
    """The request is invalid. The message is `field: cause`."""


class NotOnRecordError(QuestionError):
    """The request is about something that the server has no record of."""


def names_in(nodes: str | list[str], field: str = "nodes") -> list[str]:
    """Expand the host list that a request has in `field`."""
    try:
        return hostlist.expand(nodes if isinstance(nodes, str) else ",".join(nodes))
    except PreflightError as error:
        raise QuestionError(f"{field}: {error}") from error
