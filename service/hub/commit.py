"""This module receives a Hub client's commit, whose body is JSON lines that add and delete files."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from blockport.service.access.caller import Caller
from blockport.service.http.bodies import as_file
from blockport.service.hub import xet
from blockport.service.hub.files import EMPTY
from blockport.service.infra.errors import ConflictError, NoFileError, UploadError
from blockport.service.storage.blobs import Blob
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.commits import commit
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.names import ModelName, clean_path
from blockport.service.zoo.schemas import MAX_MESSAGE, Revision, Sha256
from blockport.service.zoo.uploads.resumable import not_uploaded


class _Header(BaseModel):
    summary: str
    description: str = ""
    parent: str | None = Field(default=None, alias="parentCommit", min_length=5)


class _Path(BaseModel):
    path: str


class _Inline(_Path):
    content: Annotated[bytes, AfterValidator(partial(base64.b64decode, validate=True))]


class _Uploaded(_Path):
    oid: Sha256


class _HeaderLine(BaseModel):
    key: Literal["header"]
    value: _Header


class _InlineLine(BaseModel):
    key: Literal["file"]
    value: _Inline


class _UploadedLine(BaseModel):
    key: Literal["lfsFile"]
    value: _Uploaded


class _DeletionLine(BaseModel):
    key: Literal["deletedFile", "deletedFolder"]
    value: _Path


_Line = _HeaderLine | _InlineLine | _UploadedLine | _DeletionLine
_LINE: TypeAdapter[_Line] = TypeAdapter(Annotated[_Line, Field(discriminator="key")])


@dataclass
class _Changes:
    header: _Header = field(default_factory=lambda: _Header(summary=""))
    # Each step holds a path, and either its new content or the key of a deletion. They apply in order.
    steps: list[tuple[str, Blob | str]] = field(default_factory=list)

    @property
    def message(self) -> str | None:
        return f"{self.header.summary}\n\n{self.header.description}".replace("\0", "").strip()[:MAX_MESSAGE] or None

    def apply(self, newest: str | None, files: dict[str, Blob]) -> dict[str, Blob]:
        if self.header.parent and not (newest or EMPTY).startswith(self.header.parent.lower()):
            raise ConflictError(
                f"The model has changed: its newest revision is {newest}, not the given parent. "
                "Merge your changes with that revision, and commit with it as the parent."
            )
        for path, change in self.steps:
            if isinstance(change, Blob):
                files[path] = change
                continue
            doomed = {path} if change == "deletedFile" else {each for each in files if each.startswith(f"{path}/")}
            if not doomed & files.keys():
                raise NoFileError(f"There is no {path!r} to delete. Leave it out of the commit.")
            for each in doomed:
                del files[each]
        return files


def receive_commit(zoo: Zoo, caller: Caller, model: ModelName, body: Iterator[bytes]) -> Revision:
    zoo.model(model)
    changes = _Changes()
    with zoo.data.staging() as workspace:
        for number, line in enumerate(_read_lines(zoo, body)):
            # A commit may delete every file and add as many.
            zoo.limits.check("max_files", number // 2)
            if isinstance(line, _HeaderLine):
                changes.header = line.value
            elif (path := clean_path(line.value.path)) is None:
                continue
            elif isinstance(line, _InlineLine):
                changes.steps.append((path, workspace.stage([line.value.content])))
            elif isinstance(line, _UploadedLine):
                changes.steps.append((path, _uploaded(zoo, caller, model, path, line.value.oid)))
            else:
                changes.steps.append((path, line.key))
        return commit(zoo, workspace, model, changes.apply, caller=caller, message=changes.message)


def _read_lines(zoo: Zoo, body: Iterator[bytes]) -> Iterator[_Line]:
    file = as_file(body)
    while text := file.readline(zoo.limits.max_request_size + 1):
        zoo.limits.check("max_request_size", len(text), "A line of the commit")
        if text.isspace():
            continue
        try:
            yield _LINE.validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the line"
            raise UploadError(
                f"A line of the commit is malformed, at {place}: {first['msg']:.200}. Commit with huggingface_hub."
            ) from None


def _uploaded(zoo: Zoo, caller: Caller, model: ModelName, path: str, sha256: str) -> Blob:
    """Find the blob of a large file that the client sent before the commit, by LFS or by Xet."""
    with zoo.data.database.write() as session:
        present = retention.within_reach(session, caller, model, [sha256])
        retention.hold(session, model, present, zoo.limits.upload_seconds)
    blob = present.get(sha256)
    if (upload := xet.Session.holding(zoo, model, sha256)) is not None:
        blob = blob or upload.join(zoo, model, sha256)
        upload.forget(zoo, sha256)
    if blob is None:
        raise not_uploaded(path)
    return blob
