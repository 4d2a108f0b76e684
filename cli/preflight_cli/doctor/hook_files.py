"""Finds our hooks among the programs that Slurm runs, and checks their files."""

import glob
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import preflight
from preflight.machine.commands import CommandRunner
from preflight.machine.readings import known
from preflight_agent.hooks import client as hook_client
from preflight_cli.doctor.findings import RUN_AS_ROOT, DoctorFinding, fail, unknown, warn

INSTALL_FOLDER = Path("/usr/local/libexec/preflight")
HOOK_SEARCH_PATH = "/usr/local/bin:/usr/bin:/bin:/opt/slurm/bin"  # as the hooks set it
HEALTH_CHECK_FILE = "preflight-healthcheck"
HELPER_SOURCES = {
    f"preflight-hook-{part}": Path(hook_client.__file__).with_name(f"{part}.py")
    for part in ("client", "drain", "admission")
} | {"preflight-hook-node": Path(preflight.__file__).parent / "scheduler/slurm/node.py"}
MAX_SCRIPT_BYTES = 1 << 18
MAX_PROGRAMS = 200
MAX_CALL_DEPTH = 3
# It does not match what follows a variable, as in "$dir"/name.
_ABSOLUTE_PATH = re.compile(r'(?<![\w}).*/-])(?<![\w})]")/[\w.+@*/-]+')
_COMMENT = re.compile(r"(^|\s)#.*")


def find_program(programs: Sequence[Path], name: str) -> Path | None:
    """Find our program `name` among `programs`, under any name, or among the ones they call."""
    is_job_hook = name != HEALTH_CHECK_FILE
    signature = '"$bin/preflight-hook-client"' if is_job_hook else '"$preflight" healthcheck'
    for _ in range(MAX_CALL_DEPTH):
        called: list[Path] = []
        for program in programs[:MAX_PROGRAMS]:
            script = _COMMENT.sub("", _read_script(program))
            if signature in script or program.name == name:
                return program
            paths = [Path(path) for path in _ABSOLUTE_PATH.findall(script)]
            if name in script and not any(path.name == name for path in paths):
                # Its folder is in a variable, so try the likely ones.
                if (program.parent / name).exists():
                    paths.append(program.parent / name)
                paths.append(INSTALL_FOLDER / name)
            called += [callee for path in paths for callee in _programs_at(path, name)]
        programs = sorted(dict.fromkeys(called), key=lambda path: path.name != name)
    return None


def is_binary_or_unreadable(program: Path) -> bool:
    """Return whether a program's text cannot be searched for what it calls."""
    try:
        with program.open("rb") as file:
            return b"\0" in file.read(1024)
    except OSError as error:
        return isinstance(error, PermissionError)


def check_executable(part: str, program: Path, harm: str) -> Iterator[DoctorFinding]:
    """Check that a program exists and is executable. `harm` says what happens otherwise."""
    try:
        mode = program.stat().st_mode
    except PermissionError:
        yield unknown(part, f"no permission to check {program}", RUN_AS_ROOT)
    except OSError:
        is_ours = program.name.startswith("preflight-")
        remedy = _install_command(program.parent) if is_ours else "Restore it."
        yield fail(part, f"{program} is missing, so {harm}", remedy)
    else:
        if not (stat.S_ISREG(mode) and mode & stat.S_IXUSR):
            yield fail(part, f"{program} is not executable, so {harm}", f"chmod 755 {program}")


def check_installed_files(part: str, hook: Path, name: str) -> Iterator[DoctorFinding]:
    """Check that a hook and its helpers are complete, current, runnable and root's alone."""
    target = hook.resolve()
    folder = target.parent
    # An editable install's copy may be out of date, so a checkout's comes first.
    shipped = Path(preflight.__file__).parents[1] / "deploy/bin" / name
    sources = {target: shipped if shipped.exists() else _installed_path(name)}
    if name != HEALTH_CHECK_FILE:
        sources |= {folder / helper: source for helper, source in HELPER_SOURCES.items()}
    if missing := [path.name for path in sources if not path.is_file()]:
        message = f"{folder} lacks {', '.join(missing)}, so jobs start unchecked"
        yield fail(part, message, _install_command(folder))
        return
    if unsafe := _find_writable_by_others([hook.parent, *sources]):
        remedy = f"chown root {unsafe} && chmod go-w {unsafe}"
        yield fail(part, f"a non-root user can change {unsafe}, and so what Slurm runs", remedy)
        return
    if not sources[target].is_file():
        message = f"cannot tell whether it is up to date, since {sources[target]} is missing"
        yield unknown(part, message, "Install Preflight again.")
    elif outdated := [p.name for p in sources if p.read_bytes() != sources[p].read_bytes()]:
        message = f"files in {folder} differ from this release: {', '.join(outdated)}"
        yield fail(part, message, _install_command(folder))
    elif name == HEALTH_CHECK_FILE:
        if not shutil.which("preflight", path=f"{folder}:{HOOK_SEARCH_PATH}:/usr/sbin:/sbin"):
            remedy = f"ln -s {_installed_path('preflight')} {folder}/"
            yield fail(part, "there is no `preflight` command beside it or on its PATH", remedy)
    else:
        yield from _check_python(part, folder)
        if (folder.parent / "pyvenv.cfg").exists():
            message = f"{folder} is in a Python environment; if that is removed, Slurm drains nodes"
            remedy = f"{_install_command(INSTALL_FOLDER)}, and use those paths in slurm.conf"
            yield warn(part, message, remedy)


def _install_command(folder: Path) -> str:
    return f"install -D -m 755 -t {folder} {_installed_path('preflight-*')}"


def _check_python(part: str, folder: Path) -> Iterator[DoctorFinding]:
    remedy = f"Link a Python 3.8 or later, on local disk, as {folder}/python3."
    python = shutil.which("python3", path=f"{folder}:{HOOK_SEARCH_PATH}")
    if python is None:
        yield fail(part, f"there is no python3 in {folder} or {HOOK_SEARCH_PATH}", remedy)
    elif unsafe := _find_writable_by_others([Path(python).resolve()]):
        yield fail(part, f"a non-root user can change {unsafe}, and so the hooks' Python", remedy)
    else:
        code = "import _socket,sys;[compile(open(f,'rb').read(),f,'exec') for f in sys.argv[1:]]"
        helpers = [str(folder / name) for name in HELPER_SOURCES]
        result = known(CommandRunner().run("python3", [python, "-IS", "-c", code, *helpers], 5))
        if result is None or result.code:
            yield fail(part, f"{python} cannot run the hooks, so jobs start unchecked", remedy)


def _find_writable_by_others(paths: Sequence[Path]) -> Path | None:
    """Return the first of these paths or their parents that a user other than root can change."""
    for path in dict.fromkeys(step for leaf in paths for step in (leaf, *leaf.parents)):
        status = path.stat()
        is_sticky = status.st_mode & stat.S_ISVTX and stat.S_ISDIR(status.st_mode)
        unsafe_bits = 0o002 if status.st_gid == 0 else 0o022
        if status.st_uid != 0 or (status.st_mode & unsafe_bits and not is_sticky):
            return path
    return None


def _programs_at(path: Path, name: str) -> list[Path]:
    """Return the programs that a path in a script may run: a file, a pattern or a folder."""
    if path.name == name:
        return [path]
    if path.parts[1:2] in (("dev",), ("proc",), ("sys",)) or len(path.parts) < 3:
        return []
    # Folders of hooks are named like `prolog.d`. Others, such as /usr/bin, are not searched.
    is_hook_folder = re.search(r"prolog|epilog|health|\.d$", path.name) and os.path.isdir(path)
    matches = sorted(glob.glob(str(path / "*" if is_hook_folder else path)))
    return [Path(match) for match in matches[:MAX_PROGRAMS] if os.access(match, os.X_OK)]


def _read_script(path: Path) -> str:
    try:
        if not path.is_file():  # opening a pipe would block
            return ""
        with path.open("rb") as file:
            data = file.read(MAX_SCRIPT_BYTES)
    except OSError:
        return ""
    return "" if b"\0" in data else data.decode(errors="replace")


def _installed_path(name: str) -> Path:
    command = Path(sys.argv[0]).resolve()
    return (command if command.name == "preflight" else Path(sys.executable)).parent / name
