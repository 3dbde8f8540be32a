"""This page holds the form that starts a conversion."""

from functools import partial

from fastapi import APIRouter, Request, Response

from blockport.converters.core.options import ReadOptions
from blockport.converters.core.report import Inspection
from blockport.errors import BlockportError, UsageError
from blockport.service.access.guard import Access, TheCaller
from blockport.service.jobs.kinds.conversion.job import CONVERSION
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest
from blockport.service.jobs.routes import TheEngine
from blockport.service.web.pages.model import PREFIX, TheView
from blockport.service.web.rendering import Fields, redirect, refused, render
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.schemas import Revision

router = APIRouter(prefix=PREFIX)

_OPTIONAL = (
    "dtype",
    "max_shard_size",
    "tokenizer",
    "adapter",
    "context_length",
    "keep_optimizer",
    "standalone",
    *ReadOptions.model_fields,
)


@router.get("/convert")
def show_convert_form(request: Request, zoo: TheZoo, view: TheView) -> Response:
    fields = {"verify": "on", **{name: request.query_params.get(name, "") for name in ReadOptions.model_fields}}
    return render(request, "convert.html", view=view, fields=fields, found=_describe(zoo, view.revision, fields))


@router.post("/convert")
@Access(right="read")
def submit_convert_form(
    request: Request, zoo: TheZoo, engine: TheEngine, caller: TheCaller, view: TheView, fields: Fields
) -> Response:
    try:
        job = engine.submit(caller, CONVERSION, _conversion(view.revision, fields))
    except BlockportError as error:
        found = _describe(zoo, view.revision, fields)
        return refused(request, "convert.html", error, view=view, fields=fields, found=found)
    return redirect(f"/jobs/{job.id}")


def _conversion(source: Revision, fields: dict[str, str]) -> ConversionRequest:
    # A request may count in bytes, but nobody means that by a 5 in a form.
    if (size := fields.get("max_shard_size", "").strip()) and not any(map(str.isalpha, size)):
        raise UsageError(f"The largest weight file, {size}, has no unit. Write a size such as 500MB or 5GB.")
    # pydantic would read 4.000 as 4.
    if (length := fields.get("context_length", "").strip()) and not length.isdecimal():
        raise UsageError(f"The context length, {length}, is not a plain number. Write only digits, such as 4096.")
    return ConversionRequest.parse(
        source=source.reference,
        to=fields.get("to", ""),
        destination=fields.get("destination", "").strip(),
        # Left to its default, a server without torch converts unverified and says so.
        verify=None if "verify" in fields else False,
        **{name: fields[name].strip() for name in _OPTIONAL if name in fields},
    )


def _describe(zoo: Zoo, revision: Revision, fields: dict[str, str]) -> Inspection | str:
    """Return the revision's architecture, or why it has none. Ambiguous files are read again with typed options."""
    stated = {name: fields[name] for name in ReadOptions.model_fields if fields.get(name)}
    if revision.architecture or not stated:
        return revision.architecture or revision.architecture_error or ""
    try:
        with zoo.data.workspace() as workspace:
            options = ReadOptions.parse(**stated)
            return zoo.pool.call(partial(workspace.describe, zoo.check_out(revision.reference, workspace), options))
    except BlockportError as error:
        return str(error)
