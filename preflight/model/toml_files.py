"""Reads and validates TOML settings and profiles. Errors name the file, the key and the fix."""

import difflib
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from preflight.model.base_record import NODE_NAME, clip
from preflight.model.errors import PreflightError

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1 << 20


class Table(BaseModel):
    """A TOML table in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        hide_input_in_errors=True,  # a traceback would show a token under a misspelt key
    )


T = TypeVar("T", bound=Table)


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, or raise a `PreflightError` that says what is wrong with it."""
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
        hint = _syntax_hint(text, error)
        raise PreflightError(f"{path}: not valid TOML: {error}{hint}") from error
    _refuse_relative_paths(path, values)
    return values


def _refuse_relative_paths(path: Path, values: dict[str, Any]) -> None:
    """Refuse a relative path that Slurm's hooks read too, since they run in another folder."""
    for key in ("state_dir", "ca", "scontrol"):
        if not isinstance(value := values.get(key), str) or value.startswith("/"):
            continue
        if key != "scontrol" or not value or "/" in value:  # a command's bare name is no path
            raise PreflightError(
                f"{path}: {key}: write an absolute path, starting with /, "
                "since the agent and Slurm's hooks run in different folders"
            )


def _syntax_hint(text: str, error: Exception) -> str:
    """Suggest a fix for a syntax error, without quoting the line, which may hold a token."""
    if not (location := re.search(r"at line (\d+), column (\d+)", str(error))):
        return ""
    character = text.split("\n")[int(location[1]) - 1][int(location[2]) - 1 :][:1]
    if not character.isascii():  # such as a curly quote, pasted from a web page
        name = unicodedata.name(character, "special character").lower()
        return f"; that is a {name}, so retype it"
    return '; write each line as key = value, with text in "quotes"'


def validate(table: type[T], values: dict[str, Any], source: Callable[[str], str]) -> T:
    """Build a table from its values, or raise a `PreflightError` for the first mistake.

    `source` returns the file or variable that a top-level key came from, for the message.
    """
    try:
        return table.model_validate(values)
    except ValidationError as invalid:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        location = [str(part) for part in error["loc"]]
        if error["type"] == "extra_forbidden":
            problem = f"unknown key; {suggest(location[-1], _valid_keys(table, location))}"
        elif error.get("ctx", {}).get("pattern") == NODE_NAME:
            problem = "write one node's name, like n001"
        else:
            problem = error["msg"].removeprefix("Value error, ")
        key = clip(".".join(location))
        raise PreflightError(f"{source(location[0])}: {key}: {problem}") from invalid


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a hint for a misspelt name: the nearest valid name, or else all of them."""
    names = list(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    return f"did you mean '{nearest[0]}'?" if nearest else f"valid names are: {', '.join(names)}"


def _valid_keys(table: type[BaseModel], location: Sequence[str]) -> list[str]:
    """Return the keys of the table in which an unknown key was found."""
    for part in location[:-1]:
        if field := table.model_fields.get(part):
            types: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
            table = next((type_ for type_ in types if hasattr(type_, "model_fields")), table)
    return list(table.model_fields)
