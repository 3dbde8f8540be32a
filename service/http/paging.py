"""Lists are paged by key, so a page costs the same anywhere and new rows never shift it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, Query
from pydantic import BaseModel, Field
from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute, Session

from blockport.errors import UsageError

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
        """One page of rows, and the cursor of the next."""
        if self.cursor:
            if not self.cursor.isdecimal() or len(self.cursor) > 18:
                raise UsageError(f"cursor: {self.cursor!r} is not the `next_cursor` of a page of this list.")
            query = query.where(serial < int(self.cursor))
        rows = session.scalars(query.order_by(serial.desc()).limit(self.limit + 1)).all()
        more = len(rows) > self.limit
        return rows[: self.limit], str(getattr(rows[self.limit - 1], serial.key)) if more else None


Paging = Annotated[PageRequest, Depends()]
