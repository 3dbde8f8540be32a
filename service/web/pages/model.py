"""These pages show one revision of a model."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from blockport.converters.formats import registry
from blockport.converters.io.documents import dump_yaml
from blockport.converters.operations.inspection import short_config
from blockport.service.access.guard import TheCaller
from blockport.service.http.paging import PageRequest, Paging
from blockport.service.http.problems import Problem
from blockport.service.hub.read_routes import Endpoint
from blockport.service.infra.errors import NotFoundError
from blockport.service.storage.blobs import SMALL_FILE_SIZE
from blockport.service.storage.reports import Packed
from blockport.service.storage.tensor_lists import ListedTensor, find_tensors
from blockport.service.web.rendering import render
from blockport.service.web.reports import render_report
from blockport.service.web.templating import ROWS
from blockport.service.web.texts.cards import MAX_CARD, render_card
from blockport.service.web.texts.snippets import loading_snippets
from blockport.service.zoo.cards import read_card
from blockport.service.zoo.catalogue import Zoo, shown_to
from blockport.service.zoo.dependencies import Name, TheZoo
from blockport.service.zoo.names import MAIN, ModelName
from blockport.service.zoo.schemas import Model, Revision, Term

PREFIX = "/models/{owner}/{name}"
_SHORT_CARD = 5000
"""A card of up to this many characters takes milliseconds to render, so it need not wait for the pool."""

router = APIRouter(prefix=PREFIX)

Shown = Annotated[Term, Query()]
Start = Annotated[int, Query(ge=0, le=2**31)]


@dataclass(frozen=True)
class View:
    model: Model
    shown: str
    """This is the tag or id that the page's address names."""
    revision: Revision


def _view(zoo: TheZoo, caller: TheCaller, model: Name, revision: Shown = MAIN) -> View:
    found = shown_to(caller, zoo.revision(model, revision))
    return View(zoo.model(model), revision, found)


TheView = Annotated[View, Depends(_view)]


def origin_of(zoo: Zoo, view: View) -> str:
    """Return the revision that this one was made from, if the zoo still has it and the caller may read it."""
    source = view.revision.lineage.source if view.revision.lineage else ""
    return source if "@" in source and ":" not in source and not zoo.deleted([source]) else ""


@router.get("")
def show_model(
    request: Request, zoo: TheZoo, caller: TheCaller, endpoint: Endpoint, model: Name, revision: Shown = MAIN
) -> Response:
    if (known := zoo.model(model)).latest is None:
        return render(request, "model/empty_model.html", model=known)
    view = _view(zoo, caller, model, revision)
    card = read_card(zoo, view.revision)
    draw = partial(render_card, card.text, f"{view.revision.url}/files/")
    return render(
        request,
        "model/overview.html",
        view=view,
        card=zoo.pool.call(draw) if len(card.text) > _SHORT_CARD else draw(),
        card_source=card.text if len(card.text) <= MAX_CARD else None,
        card_error=card.decoding_error,
        snippets=loading_snippets(view.revision, view.shown, endpoint, needs_token=caller.token_id is not None),
    )


@router.get("/files")
def show_files(request: Request, view: TheView, start: Start = 0) -> Response:
    return render(request, "model/files.html", view=view, start=start)


@router.get("/tensors")
def show_tensors(request: Request, zoo: TheZoo, view: TheView, search: str = "", start: Start = 0) -> Response:
    tensors, total = list[ListedTensor](), 0
    if view.revision.architecture is not None:
        tensors, total = find_tensors(zoo.tensor_list(view.revision.reference), search.strip(), start, ROWS)
    return render(request, "model/tensors.html", view=view, tensors=tensors, total=total, search=search, start=start)


@router.get("/config")
def show_config(request: Request, zoo: TheZoo, view: TheView) -> Response:
    """Show the config as it is stored, and as blockport reads it."""
    blobs = zoo.blobs(view.revision.reference)
    stored = {
        name: b"".join(zoo.data.blobs.read(blob, 0, blob.size)).decode(errors="replace")
        for name in registry.config_files()
        if (blob := blobs.get(name)) and blob.size <= SMALL_FILE_SIZE
    }
    native = None
    if view.revision.architecture is not None:
        with zoo.data.workspace() as workspace:
            folder = zoo.check_out(view.revision.reference, workspace)
            native = dump_yaml(zoo.pool.call(partial(short_config, folder, code_date=view.revision.code_date)))
    return render(request, "model/config.html", view=view, stored=stored, native=native)


@router.get("/history")
def show_history(request: Request, zoo: TheZoo, model: Name, page: Paging, revision: Shown = MAIN) -> Response:
    return render_history(request, zoo, model, page, revision=revision)


def render_history(
    request: Request,
    zoo: Zoo,
    model: ModelName,
    page: PageRequest,
    problem: Problem | None = None,
    *,
    form: str | None = None,
    revision: str = MAIN,
) -> Response:
    """Render the history, with the problem in the form that caused it."""
    if (known := zoo.model(model)).latest is None:
        return render(request, "model/empty_model.html", problem, form=form, model=known)
    view, history = _view(zoo, request.state.caller, model, revision), zoo.history(model, page)
    return render(
        request, "model/history.html", problem, form=form, view=view, page=history, eras=zoo.eras(history.items)
    )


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
        packed = Packed(reports[number - 1].report, zoo.report_lists(view.revision.reference)[number - 1])
        report = zoo.pool.call(partial(render_report, packed, view.revision.url, caller.conceal_json))
    return render(request, "model/model_report.html", view=view, number=number, report=report)
