"""Commands are found by reading their source, and only the one that runs is imported."""

import sys

import pytest

from preflight_cli.command_registry import LazyCommands, listings
from tests.support.processes import run


def test_each_listing_is_of_a_command_with_that_name():
    names = [each.name for each in listings()]
    assert len(set(names)) == len(names)
    assert [LazyCommands()[name].name for name in names] == names


@pytest.mark.parametrize(
    ("words", "modules"),
    [(["--help"], set()), (["check", "--help"], {"check"}), (["off", "--help"], {"pause_and_off"})],
)
@pytest.mark.slow
def test_no_other_command_is_imported(words, modules):
    program = (
        "import sys; from preflight_cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    )
    loaded = run(sys.executable, "-c", program, *words).stdout.splitlines()[-1].split()
    prefix = "preflight_cli.commands."
    assert {name.removeprefix(prefix) for name in loaded if name.startswith(prefix)} == modules
    assert not {"fastapi", "httpx", "numpy", "rich", "sqlalchemy"}.intersection(loaded)
