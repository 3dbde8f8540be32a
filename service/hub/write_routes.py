"""These routes of the Hub's protocol create, upload, tag and delete models."""

import secrets
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Path, Request, Response
from pydantic import BaseModel, Field

from blockport.errors import UsageError
from blockport.service.access.caller import Caller, Right
from blockport.service.access.guard import Access, TheCaller, TheClaims, TheGate
from blockport.service.http.bodies import consume
from blockport.service.hub import xet
from blockport.service.hub.commit import receive_commit
from blockport.service.hub.files import Json, snapshot
from blockport.service.hub.read_routes import REPO, Endpoint
from blockport.service.storage.blobs import SMALL_FILE_SIZE
from blockport.service.zoo import curation
from blockport.service.zoo.dependencies import Name, TheZoo
from blockport.service.zoo.names import MAIN, ModelName, clean_path
from blockport.service.zoo.schemas import Amount, Content, MissingFile, Sha256, Term
from blockport.service.zoo.uploads import resumable

router = APIRouter(include_in_schema=False)

_XET = "/api/xet/{session}"


class Repo(BaseModel):
    name: str
    organization: str | None = None
    type: Literal["model"] | None = None

    def checked(self, caller: Caller, right: Right) -> ModelName:
        model = ModelName.parse(self.name if self.organization is None else f"{self.organization}/{self.name}")
        caller.require(right, model.owner)
        return model


class PlannedFile(BaseModel):
    path: str
    size: Amount


class Preupload(BaseModel):
    files: list[PlannedFile]


class LfsObject(Content):
    sha256: Sha256 = Field(alias="oid")


class LfsBatch(BaseModel):
    operation: Literal["upload"]
    objects: list[LfsObject]


class NewTag(BaseModel):
    tag: Term


async def _only_main(revision: str, create_pr: bool = False) -> None:
    if revision != MAIN or create_pr:
        raise UsageError("This server has no branches or pull requests. Commit to `main`, and tag the revision.")


async def _xet_session(claims: TheClaims, session: Annotated[str, Path(pattern="^[0-9a-f]{32}$")]) -> xet.Session:
    return xet.Session.of(ModelName.parse(claims["model"]), session)


_ON_MAIN = [Depends(_only_main)]
XetSession = Annotated[xet.Session, Depends(_xet_session)]


@router.post("/api/repos/create")
def create_repo(zoo: TheZoo, caller: TheCaller, endpoint: Endpoint, repo: Repo, response: Response) -> Json:
    model = repo.checked(caller, "write")
    answer = {"url": f"{endpoint}/{model}"}
    if curation.create_model(zoo, model):
        return answer
    response.status_code = 409
    return answer | {"error": f"The model {model} already exists. Pass `exist_ok=True`, or choose another name."}


@router.delete("/api/repos/delete")
def delete_repo(zoo: TheZoo, caller: TheCaller, repo: Repo) -> None:
    curation.delete_model(zoo, repo.checked(caller, "admin"))


@router.post("/api/validate-yaml")
async def validate_card() -> Json:
    """The zoo reads nothing from a card's front matter, so any is valid."""
    return {}


@router.post(REPO + "/tag/{revision}")
def create_repo_tag(zoo: TheZoo, model: Name, revision: str, request: NewTag) -> None:
    curation.set_tag(zoo, model, request.tag, revision, move=False)


@router.delete(REPO + "/tag/{tag}")
def delete_repo_tag(zoo: TheZoo, model: Name, tag: str) -> None:
    curation.delete_tag(zoo, model, tag)


@router.post(REPO + "/preupload/{revision:path}", dependencies=_ON_MAIN)
def plan_commit(zoo: TheZoo, model: Name, request: Preupload) -> Json:
    zoo.limits.check("max_files", len(request.files))
    zoo.limits.check("max_upload_size", sum(file.size for file in request.files))
    etags = {file.path: file.etag for file in snapshot(zoo, model, MAIN).files}
    return {
        "files": [
            {
                "path": file.path,
                "uploadMode": "regular" if file.size <= SMALL_FILE_SIZE else "lfs",
                "shouldIgnore": clean_path(file.path) is None,
                "oid": etags.get(file.path),
            }
            for file in request.files
        ]
    }


@router.post("/{owner}/{name}.git/info/lfs/objects/batch")
def begin_lfs(zoo: TheZoo, gate: TheGate, caller: TheCaller, endpoint: Endpoint, model: Name, batch: LfsBatch) -> Json:
    missing = resumable.begin(zoo, gate, caller, model, batch.objects, every_part=True)
    actions = {file.sha256: {"actions": {"upload": _multipart(endpoint, file)}} for file in missing}
    # Of two files with the same content only one is sent.
    objects = [{"oid": each.sha256, "size": each.size, **actions.pop(each.sha256, {})} for each in batch.objects]
    return {"transfer": "multipart", "objects": objects}


def _multipart(endpoint: str, file: MissingFile) -> Json:
    urls = {str(number): endpoint + part.url for number, part in enumerate(file.parts, 1)}
    href = f"{endpoint}{file.complete_url}&heartbeat=true"
    return {"href": href, "header": {"chunk_size": str(file.parts[0].size), **urls}}


@router.post(REPO + "/commit/{revision:path}", dependencies=_ON_MAIN)
async def commit_repo(zoo: TheZoo, caller: TheCaller, endpoint: Endpoint, model: Name, request: Request) -> Json:
    revision = await consume(request, lambda body: receive_commit(zoo, caller, model, body))
    return {"commitOid": revision.revision, "commitUrl": f"{endpoint}/{model}/commit/{revision.revision}"}


@router.get(REPO + "/xet-write-token/{revision:path}", dependencies=_ON_MAIN)
@Access(right="write")
async def begin_xet(
    zoo: TheZoo, gate: TheGate, caller: TheCaller, endpoint: Endpoint, model: Name, response: Response
) -> Json:
    seconds = zoo.limits.upload_seconds
    url, expires = endpoint + _XET.format(session=secrets.token_hex(16)), int(time.time()) + seconds
    grant = gate.sign(caller, xet.PURPOSE, seconds, {"model": model.key})
    response.headers.update({"X-Xet-Cas-Url": url, "X-Xet-Access-Token": grant, "X-Xet-Token-Expiration": str(expires)})
    return {"casUrl": url, "accessToken": grant, "exp": expires}


@router.post(_XET + "/v1/xorbs/default/{xorb}")
@Access(grant=xet.PURPOSE)
async def upload_xorb(
    zoo: TheZoo, upload: XetSession, xorb: Annotated[str, Path(pattern="^[0-9a-f]{64}$")], request: Request
) -> Json:
    await consume(request, lambda body: upload.receive_xorb(zoo, xorb, body))
    return {"was_inserted": True}


@router.post(_XET + "/v1/shards")
@Access(grant=xet.PURPOSE)
async def upload_shard(zoo: TheZoo, upload: XetSession, request: Request) -> Json:
    await consume(request, lambda body: upload.receive_shard(zoo, body))
    return {"result": 1}
