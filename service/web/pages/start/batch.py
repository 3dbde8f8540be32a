"""This page holds the form that converts several models, or the checkpoints in a folder of the server."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from blockport.errors import UsageError
from blockport.service.access.caller import Caller
from blockport.service.access.guard import TheCaller
from blockport.service.jobs.engine.engine import Engine
from blockport.service.jobs.engine.rows import EVERY_OWNER
from blockport.service.jobs.kinds.batch.job import BATCH
from blockport.service.jobs.kinds.batch.schemas import BatchRequest
from blockport.service.jobs.routes import TheEngine
from blockport.service.web.naming import free_suffix, home_of
from blockport.service.web.pages.start.fields import Earlier, fields_of, lines_of, read_request
from blockport.service.web.pages.start.submission import start
from blockport.service.web.rendering import Fields, render
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.names import ModelName, parse_reference
from blockport.service.zoo.schemas import Term

router = APIRouter(prefix="/batch")

_FALLBACK = "otherwise."
"""The fields of the targets after the first have this prefix and a number."""


@router.get("")
def show_batch_form(
    request: Request,
    zoo: TheZoo,
    engine: TheEngine,
    caller: TheCaller,
    earlier: Earlier,
    models: Annotated[list[Term] | None, Query()] = None,
) -> Response:
    if earlier:
        fields = _fields_of(earlier)
    else:
        names = [parse_reference(each)[0] for each in models or ()]
        owner = home_of(caller, *(name.owner for name in names[:1]))
        suffix = free_suffix(zoo, owner, [name.name for name in names], "-converted")
        fields = {"models": "\n".join(models or ()), "to": "hf", "destination": owner, "suffix": suffix, "verify": "on"}
    return render(request, "start/batch.html", fields=fields, **_context(engine, caller, fields))


@router.post("")
def submit_batch_form(request: Request, engine: TheEngine, caller: TheCaller, fields: Fields) -> Response:
    context = partial(_context, engine, caller, fields)
    return start(request, BATCH, partial(_read, fields), "start/batch.html", context, batch_outputs)


def _read(fields: Mapping[str, str]) -> BatchRequest:
    if "models" not in fields and "folder" not in fields:
        raise UsageError("No model is named. Write their names, or select them in the list of models.")
    if "models" in fields and "folder" in fields:
        raise UsageError("A batch takes models of the zoo or a folder of the server. Clear one of the two.")
    dates = (line.rpartition("=") for line in lines_of(fields.get("code_dates", "")))
    return read_request(
        BatchRequest,
        fields,
        models=fields.get("models", "").replace(",", " ").split() or None,
        to=[fields.get("to", ""), *_fallbacks(fields)],
        verify=None if "verify" in fields else False,
        include=lines_of(fields.get("include", "")),
        exclude=lines_of(fields.get("exclude", "")),
        code_dates={pattern.strip(): date.strip() for pattern, _, date in dates},
    )


def _fallbacks(fields: Mapping[str, str]) -> list[str]:
    return [target for name, target in fields.items() if name.startswith(_FALLBACK)]


def batch_outputs(request: BatchRequest) -> list[ModelName]:
    """A folder's outputs are named by their paths on the server, so they are no other checkpoint's models."""
    names = (parse_reference(each)[0].name for each in request.models or ())
    return [ModelName(request.destination, name + request.suffix) for name in names]


def _fields_of(request: Mapping[str, Any]) -> dict[str, str]:
    first, *others = request.get("to", "").split(",")
    dates = "\n".join(f"{pattern}={date}" for pattern, date in request.get("code_dates", {}).items())
    fallbacks = {f"{_FALLBACK}{number}": target for number, target in enumerate(others)}
    return fields_of(request) | {"to": first, "code_dates": dates, **fallbacks}


def _context(engine: Engine, caller: Caller, fields: Mapping[str, str]) -> dict[str, object]:
    roots = engine.settings.batch_roots if caller.may("admin", EVERY_OWNER) else ()
    return {"roots": roots, "fallbacks": _fallbacks(fields)}
