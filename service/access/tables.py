"""The tables of tokens and of the key that signs URLs."""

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


class KeyRow(Table):
    """In the database, so that every process that shares it accepts the same signatures."""

    __tablename__ = "keys"

    name: Mapped[str] = mapped_column(primary_key=True)
    secret: Mapped[str]
