"""Works out the lines that slurm.conf lacks. Setup never edits that file itself."""

from collections.abc import Iterator

from preflight.scheduler.protocol import SchedulerConfig
from preflight_cli.doctor.slurm import EPILOG, NEEDED_FLAGS, PROLOG, find_hook, missing_flags
from preflight_cli.setup.files import Installation
from preflight_cli.shipped import HOOK_FOLDER

REPEATS_HOOKS_SINCE = (24, 5)


def missing_lines(
    installation: Installation, config: SchedulerConfig | None
) -> Iterator[tuple[str, str]]:
    """Yield each key that needs a line, and that line. With no `config`, all of them do.

    A second line replaces the first, so ours repeats the values that the site has set.
    """
    for hook in (PROLOG, EPILOG):
        ours = installation.path(HOOK_FOLDER / hook.file_name)
        if config and find_hook(hook, config):
            continue
        if config and (theirs := config.values(hook.key)) and config.release < REPEATS_HOOKS_SINCE:
            yield hook.key, f"# Have {theirs[0]} call {ours}, and pass on its exit code"
        else:
            yield hook.key, f"{hook.key}={ours}"
    for key, flags in NEEDED_FLAGS.items():
        if missing := missing_flags(key, config) if config else flags:
            yield key, f"{key}={','.join([*(config.values(key) if config else ()), *missing])}"
