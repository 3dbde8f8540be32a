"""These routes add a revision, either in one request or from files that are sent in parts."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from blockport.service.access.guard import Access, TheCaller, TheClaims, TheGate
from blockport.service.http.bodies import BYTES, consume, raw_body, run_long
from blockport.service.http.problems import declared
from blockport.service.zoo.answers import revision_response
from blockport.service.zoo.dependencies import CARD_CONFLICT, Name, Parent, TheZoo
from blockport.service.zoo.downloads import BINARY
from blockport.service.zoo.schemas import CommitRequest, Revision, UploadPlan, UploadRequest
from blockport.service.zoo.uploads import resumable
from blockport.service.zoo.uploads.form import read_form
from blockport.service.zoo.uploads.upload import receive_upload

router = APIRouter(
    prefix="/v1", tags=["uploads"], responses=declared({413: "Past a limit.", 507: "The server's disk is full."})
)

_UNSOUND = declared({422: "The upload is not a sound checkpoint."})
_FORM = {
    "type": "object",
    "required": ["files"],
    "properties": {
        "files": {"type": "array", "items": BYTES, "description": "A checkpoint's files, or one tar or zip of them."},
        "code_date": {
            "type": "string",
            "default": "",
            "description": "YYYY-MM-DD of the Fast-LLM commit that wrote the checkpoint, for files that cannot tell.",
        },
    },
}


async def _upload(claims: TheClaims) -> resumable.Upload:
    return resumable.Upload(**claims)


TheUpload = Annotated[resumable.Upload, Depends(_upload)]


@router.post(
    "/models/{owner}/{name}/revisions",
    status_code=201,
    response_model=Revision,
    responses=_UNSOUND | CARD_CONFLICT,
    openapi_extra=raw_body("multipart/form-data", _FORM),
)
async def upload_revision(
    zoo: TheZoo, caller: TheCaller, model: Name, request: Request, parent: Parent = None
) -> Response:
    """Store a checkpoint as the model's newest revision. The first upload creates the model.

    Without a README.md, it keeps the model's card.
    """
    content_type = request.headers.get("content-type", "")
    revision = await consume(
        request, lambda body: receive_upload(zoo, caller, model, read_form(content_type, body), parent)
    )
    return await run_long(lambda: revision_response(zoo, caller, revision, created=True))


@router.post("/models/{owner}/{name}/uploads")
def begin_uploads(zoo: TheZoo, gate: TheGate, caller: TheCaller, model: Name, request: UploadRequest) -> UploadPlan:
    """Announce files, and learn which parts of them the server lacks. Ask again to resume."""
    return UploadPlan(missing=resumable.begin(zoo, gate, caller, model, request.files))


@router.put("/uploads/parts/{number}", status_code=204, openapi_extra=raw_body(BINARY, BYTES))
@Access(grant=resumable.PURPOSE)
async def upload_part(zoo: TheZoo, upload: TheUpload, number: int, request: Request) -> Response:
    """Send one part to its signed `url`. This takes no token."""
    await consume(request, lambda body: resumable.receive_part(zoo, upload, number, body))
    # Hub clients refuse an answer without an ETag.
    return Response(status_code=204, headers={"ETag": f'"{number}"'})


@router.post("/uploads/complete", status_code=204, responses=declared({409: "Parts are missing."}))
@Access(grant=resumable.PURPOSE)
async def complete_upload(zoo: TheZoo, caller: TheCaller, upload: TheUpload) -> None:
    """Finish a file at its signed `complete_url`, which checks its sha256. This takes no token."""
    await run_long(lambda: resumable.complete(zoo, caller, upload))


@router.post(
    "/models/{owner}/{name}/commits", status_code=201, response_model=Revision, responses=_UNSOUND | CARD_CONFLICT
)
def commit_uploads(zoo: TheZoo, caller: TheCaller, model: Name, request: CommitRequest) -> Response:
    """Make the model's newest revision out of uploaded files."""
    return revision_response(zoo, caller, resumable.commit_uploaded(zoo, caller, model, request), created=True)
