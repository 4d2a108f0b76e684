"""An authority and a server's certificate, made by the commands that the manual gives."""

import re

from tests.support.processes import REPO, require, run


def make_certificates(folder, name="localhost", days=None):
    """Create ca.pem, server.pem and server.key in the folder."""
    require("openssl")
    page = (REPO / "docs/reference/security.md").read_text()
    commands = re.search(r"```sh\nname=head\n(.*?)```", page, re.S)[1]
    if days is not None:
        commands = commands.replace("-days 730", f"-days {days}")
    folder.mkdir(exist_ok=True)
    done = run("sh", "-ec", commands, env={"name": name}, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder


def tls_settings(folder):
    return {"tls_cert": folder / "server.pem", "tls_key": folder / "server.key"}


def start_tls_server(processes, folder, *flags, env=None):
    """Start a server with TLS, and return its URL with the host name in its certificate."""
    files = {f"PREFLIGHT_{key.upper()}": path for key, path in tls_settings(folder).items()}
    _, address = processes.start_server(*flags, env=files | (env or {}))
    return address.replace("https://127.0.0.1", "https://localhost")
