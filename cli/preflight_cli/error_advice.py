"""Adds advice to the errors that any command can meet, and warns of misspelt variables."""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight_cli.settings import load_settings

PREFIX = "PREFLIGHT_"
NOT_SETTINGS = ("config", "debug")
# A less similar name is not ours: a site's scripts and Kubernetes use the prefix too.
MIN_SIMILARITY = 0.75

# Advice for messages of the OS and of SQLite, which say what happened but not what to do.
FIXES = {
    "no such file|not a directory": "check the path",
    "is a directory": "name a file",
    "file exists": "name a new one",
    "permission denied": "change the permissions, or run this as a user who has them",
    "unable to open database|readonly database": "this user must be able to write in its folder",
    "read-only file system": "name a place that can be written",
    "no space left|quota exceeded|disk is full": "free some space",
    "no usable temporary directory": "set TMPDIR to a folder that can be written",
    "there is no database": "run this as the server's user, with its settings, or name it in --db",
    "file is not a database": "name the server's database, or a backup of it",
    "while attempting to bind": "give --host one of this machine's addresses, without a port",
}


def misspelt_variables() -> Iterator[str]:
    """Yield a warning for each `PREFLIGHT_*` variable that nearly names a setting.

    A misspelt one leaves a default in force, such as the wrong server. It is only a warning, since
    the variable may be the site's own.
    """
    known = [key.upper() for key in (*Settings.model_fields, *NOT_SETTINGS)]
    given = {name[len(PREFIX) :]: name for name in os.environ if name.upper().startswith(PREFIX)}
    for key, name in given.items():
        for setting in difflib.get_close_matches(key.upper(), known, n=1, cutoff=MIN_SIMILARITY):
            if os.environ[name] and PREFIX + setting not in os.environ:
                yield f"{name} is not a setting; did you mean {PREFIX}{setting}?"


def from_os_error(error: OSError) -> PreflightError | None:
    """Turn an OS error that a user can fix into our own. Return None for one that means a bug."""
    if not _fix_for(str(error.strerror)):
        return None
    return PreflightError(f"{error.filename or 'cannot write'}: {error.strerror}")


def with_fix(error: PreflightError) -> str:
    """Return an error's message, with advice added unless it has its own after a semicolon."""
    message = str(error)
    if "; " in message or not (fix := _fix_for(message)):
        return message
    with suppress(PreflightError, RuntimeError):  # the settings may be what is wrong
        folder = re.escape(str(load_settings().state_dir))
        if re.match(f"cannot (create the database|write in) {folder}", message):
            fix = "set PREFLIGHT_STATE_DIR to a folder that this user can write"
    return f"{message}; {fix}"


def _fix_for(cause: str) -> str | None:
    return next((fix for pattern, fix in FIXES.items() if re.search(pattern, cause, re.I)), None)
