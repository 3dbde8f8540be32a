"""These routes under /v1/models list, describe, tag, delete and download models and their revisions."""

from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, Path, Query, Request, Response

from blockport.service.access.guard import Access, TheCaller
from blockport.service.http.bodies import BYTES, raw_body
from blockport.service.http.paging import Page, Paging
from blockport.service.http.problems import declared
from blockport.service.zoo import curation
from blockport.service.zoo.answers import InSummary, revision_response
from blockport.service.zoo.cards import write_card
from blockport.service.zoo.dependencies import CARD_CONFLICT, Name, Parent, TheZoo
from blockport.service.zoo.downloads import BINARY, TAR, archive_response, file_response
from blockport.service.zoo.schemas import Model, Revision, RevisionSummary, Search, TagRequest

router = APIRouter(prefix="/v1/models", tags=["models"])

IdOrTag = Annotated[str, Path(description="A revision id, its first 7 or more digits, or a tag such as `main`.")]
_REVISION = "/{owner}/{name}/revisions/{revision}"
_MISSING = declared({404: "No such model, revision or file."})
_IN_USE = _MISSING | declared({409: "A queued or running job reads it."})


async def _search(search: Annotated[Search, Query()]) -> Search:
    return search


@router.get("")
def list_models(
    zoo: TheZoo, caller: TheCaller, page: Paging, search: Annotated[Search, Depends(_search)]
) -> Page[Model]:
    """List the models that the token can read, newest first."""
    return zoo.models(caller, page, search)


@router.get("/{owner}/{name}", responses=_MISSING)
def get_model(zoo: TheZoo, model: Name) -> Model:
    return zoo.model(model)


@router.get("/{owner}/{name}/revisions", responses=_MISSING)
def list_revisions(zoo: TheZoo, model: Name, page: Paging) -> Page[RevisionSummary]:
    """List the model's revisions, newest first."""
    return zoo.history(model, page)


@router.get(_REVISION, response_model=Revision, responses=_MISSING)
def get_revision(
    zoo: TheZoo, caller: TheCaller, model: Name, revision: IdOrTag, summary: InSummary = False
) -> Response:
    """Describe a revision with its files, architecture, lineage and reports."""
    return revision_response(zoo, caller, zoo.revision(model, revision), summary=summary)


@router.delete("/{owner}/{name}", status_code=204, responses=_IN_USE)
@Access(right="admin")
def delete_model(zoo: TheZoo, model: Name) -> None:
    """Delete the model with all its revisions, and free the files that nothing else uses."""
    curation.delete_model(zoo, model)


@router.delete(_REVISION, status_code=204, responses=_IN_USE)
@Access(right="admin")
def delete_revision(zoo: TheZoo, model: Name, revision: IdOrTag) -> None:
    """Delete the revision with its tags, and free the files that nothing else uses."""
    curation.delete_revision(zoo, model, revision)


@router.put("/{owner}/{name}/tags/{tag}", responses=_MISSING)
def set_tag(zoo: TheZoo, model: Name, tag: str, request: TagRequest) -> Model:
    """Create a tag, or move it."""
    return curation.set_tag(zoo, model, tag, request.revision)


@router.delete("/{owner}/{name}/tags/{tag}", status_code=204, responses=_MISSING)
def delete_tag(zoo: TheZoo, model: Name, tag: str) -> None:
    curation.delete_tag(zoo, model, tag)


@router.put(
    "/{owner}/{name}/card",
    response_model=Revision,
    responses=_MISSING | CARD_CONFLICT,
    openapi_extra=raw_body("text/markdown", {"type": "string"}),
)
async def set_card(zoo: TheZoo, caller: TheCaller, model: Name, request: Request, parent: Parent = None) -> Response:
    """Add a revision with this README.md. It keeps the other files, the lineage and the reports of the newest."""
    markdown = await request.body()
    return await anyio.to_thread.run_sync(
        lambda: revision_response(zoo, caller, write_card(zoo, model, markdown, parent))
    )


@router.head(_REVISION + "/archive", include_in_schema=False)
@router.get(
    _REVISION + "/archive", response_class=Response, responses={200: {"content": {TAR: {"schema": BYTES}}}, **_MISSING}
)
def download_archive(zoo: TheZoo, model: Name, revision: IdOrTag, request: Request) -> Response:
    """Download all the revision's files as a tar, with no folder around them."""
    return archive_response(request, zoo, zoo.summary(model, revision))


@router.head(_REVISION + "/files/{path:path}", include_in_schema=False)
@router.get(
    _REVISION + "/files/{path:path}",
    response_class=Response,
    responses={
        200: {"content": {BINARY: {"schema": BYTES}}},
        206: {"description": "The bytes that `Range` asked for.", "content": {BINARY: {"schema": BYTES}}},
        **_MISSING,
        **declared({416: "The range is outside the file."}),
    },
)
def download_file(zoo: TheZoo, model: Name, revision: IdOrTag, path: str, request: Request) -> Response:
    """Download one file, or with a `Range` header part of it. The `ETag` is its sha256."""
    blob = zoo.file(model, revision, path)
    return file_response(request, zoo.data.blobs, blob, path, blob.sha256)
