"""The hook's own small TOML parser reads the same settings as the agent does."""

import json
import random

import pytest

from preflight import PreflightError
from preflight.model.toml_files import read_toml
from preflight_agent.hooks.client import read_settings
from preflight_cli.settings import load_settings
from tests.support.hooks import Hook

HOOK_KEYS = ("state_dir", "scontrol", "server", "token", "ca")
PIECES = [
    *"a/ \t#=[]{},.é\u2028\x85😀",
    '"',
    '""',
    "'",
    "''",
    "\\",
    "\n",
    '\nca = "/x"\n',
    "\n[t]\n",
]


def random_toml_string(rng, text, is_key=False):
    """Write a string in one of the ways that TOML allows, chosen at random."""

    def escaped(letter, is_multi_line):
        ways = [json.dumps(letter, ensure_ascii=False)[1:-1]] * 6 + [f"\\U{ord(letter):08x}"]
        ways += [f"\\u{ord(letter):04X}"] * (ord(letter) < 1 << 16)
        if is_multi_line:
            ways += [f"\\ \n\n\t {ways[0]}", *[letter] * 6 * (letter != "\\")]
        return rng.choice(ways)

    quote = rng.choice(['"', "'"]) * (1 if is_key else rng.choice([1, 3]))
    if quote[0] == '"':
        text = "".join(escaped(letter, len(quote) == 3) for letter in text)
    return quote + "\n" * (len(quote) == 3) * rng.randrange(2) + text + quote


def random_settings(rng):
    def text():
        return "/" + "".join(rng.choices(PIECES, k=rng.randrange(5)))

    def gap():
        return rng.choice(["\n", "\n\n", f" # {text()!r}\n", " #'''\n", '\n#"""\n\t'])

    def value(depth=0):
        return rng.choice(
            [
                lambda: random_toml_string(rng, text()),
                lambda: rng.choice(["1", "true", "1979-05-27 07:32:00", "[]"]),
                lambda: f"[{gap()}{value(depth + 1)},{gap()}{value(depth + 1)}]",
                lambda: f"{{ state_dir = {value(depth + 1)} }}",
            ][: 4 if depth < 2 else 2]
        )()

    lines = [f"other{n}{rng.choice(['', '.ca'])} = {value()}" for n in range(2)]
    lines += [
        rng.choice(["", "", "[scripts]", " [[ca2]]", f"{random_toml_string(rng, '#=[', True)}=1"])
    ]
    for key in rng.sample(HOOK_KEYS, 2):
        name = rng.choice([key, random_toml_string(rng, key, is_key=True)])
        lines += [name + rng.choice(["=", " = ", "\t=\t"]) + random_toml_string(rng, text())]
    rng.shuffle(lines)
    document = rng.choice(["", "\ufeff"]) + "".join(gap() + line for line in lines)
    return document.replace("\n", rng.choice(["\n", "\r\n"]))


@pytest.mark.slow
def test_the_hook_reads_every_file_that_the_agent_accepts_as_the_agent_does(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFLIGHT_STATE_DIR")
    rng, config, accepted = random.Random(1), tmp_path / "preflight.toml", 0
    config.touch(0o600)
    for _ in range(2000):
        config.write_bytes((text := random_settings(rng)).encode())
        hook_settings = read_settings(str(config))  # which no broken file may crash
        try:
            agent_settings = read_toml(config)
        except PreflightError:
            continue
        accepted += 1
        assert [*map(hook_settings.get, HOOK_KEYS)] == [*map(agent_settings.get, HOOK_KEYS)], text
    assert accepted > 1000


def test_the_hook_finds_the_agent_by_a_triple_quoted_state_folder(tmp_path):
    hook = Hook(tmp_path / "hook")
    hook.config.write_text(f'observe = [\n["a"],\n]\nstate_dir = """{hook.state_dir}"""')
    # Should the file be misread, the agent of a real installation is still not asked.
    hook.client.write_text(hook.client.read_text().replace("/var/lib/preflight", str(tmp_path)))
    with hook.agent_replying("refuse pf:rdma.link ionic_3\n"):
        assert hook.run(PREFLIGHT_STATE_DIR="").returncode == 1


@pytest.mark.parametrize(
    "line", ['state_dir = "pf"', 'state_dir = ""', 'ca = "ca.pem"', 'scontrol = "bin/scontrol"']
)
def test_a_relative_path_is_refused(tmp_path, monkeypatch, line):
    (config := tmp_path / "preflight.toml").touch(0o600)
    config.write_text(line)
    monkeypatch.setenv("PREFLIGHT_CONFIG", str(config))
    with pytest.raises(PreflightError, match=line.split()[0]):
        load_settings()
