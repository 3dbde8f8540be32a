"""These pages show one revision of a model."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.options import read_options
from blockport.converters.formats.reading import read_checkpoint
from blockport.service.access.guard import TheCaller
from blockport.service.http.paging import Paging
from blockport.service.hub.read_routes import Endpoint
from blockport.service.infra.errors import NotFoundError
from blockport.service.storage.reports import Packed
from blockport.service.web.cards import MAX_CARD, render_card
from blockport.service.web.plot import plots_of
from blockport.service.web.rendering import render
from blockport.service.web.snippets import loading_snippets
from blockport.service.zoo.cards import read_card
from blockport.service.zoo.catalogue import Zoo, shown_to
from blockport.service.zoo.dependencies import Name, TheZoo
from blockport.service.zoo.names import MAIN
from blockport.service.zoo.schemas import Model, Revision, Term

PREFIX = "/models/{owner}/{name}"

router = APIRouter(prefix=PREFIX)

Shown = Annotated[Term, Query()]
Start = Annotated[int, Query(ge=0, le=2**31)]


@dataclass(frozen=True)
class View:
    model: Model
    shown: str
    """This is the tag or id that the page's address names."""
    revision: Revision
    writable: bool
    deletable: bool


def _view(zoo: TheZoo, caller: TheCaller, model: Name, revision: Shown = MAIN) -> View:
    found = shown_to(caller, zoo.revision(model, revision))
    return View(zoo.model(model), revision, found, caller.may("write", model.owner), caller.may("admin", model.owner))


TheView = Annotated[View, Depends(_view)]


@router.get("")
def show_model(
    request: Request, zoo: TheZoo, caller: TheCaller, endpoint: Endpoint, model: Name, revision: Shown = MAIN
) -> Response:
    if (known := zoo.model(model)).latest is None:
        return render(request, "empty_model.html", model=known)
    view = _view(zoo, caller, model, revision)
    card = read_card(zoo, view.revision)
    return render(
        request,
        "overview.html",
        view=view,
        card=render_card(card.text, f"{view.revision.url}/files/"),
        card_source=card.text if len(card.text) <= MAX_CARD else None,
        card_error=card.decoding_error,
        snippets=loading_snippets(view.revision, view.shown, endpoint, needs_token=caller.token_id is not None),
    )


@router.get("/files")
def show_files(request: Request, view: TheView, start: Start = 0) -> Response:
    return render(request, "files.html", view=view, start=start)


@router.get("/tensors")
def show_tensors(request: Request, zoo: TheZoo, view: TheView, search: str = "", start: Start = 0) -> Response:
    tensors = [each for each in _stored(zoo, view.revision).items() if search.strip().lower() in each[0].lower()]
    return render(request, "tensors.html", view=view, tensors=tensors, search=search, start=start)


@router.get("/history")
def show_history(request: Request, zoo: TheZoo, model: Name, view: TheView, page: Paging) -> Response:
    return render(request, "history.html", view=view, page=zoo.history(model, page))


@router.get("/report")
def show_report(
    request: Request, zoo: TheZoo, caller: TheCaller, view: TheView, number: Annotated[int | None, Query(ge=1)] = None
) -> Response:
    """Show one of the revision's reports, by default the newest."""
    reports = view.revision.reports
    number = number or len(reports)
    if number > len(reports):
        raise NotFoundError(f"This revision of {view.model.id} has no report {number}. Choose one on its Report tab.")
    report = None
    if reports:
        lists = zoo.report_lists(view.revision.reference)[number - 1]
        report = caller.conceal(Packed(reports[number - 1].report, lists).unpack())
    return render(request, "model_report.html", view=view, number=number, report=report, plots=plots_of(report))


def _stored(zoo: Zoo, revision: Revision) -> Weights:
    if revision.architecture is None:
        return {}
    with zoo.data.workspace() as workspace:
        return read_checkpoint(zoo.check_out(revision.reference, workspace), read_options(revision)).stored
