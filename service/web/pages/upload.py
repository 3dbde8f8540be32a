"""These routes take an upload from a browser, and add the bundled example to the zoo."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from blockport.errors import BlockportError
from blockport.service.access.caller import Caller
from blockport.service.access.guard import TheCaller
from blockport.service.http.bodies import as_file, consume
from blockport.service.hub.read_routes import Endpoint
from blockport.service.infra.errors import NotFoundError, UploadError
from blockport.service.web import examples
from blockport.service.web.filters import model_url
from blockport.service.web.rendering import redirect, refused, render, wants_page
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import TheZoo
from blockport.service.zoo.names import MAIN, ModelName
from blockport.service.zoo.schemas import Revision
from blockport.service.zoo.uploads.form import Part, read_form
from blockport.service.zoo.uploads.upload import receive_upload

router = APIRouter()

_MAX_NAME = 256


@router.get("/upload")
def show_upload_form(request: Request, endpoint: Endpoint, model: str = "") -> Response:
    return render(request, "upload.html", endpoint=endpoint, model=model)


@router.post("/upload")
async def submit_upload_form(request: Request, zoo: TheZoo, caller: TheCaller, endpoint: Endpoint) -> Response:
    content_type = request.headers.get("content-type", "")
    try:
        revision = await consume(request, lambda body: _receive(zoo, caller, read_form(content_type, body)))
    except BlockportError as error:
        if not wants_page(request):
            raise
        return refused(request, "upload.html", error, endpoint=endpoint, model="")
    return redirect(model_url(revision.model))


@router.post("/example")
def add_example(zoo: TheZoo, caller: TheCaller) -> Response:
    model = ModelName(min(caller.owners or {"examples"}), "legacy-hybrid")
    caller.require("write", model.owner)
    try:
        # What is there may have gained a card, or be someone's own model, so it is never replaced.
        revision = zoo.revision(model, MAIN)
    except NotFoundError:
        files = examples.CHECKPOINT.iterdir()
        revision = receive_upload(
            zoo, caller, model, (Part("files", f.name, iter([memoryview(f.read_bytes())])) for f in files)
        )
    return redirect(model_url(revision.model))


def _receive(zoo: Zoo, caller: Caller, form: Iterator[Part]) -> Revision:
    first = next(form, None)
    if first is None or first.field != "model":
        raise UploadError("The form must begin with the field `model`. Send that before the files.")
    model = ModelName.parse(as_file(first.content).read(_MAX_NAME).decode(errors="replace").strip())
    caller.require("write", model.owner)
    # A file input that was left empty is sent as a file without a name.
    return receive_upload(zoo, caller, model, (part for part in form if part.filename != ""))
