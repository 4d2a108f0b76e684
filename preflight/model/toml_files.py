"""Reads the TOML that people write, and names the file, the key and the fix when it is wrong."""

import difflib
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from preflight.model.errors import PreflightError
from preflight.model.report import NODE_NAME, clip

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1 << 20


class Table(BaseModel):
    """A TOML table in which an unknown key is a mistake."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        hide_input_in_errors=True,  # a traceback would show a token under a misspelt key
    )


T = TypeVar("T", bound=Table)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise PreflightError(f"{path}: larger than the limit of 1 MiB")
        values = tomllib.loads(text := data.decode("utf-8-sig"))
    except OSError as error:
        raise PreflightError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise PreflightError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PreflightError(f"{path}: not valid TOML: {error}{_hint(text, error)}") from error
    _refuse_relative_paths(path, values)
    return values


def _refuse_relative_paths(path: Path, values: dict[str, Any]) -> None:
    """Refuses a relative path that Slurm's hooks read too, since they run in another folder."""
    for key in ("state_dir", "ca", "scontrol"):
        if not isinstance(value := values.get(key), str) or value.startswith("/"):
            continue
        if key != "scontrol" or not value or "/" in value:  # a command's bare name is no path
            raise PreflightError(
                f"{path}: {key}: write the whole path, starting with /, "
                "since the agent and Slurm's hooks run in different folders"
            )


def _hint(text: str, error: Exception) -> str:
    """The line is not shown, since it may hold a token."""
    if not (place := re.search(r"at line (\d+), column (\d+)", str(error))):
        return ""
    letter = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    if not letter.isascii():  # as a web page or a word processor leaves it
        return f"; that is a {unicodedata.name(letter, 'strange character').lower()}, so retype it"
    return '; write each line as key = value, with text in "quotes"'


def validate(table: type[T], values: dict[str, Any], source: Callable[[str], str]) -> T:
    """`source` says where a top-level key came from, for the error message."""
    try:
        return table.model_validate(values)
    except ValidationError as invalid:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        place = [str(part) for part in error["loc"]]
        if error["type"] == "extra_forbidden":
            problem = f"unknown key; {suggest(place[-1], _keys_beside(table, place))}"
        elif error.get("ctx", {}).get("pattern") == NODE_NAME:
            problem = "write one node's name, like n001"
        else:
            problem = error["msg"].removeprefix("Value error, ")
        raise PreflightError(f"{source(place[0])}: {clip('.'.join(place))}: {problem}") from invalid


def suggest(name: str, valid: Iterable[str]) -> str:
    names = list(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    return f"did you mean '{nearest[0]}'?" if nearest else f"valid here: {', '.join(names)}"


def _keys_beside(table: type[BaseModel], place: Sequence[str]) -> list[str]:
    for part in place[:-1]:
        if field := table.model_fields.get(part):
            kinds: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
            table = next((k for k in kinds if hasattr(k, "model_fields")), table)
    return list(table.model_fields)
