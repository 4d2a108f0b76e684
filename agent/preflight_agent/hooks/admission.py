"""Slurm's PrologSlurmctld: asks the server about a whole allocation, in one call.

It refuses only nodes that are being drained. Slurm would hand any other to the requeued job again,
for ever. Like `hook_client`, which loads it, it stands alone. So the rules
for TLS are here, and the agent's client borrows them.
"""

from __future__ import annotations

import http.client
import json
import os
import ssl
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

SERVER = "http://127.0.0.1:8420"
SECONDS = 2.0
MAX_RESTARTS = 3  # at its fifth, Slurm holds the job
MAX_ANSWER_BYTES = 32 << 20
LOOPBACK = ("127.0.0.1", "::1", "localhost")
HUNG_UP = "it hung up without a word; if it has TLS, write https:// in `server`"
# OpenSSL's reasons for refusing a certificate.
OUT_OF_DATE, WRONG_NAME = (9, 10), (62, 64)


def is_refused(
    who: str, settings: dict[str, str], config: str, tell: Callable[[str], None]
) -> bool:
    nodes = os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST")
    restarts = os.environ.get("SLURM_JOB_RESTART_COUNT", "")
    server = settings.get("server", SERVER)
    outcome: list[str | Exception] = []

    def ask() -> None:
        try:
            if not nodes:
                raise ValueError("Slurm named no node")
            if "token" not in settings:
                raise ValueError(f"no token; put a reader's in {config}, for SlurmUser to read")
            outcome.append(_draining(nodes, server, settings["token"], settings.get("ca")))
        except Exception as error:
            trouble = tls_trouble(error, server)
            outcome.append(ValueError(trouble) if trouble else error)

    # A socket's own time-out covers neither a name lookup nor an answer that trickles in.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(SECONDS)
    draining = outcome[0] if outcome else TimeoutError(f"no answer within {SECONDS:g} s")
    if isinstance(draining, Exception):
        tell(f"{who} admitted unchecked: cannot ask the server ({draining})")
    elif draining and restarts.isdecimal() and int(restarts) >= MAX_RESTARTS:
        tell(f"{who} admitted after {restarts} requeues, although we are draining {draining}")
    elif draining:
        tell(f"{who} refused, since we are draining {draining}")
        return True
    return False


def trust_for(server: str, ca: str | None) -> ssl.SSLContext | None:
    """None for plain HTTP. Raises ValueError for settings that cannot be right."""
    address = urlsplit(server)
    if address.scheme != "https":
        if ca and address.hostname not in LOOPBACK:
            raise ValueError("`ca` is set, but http:// would send the token bare; write https://")
        return None
    try:
        context = ssl.create_default_context(cafile=ca)
    except ssl.SSLError as error:
        raise ValueError(f"ca: {ca} holds no certificate; give one in PEM form") from error
    except OSError as error:
        raise ValueError(f"ca: cannot read {ca}: {error.strerror}") from error
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


def tls_trouble(error: BaseException | None, server: str) -> str | None:
    """The cause and its fix, if TLS is behind a failure to talk to the server."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in WRONG_NAME:
            name = urlsplit(server).hostname
            return f"its certificate is not for {name}; use a name in the certificate as `server`"
        if error.verify_code in OUT_OF_DATE:
            return f"its {error.verify_message}; renew it, or check this machine's clock"
        return (
            f"its certificate is not trusted ({error.verify_message}); "
            "set `ca` to the certificate of the authority that signed it"
        )
    if getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not speak TLS; give it tls_cert and tls_key, or write http://"
    return None


def _draining(nodes: str, server: str, token: str, ca: str | None) -> str:
    """`http.client` knows no proxy and follows no redirect, so only the server sees the token."""
    address, token = urlsplit(server), token.strip()
    if address.scheme not in ("http", "https") or not address.hostname or "@" in server:
        raise ValueError("write `server` like http://head:8420")
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token holds characters that no token has; paste it again")
    connection = http.client.HTTPConnection(address.hostname, address.port or 80)
    if trust := trust_for(server, ca):
        port = address.port or 443
        connection = http.client.HTTPSConnection(address.hostname, port, context=trust)
    try:
        connection.request(
            "POST",
            f"{address.path.rstrip('/')}/api/v1/admission",
            json.dumps({"nodes": nodes, "unknown": "admit"}).encode(),
            {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        )
        with connection.getresponse() as response:
            answer = response.read(MAX_ANSWER_BYTES) if response.status == 200 else b""
    except (ConnectionResetError, BrokenPipeError) as error:
        raise ValueError("it hung up" if trust else HUNG_UP) from error
    finally:
        connection.close()
    if response.status != 200:
        hint = "; it needs a reader's token" if response.status in (401, 403) else ""
        raise ValueError(f"it answered {response.status}{hint}")
    try:
        draining = json.loads(answer)["draining"]
    except (ValueError, LookupError, TypeError):
        draining = None
    if not isinstance(draining, str):
        raise ValueError("it does not answer like a Preflight server")
    return draining.strip()
