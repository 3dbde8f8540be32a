"""Making a revision out of files that are already on the server."""

import datetime
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from blockport.converters.report import Inspection
from blockport.errors import CheckpointError, ConfigError
from blockport.service.errors import UploadError
from blockport.service.storage.blobs import Blob
from blockport.service.workspace import Workspace
from blockport.service.zoo import retention
from blockport.service.zoo.catalogue import Zoo, blobs_of, describe_revision, find_model, find_newest
from blockport.service.zoo.names import CARD, ModelName
from blockport.service.zoo.publishing import Draft, ensure_model, publish
from blockport.service.zoo.schemas import Revision

Edit = Callable[[str | None, dict[str, Blob]], Mapping[str, Blob]]
"""Takes the id and the files of the newest revision, and gives the files of the next. It may be called again."""


def commit(
    zoo: Zoo,
    workspace: Workspace,
    model: ModelName,
    edit: Edit,
    *,
    message: str | None = None,
    code_date: datetime.date | None = None,
    replacing: bool = False,
) -> Revision:
    """Add a revision on top of the newest, unless it would be the same.

    `replacing` is for a whole checkpoint, which must be sound and may be the first of its model. Any other commit
    keeps the `code_date`, and may leave files that are no checkpoint yet.
    """
    while True:
        with zoo.data.database.read() as session:
            if not replacing:
                find_model(session, model)
            parent = find_newest(session, model)
            before, parent_id = blobs_of(parent), parent and parent.id
            old_date = parent.code_date if parent else None
        files = edit(parent_id or None, dict(before))
        date = code_date if replacing else old_date
        draft = Draft(model, files, _examine(zoo, workspace, model, files, date, strict=replacing), date, message)
        changed = {path for path, _ in _hashes(before) ^ _hashes(files)}

        with zoo.data.database.write() as session:
            ensure_model(session, model) if replacing else find_model(session, model, lock=True)
            parent = find_newest(session, model)
            if (parent and parent.id) != parent_id:
                continue
            if parent is None or changed - {CARD} or date != old_date:
                return publish(zoo, session, draft)
            if changed:
                return publish(zoo, session, replace(draft, same_model_as=parent))
            retention.store(session, zoo.data, files.values())  # It may mend a damaged file.
            retention.release(session, model, (blob.sha256 for blob in files.values()))
            return describe_revision(parent)


def _hashes(files: Mapping[str, Blob]) -> set[tuple[str, str]]:
    return {(path, blob.sha256) for path, blob in files.items()}


def _examine(
    zoo: Zoo,
    workspace: Workspace,
    model: ModelName,
    files: Mapping[str, Blob],
    code_date: datetime.date | None,
    *,
    strict: bool,
) -> Inspection | str:
    zoo.limits.check("max_files", len(files))
    zoo.limits.check("max_unpacked_size", sum(blob.size for blob in files.values()))
    for path in files:
        zoo.limits.check("max_nesting", path.count("/"), path)
        for parent in map(str, PurePosixPath(path).parents):
            if parent in files:
                raise UploadError(f"The upload has {parent!r} both as a file and as a folder.")
    folder = workspace.assemble(str(model), files)
    zoo.limits.check_documents(folder)
    try:
        return workspace.describe(folder, code_date)
    except (CheckpointError, ConfigError) as error:
        if strict:
            raise
        workspace.relabel_error(error)
        return str(error)
