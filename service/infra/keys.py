"""A zoo's secrets are kept in its database, so that every process that shares it accepts the same signatures."""

from sqlalchemy.orm import Mapped, Session, mapped_column

from blockport.service.infra.database import Table


class KeyRow(Table):
    __tablename__ = "keys"

    name: Mapped[str] = mapped_column(primary_key=True)
    secret: Mapped[str]


def signing_key(session: Session) -> bytes:
    return bytes.fromhex(session.get_one(KeyRow, "signing").secret)
