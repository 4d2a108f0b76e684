"""The request and the answer with which a fabric run learns its nodes' switches from the server."""

from pydantic import Field

from preflight.model.base_record import Record
from preflight.model.fabric import SwitchesByNode
from preflight.model.questions.common import HostList


class TopologyQuestion(Record):
    """A request for the switches above some nodes."""

    nodes: HostList


class Topology(Record):
    """The switches above those of the nodes that the server can place."""

    switches: SwitchesByNode = Field(description="By node, its leaf first.")
