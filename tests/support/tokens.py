"""`preflight token`, without the second that it takes to start a process."""

import json

from click.testing import CliRunner

from preflight_cli.commands.token import token


def token_command(*words, stdin=None, env=None):
    """Run `preflight token` in this process, and return its output."""
    done = CliRunner().invoke(token, words, input=stdin, env=env, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if "--json" in words else done.stdout


def operator_token():
    """Create an operator's token in the database that the test's settings name."""
    return token_command("create", "--role", "operator").strip()
