"""What a running agent says of itself, which flags can make differ from the settings."""

from typing import TYPE_CHECKING

from preflight.model.report import Record
from preflight.model.settings import Mode
from preflight.version import __version__

if TYPE_CHECKING:
    from preflight_agent.agent import Agent


class Introduction(Record):
    version: str
    node: str | None  # unknown until its first pass has ended
    server: str | None  # None if it decides alone
    mode: Mode
    bench: bool

    @classmethod
    def of(cls, agent: "Agent") -> "Introduction":
        settings, last = agent.settings, agent.lookout.last_pass
        return cls(
            version=__version__,
            node=last.report.node if last else None,
            server=None if settings.local else settings.server,
            mode=settings.mode,
            bench=settings.bench,
        )
