"""This page holds the form that checks a revision's logits against another revision, a recording or transformers."""

from functools import partial

from fastapi import APIRouter, Request, Response

from blockport.converters.formats.huggingface.families import STOCK
from blockport.service.jobs.kinds.parity.job import PARITY_CHECK, ParityRequest
from blockport.service.web.pages.model import PREFIX, TheView, View
from blockport.service.web.pages.start.fields import Earlier, fields_of, read_request
from blockport.service.web.pages.start.submission import start
from blockport.service.web.rendering import Fields, render

router = APIRouter(prefix=PREFIX)


@router.get("/verify")
def show_verify_form(request: Request, view: TheView, earlier: Earlier, other: str = "") -> Response:
    fields = fields_of(earlier) or {"other": other or _origin(view)}
    return render(request, "start/verify.html", fields=fields, **_context(view))


@router.post("/verify")
def submit_verify_form(request: Request, view: TheView, fields: Fields) -> Response:
    read = partial(read_request, ParityRequest, fields, source=view.revision.reference)
    return start(request, PARITY_CHECK, read, "start/verify.html", partial(_context, view))


def _origin(view: View) -> str:
    """Return the revision of the zoo that this one was made from, if there is one that the caller may read."""
    source = view.revision.lineage.source if view.revision.lineage else ""
    return source if "@" in source and ":" not in source else ""


def _context(view: View) -> dict[str, object]:
    found = view.revision.architecture
    return {"view": view, "origin": _origin(view), "stock": found is not None and found.era in STOCK}
