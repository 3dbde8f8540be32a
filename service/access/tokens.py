"""This module makes, checks and revokes bearer tokens. Each has 256 random bits, so its sha256 is safe to store."""

import datetime
import hashlib
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict
from sqlalchemy import select

from blockport.errors import UsageError
from blockport.service.access.caller import Caller, Right
from blockport.service.access.tables import TokenRow
from blockport.service.changes.trail import record
from blockport.service.infra.database import Database, now
from blockport.service.infra.errors import NotFoundError, UnauthorizedError
from blockport.service.infra.names import check_name

SECRET = re.compile(r"bp_[0-9a-f]{64}")


class Token(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    name: str
    rights: Right
    owners: list[str] | None
    created_at: datetime.datetime
    revoked_at: datetime.datetime | None


@dataclass(frozen=True)
class Tokens:
    database: Database

    def create(self, name: str, rights: Right, owners: Collection[str] | None) -> tuple[Token, str]:
        """Return a new token and its secret, which is not stored. `owners` is None for every owner."""
        if not (name.isprintable() and 0 < len(name) <= 96) or SECRET.search(name):
            raise UsageError(
                "A token's name has 1 to 96 printable characters. Choose one that says who or what uses it."
            )
        if owners is not None:
            owners = sorted({check_name(owner, "an owner").lower() for owner in owners})
        secret = f"bp_{secrets.token_hex(32)}"
        row = TokenRow(id=secrets.token_hex(6), sha256=_hash(secret), name=name, rights=rights, owners=owners)
        with self.database.write() as session:
            session.add(row)
            session.flush()
            record(session, "token.created", row.id, name=name, rights=rights, for_owners=",".join(owners or "*"))
            return Token.model_validate(row), secret

    def all(self) -> list[Token]:
        with self.database.read() as session:
            return [Token.model_validate(row) for row in session.scalars(select(TokenRow).order_by("created_at"))]

    def revoke(self, token_id: str) -> Token:
        with self.database.write() as session:
            row = session.get(TokenRow, token_id) if token_id.isprintable() else None
            if row is None:
                # What was given may be the secret itself, so it is not repeated.
                raise NotFoundError("No token has that id. `blockport token list` shows the ids.")
            if row.revoked_at is None:
                row.revoked_at = now()
                record(session, "token.revoked", row.id, name=row.name)
            return Token.model_validate(row)

    def any_made(self) -> bool:
        """Revoked tokens count too, since otherwise revoking the last one would open the server to everyone."""
        with self.database.read() as session:
            return session.scalar(select(TokenRow.id).limit(1)) is not None

    def by_secret(self, secret: str) -> Caller:
        return self._caller(sha256=_hash(secret))

    def by_id(self, token_id: str) -> Caller:
        return self._caller(id=token_id)

    def _caller(self, **where: str) -> Caller:
        with self.database.read() as session:
            row = session.scalar(select(TokenRow).filter_by(revoked_at=None, **where))
            if row is None:
                raise UnauthorizedError(
                    "The token is not one of this server's, or has been revoked. Ask its operator for a new one."
                )
            token = Token.model_validate(row)
        return Caller(token.id, token.name, token.rights, None if token.owners is None else frozenset(token.owners))


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
