"""These pages hold the forms that import a model from the server's Hub, and export a revision to it."""

from functools import partial

from fastapi import APIRouter, Request, Response

from blockport.converters.io.hub import HubModel
from blockport.service.access.guard import Access, TheCaller
from blockport.service.infra.settings import Settings
from blockport.service.jobs.kinds.hub.job import EXPORT, IMPORT, ExportRequest, ImportRequest
from blockport.service.jobs.routes import TheEngine
from blockport.service.web.naming import free_name, home_of
from blockport.service.web.pages.model import PREFIX, TheView
from blockport.service.web.pages.start.fields import Earlier, fields_of, read_request
from blockport.service.web.pages.start.submission import destination_of, start
from blockport.service.web.rendering import Fields, render
from blockport.service.zoo.dependencies import TheZoo

router = APIRouter()


@router.get("/import")
def show_import_form(request: Request, engine: TheEngine, earlier: Earlier) -> Response:
    return render(request, "start/import.html", fields=fields_of(earlier), hub=_hub(engine.settings))


@router.post("/import")
def submit_import_form(request: Request, zoo: TheZoo, engine: TheEngine, caller: TheCaller, fields: Fields) -> Response:
    hub = _hub(engine.settings)

    def read() -> ImportRequest:
        source = HubModel.parse(_without_address(fields.get("source", ""), hub))
        destination = fields.get("destination") or free_name(zoo, home_of(caller), source.repo.rpartition("/")[2])
        return read_request(ImportRequest, fields, source=str(source), destination=destination.strip())

    return start(request, IMPORT, read, "start/import.html", lambda: {"hub": hub}, destination_of)


@router.get(f"{PREFIX}/export")
def show_export_form(request: Request, engine: TheEngine, view: TheView, earlier: Earlier) -> Response:
    fields = fields_of(earlier) or {"private": "on"}
    return render(request, "start/export.html", view=view, fields=fields, hub=_hub(engine.settings))


@router.post(f"{PREFIX}/export")
@Access(right="admin")
def submit_export_form(request: Request, engine: TheEngine, view: TheView, fields: Fields) -> Response:
    hub = _hub(engine.settings)
    given = {
        "source": view.revision.reference,
        "destination": _without_address(fields.get("destination", ""), hub),
        "private": "private" in fields,
    }
    read = partial(read_request, ExportRequest, fields, **given)
    return start(request, EXPORT, read, "start/export.html", lambda: {"view": view, "hub": hub})


def _hub(settings: Settings) -> str | None:
    """Return the Hub's address without any credentials in it, or None if the server has no Hub."""
    if (url := settings.hub_endpoint) is None:
        return None
    return f"{url.scheme}://{str(url).partition('://')[2].rpartition('@')[2]}".rstrip("/")


def _without_address(name: str, hub: str | None) -> str:
    """People paste the address of a model's page on the Hub, which ends in the model's name."""
    return name.strip().removeprefix(f"{hub}/").rstrip("/")
