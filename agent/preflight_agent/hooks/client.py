"""What Slurm's hooks run: asks the agent about a job. Installed as `preflight-hook-client`.

It runs as root around every job, under whichever `python3 -IS` the node has, and is compiled each
time. So it imports only modules written in C, and what only a refusal or the controller needs is in
separate files. Exit code 75 means "refuse". The wrapper turns any other exit, even a crash, into
"admit".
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
IDLE_SECONDS = 3.1  # without a reply or a keepalive; the agent allows itself 3
# Seconds for the agent's reply, and in total. The wrapper kills us 0.6 s later, which allows for
# a slow start.
TIMEOUTS = {"prolog": (3.1, 3.9), "epilog": (17.0, 18.8)}
SLURMCTLD_SECONDS = 2.4  # in total, likewise


def main(hook: str) -> int:
    """Run the `prolog`, `epilog` or `slurmctld` hook, and return its exit code."""
    start, job_id = time.monotonic(), getenv("SLURM_JOB_ID")
    job_label = f"job {job_id if job_id.isdecimal() and len(job_id) <= 20 else '?'}"
    unchecked = "ended unchecked" if hook == "epilog" else "admitted unchecked"
    default_config = SLURMCTLD_CONFIG if hook == "slurmctld" else CONFIG
    config_path = getenv("PREFLIGHT_CONFIG") or default_config
    off_file = config_path[: config_path.rfind("/") + 1] + "off"
    if not posix.access(off_file, 0, follow_symlinks=False):
        settings = read_settings(config_path)
        if hook == "slurmctld":
            refusal = load_sibling("admission").find_refusal(job_label, settings, config_path, log)
            if refusal:
                load_sibling("drain").tell_user(*refusal, settings, start + SLURMCTLD_SECONDS, log)
            return REFUSE if refusal else 0
        state_dir = settings.get("state_dir", STATE_DIR)
        off_file = f"{state_dir}/off"
    if posix.access(off_file, 0, follow_symlinks=False):
        log(f"{job_label} {unchecked}: switched off by {off_file}")
        return 0

    fields = (posix.environ.get(b"SLURM_JOB_" + name, b"") for name in JOB_FIELDS)
    request = " ".join([hook, *(field[:FIELD_BYTES].hex() for field in fields)])
    agent_seconds, total_seconds = TIMEOUTS[hook]
    try:
        reply = ask_agent(state_dir, f"{request}\n", agent_seconds, IDLE_SECONDS)
    except OSError as error:
        log(f"{job_label} {unchecked}: no answer from the agent ({error})")
        return 0
    action, _, reason = reply.partition(" ")
    if action == "refuse" and reason.startswith("pf:"):
        drain, slurm = load_sibling("drain"), load_sibling("node")
        deadline = start + total_seconds
        is_refused = drain.refuse(slurm, hook, job_label, reason, settings, deadline, log)
        return REFUSE if is_refused else 0
    if action != "admit":
        log(f"{job_label} {unchecked}: the agent's reply was empty or invalid")
    elif reason:
        log(f"{job_label}: {reason}")
    return 0


def ask_agent(state_dir: str, request: str, timeout: float, idle_timeout: float = 1e6) -> str:
    """Send the agent a request, and return its reply. Blank lines only restart `idle_timeout`."""
    deadline, received = time.monotonic() + timeout, b""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.settimeout(min(timeout, idle_timeout))
        # Through a descriptor, since a socket's path may be only 107 bytes long.
        folder = posix.open(state_dir, posix.O_PATH)
        try:
            connection.connect(f"/proc/self/fd/{folder}/{SOCKET_NAME}")
        finally:
            posix.close(folder)
        if (uid := peer_uid(connection)) != posix.geteuid():
            raise PermissionError(f"user {uid} listens in {state_dir}, and is not trusted")
        connection.sendall(request.encode())
        while b"\n" not in received:
            if (remaining := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            connection.settimeout(min(remaining, idle_timeout))
            if not (chunk := connection.recv(4096)) or len(received) > 1 << 16:
                return ""
            received = (received + chunk).lstrip()
        return received.partition(b"\n")[0].decode(errors="replace").strip()
    finally:
        connection.close()


def peer_uid(connection: _socket.socket) -> int:
    """Return the user at the other end of a Unix socket, as the kernel reports it."""
    pid_uid_gid = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(pid_uid_gid[4:8], sys.byteorder)


def read_settings(config_path: str) -> "dict[str, str]":
    """Return the few settings that hooks need, from the environment or else from the file."""
    try:
        with open(config_path, "rb") as file:
            status, text = posix.fstat(file.fileno()), file.read(1 << 20).decode(errors="replace")
    except OSError:
        status, text = None, ""
    values = top_level_strings(text)
    if status and (status.st_uid not in (0, posix.geteuid()) or status.st_mode & 0o022):
        values.pop("scontrol", None)  # others could choose what root runs
    for key in ("state_dir", "scontrol", "server", "token", "ca"):
        values[key] = getenv(f"PREFLIGHT_{key.upper()}") or values.get(key, "")
    return {key: value for key, value in values.items() if value}


def top_level_strings(text: str) -> "dict[str, str]":
    """Parse the string values that come before the first table of a TOML file.

    Python 3.10 has no TOML parser, and importing one would take as long as the rest of the hook. A
    broken file gives what can be read of it, since an agent may still be running.
    """
    text = text.lstrip("\ufeff").replace("\r\n", "\n") + "\n"
    values, key, in_value, depth, index = {}, "", False, 0, 0
    while index < len(text):
        char, index = text[index], index + 1
        if char == "#":
            index = text.index("\n", index)
        elif char in "\"'":
            string, index = read_string(text, index - 1)
            if not in_value:
                key += string
            elif not depth:
                values[key] = string
        elif char == "\n" and depth <= 0:
            key, in_value, depth = "", False, 0
        elif in_value:
            depth += (char in "[{") - (char in "]}")
        elif char == "[":
            break
        elif char == "=":
            in_value = True
        else:
            key += char.strip()
    return values


def read_string(text: str, index: int) -> "tuple[str, int]":
    """Parse the TOML string at `index`, and return it and its end. `text` ends with a newline."""
    quote, string = text[index], ""
    is_multi_line = text.startswith(quote * 3, index)
    close = quote * 3 if is_multi_line else quote
    index += len(close)
    if is_multi_line and text.startswith("\n", index):  # TOML drops a first newline
        index += 1
    while index < len(text) and (is_multi_line or text[index] != "\n"):
        if text.startswith(close, index) and not text.startswith(quote * 4, index):
            return string, index + len(close)
        char, index = text[index], index + 1
        if char == "\\" and quote == '"':
            code, index = text[index], index + 1
            char = ESCAPES.get(code, code.strip())
            while not char and text[index : index + 1] in (" ", "\t", "\n"):  # a continued line
                index += 1
            if code in HEX_DIGITS:
                end = index + HEX_DIGITS[code]
                try:
                    char, index = chr(int(text[index:end], 16)), end
                except (ValueError, OverflowError):
                    continue
        string += char
    return string, index


def getenv(name: str) -> str:
    """Return an environment variable, or "" if it is not set."""
    return posix.environ.get(name.encode(), b"").decode(errors="surrogateescape")


def load_sibling(name: str) -> "Any":
    """Load the script that is installed beside this one as `preflight-hook-NAME`."""
    path, module = __file__[: -len("client")] + name, type(sys)(name)
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), vars(module))
    return module


def log(message: str) -> None:
    """Print one line, which the wrapper passes on to Slurm's log and to syslog."""
    line = "".join(char if char.isprintable() else " " for char in message[:1000])
    posix.write(1, f"{line}\n".encode())


if __name__ == "__main__":
    posix._exit(main(sys.argv[1]))  # a normal exit would take a millisecond longer
