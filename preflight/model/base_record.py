"""The base class of stored and sent records, and their field types for text and numbers."""

import re
import unicodedata
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetPydanticSchema, StrictInt

NODE_NAME = r"^[A-Za-z0-9_][A-Za-z0-9._-]{0,252}$"
MAX_LABEL = 256
MAX_TEXT = 2000

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"


def strip_invisible(text: str) -> str:
    """Replace bidi overrides, line separators and other invisible format characters with spaces.

    They can make a line read as something else. A joiner between two visible characters beyond
    ASCII stays, since Persian, Indic scripts and emoji are written with them.
    """

    def replace(found: re.Match[str]) -> str:
        if unicodedata.category(found[0]) not in ("Cc", "Cf", "Cs", "Zl", "Zp"):
            return found[0]
        around = text[found.start() - 1 : found.end() + 1 : 2]
        is_joining = found[0] in _JOINERS and len(_NOT_ASCII.findall(around)) == 2
        return found[0] if is_joining and around.isprintable() else " "

    return text if text.isascii() else _NOT_ASCII.sub(replace, text)


def _strip_control_characters(text: str) -> str:
    if text.isprintable():
        return text
    if "\0" in text:
        raise ValueError("must not contain a NUL byte")
    return strip_invisible(_CONTROL.sub(" ", text))


def clip(text: str, limit: int = MAX_LABEL) -> str:
    """Return text as one line of at most `limit` characters, with no control characters."""
    line = " ".join(strip_invisible(_CONTROL.sub(" ", text)).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


# Validation removes control characters, so that none reaches a terminal, a log or a drain reason.
Label = Annotated[str, Field(max_length=MAX_LABEL), AfterValidator(_strip_control_characters)]
Text = Annotated[str, Field(max_length=MAX_TEXT), AfterValidator(_strip_control_characters)]
NodeName = Annotated[str, Field(pattern=NODE_NAME)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Int64 = Annotated[StrictInt, Field(gt=-(2**63), lt=2**63)]

_T = TypeVar("_T")
# A list or dict whose validation stops at the first bad item, since a million errors take
# gigabytes. Older pydantic refuses `Field(fail_fast=True)` on a dict.
FailFast = Annotated[
    _T, GetPydanticSchema(lambda shape, build: {**build(shape), "fail_fast": True})
]
_Record = TypeVar("_Record", bound="Record")


class Record(BaseModel):
    """The base of every immutable record that is stored or sent as JSON.

    Unknown fields are ignored, so that a newer agent can report to an older server.
    """

    model_config = ConfigDict(frozen=True)

    def with_changes(self: _Record, **changes: Any) -> _Record:
        """Return a copy with these fields changed."""
        return self.model_copy(update=changes)
