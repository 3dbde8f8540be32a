"""These routes handle the forms that edit a card, set a tag and delete a model."""

from fastapi import APIRouter, Request, Response

from blockport.errors import UsageError
from blockport.service.access.guard import Access
from blockport.service.infra.errors import ConflictError
from blockport.service.web.filters import model_url
from blockport.service.web.pages.model import PREFIX
from blockport.service.web.rendering import Fields, redirect, refused
from blockport.service.zoo import curation
from blockport.service.zoo.cards import read_card, write_card
from blockport.service.zoo.dependencies import Name, TheZoo
from blockport.service.zoo.names import MAIN

router = APIRouter(prefix=PREFIX)


@router.post("/card")
def submit_card(request: Request, zoo: TheZoo, model: Name, fields: Fields) -> Response:
    text = fields.get("card", "")
    try:
        write_card(zoo, model, text.encode(), fields.get("parent"))
    except ConflictError:
        newest = zoo.revision(model, MAIN)
        error = ConflictError(
            "Someone else changed the card while you were editing it, so yours was not saved. "
            "Merge their changes into your text, and save again."
        )
        theirs = read_card(zoo, newest).text
        return refused(request, "card_conflict.html", error, newest=newest, theirs=theirs, yours=text)
    return redirect(model_url(str(model)))


@router.post("/tag")
def submit_tag(zoo: TheZoo, model: Name, fields: Fields) -> Response:
    curation.set_tag(zoo, model, fields.get("tag", "").strip(), fields.get("revision", MAIN))
    return redirect(model_url(str(model), tab="history"))


@router.post("/delete")
@Access(right="admin")
def submit_deletion(zoo: TheZoo, model: Name, fields: Fields) -> Response:
    if fields.get("confirmation", "").strip().lower() != model.key:
        raise UsageError(f"Nothing was deleted. To delete the model, type its name: `{model}`.")
    curation.delete_model(zoo, model)
    return redirect("/")
