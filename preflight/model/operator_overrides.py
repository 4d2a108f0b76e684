"""What operators have set on a node: blocks, silences and a request for a retest."""

from pydantic import AwareDatetime

from preflight.model.base_record import Record
from preflight.model.problems import Symptom

MAX_BLOCKS = 16
MAX_SILENCES = 64


class Block(Record):
    """An operator's order to keep jobs off a node until it is released."""

    by: str
    reason: str
    is_retirement: bool = False

    def __str__(self) -> str:
        action = f"{'retired' if self.is_retirement else 'blocked'} by {self.by}"
        return f"{action}: {self.reason}" if self.reason else action


class Silence(Record):
    """An operator's order that failures of some checks are shown but block nothing, for a time."""

    check: str  # an id, or a pattern such as `gpu.*`
    owner: str
    until: AwareDatetime
    reason: str = ""

    def __str__(self) -> str:
        return f"silenced by {self.owner} until {self.until:%Y-%m-%d %H:%M} UTC"


class Overrides(Record):
    """All that operators have set on one node."""

    blocks: tuple[Block, ...] = ()  # retirements first, and otherwise the oldest first
    silences: tuple[Silence, ...] = ()
    expired: tuple[Silence, ...] = ()  # kept, since the clock that ended them may be wrong
    wants_retest: bool = False

    @property
    def is_retired(self) -> bool:
        return any(block.is_retirement for block in self.blocks)

    def find_silence(self, problem: Symptom) -> Silence | None:
        """Return the silence that covers a problem, or None."""
        return next((silence for silence in self.silences if problem.matches(silence.check)), None)

    def with_block(self, block: Block) -> "Overrides":
        """Add a block to those that the node already has."""
        blocks = sorted(dict.fromkeys((*self.blocks, block)), key=lambda b: not b.is_retirement)
        return self.with_changes(blocks=tuple(blocks))

    def without_silence(self, check: str | None) -> "Overrides":
        """Remove the silence of one check or pattern. With None, remove all silences."""
        if check is None:
            return self.with_changes(silences=(), expired=())
        return self.with_changes(
            silences=tuple(silence for silence in self.silences if silence.check != check),
            expired=tuple(silence for silence in self.expired if silence.check != check),
        )

    def at(self, wall_time: float) -> "Overrides":
        """Return the overrides at a given time, with each silence filed as active or expired."""
        if not (silences := (*self.expired, *self.silences)):
            return self
        active = tuple(silence for silence in silences if silence.until.timestamp() > wall_time)
        expired = tuple(silence for silence in silences if silence not in active)
        return self.with_changes(silences=active, expired=expired[-MAX_SILENCES:])
