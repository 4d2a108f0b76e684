"""What the Slurm hooks run: asks the resident agent about a job.

It runs as root around every job, under whichever `python3 -IS` the node has, and is compiled each
time. So it imports only modules written in C, and what only a refusal or the controller needs is in
files of its own. Exit code 75 means "refuse". The wrapper turns every other ending, a crash
included, into "admit".
"""

import _socket
import posix
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REFUSE = 75
SOCKET_NAME = "agent.sock"
CONFIG = "/etc/preflight/preflight.toml"
SLURMCTLD_CONFIG = "/etc/preflight/slurmctld.toml"
STATE_DIR = "/var/lib/preflight"

JOB_FIELDS = (b"ID", b"GPUS", b"USER", b"NAME", b"COMMENT")
FIELD_BYTES = 1024
ESCAPES = {"b": "\b", "t": "\t", "n": "\n", "f": "\f", "r": "\r", "e": "\x1b"}
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
SILENCE_SECONDS = 3.1  # the agent has 3
# For the agent, and in all. The wrapper kills us 0.6 s later, which allows for a slow start.
SECONDS = {"prolog": (3.1, 3.9), "epilog": (17.0, 18.8)}


def main(hook: str) -> int:
    began, job = time.monotonic(), variable("SLURM_JOB_ID")
    who = f"job {job if job.isdecimal() and len(job) <= 20 else '?'}"
    unchecked = "ended unchecked" if hook == "epilog" else "admitted unchecked"
    config = variable("PREFLIGHT_CONFIG") or (SLURMCTLD_CONFIG if hook == "slurmctld" else CONFIG)
    switch = config[: config.rfind("/") + 1] + "off"
    if not posix.access(switch, 0, follow_symlinks=False):
        settings = read_settings(config)
        if hook == "slurmctld":
            return REFUSE if load("admission").is_refused(who, settings, config, tell) else 0
        state_dir = settings.get("state_dir", STATE_DIR)
        switch = f"{state_dir}/off"
    if posix.access(switch, 0, follow_symlinks=False):
        tell(f"{who} {unchecked}: switched off by {switch}")
        return 0

    fields = (posix.environ.get(b"SLURM_JOB_" + name, b"") for name in JOB_FIELDS)
    request = " ".join([hook, *(field[:FIELD_BYTES].hex() for field in fields)])
    try:
        answer = ask_agent(state_dir, f"{request}\n", SECONDS[hook][0], SILENCE_SECONDS)
    except OSError as error:
        tell(f"{who} {unchecked}: no answer from the agent ({error})")
        return 0
    action, _, reason = answer.partition(" ")
    if action == "refuse" and reason.startswith("pf:"):
        drain, deadline = load("drain"), began + SECONDS[hook][1]
        return (
            REFUSE if drain.refuse(load("node"), hook, who, reason, settings, deadline, tell) else 0
        )
    if action != "admit":
        tell(f"{who} {unchecked}: the agent gave no answer")
    elif reason:
        tell(f"{who}: {reason}")
    return 0


def ask_agent(state_dir: str, request: str, timeout: float, silence: float = 1e6) -> str:
    """Its first line that is not blank. Blank ones only break the silence."""
    deadline, heard = time.monotonic() + timeout, b""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.settimeout(min(timeout, silence))
        # By way of a descriptor, since a socket's path may be only 107 bytes long.
        folder = posix.open(state_dir, posix.O_PATH)
        try:
            connection.connect(f"/proc/self/fd/{folder}/{SOCKET_NAME}")
        finally:
            posix.close(folder)
        if (user := peer_of(connection)) != posix.geteuid():
            raise PermissionError(f"user {user} listens in {state_dir}, and is not trusted")
        connection.sendall(request.encode())
        while b"\n" not in heard:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            connection.settimeout(min(left, silence))
            if not (more := connection.recv(4096)) or len(heard) > 1 << 16:
                return ""
            heard = (heard + more).lstrip()
        return heard.partition(b"\n")[0].decode(errors="replace").strip()
    finally:
        connection.close()


def peer_of(connection: _socket.socket) -> int:
    """The user at the other end, as the kernel knows it."""
    pid_uid_gid = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(pid_uid_gid[4:8], sys.byteorder)


def read_settings(config: str) -> "dict[str, str]":
    """The few settings that hooks need, from their variables or else from the file."""
    try:
        with open(config, "rb") as file:
            status, text = posix.fstat(file.fileno()), file.read(1 << 20).decode(errors="replace")
    except OSError:
        status, text = None, ""
    found = top_level_strings(text)
    if status and (status.st_uid not in (0, posix.geteuid()) or status.st_mode & 0o022):
        found.pop("scontrol", None)  # others could choose what root runs
    for key in ("state_dir", "scontrol", "server", "token", "ca"):
        found[key] = variable(f"PREFLIGHT_{key.upper()}") or found.get(key, "")
    return {key: value for key, value in found.items() if value}


def top_level_strings(text: str) -> "dict[str, str]":
    """The strings before the first table, as a TOML parser reads them from any valid file.

    Python 3.10 has no such parser, and importing one would take as long as the rest of the hook.
    A broken file gives what can be read of it, since an agent may still be running.
    """
    text = text.lstrip("\ufeff").replace("\r\n", "\n") + "\n"
    found, key, in_value, depth, at = {}, "", False, 0, 0
    while at < len(text):
        letter, at = text[at], at + 1
        if letter == "#":
            at = text.index("\n", at)
        elif letter in "\"'":
            string, at = read_string(text, at - 1)
            if not in_value:
                key += string
            elif not depth:
                found[key] = string
        elif letter == "\n" and depth <= 0:
            key, in_value, depth = "", False, 0
        elif in_value:
            depth += (letter in "[{") - (letter in "]}")
        elif letter == "[":
            break
        elif letter == "=":
            in_value = True
        else:
            key += letter.strip()
    return found


def read_string(text: str, at: int) -> "tuple[str, int]":
    """The TOML string that opens at `at`, and where it ends. `text` ends with a newline."""
    quote, string = text[at], ""
    is_multi_line = text.startswith(quote * 3, at)
    close = quote * 3 if is_multi_line else quote
    at += len(close) + text.startswith(f"{quote * 3}\n", at)
    while at < len(text) and (is_multi_line or text[at] != "\n"):
        if text.startswith(close, at) and not text.startswith(quote * 4, at):
            return string, at + len(close)
        letter, at = text[at], at + 1
        if letter == "\\" and quote == '"':
            code, at = text[at], at + 1
            letter = ESCAPES.get(code, code.strip())
            while not letter and text[at : at + 1] in (" ", "\t", "\n"):  # a line is continued
                at += 1
            if code in HEX_DIGITS:
                end = at + HEX_DIGITS[code]
                try:
                    letter, at = chr(int(text[at:end], 16)), end
                except (ValueError, OverflowError):
                    continue
        string += letter
    return string, at


def variable(name: str) -> str:
    return posix.environ.get(name.encode(), b"").decode(errors="surrogateescape")


def load(name: str) -> "Any":
    """A module that is installed beside this file."""
    path, module = __file__[: -len("client")] + name, type(sys)(name)
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), vars(module))
    return module


def tell(message: str) -> None:
    """The wrapper passes this on to Slurm's log and to syslog."""
    line = "".join(letter if letter.isprintable() else " " for letter in message[:1000])
    posix.write(1, f"{line}\n".encode())


if __name__ == "__main__":
    posix._exit(main(sys.argv[1]))  # tidying up would take a millisecond
