"""Operators' blocks, silences and requests for a retest."""

from fnmatch import fnmatchcase

from pydantic import AwareDatetime

from preflight.model.report import Record

MAX_BLOCKS = 16
MAX_SILENCES = 64


class Block(Record):
    by: str
    reason: str
    is_retirement: bool = False

    def __str__(self) -> str:
        said = f"{'retired' if self.is_retirement else 'blocked'} by {self.by}"
        return f"{said}: {self.reason}" if self.reason else said


class Silence(Record):
    """Until it ends, failures of these checks are shown but block nothing."""

    check: str  # an id, or a pattern such as `gpu.*`
    owner: str
    until: AwareDatetime
    reason: str = ""

    def __str__(self) -> str:
        return f"silenced by {self.owner} until {self.until:%Y-%m-%d %H:%M} UTC"


class Overrides(Record):
    blocks: tuple[Block, ...] = ()  # retirements first, then the oldest
    silences: tuple[Silence, ...] = ()
    expired: tuple[Silence, ...] = ()  # kept, since the clock that ended them may be wrong
    wants_retest: bool = False

    @property
    def is_retired(self) -> bool:
        return any(block.is_retirement for block in self.blocks)

    def silence_of(self, check: str) -> Silence | None:
        return next((each for each in self.silences if fnmatchcase(check, each.check)), None)

    def with_block(self, block: Block) -> "Overrides":
        """Add a block beside those that the node has."""
        blocks = sorted(dict.fromkeys((*self.blocks, block)), key=lambda b: not b.is_retirement)
        return self.but(blocks=tuple(blocks))

    def without_silence(self, check: str | None) -> "Overrides":
        """Remove the silence of one check or pattern, or with None, all of them."""
        silences, expired = (
            tuple(each for each in some if check not in (None, each.check))
            for some in (self.silences, self.expired)
        )
        return self.but(silences=silences, expired=expired)

    def at(self, wall_time: float) -> "Overrides":
        """Sort the silences into those in force and those that have expired."""
        if not (every := (*self.expired, *self.silences)):
            return self
        silences = tuple(each for each in every if each.until.timestamp() > wall_time)
        expired = tuple(each for each in every if each not in silences)
        return self.but(silences=silences, expired=expired[-MAX_SILENCES:])
