"""Posts the audit log to the site's URL: alerts first, and the rest in order.

An entry is skipped only if the receiver refuses it while accepting another message. Any other
failure is an outage, during which entries wait in the database.
"""

import asyncio
import html
import json
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from preflight.model.api import AuditEntry
from preflight.model.base_record import clip
from preflight_server.ingest.server_context import Fleet
from preflight_server.store import audit, singletons
from preflight_server.store.audit import WEBHOOK_CURSOR_KEY, WebhookCursor
from preflight_server.store.database import UnavailableError

MAX_ENTRIES = 100
MAX_BODY_BYTES = 13_000  # Teams takes 28 kB, and may count two bytes for each of ours
MAX_TEXT_BYTES = 4000  # Slack splits a longer text
MAX_LINE = 700  # characters, so that any one entry fits both limits
TIMEOUT_SECONDS = 10
LONGEST_PAUSE_SECONDS = 300
RATE_LIMIT_WAITS = (1, 2)  # seconds; chat services take about one message a second
MAX_SERVER_ERRORS = 3  # 500s for one batch, after which the message itself may be the cause

log = logging.getLogger(__name__)


class DeliveryError(Exception):
    """The receiver accepts nothing for now. The message omits the URL, which is a secret."""


class Webhook:
    """Sends new audit entries to the `webhook` URL, and backs off during an outage."""

    def __init__(self, fleet: Fleet) -> None:
        url = fleet.settings.webhook
        self._fleet, self._url = fleet, url.get_secret_value() if url else ""
        self._pause = self._retry_at = 0.0
        self._status = self._server_errors = 0
        # Google Chat refuses fields that it does not know. Other such services are found by trial.
        self._sends_audit = not self._url.startswith("https://chat.googleapis.com/")
        with fleet.database.write() as connection:  # a new webhook is not sent old entries
            cursor = singletons.load(connection, WEBHOOK_CURSOR_KEY, WebhookCursor)
            if cursor.position is None:
                cursor = WebhookCursor(position=audit.last_position(connection))
            singletons.save(connection, WEBHOOK_CURSOR_KEY, cursor if url else WebhookCursor())

    def deliver(self) -> None:
        """Send one batch, unless an outage has paused sending."""
        if not self._url or 0 < self._retry_at - self._fleet.clock() <= self._pause:
            return
        with self._fleet.database.read() as connection:
            entries = audit.load_unsent(connection, MAX_ENTRIES)
        if not entries:
            return
        try:
            done = self._send(_first_batch(entries))
            with self._fleet.database.write() as connection:
                audit.mark_sent(connection, done)
            self._pause = self._server_errors = 0
        except (DeliveryError, UnavailableError) as error:  # also pause if the disk is full
            self._pause = min(2 * self._pause or 2, LONGEST_PAUSE_SECONDS)
            self._retry_at = self._fleet.clock() + self._pause
            log.error("%s; retrying in %g s", error, self._pause)

    def _send(self, entries: Sequence[AuditEntry]) -> Sequence[AuditEntry]:
        """Post the entries, halving a batch that is refused. Return those that are dealt with."""
        while not self._post(_format_text(entries), entries if self._sends_audit else None):
            if len(entries) == 1:
                self._retry_or_skip(entries[0])
                break
            entries = entries[: len(entries) // 2]
        return entries

    def _retry_or_skip(self, entry: AuditEntry) -> None:
        """Post a harmless notice, to learn whether the entry, `audit` or everything is refused."""
        notice = f"Preflight: this webhook refused entry {entry.id} of `preflight audit`; retrying."
        accepts_audit = self._post(notice, [])
        if not (accepts_audit or self._post(notice, None)):
            raise DeliveryError(f"the webhook replied with HTTP {self._status}")
        is_sent = self._post(_format_text([entry]), [entry])
        self._sends_audit = accepts_audit or is_sent
        if not is_sent and (accepts_audit or not self._post(_format_text([entry]), None)):
            log.error("skipped audit entry %d: the webhook replied HTTP %d", entry.id, self._status)

    def _post(self, text: str, entries: Sequence[AuditEntry] | None) -> bool:
        """Return whether a message is accepted, or raise if the answer says to come back later."""
        for wait in (0, *RATE_LIMIT_WAITS):
            time.sleep(wait)
            status = self._status = _post_body(self._url, _encode_body(text, entries))
            if status != 429:
                break
        self._server_errors += status == 500
        may_be_outage = status == 500 and self._server_errors <= MAX_SERVER_ERRORS
        if status in (408, 429) or status > 500 or may_be_outage:
            raise DeliveryError(f"the webhook replied with HTTP {status}")
        return status < 300


def _first_batch(entries: Sequence[AuditEntry]) -> Sequence[AuditEntry]:
    """Return as many of the first entries as fit in one message."""
    for count in range(1, len(entries)):
        text = _format_text(more := entries[: count + 1])
        if len(text.encode()) > MAX_TEXT_BYTES or len(_encode_body(text, more)) > MAX_BODY_BYTES:
            return entries[:count]
    return entries


def _format_text(entries: Sequence[AuditEntry]) -> str:
    """Return what chat services show, escaped so that no node can ping a channel."""
    lines = map(_format_line, entries)
    return html.escape("\n".join(lines), quote=False).replace("@", "\N{FULLWIDTH COMMERCIAL AT}")


def _format_line(entry: AuditEntry) -> str:
    line = clip(f"{entry.node or ''} [{entry.kind}] {entry.message}", MAX_LINE)
    return line if entry.action in (None, "none") else f"{line} (action: {entry.action})"


def _encode_body(text: str, entries: Sequence[AuditEntry] | None) -> bytes:
    body: dict[str, object] = {"text": text}
    if entries is not None:
        body["audit"] = [e.model_dump(mode="json") for e in sorted(entries, key=lambda e: e.id)]
    return json.dumps(body, ensure_ascii=False).encode()


def _post_body(url: str, body: bytes) -> int:
    """Post a body and return the status. It is async only for one deadline on the whole request."""

    async def post() -> int:
        headers = {"Content-Type": "application/json"}
        transport = httpx.AsyncHTTPTransport(proxy=_proxy_for(url))
        async with (
            httpx.AsyncClient(transport=transport, timeout=None) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            return response.status_code

    try:
        return asyncio.run(asyncio.wait_for(post(), TIMEOUT_SECONDS))
    except Exception as error:  # a bad proxy raises errors that are not httpx's own
        raise DeliveryError(f"the webhook could not be reached ({type(error).__name__})") from None


def _proxy_for(url: str) -> str | None:
    """Return the environment's proxy for a URL. httpx cannot read address ranges in no_proxy."""
    parts, proxies = urlsplit(url), getproxies()
    host = parts.hostname or ""
    for direct in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        with suppress(ValueError):  # one of them is a name
            if ip_address(host) in ip_network(direct.strip(), strict=False):
                return None
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or host == "localhost" or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return proxy.replace("socks://", "socks5://") if "://" in proxy else f"http://{proxy}"
