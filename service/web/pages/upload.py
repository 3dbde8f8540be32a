"""These routes take an upload from a browser, and add the bundled example to the zoo."""

from collections.abc import Iterator
from itertools import chain

from fastapi import APIRouter, Request, Response

from blockport.converters.formats import registry
from blockport.errors import BlockportError
from blockport.service.access.caller import Caller
from blockport.service.access.guard import TheCaller
from blockport.service.http.bodies import as_file, consume, run_long
from blockport.service.hub.read_routes import Endpoint
from blockport.service.infra.errors import ConflictError, NotFoundError, UploadError
from blockport.service.web import examples
from blockport.service.web.filters import model_url
from blockport.service.web.naming import free_name, home_of, taken_names
from blockport.service.web.pages.model import PREFIX
from blockport.service.web.rendering import redirect, refused, render, wants_page
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.dependencies import Name, TheZoo
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.names import MAIN, ModelName
from blockport.service.zoo.schemas import CommitRequest, Revision, RevisionLink
from blockport.service.zoo.uploads.form import Part, read_form
from blockport.service.zoo.uploads.resumable import not_uploaded
from blockport.service.zoo.uploads.upload import receive_upload

router = APIRouter()

_MAX_NAME = 256


@router.get("/upload")
def show_upload_form(request: Request, caller: TheCaller, endpoint: Endpoint, model: str = "") -> Response:
    return render(request, "upload.html", fields={"model": model}, **_context(caller, endpoint))


@router.post("/upload")
async def submit_upload_form(request: Request, zoo: TheZoo, caller: TheCaller, endpoint: Endpoint) -> Response:
    """Take the form from a browser that runs no script. The script sends the files in parts instead."""
    content_type, fields = request.headers.get("content-type", ""), dict[str, str]()
    try:
        revision = await consume(request, lambda body: _receive(zoo, caller, read_form(content_type, body), fields))
    except BlockportError as error:
        if not wants_page(request):
            raise
        return refused(request, "upload.html", error, fields=fields, **_context(caller, endpoint))
    return redirect(model_url(revision.model))


@router.get(f"{PREFIX}/availability")
def look_up_name(zoo: TheZoo, model: Name) -> dict[str, bool | str]:
    """Tell the upload's script whether a name is taken, and give it that name or a similar one that is free."""
    taken = bool(taken_names(zoo, [model]))
    return {"taken": taken, "free": free_name(zoo, model.owner, model.name) if taken else str(model)}


@router.post(f"{PREFIX}/unpack")
async def commit_single_file(zoo: TheZoo, caller: TheCaller, model: Name, request: CommitRequest) -> RevisionLink:
    """Make a revision of one file that was sent in parts. Unlike the API's commit, this unpacks an archive."""
    revision = await run_long(lambda: _unpack(zoo, caller, model, request))
    return RevisionLink(model=revision.model, revision=revision.revision)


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


def _context(caller: Caller, endpoint: str) -> dict[str, object]:
    return {"endpoint": endpoint, "owner": home_of(caller), "configs": registry.config_files()}


def _receive(zoo: Zoo, caller: Caller, form: Iterator[Part], fields: dict[str, str]) -> Revision:
    """Store the form's files. The model's name is noted in `fields`, so that a refusal can show it again."""
    first = next(form, None)
    if first is None or first.field != "model":
        raise UploadError("The form must begin with the field `model`. Send that before the files.")
    fields["model"] = as_file(first.content).read(_MAX_NAME).decode(errors="replace").strip()
    model = ModelName.parse(fields["model"])
    caller.require("write", model.owner)
    second = next(form, None)
    if second is None or second.field != "consent":
        if taken_names(zoo, [model]):
            raise ConflictError(f"{model} exists already. Choose another name, or tick the box to add a revision.")
        form = chain(filter(None, [second]), form)
    # A file input that was left empty is sent as a file without a name.
    return receive_upload(zoo, caller, model, (part for part in form if part.filename != ""))


def _unpack(zoo: Zoo, caller: Caller, model: ModelName, request: CommitRequest) -> Revision:
    if len(request.files) != 1:
        raise UploadError("This route takes exactly one file. Commit several with the API.")
    ((name, sha256),) = request.files.items()
    with zoo.data.database.read() as session:
        blob = retention.within_reach(session, caller, model, [sha256]).get(sha256)
    if blob is None:
        raise not_uploaded(name)
    form = [Part("files", name, map(memoryview, zoo.data.blobs.read(blob, 0, blob.size)))]
    if request.code_date:
        form.append(Part("code_date", None, iter([memoryview(request.code_date.isoformat().encode())])))
    revision = receive_upload(zoo, caller, model, form, request.parent, request.message)
    with zoo.data.database.write() as session:
        retention.release(session, model, [sha256])
    retention.free_unused(zoo.data)
    return revision
