"""Finds our hooks among the programs that Slurm runs, and says whether their files are sound."""

import glob
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import preflight
from preflight.machine.commands import Commands
from preflight.machine.readings import known
from preflight_agent.hooks import client
from preflight_cli.doctor.notes import Note, fail, unknown, warn

FOLDER = Path("/usr/local/libexec/preflight")
HOOKS_PATH = "/usr/local/bin:/usr/bin:/bin:/opt/slurm/bin"  # as the hooks set it
HEALTH_CHECK = "preflight-healthcheck"
HELPERS = {
    f"preflight-hook-{part}": Path(client.__file__).with_name(f"{part}.py")
    for part in ("client", "drain", "admission")
} | {"preflight-hook-node": Path(preflight.__file__).parent / "scheduler/slurm/node.py"}
MAX_SCRIPT_BYTES = 1 << 18
MAX_CALLED = 200
CALL_DEPTH = 3
# Absolute paths, and not what follows a variable, as in "$dir"/name.
_PATH = re.compile(r'(?<![\w}).*/-])(?<![\w})]")/[\w.+@*/-]+')
_COMMENT = re.compile(r"(^|\s)#.*")


def find_ours(programs: Sequence[Path], name: str) -> Path | None:
    """Ours under any name, or one that these scripts name, or run from a folder."""
    mark = '"$preflight" healthcheck' if name == HEALTH_CHECK else '"$bin/preflight-hook-client"'
    for _ in range(CALL_DEPTH):
        called: list[Path] = []
        for program in programs[:MAX_CALLED]:
            script = _COMMENT.sub("", _script(program))
            if mark in script or program.name == name:
                return program
            paths = [Path(path) for path in _PATH.findall(script)]
            if name in script and not any(path.name == name for path in paths):
                paths += [program.parent / name] if (program.parent / name).exists() else []
                paths += [FOLDER / name]  # its folder is in a variable
            called += [each for path in paths for each in _programs_at(path, name)]
        programs = sorted(dict.fromkeys(called), key=lambda path: path.name != name)
    return None


def is_opaque(program: Path) -> bool:
    """There is no telling what it calls."""
    try:
        with program.open("rb") as file:
            return b"\0" in file.read(1024)
    except OSError as error:
        return isinstance(error, PermissionError)


def check_runnable(part: str, program: Path, harm: str) -> Iterator[Note]:
    try:
        mode = program.stat().st_mode
    except PermissionError:
        yield unknown(part, f"cannot look at {program}", "Run this as root.")
    except OSError:
        fix = install_command(program.parent) if program.name.startswith("preflight-") else ""
        yield fail(part, f"{program} is missing, so {harm}", fix or "Restore it.")
    else:
        if not (stat.S_ISREG(mode) and mode & stat.S_IXUSR):
            yield fail(part, f"{program} is not executable, so {harm}", f"chmod 755 {program}")


def check_copy(part: str, hook: Path, name: str) -> Iterator[Note]:
    """Of a hook that exists."""
    real = hook.resolve()
    folder, originals = real.parent, {real: _shipped(name)}
    if name != HEALTH_CHECK:
        originals |= {folder / helper: source for helper, source in HELPERS.items()}
    if missing := [path.name for path in originals if not path.is_file()]:
        seen = f"{folder} lacks {', '.join(missing)}, so jobs start unchecked"
        yield fail(part, seen, install_command(folder))
        return
    if loose := _changeable_by_others([hook.parent, *originals]):
        fix = f"chown root {loose} && chmod go-w {loose}"
        yield fail(part, f"others than root may change {loose}, and Slurm runs what is there", fix)
        return
    if not originals[real].is_file():
        seen = f"cannot tell whether it is up to date, since {originals[real]} is missing"
        yield unknown(part, seen, "Install Preflight again.")
    elif old := [
        c.name for c, source in originals.items() if c.read_bytes() != source.read_bytes()
    ]:
        seen = f"not of this release: {', '.join(old)} in {folder}"
        yield fail(part, seen, install_command(folder))
    elif name == HEALTH_CHECK:
        if not shutil.which("preflight", path=f"{folder}:{HOOKS_PATH}:/usr/sbin:/sbin"):
            fix = f"ln -s {_installed('preflight')} {folder}/"
            yield fail(part, "it finds no `preflight` beside it or on its path", fix)
    else:
        yield from _check_python(part, folder)
        if (folder.parent / "pyvenv.cfg").exists():
            seen = f"{folder} is a Python environment, and Slurm drains the node if that goes"
            yield warn(part, seen, f"{install_command(FOLDER)}, and name those in slurm.conf")


def install_command(folder: Path) -> str:
    return f"install -D -m 755 -t {folder} {_installed('preflight-*')}"


def _check_python(part: str, folder: Path) -> Iterator[Note]:
    fix = f"Link a Python 3.8 or later, on local disk, as {folder}/python3."
    python = shutil.which("python3", path=f"{folder}:{HOOKS_PATH}")
    if python is None:
        yield fail(part, f"there is no python3 in {folder} or {HOOKS_PATH}", fix)
    elif loose := _changeable_by_others([Path(python).resolve()]):
        yield fail(part, f"others than root may change {loose}, whose Python the hooks run", fix)
    else:
        compiles = (
            "import _socket,sys;[compile(open(f,'rb').read(),f,'exec') for f in sys.argv[1:]]"
        )
        command = [python, "-IS", "-c", compiles, *(str(folder / name) for name in HELPERS)]
        done = known(Commands().run("python3", command, 5))
        if done is None or done.code:
            yield fail(part, f"{python} cannot run the hooks, so jobs start unchecked", fix)


def _changeable_by_others(paths: Sequence[Path]) -> Path | None:
    for path in dict.fromkeys(each for leaf in paths for each in (leaf, *leaf.parents)):
        status = path.stat()
        is_sticky = status.st_mode & stat.S_ISVTX and stat.S_ISDIR(status.st_mode)
        writers = 0o002 if status.st_gid == 0 else 0o022
        if status.st_uid != 0 or (status.st_mode & writers and not is_sticky):
            return path
    return None


def _programs_at(path: Path, name: str) -> list[Path]:
    if path.name == name:
        return [path]
    if path.parts[1:2] in (("dev",), ("proc",), ("sys",)) or len(path.parts) < 3:
        return []
    # Folders of hooks are named like `prolog.d`. Any other could be anything, such as /usr/bin.
    is_of_hooks = re.search(r"prolog|epilog|health|\.d$", path.name) and os.path.isdir(path)
    found = sorted(glob.glob(str(path / "*" if is_of_hooks else path)))
    return [Path(each) for each in found[:MAX_CALLED] if os.access(each, os.X_OK)]


def _script(path: Path) -> str:
    try:
        if not path.is_file():  # opening a pipe would never end
            return ""
        with path.open("rb") as file:
            data = file.read(MAX_SCRIPT_BYTES)
    except OSError:
        return ""
    return "" if b"\0" in data else data.decode(errors="replace")


def _shipped(name: str) -> Path:
    """An editable install's copy is as old as the install."""
    in_checkout = Path(preflight.__file__).parents[1] / "deploy/bin" / name
    return in_checkout if in_checkout.exists() else _installed(name)


def _installed(name: str) -> Path:
    command = Path(sys.argv[0]).resolve()
    return (command if command.name == "preflight" else Path(sys.executable)).parent / name
