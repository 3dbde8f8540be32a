"""Every change is recorded in its own transaction, so the audit trail has exactly the changes that were made."""

import datetime
import logging
import secrets
from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from sqlalchemy import event, select
from sqlalchemy.orm import Session

from blockport.service.changes.actor import current_actor
from blockport.service.changes.tables import ChangeRow, MessageRow, WebhookRow
from blockport.service.infra import logs
from blockport.service.infra.database import now

Action = Literal[
    "model.created",
    "model.deleted",
    "revision.published",
    "revision.checked",
    "revision.deleted",
    "tag.set",
    "tag.deleted",
    "job.created",
    "job.retried",
    "job.succeeded",
    "job.failed",
    "job.cancelled",
    "token.created",
    "token.revoked",
    "session.ended",
    "webhook.added",
    "webhook.removed",
    "file.damaged",
    "file.mended",
    "storage.moved",
]
_SENT_TO_WEBHOOKS: tuple[Action, ...] = ("revision.published", "job.succeeded", "job.failed", "job.cancelled")

_logger = logging.getLogger(__name__)


class Change(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    time: datetime.datetime
    action: str = Field(examples=["revision.published"])
    owner: str | None = Field(description="In lower case. Null for a change of the whole server, such as a new token.")
    subject: str = Field(description="A model, a revision as `owner/name@id`, or the id of a job, token or webhook.")
    details: dict[str, JsonValue]
    actor: str | None = Field(
        description="The token's name; `local` on a server without tokens; `operator` for a command on the server."
    )
    token_id: str | None = Field(description="The token that sent the request, since two can have the same name.")
    job: str | None = Field(description="The job that made the change on the actor's behalf.")
    request_id: str | None = Field(description="As in the log and in `X-Request-ID`.")


class _Message(BaseModel):
    type: Action
    timestamp: datetime.datetime
    data: Change


def record(session: Session, action: Action, subject: str, owners: Collection[str] = (), **details: JsonValue) -> None:
    """Record a change by the current actor, for each of `owners` to see. It is logged once the session commits."""
    actor, keys = current_actor(), sorted({owner.lower() for owner in owners})
    change = Change(
        time=now(),
        action=action,
        owner=keys[0] if keys else None,
        subject=subject,
        details={name: value for name, value in details.items() if value is not None},
        actor=actor.name,
        token_id=actor.token_id,
        job=actor.job,
        request_id=logs.current("request_id"),
    )
    session.add(ChangeRow(**dict(change)))
    session.add_all(ChangeRow(**dict(change, owner=other)) for other in keys[1:])
    if action in _SENT_TO_WEBHOOKS:
        _queue_messages(session, _Message(type=action, timestamp=change.time, data=change), keys)
    event.listen(session, "after_commit", lambda _: _log(change))


def _queue_messages(session: Session, message: _Message, owners: Collection[str]) -> None:
    if "webhooks" not in session.info:
        # The lock keeps a webhook from being removed before its message is committed.
        session.info["webhooks"] = session.scalars(select(WebhookRow).with_for_update(read=True, key_share=True)).all()
    for webhook in session.info["webhooks"]:
        if webhook.owners is None or any(owner in webhook.owners for owner in owners):
            name, body = f"msg_{secrets.token_hex(16)}", message.model_dump_json()
            session.add(MessageRow(id=name, webhook_id=webhook.id, body=body, due_at=message.timestamp))


def _log(change: Change) -> None:
    fields = change.model_dump(include={"action", "subject", "details", "actor", "token_id"})
    _logger.info("%s %s by %s", change.action, change.subject, change.actor or "unknown", extra={"fields": fields})
