"""These routes tell a team who changed what, and how much each owner stores."""

from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy import select

from blockport.service.access.caller import Caller
from blockport.service.access.guard import TheCaller
from blockport.service.changes.tables import ChangeRow
from blockport.service.changes.trail import Action, Change
from blockport.service.http.paging import Page, PageRequest, Paging
from blockport.service.infra.errors import ForbiddenError
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.maintenance.usage import StorageUse, storage_use
from blockport.service.zoo.schemas import Term

router = APIRouter(prefix="/v1", tags=["team"])


def audit_trail(
    zoo: Zoo,
    caller: Caller,
    page: PageRequest,
    *,
    owner: str | None = None,
    actor: str | None = None,
    action: Action | None = None,
) -> Page[Change]:
    """List the changes of the owners that the caller administers. Those of the whole server need every owner."""
    if caller.right != "admin":
        raise ForbiddenError(
            f"The audit trail needs `admin` rights. The token has `{caller.right}`. Use a token that has them."
        )
    if owner:
        caller.require("admin", owner)
    wanted = {"owner": owner and owner.lower(), "actor": actor, "action": action}
    query = select(ChangeRow).where(caller.reads(ChangeRow.owner))
    query = query.filter_by(**{name: value for name, value in wanted.items() if value})
    with zoo.data.database.read() as session:
        rows, cursor = page.newest_first(session, query, ChangeRow.serial)
        return Page(items=[Change.model_validate(row) for row in rows], next_cursor=cursor)


@router.get("/audit")
def list_changes(
    zoo: TheZoo,
    caller: TheCaller,
    page: Paging,
    owner: Term | None = None,
    actor: Annotated[Term | None, Query(description="A token's name.")] = None,
    action: Action | None = None,
) -> Page[Change]:
    """List the changes of the owners that the token administers, newest first."""
    return audit_trail(zoo, caller, page, owner=owner, actor=actor, action=action)


@router.get("/storage")
def get_storage_use(zoo: TheZoo, caller: TheCaller) -> StorageUse:
    """Tell how much each owner that the token can read stores, largest first."""
    return storage_use(zoo.data.database, zoo.limits.quotas, caller)
