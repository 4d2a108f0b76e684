"""Imports and starts the command, as quickly as possible.

Most of the time of a `preflight check` goes into imports.
"""

import gc
import os
import sys
from typing import NoReturn


def start() -> NoReturn:
    """Import the command and run it. A broken installation exits 2."""
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # else every package is searched
    # Importing makes many objects and no garbage, so the collector need never look at them.
    # `main` turns it on again once the command is imported.
    gc.disable()
    try:
        from preflight_cli.main import main
    except KeyboardInterrupt:
        _exit_with_error("interrupted", 130)
    except ImportError as error:  # Python's own exit code would be 1, which blames the node
        _exit_with_error(f"the installation is damaged ({error}); install it again", 2)
    gc.freeze()
    main()


def _exit_with_error(cause: str, code: int) -> NoReturn:
    print(f"preflight: {cause}", file=sys.stderr)
    sys.exit(code)


if __name__ == "__main__":
    start()
