"""The bundle: one file with all that any node needs to reach the server."""

import select
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from preflight.model.base_record import NodeName
from preflight.model.errors import PreflightError
from preflight.model.text_decoding import decode

STANDARD_INPUT = Path("-")
MAX_MIB = 64
INPUT_SECONDS = 30


class Bundle(BaseModel):
    """The server's address, the authority to trust, and a token for each node."""

    format: Literal[1] = 1
    server: str
    ca: str | None  # in PEM format. With None, nodes trust the system's authorities
    tokens: dict[NodeName, str]


def read_bundle(path: Path) -> Bundle:
    """Read a bundle from a file or from standard input. No error shows a token."""
    is_piped = path == STANDARD_INPUT
    if is_piped and not select.select([sys.stdin], [], [], INPUT_SECONDS)[0]:
        raise PreflightError("no bundle came on standard input; copy it here, and give its path")
    with nullcontext(sys.stdin.buffer) if is_piped else path.open("rb") as file:
        data = file.read(MAX_MIB << 20)
    try:
        return Bundle.model_validate_json(decode(data))
    except ValidationError:
        raise PreflightError(
            f"{'standard input' if is_piped else path} is not a whole bundle; "
            "use the bundle.json that `preflight setup server` wrote"
        ) from None
