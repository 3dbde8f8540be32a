"""This page holds the form that starts a conversion."""

from collections.abc import Mapping
from functools import partial

from fastapi import APIRouter, Request, Response

from blockport.converters.core.options import ReadOptions
from blockport.converters.core.report import Inspection
from blockport.errors import BlockportError
from blockport.service.access.guard import Access, TheCaller
from blockport.service.jobs.kinds.conversion.job import CONVERSION
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest
from blockport.service.web.naming import free_name, home_of
from blockport.service.web.pages.model import PREFIX, TheView, View
from blockport.service.web.pages.start.fields import Earlier, StatedOptions, fields_of, read_request
from blockport.service.web.pages.start.submission import destination_of, start
from blockport.service.web.rendering import Fields, render
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import Name, TheZoo
from blockport.service.zoo.schemas import Revision

router = APIRouter(prefix=PREFIX)


@router.get("/convert")
def show_convert_form(
    request: Request,
    zoo: TheZoo,
    caller: TheCaller,
    model: Name,
    view: TheView,
    earlier: Earlier,
    stated: StatedOptions,
) -> Response:
    destination = free_name(zoo, home_of(caller, model.owner), model.name, "-converted")
    fields = (fields_of(earlier) or {"destination": destination, "verify": "on"}) | stated
    return render(request, "start/convert.html", fields=fields, **_context(zoo, view, fields))


@router.post("/convert")
@Access(right="read")
def submit_convert_form(request: Request, zoo: TheZoo, view: TheView, fields: Fields) -> Response:
    # Left to its default, a server without torch converts unverified and says so.
    verify = None if "verify" in fields else False
    read = partial(read_request, ConversionRequest, fields, source=view.revision.reference, verify=verify)
    return start(request, CONVERSION, read, "start/convert.html", partial(_context, zoo, view, fields), destination_of)


def _context(zoo: Zoo, view: View, fields: Mapping[str, str]) -> dict[str, object]:
    """The stock type that is `nearest` is the source's own, or else the one with the fewest obstacles."""
    found = _describe(zoo, view.revision, fields)
    if isinstance(found, str):
        return {"view": view, "found": found}
    unfit = [name for name, fit in found.targets.items() if name.startswith("hf:") and not fit.fits]
    nearest = min(unfit, key=lambda name: (name != f"hf:{found.era}", len(found.targets[name].obstacles)), default=None)
    return {"view": view, "found": found, "unfit_types": unfit, "nearest": nearest}


def _describe(zoo: Zoo, revision: Revision, fields: Mapping[str, str]) -> Inspection | str:
    """Return the revision's architecture, or why it has none. Options that may change it are applied first."""
    known = revision.architecture and "text_only" not in fields
    if known or fields.keys().isdisjoint(ReadOptions.model_fields):
        return revision.architecture or revision.architecture_error or ""
    try:
        with zoo.data.workspace() as workspace:
            options = read_request(ReadOptions, fields)
            return zoo.pool.call(partial(workspace.describe, zoo.check_out(revision.reference, workspace), options))
    except BlockportError as error:
        return str(error)
