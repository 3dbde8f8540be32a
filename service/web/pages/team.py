"""These pages show how much each owner stores, and who changed what."""

from typing import Literal, get_args

from fastapi import APIRouter, Request, Response

from blockport.errors import BlockportError
from blockport.service.access.guard import TheCaller
from blockport.service.changes.trail import Action
from blockport.service.http.paging import Paging
from blockport.service.team import audit_trail, get_storage_use
from blockport.service.web.rendering import refused, render
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.schemas import Term

router = APIRouter()

_ACTIONS = {action: action.replace(".", " ").capitalize() for action in get_args(Action)}


@router.get("/storage")
def show_storage(request: Request, zoo: TheZoo, caller: TheCaller) -> Response:
    return render(request, "storage.html", owners=get_storage_use(zoo, caller).owners)


@router.get("/activity")
def show_activity(
    request: Request,
    zoo: TheZoo,
    caller: TheCaller,
    page: Paging,
    owner: Term = "",
    actor: Term = "",
    action: Action | Literal[""] = "",
) -> Response:
    try:
        changes = audit_trail(zoo, caller, page, owner=owner.strip(), actor=actor.strip(), action=action or None)
    except BlockportError as error:
        return refused(request, "activity.html", error, actions=_ACTIONS, page=None)
    return render(request, "activity.html", actions=_ACTIONS, page=changes)
