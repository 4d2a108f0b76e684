"""The manual's commands exist, and those that need no cluster work against the demo."""

import json
import re
import shlex
from itertools import combinations

import click
import pytest
from click.testing import CliRunner

from preflight.simulate.fabric import node_names
from preflight_cli.demo.running import start_demo
from preflight_cli.main import preflight
from tests.support.logs import collective_log
from tests.support.manual import PAGES, blocks
from tests.support.model_configs import CONFIGS
from tests.support.processes import REPO, require, run
from tests.support.tokens import operator_token

# These run until they are stopped, take minutes, install files or need Slurm.
# tests/system runs them.
ONLY_PARSED = {
    "up",
    "demo",
    "server",
    "setup",
    "agent",
    "bench",
    "fabric",
    "burn-in",
    "doctor",
    "sweep",
    "verify",
}
CALL = re.compile(r"(?:^|[ (]|bin/)(?:preflight|scripts/run) +([a-z][^|&;)<>\n]*)", re.M)
FOLDERS = "agent|benchmarks|dashboards|deploy|preflight|scripts|server|tests"
OUR_FILE = re.compile(rf"(?<![\w/.-])(?:{FOLDERS})/[\w/.-]*\w")
NOT_OURS = re.compile(
    r"(useradd|createuser|createdb|ln|helm) |(-[nouU]|namespace|userdel) preflight|.*sh -c"
)


def scripts_of(page):
    """As typed: without comments, output, or the brackets around what is optional."""
    for block in blocks("(?:sh|console)", [page]):
        script = "".join(re.findall(r"^\$ (.*\n)", block, re.M)) or block
        yield re.sub(r" +# .*| \[--.*?\]", "", script.replace("\\\n", ""))


def calls_in(script):
    script = re.sub(r'"\$\(sinfo.*?\)"', "n[001-064]", script)
    lines = (NOT_OURS.sub("-", line) for line in script.splitlines() if not NOT_OURS.match(line))
    return [shlex.split(call) for line in lines for call in CALL.findall(line)]


def resolve(words):
    command, words = preflight, list(words)
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        assert words[0] in command.commands, f"there is no command {words[0]}"
        command = command.commands[words.pop(0)]
    return command, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_flag_that_is_named_exists(page):
    inline = re.findall(r"`(?:sudo |srun )?preflight\s+([a-z][^`]*)`", page.read_text())
    calls = [call for script in scripts_of(page) for call in calls_in(script)]
    for words in (*calls, *map(str.split, inline)):
        command, rest = resolve(words)
        known = {"--help", *(flag for parameter in command.params for flag in parameter.opts)}
        assert set(re.findall(r"--[a-z-]+", " ".join(rest))) <= known, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_script_is_valid_and_names_files_that_exist(page):
    for script in scripts_of(page):
        assert run("bash", "-n", input=script).stderr == ""
    for path in OUR_FILE.findall(page.read_text()):
        assert (REPO / path).exists(), path


@pytest.fixture(scope="module")
def demo():
    with start_demo() as running:
        yield running


@pytest.fixture
def desk(demo, tmp_path, monkeypatch):
    """An operator's shell, in a folder with the files that the manual's examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFLIGHT_SERVER", demo.address)
    monkeypatch.setenv("PREFLIGHT_TOKEN", demo.token)
    operator_token()  # which makes the server's database
    names = node_names(6)
    files = {
        "dmesg.txt": "[   12.000000] amdgpu 0000:05:00.0: amdgpu: GPU reset begin!\n",
        "config.json": json.dumps(CONFIGS["Llama 3.1 70B"]),
        "burn-in.csv": blocks("csv")[0],
        **{f"logs/{name}.log": collective_log(name) for name in names},
        **{f"pairs/{a}_{b}.log": collective_log(hosts=(a, b)) for a, b in combinations(names, 2)},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def runnable(page):
    calls = [call for script in scripts_of(page) for call in calls_in(script)]
    return [call for call in calls if call[0] not in ONLY_PARSED and "$@" not in call]


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(runnable, PAGES)], ids=lambda page: page.name)
def test_a_pages_commands_work_in_their_order(page, desk):
    saved_as = dict(re.findall(r"preflight (profile learn) > (\S+)", page.read_text()))
    for call in runnable(page):
        # Whatever an example keeps in a system folder is kept here instead.
        words = [re.sub(r"/(etc|var|srv|opt|run)/[\w/-]*/", f"{desk}/", word) for word in call]
        token = operator_token() if "revoke" in words else ""
        words = [token if re.fullmatch("[0-9a-f]{8}", word) else word for word in words]
        # Preflight's own failure, which would be exit code 2, is an exception here.
        done = CliRunner().invoke(preflight, words, token, standalone_mode=False)
        assert done.exception is None, (call, done.exception, done.output)
        if name := saved_as.get(" ".join(call)):
            (desk / name).write_text(done.stdout)


@pytest.mark.slow
def test_the_curl_examples_are_answered(demo):
    require("curl")
    pattern = re.compile(r"^curl .*", re.M | re.S)
    examples = [found for script in blocks("sh") for found in pattern.findall(script)]
    assert len(examples) >= 2
    for example in examples:
        assert "http://127.0.0.1:8420" in example
        script = example.replace("http://127.0.0.1:8420", demo.address)
        script = script.replace("curl", "curl --fail --noproxy '*' --max-time 60")
        done = run("bash", "-c", script, env={"PREFLIGHT_TOKEN": demo.token})
        assert done.returncode == 0, done.stderr
