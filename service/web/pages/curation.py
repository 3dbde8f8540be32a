"""These routes handle the forms that edit a card, set and remove tags, and delete revisions and models.

A deletion succeeds when there is nothing left to delete, since a second click has asked for the same.
"""

from contextlib import suppress

from fastapi import APIRouter, Request, Response

from blockport.errors import BlockportError, UsageError
from blockport.service.access.guard import Access
from blockport.service.http.paging import Paging
from blockport.service.http.problems import Problem
from blockport.service.infra.errors import ConflictError, NoModelError, NoRevisionError
from blockport.service.web.filters import model_url, with_query
from blockport.service.web.pages.model import PREFIX, render_history
from blockport.service.web.rendering import Fields, redirect, refused
from blockport.service.zoo import curation
from blockport.service.zoo.cards import read_card, write_card
from blockport.service.zoo.dependencies import Name, TheZoo
from blockport.service.zoo.names import MAIN, REVISION_ID

router = APIRouter(prefix=PREFIX)


@router.post("/card")
def submit_card(request: Request, zoo: TheZoo, model: Name, fields: Fields) -> Response:
    parent = fields.get("parent")
    try:
        write_card(zoo, model, fields.get("card", "").encode(), parent)
    except ConflictError:
        latest = zoo.model(model).latest
        error = ConflictError(
            "Someone else changed the card while you were editing it, so yours was not saved. "
            "Merge their changes into your text, and save again."
        )
        theirs = read_card(zoo, zoo.revision(model, MAIN)).text if latest else ""
        return refused(
            request, "model/card.html", error, model=str(model), parent=latest and latest.revision, theirs=theirs
        )
    except BlockportError as error:
        return refused(request, "model/card.html", error, model=str(model), parent=parent, theirs=None)
    return redirect(model_url(str(model)) + "#card")


@router.post("/tag")
def submit_tag(request: Request, zoo: TheZoo, model: Name, page: Paging, fields: Fields) -> Response:
    try:
        curation.set_tag(zoo, model, fields.get("tag", "").strip(), fields.get("revision", MAIN))
    except BlockportError as error:
        return render_history(request, zoo, model, page, Problem.of(error), form="tag")
    return redirect(model_url(str(model), tab="history", cursor=page.cursor))


@router.post("/untag")
def submit_tag_removal(request: Request, zoo: TheZoo, model: Name, page: Paging, fields: Fields) -> Response:
    try:
        with suppress(NoRevisionError):
            curation.delete_tag(zoo, model, fields.get("tag", ""))
    except BlockportError as error:
        return render_history(request, zoo, model, page, Problem.of(error))
    return redirect(model_url(str(model), tab="history", cursor=page.cursor))


@router.post("/delete-revision")
@Access(right="admin")
def submit_revision_deletion(request: Request, zoo: TheZoo, model: Name, page: Paging, fields: Fields) -> Response:
    revision = fields.get("revision", "")
    try:
        # With a tag in place of the id, a second click would delete another revision.
        if "confirmed" not in fields or not REVISION_ID.fullmatch(revision):
            raise UsageError("Nothing was deleted. To delete a revision, tick the box in its row.")
        with suppress(NoRevisionError):
            curation.delete_revision(zoo, model, revision)
    except BlockportError as error:
        return render_history(request, zoo, model, page, Problem.of(error), form="delete-revision")
    return redirect(model_url(str(model), tab="history", cursor=page.cursor))


@router.post("/delete")
@Access(right="admin")
def submit_deletion(request: Request, zoo: TheZoo, model: Name, page: Paging, fields: Fields) -> Response:
    try:
        if fields.get("confirmation", "").strip().lower() != model.key:
            raise UsageError(f"Nothing was deleted. To delete the model, type its name: `{model}`.")
        with suppress(NoModelError):
            curation.delete_model(zoo, model)
    except BlockportError as error:
        return render_history(request, zoo, model, page, Problem.of(error), form="delete")
    return redirect(with_query("/", deleted=model))
