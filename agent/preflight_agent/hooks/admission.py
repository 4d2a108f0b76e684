"""Slurm's PrologSlurmctld: asks the server about a whole allocation, in one request.

It refuses a job only for nodes that are being drained, since Slurm would give any other node to the
requeued job again, for ever. It is installed as `preflight-hook-admission` and imports only the
standard library, so the TLS helpers are here, and the agent's HTTP client imports them.
"""

from __future__ import annotations

import http.client
import json
import os
import ssl
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

DEFAULT_SERVER = "http://127.0.0.1:8420"
SECONDS = 2.0  # for the whole request
MAX_RESTARTS = 3  # Slurm holds a job at its fifth restart
MAX_REASONS = 3  # in the message to the job's user
MAX_RESPONSE_BYTES = 32 << 20
LOOPBACK = ("127.0.0.1", "::1", "localhost")
CONNECTION_CLOSED = "it closed the connection; if it uses TLS, write https:// in `server`"
# OpenSSL's codes for a certificate that fails verification.
OUT_OF_DATE_CODES = (9, 10)
WRONG_NAME_CODES = (62, 64)


def find_refusal(
    job_label: str, settings: dict[str, str], config_path: str, log: Callable[[str], None]
) -> tuple[str, str] | None:
    """Return the reasons and the nodes to exclude, if the job has a node that is being drained.

    On any error, return None.
    """
    nodes = os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST")
    restarts = os.environ.get("SLURM_JOB_RESTART_COUNT", "")
    server = settings.get("server", DEFAULT_SERVER)
    outcome: list[dict[str, Any] | Exception] = []

    def fetch() -> None:
        try:
            if not nodes:
                raise ValueError("SLURM_JOB_NODELIST names no node")
            if "token" not in settings:
                raise ValueError(
                    f"no token; put a reader token in {config_path}, readable by SlurmUser"
                )
            outcome.append(_fetch_admission(nodes, server, settings["token"], settings.get("ca")))
        except Exception as error:
            explanation = explain_tls_error(error, server)
            outcome.append(ValueError(explanation) if explanation else error)

    # A thread, since a socket timeout covers neither a DNS lookup nor a response that trickles in.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(SECONDS)
    answer = outcome[0] if outcome else TimeoutError(f"no answer within {SECONDS:g} s")
    if isinstance(answer, Exception):
        log(f"{job_label} admitted unchecked: cannot ask the server ({answer})")
    elif (
        (draining := answer["draining"].strip())
        and restarts.isdecimal()
        and int(restarts) >= MAX_RESTARTS
    ):
        log(f"{job_label} admitted after {restarts} requeues, despite the drain of {draining}")
    elif draining:
        log(f"{job_label} refused, because Preflight is draining {draining}")
        return _first_reasons(answer.get("nodes", {})), answer.get("exclude") or draining
    return None


def _first_reasons(decisions: dict[str, Any]) -> str:
    """Say why the first few of the refused nodes are refused."""
    refused = [(name, each["reasons"]) for name, each in decisions.items() if not each["admit"]]
    shown = [f"{name}: {reasons[0][:200]}" for name, reasons in refused[:MAX_REASONS] if reasons]
    more = [f"and {len(refused) - len(shown)} more"] if len(refused) > len(shown) else []
    return "; ".join(shown + more) or "One of its nodes is being drained"


def tls_context(server: str, ca: str | None) -> ssl.SSLContext | None:
    """Return the TLS context for a server, or None for HTTP. Raise ValueError for bad settings."""
    address = urlsplit(server)
    if address.scheme != "https":
        if ca and address.hostname not in LOOPBACK:
            raise ValueError("`ca` is set, but http:// does not encrypt the token; write https://")
        return None
    try:
        context = ssl.create_default_context(cafile=ca)
    except ssl.SSLError as error:
        raise ValueError(f"ca: {ca} holds no certificate; give one in PEM format") from error
    except OSError as error:
        raise ValueError(f"ca: cannot read {ca}: {error.strerror}") from error
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


def explain_tls_error(error: BaseException | None, server: str) -> str | None:
    """Return the cause and the fix if TLS is behind an error, or else None."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in WRONG_NAME_CODES:
            name = urlsplit(server).hostname
            return f"its certificate is not for {name}; use a name in the certificate as `server`"
        if error.verify_code in OUT_OF_DATE_CODES:
            return f"its {error.verify_message}; renew it, or check this machine's clock"
        return (
            f"its certificate is not trusted ({error.verify_message}); "
            "run `preflight setup node` again, or set `ca` to the authority that signed it"
        )
    if getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not use TLS; give it tls_cert and tls_key, or write http://"
    return None


def _fetch_admission(nodes: str, server: str, token: str, ca: str | None) -> dict[str, Any]:
    """Return the server's answer about `nodes`, which lists those that are being drained.

    `http.client` uses no proxy and follows no redirect, so only the server sees the token.
    """
    address, token = urlsplit(server), token.strip()
    if address.scheme not in ("http", "https") or not address.hostname or "@" in server:
        raise ValueError("write `server` like http://head:8420")
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token contains invalid characters; paste it again")
    connection = http.client.HTTPConnection(address.hostname, address.port or 80)
    if context := tls_context(server, ca):
        port = address.port or 443
        connection = http.client.HTTPSConnection(address.hostname, port, context=context)
    try:
        connection.request(
            "POST",
            f"{address.path.rstrip('/')}/api/v1/admission",
            json.dumps({"nodes": nodes, "unknown": "admit"}).encode(),
            {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        )
        with connection.getresponse() as response:
            body = response.read(MAX_RESPONSE_BYTES) if response.status == 200 else b""
    except (ConnectionResetError, BrokenPipeError) as error:
        raise ValueError("it closed the connection" if context else CONNECTION_CLOSED) from error
    finally:
        connection.close()
    if response.status != 200:
        hint = "; it needs a reader token" if response.status in (401, 403) else ""
        raise ValueError(f"it answered {response.status}{hint}")
    try:
        answer: dict[str, Any] = json.loads(body)
        draining = answer["draining"]
    except (ValueError, LookupError, TypeError):
        draining = None
    if not isinstance(draining, str):
        raise ValueError("it does not answer like a Preflight server")
    return answer
