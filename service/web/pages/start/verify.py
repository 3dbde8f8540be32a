"""This page holds the form that checks a revision's logits against another revision, a recording or transformers."""

from functools import partial

from fastapi import APIRouter, Request, Response

from blockport.converters.formats.huggingface.families import STOCK
from blockport.service.jobs.kinds.parity.job import PARITY_CHECK, ParityRequest
from blockport.service.web.pages.model import PREFIX, TheView, View, origin_of
from blockport.service.web.pages.start.fields import Earlier, fields_of, read_request
from blockport.service.web.pages.start.submission import start
from blockport.service.web.rendering import Fields, render
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import TheZoo

router = APIRouter(prefix=PREFIX)


@router.get("/verify")
def show_verify_form(request: Request, zoo: TheZoo, view: TheView, earlier: Earlier, other: str = "") -> Response:
    fields = fields_of(earlier) or {"other": other or origin_of(zoo, view)}
    return render(request, "start/verify.html", fields=fields, **_context(zoo, view))


@router.post("/verify")
def submit_verify_form(request: Request, zoo: TheZoo, view: TheView, fields: Fields) -> Response:
    read = partial(read_request, ParityRequest, fields, source=view.revision.reference)
    return start(request, PARITY_CHECK, read, "start/verify.html", partial(_context, zoo, view))


def _context(zoo: Zoo, view: View) -> dict[str, object]:
    found = view.revision.architecture
    return {"view": view, "origin": origin_of(zoo, view), "stock": found is not None and found.era in STOCK}
