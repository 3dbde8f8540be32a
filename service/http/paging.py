"""Lists are paged by key, so that a page costs the same anywhere and new rows never shift it.

The key is a row's serial number, which counts the rows of every owner. A cursor is therefore that number encrypted.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from fastapi import Depends, Query
from pydantic import BaseModel, Field
from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute, Session

from blockport.errors import UsageError
from blockport.service.infra.keys import signing_key

T = TypeVar("T")

MAX_PAGE = 1000


class Page(BaseModel, Generic[T]):
    items: list[T]
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page. Null on the last one.")


@dataclass
class PageRequest:
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE, description="The most items to return.")] = 50
    cursor: Annotated[str | None, Query(description="The `next_cursor` of the previous page.")] = None

    def newest_first(
        self, session: Session, query: Select[Any], serial: InstrumentedAttribute[int]
    ) -> tuple[Sequence[Any], str | None]:
        """Return one page of rows, and the cursor of the next page."""
        if self.cursor:
            try:
                last = int.from_bytes(_cipher(session, serial).decrypt(bytes.fromhex(self.cursor), None))
            except (ValueError, InvalidTag):
                raise UsageError(
                    f"cursor: {self.cursor!r} is not the `next_cursor` of a page of this list. "
                    "Leave it out to start from the first page."
                ) from None
            query = query.where(serial < last)
        rows = session.scalars(query.order_by(serial.desc()).limit(self.limit + 1)).all()
        if len(rows) <= self.limit:
            return rows, None
        last = getattr(rows[self.limit - 1], serial.key)
        return rows[: self.limit], _cipher(session, serial).encrypt(last.to_bytes(8), None).hex()


def _cipher(session: Session, serial: InstrumentedAttribute[int]) -> AESSIV:
    """Each table has a key of its own, so that a cursor of one table is refused by the lists of another."""
    return AESSIV(hmac.digest(signing_key(session), f"cursor {serial}".encode(), "sha256"))


Paging = Annotated[PageRequest, Depends()]
