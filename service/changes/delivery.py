"""This module sends the waiting messages to their webhooks, signed as Standard Webhooks describes.

A message's row is its only state, so any process can send it, also after a restart. A process that dies between sending
a message and deleting its row makes it arrive twice, with the same `webhook-id`.
"""

import base64
import datetime
import hmac
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx
from sqlalchemy import delete, select, update

import blockport
from blockport.errors import BlockportError
from blockport.service.changes.tables import MessageRow, WebhookRow
from blockport.service.changes.webhooks import SECRET_PREFIX
from blockport.service.infra.database import Database, now
from blockport.service.infra.periodic import repeating

MAX_ATTEMPTS = 84
"""With the default first delay, these attempts span about three days."""

_logger = logging.getLogger(__name__)
_POLL_SECONDS = 1
_TIMEOUT_SECONDS = 15
_LONGEST_DELAY = 3600
_LEASE = datetime.timedelta(seconds=60)
"""No other process sends a message for this long after one has begun to."""


@dataclass(frozen=True)
class Courier:
    database: Database
    first_delay: float
    """The first retry comes after this many seconds, and each later one after twice as many as the one before."""
    _senders: dict[str, threading.Thread] = field(default_factory=dict)

    def dispatch(self) -> None:
        """Give each webhook that has messages due a thread of its own, so that a slow one holds up no other."""
        with self.database.read() as session:
            due = session.scalars(select(MessageRow.webhook_id).where(MessageRow.due_at <= now()).distinct()).all()
        for webhook_id in due:
            if webhook_id not in self._senders or not self._senders[webhook_id].is_alive():
                self._senders[webhook_id] = threading.Thread(target=self.send_due, args=(webhook_id,), daemon=True)
                self._senders[webhook_id].start()

    def send_due(self, webhook_id: str) -> None:
        try:
            with httpx.Client(timeout=_TIMEOUT_SECONDS) as client:
                while taken := self._take(webhook_id):
                    self._settle(taken[1], _post(client, *taken))
        except BlockportError as error:
            _logger.warning("Could not send to webhook %s; will try again: %s", webhook_id, error)

    def _take(self, webhook_id: str) -> tuple[WebhookRow, MessageRow] | None:
        query = select(WebhookRow, MessageRow).join(MessageRow).filter_by(webhook_id=webhook_id)
        query = query.where(MessageRow.due_at <= now()).order_by(MessageRow.due_at).limit(1)
        with self.database.write() as session:
            if (found := session.execute(query.with_for_update(of=MessageRow, skip_locked=True)).first()) is None:
                return None
            webhook, message = found
            message.attempts, message.due_at = message.attempts + 1, now() + _LEASE
            session.flush()
            session.expunge_all()
            return webhook, message

    def _settle(self, message: MessageRow, error: str | None) -> None:
        seconds = min(self.first_delay * 2.0 ** (message.attempts - 1), _LONGEST_DELAY)
        again = error is not None and message.attempts < MAX_ATTEMPTS
        later = update(MessageRow).values(due_at=now() + datetime.timedelta(seconds=seconds), error=error)
        with self.database.write() as session:
            session.execute((later if again else delete(MessageRow)).where(MessageRow.id == message.id))
        if error is not None:
            outcome = f"will be sent again in {seconds:g} s" if again else "has been given up"
            _logger.warning("Message %s to webhook %s %s: %s", message.id, message.webhook_id, outcome, error)


@contextmanager
def delivering(database: Database, first_delay: float) -> Iterator[None]:
    """Send messages as they fall due, until the block ends."""
    with repeating(Courier(database, first_delay).dispatch, _POLL_SECONDS, "send messages to webhooks"):
        yield


def _post(client: httpx.Client, webhook: WebhookRow, message: MessageRow) -> str | None:
    """Send a message, and return the reason if it was not accepted. The answer's body is never read."""
    timestamp, key = str(int(time.time())), base64.b64decode(webhook.secret.removeprefix(SECRET_PREFIX))
    signature = hmac.digest(key, f"{message.id}.{timestamp}.{message.body}".encode(), "sha256")
    headers = {
        "content-type": "application/json",
        "user-agent": f"blockport/{blockport.__version__}",
        "webhook-id": message.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    try:
        with client.stream("POST", webhook.url, content=message.body, headers=headers) as response:
            return None if response.is_success else f"It answered with status {response.status_code}."
    except httpx.HTTPError as error:
        return f"It did not answer: {type(error).__name__}, {error}."
