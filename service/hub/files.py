"""This module shows a revision's files as a Hub client expects them: small ones in git, and large ones in LFS."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from sqlalchemy.orm import Session

from blockport.service.infra.errors import NoFileError
from blockport.service.storage.blobs import Blob, git_hash
from blockport.service.zoo.catalogue import Zoo, find_file, find_model, find_newest, find_revision
from blockport.service.zoo.names import MAIN, ModelName
from blockport.service.zoo.tables import FileRow, RevisionRow

Json = dict[str, Any]

EMPTY = "0" * 40
"""Clients expect every model to have a commit, so a model without revisions has this one."""


@dataclass(frozen=True)
class HubFile:
    path: str
    size: int
    sha256: str
    git_sha1: str | None
    content: Blob

    @property
    def etag(self) -> str:
        return self.git_sha1 or self.sha256

    def entry(self) -> Json:
        entry: Json = {"type": "file", "path": self.path, "size": self.size, "oid": self.git_sha1}
        if self.git_sha1 is None:
            pointer = self._pointer()
            entry |= {
                "oid": git_hash(pointer),
                "lfs": {"oid": self.sha256, "size": self.size, "pointerSize": len(pointer)},
            }
        return entry

    def sibling(self) -> Json:
        """Describe the file for `siblings`, which is the Hub's name for the list of a model's files."""
        entry = self.entry()
        lfs = {"lfs": entry["lfs"] | {"sha256": self.sha256}} if "lfs" in entry else {}
        return {"rfilename": self.path, "size": self.size, "blobId": entry["oid"], **lfs}

    def _pointer(self) -> bytes:
        return f"version https://git-lfs.github.com/spec/v1\noid sha256:{self.sha256}\nsize {self.size}\n".encode()


@dataclass(frozen=True)
class Snapshot:
    commit: str
    files: list[HubFile]

    def entries(self) -> dict[str, Json]:
        """Describe every folder and file, by its path."""
        folders = {str(folder) for file in self.files for folder in PurePosixPath(file.path).parents[:-1]}
        return {
            path: {"type": "directory", "path": path, "size": 0, "oid": git_hash(f"{self.commit}/{path}".encode())}
            for path in sorted(folders)
        } | {file.path: file.entry() for file in self.files}

    def tree(self, folder: str, *, recursive: bool) -> list[Json]:
        entries, folder = self.entries(), folder.strip("/")
        if folder and entries.get(folder, {}).get("type") != "directory":
            raise NoFileError(f"The revision has no folder {folder!r}. Choose one from its list of files.")
        prefix = folder and f"{folder}/"
        return [
            entry
            for path, entry in entries.items()
            if path.startswith(prefix) and (recursive or "/" not in path.removeprefix(prefix))
        ]


def snapshot(zoo: Zoo, model: ModelName, revision: str) -> Snapshot:
    with zoo.data.database.read() as session:
        row = _find(session, model, revision)
        return Snapshot(EMPTY, []) if row is None else Snapshot(row.id, [_file(file) for file in row.files])


def locate(zoo: Zoo, model: ModelName, revision: str, path: str) -> tuple[str, HubFile]:
    """Return the id of the commit that `revision` names, and its file at `path`."""
    with zoo.data.database.read() as session:
        row = _find(session, model, revision)
        if row is None:
            raise NoFileError(f"{model} has no files yet. Upload some first.")
        return row.id, _file(find_file(session, row, path))


def _find(session: Session, model: ModelName, revision: str) -> RevisionRow | None:
    if revision not in (EMPTY, MAIN):
        return find_revision(session, model, revision)
    find_model(session, model)
    return find_newest(session, model) if revision == MAIN else None


def _file(row: FileRow) -> HubFile:
    return HubFile(row.path, row.blob.size, row.sha256, row.blob.git_sha1, row.blob.content)
