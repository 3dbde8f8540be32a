"""A caller is the sender of a request, with the rights that their token gives."""

import re
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from pydantic import BaseModel
from sqlalchemy import ColumnElement, SQLColumnExpression, true

from blockport.service.infra.errors import ForbiddenError, UnreadableError

R = TypeVar("R", bound=BaseModel)

Right = Literal["read", "write", "admin"]
RIGHTS: tuple[Right, ...] = get_args(Right)
"""Each right includes those before it."""

_REFERENCE = re.compile(rb"(?P<owner>[\w.-]{1,96})/[\w.-]{1,96}@[0-9a-f]{40}")
_REVISION_ID = re.compile(rb"@[0-9a-f]{40}")


@dataclass(frozen=True)
class Caller:
    token_id: str | None
    """This is None on a server that asks for no token."""
    name: str
    right: Right
    owners: frozenset[str] | None
    """These are the owners that the right applies to, in lower case. None stands for every owner."""

    def may(self, right: Right, owner: str) -> bool:
        return RIGHTS.index(self.right) >= RIGHTS.index(right) and (self.owners is None or owner.lower() in self.owners)

    def require(self, right: Right, owner: str) -> None:
        """Refuse a caller who lacks the right. The refusal does not reveal whether the owner or a model exists."""
        if not self.may(right, owner):
            kind = ForbiddenError if self.may("read", owner) else UnreadableError
            owners = "every owner" if self.owners is None else ", ".join(sorted(self.owners))
            raise kind(
                f"This needs `{right}` rights to the owner {owner!r}. The token has `{self.right}` for {owners}. "
                "Use a token that has them."
            )

    def reads(self, owner: SQLColumnExpression[str] | SQLColumnExpression[str | None]) -> ColumnElement[bool]:
        """Return an SQL condition that selects what the caller may read. The column holds owners in lower case."""
        return true() if self.owners is None else owner.in_(self.owners)

    def conceal(self, record: R) -> R:
        """Replace each `owner/name@revision` that the caller may not read with `private`."""
        if self.owners is None:
            return record
        return record.model_validate_json(self.conceal_json(record.model_dump_json().encode()))

    def conceal_json(self, text: bytes) -> bytes:
        # Looking for a revision's id alone is far quicker, and most long texts have none.
        if self.owners is None or not _REVISION_ID.search(text):
            return text
        return _REFERENCE.sub(lambda match: match[0] if self.may("read", match["owner"].decode()) else b"private", text)


LOCAL_USER = Caller(None, "local", "admin", None)
