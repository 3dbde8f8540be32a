"""The operator adds and removes webhooks. They are kept in the database, so every process of a fleet knows them."""

import base64
import datetime
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from pydantic import BaseModel, HttpUrl, ValidationError
from sqlalchemy import func, select

from blockport.errors import UsageError
from blockport.service.changes.tables import MessageRow, WebhookRow
from blockport.service.changes.trail import record
from blockport.service.infra.database import Database
from blockport.service.infra.errors import NotFoundError
from blockport.service.infra.names import check_name

SECRET_PREFIX = "whsec_"


class Webhook(BaseModel):
    id: str
    url: str
    owners: list[str] | None
    created_at: datetime.datetime
    waiting: int
    """This many messages have yet to reach it."""
    error: str | None
    """This says why one of those was not accepted."""


@dataclass(frozen=True)
class Webhooks:
    database: Database

    def add(self, url: str, owners: Collection[str] | None) -> tuple[str, str]:
        """Return the new webhook's id and the secret that signs its messages. `owners` is None for every owner."""
        try:
            address = HttpUrl(url)
        except ValidationError:
            raise UsageError("A webhook's address must look like https://HOST/PATH. Write it in that form.") from None
        if owners is not None:
            owners = sorted({check_name(owner, "an owner").lower() for owner in owners})
        webhook_id, secret = secrets.token_hex(6), SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
        with self.database.write() as session:
            session.add(WebhookRow(id=webhook_id, url=str(address), secret=secret, owners=owners))
            # The rest of an address may be a secret of the receiver's.
            record(session, "webhook.added", webhook_id, host=address.host, for_owners=",".join(owners or "*"))
        return webhook_id, secret

    def all(self) -> list[Webhook]:
        columns = (WebhookRow.id, WebhookRow.url, WebhookRow.owners, WebhookRow.created_at)
        backlog = (func.count(MessageRow.id).label("waiting"), func.max(MessageRow.error).label("error"))
        query = select(*columns, *backlog).outerjoin(MessageRow).group_by(WebhookRow.id).order_by(WebhookRow.created_at)
        with self.database.read() as session:
            return [Webhook(**row) for row in session.execute(query).mappings()]

    def remove(self, webhook_id: str) -> None:
        """Remove a webhook, with the messages that have yet to reach it."""
        with self.database.write() as session:
            row = session.get(WebhookRow, webhook_id) if webhook_id.isprintable() else None
            if row is None:
                raise NotFoundError("No webhook has that id. `blockport webhook list` shows the ids.")
            session.delete(row)
            record(session, "webhook.removed", webhook_id)
