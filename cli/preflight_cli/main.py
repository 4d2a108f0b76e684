"""Runs the `preflight` command, and turns errors into exit codes.

0: nothing failed. 1: a check failed or admission is refused. 2: Preflight could not do its job.
"""

import difflib
import gc
import io
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TextIO

import click

from preflight.model.base_record import strip_invisible
from preflight.model.errors import PreflightError
from preflight.model.settings import Settings
from preflight.version import __version__
from preflight_cli.command_registry import LazyCommands, listings
from preflight_cli.settings import load_settings
from preflight_cli.views.progress import log

# The headings of `--help`. A command's module names one in its HELP_SECTION.
SECTIONS = {
    "try": "To try it out, on any machine",
    "local": "On a node or over files, with no server",
    "ask": "To ask the server, with a reader's token",
    "manage": "To manage nodes, with an operator's token",
    "install": "To install it on a Slurm cluster, as root",
    "node": "On each node, as root",
    "server": "On the server's machine, as root or as its user",
}
INTERRUPTED, PIPE_CLOSED = 128 + signal.SIGINT, 128 + signal.SIGPIPE

PREFIX = "PREFLIGHT_"  # of the environment variables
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


class TopLevel(click.Group):
    """The top-level command. It lists its commands in sections, and accepts `preflight help`."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands under headings, and wrap long summaries, which click would cut."""
        width = max(map(len, self.commands))
        rows: dict[str, list[tuple[str, str]]] = {section: [] for section in SECTIONS}
        for listing in listings():
            summary = click.Command(listing.name, help=listing.help).get_short_help_str(sys.maxsize)
            rows[listing.section].append((f"{listing.name:{width}}", summary))
        for section, heading in SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl(rows[section])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments, reading `help COMMAND` as `COMMAND --help`."""
        if args[:1] == ["help"]:
            args = [*args[1:], "--help"]
        with _handling_os_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the chosen command."""
        with _handling_os_errors():
            return super().invoke(ctx)


@contextmanager
def _handling_os_errors() -> Iterator[None]:
    """Handle OS errors before click does, since its exit code 1 would blame the node."""
    try:
        yield
    except BrokenPipeError:
        raise click.exceptions.Exit(PIPE_CLOSED) from None  # quietly, as `| head` expects
    except OSError as error:
        raise _from_os_error(error) or error from error


@click.group(
    cls=TopLevel,
    commands=LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exits 0 if nothing failed, 1 if a check failed or admission is refused, and 2 if it "
    "could not do its job. Settings come from flags, then variables such as PREFLIGHT_SERVER and "
    "PREFLIGHT_TOKEN, then /etc/preflight/preflight.toml or the file in PREFLIGHT_CONFIG.",
)
@click.version_option(__version__, prog_name="preflight")
def preflight() -> None:
    """Find out whether nodes are fit to run a job, and if not, which part is at fault.

    Start with `preflight check`, or `preflight demo` to see a whole fleet. Each command has a
    --help of its own.
    """
    if not gc.isenabled():  # `__main__` turned it off until the command had been imported
        gc.freeze()
        gc.enable()
    for warning in _misspelt_variables():
        log(warning)


def main() -> NoReturn:
    """Set up logging, signals and output, run the command, and exit with its code."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    # SIGTERM unwinds like Ctrl-C, so that workers and sockets are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _set_output_encoding()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        _filter_invisible_characters(stream)
    code = run(sys.argv[1:])
    _discard_unwritable_output()
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Run the command with these arguments, and return its exit code."""
    try:
        return preflight(arguments, prog_name="preflight", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        return run([*error.ctx.command_path.split()[1:], "--help"])
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "preflight"
        return _print_error(f"{' '.join(error.format_message().split())} (see `{command} --help`)")
    except PreflightError as error:
        return _print_error(_with_fix(error))
    except (click.Abort, KeyboardInterrupt):
        return _print_error("interrupted", INTERRUPTED)
    except Exception as error:
        # Python's own exit code would be 1, which here blames the node.
        if os.environ.get("PREFLIGHT_DEBUG"):
            traceback.print_exc()
        if isinstance(error, ImportError):
            return _print_error(f"the installation is damaged ({error}); install it again")
        if isinstance(error, RuntimeError) and "home directory" in str(error):  # from pathlib
            return _print_error("this user has no home; set HOME or PREFLIGHT_STATE_DIR")
        return _print_error(f"a bug in preflight: {error!r}; PREFLIGHT_DEBUG=1 shows where")


def _print_error(cause: str, code: int = 2) -> int:
    log(" ".join(cause.splitlines()))
    return code


def _set_output_encoding() -> None:
    """Make stdout accept any text: a terminal gets escapes, and a file UTF-8, as JSON requires."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def _filter_invisible_characters(stream: TextIO) -> None:
    """Filter invisible characters out of a stream, and so out of tables, JSON, errors and logs."""
    write = stream.write

    def filtered(text: str) -> int:
        # click tries bytes first.
        return write(strip_invisible(text) if isinstance(text, str) else text)

    stream.write = filtered  # type: ignore[method-assign]


def _discard_unwritable_output() -> None:
    """Discard output that cannot be flushed, or Python would retry at exit, and exit 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _misspelt_variables() -> Iterator[str]:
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


def _from_os_error(error: OSError) -> PreflightError | None:
    """Turn an OS error that a user can fix into our own. Return None for one that means a bug."""
    if not _fix_for(str(error.strerror)):
        return None
    return PreflightError(f"{error.filename or 'cannot write'}: {error.strerror}")


def _with_fix(error: PreflightError) -> str:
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
