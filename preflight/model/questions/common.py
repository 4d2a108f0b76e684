"""What all questions share: host lists, errors, and the description of an answer's evidence."""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Annotated

from pydantic import Field

from preflight.model import hostlist
from preflight.model.base_record import FailFast, Record, clip
from preflight.model.errors import PreflightError
from preflight.model.placement import parse_nodes
from preflight.model.units import to_datetime

MAX_LIST_CHARACTERS = 200

# It is expanded on demand and not during validation, which runs on the server's event loop.
HostList = str | Annotated[FailFast[list[str]], Field(max_length=hostlist.MAX_HOSTS)]


class QuestionError(PreflightError):
    """The request is invalid. The message is `field: cause`."""


class NotOnRecordError(QuestionError):
    """The request is about something that the server has no record of."""


def expand_host_list(nodes: str | list[str], field: str = "nodes") -> list[str]:
    """Expand the host list that a request has in `field`."""
    try:
        return parse_nodes(nodes if isinstance(nodes, str) else ",".join(nodes))
    except PreflightError as error:
        raise QuestionError(f"{field}: {error}") from error


class Basis(Record):
    """How old an answer's evidence is, and what it does not cover."""

    oldest: datetime | None = Field(description="Null, like `newest`, if there is no evidence.")
    newest: datetime | None
    unseen: list[str] = Field(
        description="One sentence for each thing that the answer does not cover."
    )
    simulated: bool = Field(description="Whether any of the evidence is simulated.")


def build_basis(times: Iterable[float], unseen: Iterable[str], simulated: bool) -> Basis:
    """Build the basis of an answer from the times of its evidence."""
    known = list(times)
    oldest, newest = (to_datetime(min(known)), to_datetime(max(known))) if known else (None, None)
    return Basis(oldest=oldest, newest=newest, unseen=list(unseen), simulated=simulated)


def format_node_list(names: Collection[str]) -> str:
    """Format node names as a host list for a sentence. A long list is counted and cut short."""
    folded = hostlist.fold(names)
    if len(folded) <= MAX_LIST_CHARACTERS:
        return folded
    return f"{len(names):,} nodes ({clip(folded, MAX_LIST_CHARACTERS)})"
