"""These tables hold each token's hash and rights, and the sessions that were signed out of."""

import datetime

from sqlalchemy import JSON, String
from sqlalchemy.orm import Mapped, mapped_column

from blockport.service.infra.database import Table, now


class TokenRow(Table):
    __tablename__ = "tokens"

    id: Mapped[str] = mapped_column(String(12), primary_key=True)
    sha256: Mapped[str] = mapped_column(String(64), unique=True)
    name: Mapped[str]
    rights: Mapped[str]
    owners: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))
    created_at: Mapped[datetime.datetime] = mapped_column(default=now)
    revoked_at: Mapped[datetime.datetime | None]


class EndedSessionRow(Table):
    """This row refuses a cookie from its sign-out until it would have expired anyway."""

    __tablename__ = "ended_sessions"

    sha256: Mapped[str] = mapped_column(String(64), primary_key=True)
    expires_at: Mapped[datetime.datetime]
