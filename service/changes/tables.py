"""These tables hold the audit trail, the webhooks, and the messages that have yet to reach them."""

import datetime

from sqlalchemy import JSON, ForeignKey, String
from sqlalchemy.orm import Mapped, mapped_column

from blockport.service.infra.database import Document, Table, now


class ChangeRow(Table):
    """A change names its subject in text, so that it outlives the subject."""

    __tablename__ = "changes"

    serial: Mapped[int] = mapped_column(primary_key=True)
    time: Mapped[datetime.datetime]
    action: Mapped[str]
    # The owner is in lower case. It is None for a change of the whole server, such as a new token.
    owner: Mapped[str | None] = mapped_column(index=True)
    subject: Mapped[str]
    details: Mapped[Document]
    actor: Mapped[str | None]
    token_id: Mapped[str | None]
    job: Mapped[str | None]
    request_id: Mapped[str | None]


class WebhookRow(Table):
    __tablename__ = "webhooks"

    id: Mapped[str] = mapped_column(String(12), primary_key=True)
    url: Mapped[str]
    # Signing needs the secret itself, so unlike a token it cannot be stored as a hash.
    secret: Mapped[str]
    owners: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))
    created_at: Mapped[datetime.datetime] = mapped_column(default=now)


class MessageRow(Table):
    """A message is written together with its change, and deleted once its webhook has accepted it."""

    __tablename__ = "webhook_messages"

    id: Mapped[str] = mapped_column(primary_key=True)
    webhook_id: Mapped[str] = mapped_column(ForeignKey("webhooks.id", ondelete="CASCADE"), index=True)
    body: Mapped[str]
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[datetime.datetime] = mapped_column(index=True)
    error: Mapped[str | None]
