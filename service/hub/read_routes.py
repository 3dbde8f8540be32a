"""These routes of the Hub's protocol list and download models."""

import datetime
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from blockport.converters.core.evidence import Evidence
from blockport.service.access.guard import Access, TheCaller
from blockport.service.http.paging import MAX_PAGE, PageRequest
from blockport.service.hub.files import EMPTY, Json, locate, snapshot
from blockport.service.zoo.dependencies import Name, TheZoo
from blockport.service.zoo.downloads import file_response
from blockport.service.zoo.names import MAIN
from blockport.service.zoo.schemas import Model, Parity, RevisionSummary, Search, Term

router = APIRouter(include_in_schema=False)

REPO = "/api/models/{owner}/{name}"


async def _endpoint(request: Request) -> str:
    """Return the server's base URL. Hub clients follow only absolute URLs."""
    return str(request.app.state.public_url or request.base_url).rstrip("/")


Endpoint = Annotated[str, Depends(_endpoint)]


class Listing(BaseModel):
    # To ignore an unknown filter would list models that do not match it.
    model_config = ConfigDict(extra="forbid")

    search: Term | None = None
    author: Term | None = None
    filter: list[Term] = Field(default=[], max_length=20)
    sort: Literal["createdAt"] = "createdAt"
    limit: int = Field(default=100, ge=1)
    cursor: str | None = None
    # These parameters only ask for more fields in the answer, and are ignored.
    full: bool = False
    config: bool = False
    card_data: bool = Field(default=False, alias="cardData")
    expand: list[str] = []

    def as_search(self) -> Search | None:
        """Translate the filters into a search of the zoo, or return None if no model can match them."""
        kinds: dict[str, set[str]] = {"format": set(), "mixer": set(), "parity": set(), "evidence": set()}
        choices = {"parity": get_args(Parity), "evidence": get_args(Evidence)}
        for tag in self.filter:
            kind, _, value = tag.partition(":")
            if kind not in kinds or (kind in choices and value not in choices[kind]):
                return None
            kinds[kind].add(value)
        fields: Json = {"search": self.search, "owner": self.author, "mixer": sorted(kinds.pop("mixer"))}
        if any(len(values) > 1 for values in kinds.values()):
            return None
        if kinds["evidence"]:
            fields["reported_by_uploader"] = False
        return Search(**fields, **{kind: value for kind, values in kinds.items() for value in values})


@router.get("/api/whoami-v2")
async def whoami(caller: TheCaller) -> Json:
    token = {"displayName": caller.name, "role": "read" if caller.right == "read" else "write"}
    return {
        "type": "user",
        "name": caller.name,
        "orgs": [{"name": owner} for owner in sorted(caller.owners or ())],
        "auth": {"type": "access_token", "accessToken": token},
    }


@router.get("/api/models")
def list_repos(
    zoo: TheZoo,
    caller: TheCaller,
    endpoint: Endpoint,
    listing: Annotated[Listing, Query()],
    request: Request,
    response: Response,
) -> list[Json]:
    if (search := listing.as_search()) is None:
        return []
    page = zoo.models(caller, PageRequest(min(listing.limit, MAX_PAGE), listing.cursor), search)
    if page.next_cursor:
        query = request.url.include_query_params(cursor=page.next_cursor).query
        response.headers["Link"] = f'<{endpoint}/api/models?{query}>; rel="next"'
    return [_info(model, model.latest) for model in page.items]


@router.get(REPO)
@router.get(REPO + "/revision/{revision:path}")
def get_repo(zoo: TheZoo, model: Name, revision: str = MAIN) -> Json:
    found = snapshot(zoo, model, revision)
    summary = None if found.commit == EMPTY else zoo.summary(model, found.commit)
    return _info(zoo.model(model), summary) | {"siblings": [file.sibling() for file in found.files]}


@router.get(REPO + "/refs")
def list_refs(zoo: TheZoo, model: Name) -> Json:
    tags = zoo.model(model).tags
    main = {"name": MAIN, "ref": f"refs/heads/{MAIN}", "targetCommit": tags.pop(MAIN, EMPTY)}
    others = [{"name": name, "ref": f"refs/tags/{name}", "targetCommit": commit} for name, commit in tags.items()]
    return {"branches": [main], "tags": others, "converts": [], "pullRequests": []}


@router.get(REPO + "/tree/{revision}")
@router.get(REPO + "/tree/{revision}/{folder:path}")
def list_tree(zoo: TheZoo, model: Name, revision: str, folder: str = "", recursive: bool = False) -> list[Json]:
    return snapshot(zoo, model, revision).tree(folder, recursive=recursive)


@router.post(REPO + "/paths-info/{revision}")
@Access(right="read")
def describe_paths(zoo: TheZoo, model: Name, revision: str, paths: Annotated[list[str], Form()]) -> list[Json]:
    entries = snapshot(zoo, model, revision).entries()
    return [entries[path] for path in paths if path in entries]


@router.api_route("/{owner}/{name}/resolve/{revision}/{path:path}", methods=["GET", "HEAD"])
def resolve(zoo: TheZoo, model: Name, revision: str, path: str, request: Request) -> Response:
    commit, file = locate(zoo, model, revision, path)
    response = file_response(request, zoo.data.blobs, file.content, path, file.etag)
    response.headers["X-Repo-Commit"] = commit
    return response


def _info(model: Model, revision: RevisionSummary | None) -> Json:
    tags = []
    if revision is not None:
        tags = [f"format:{revision.format}"] if revision.format else []
        tags += [*(f"mixer:{mixer}" for mixer in revision.mixers), f"parity:{revision.parity}"]
        # A tag cannot carry the mark that an uploader's word needs.
        tags += [] if revision.reported_by_uploader else [f"evidence:{revision.evidence}"]
    return {
        "id": model.id,
        "author": model.id.partition("/")[0],
        "sha": revision.revision if revision else EMPTY,
        "private": True,
        "tags": tags,
        "createdAt": _timestamp(model.created_at),
        "lastModified": _timestamp((revision or model).created_at),
    }


def _timestamp(moment: datetime.datetime) -> str:
    return moment.astimezone(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
