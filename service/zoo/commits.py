"""This module makes a revision out of files that are already on the server."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from blockport.converters.core.options import ReadOptions, read_options
from blockport.service.access.caller import Caller
from blockport.service.infra.errors import ConflictError
from blockport.service.infra.limits import Limits
from blockport.service.storage.blobs import Blob
from blockport.service.storage.tensor_lists import Survey
from blockport.service.storage.workspace import Workspace
from blockport.service.zoo.catalogue import Zoo, blobs_of, describe_revision, find_model, find_newest
from blockport.service.zoo.examining import examine
from blockport.service.zoo.inspections import record_architecture
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.names import CARD, SHORT_REVISION_ID, ModelName
from blockport.service.zoo.publishing import Draft, add_revision, changed_paths, ensure_model
from blockport.service.zoo.schemas import Revision
from blockport.service.zoo.tables import ModelRow, RevisionRow
from blockport.service.zoo.uploads.reports import reported_derivation

Edit = Callable[[str | None, dict[str, Blob]], Mapping[str, Blob]]
"""An edit maps the id and the files of the newest revision to the files of the next. It may be called repeatedly."""


def commit(
    zoo: Zoo,
    workspace: Workspace,
    model: ModelName,
    edit: Edit,
    *,
    caller: Caller | None = None,
    message: str | None = None,
    options: ReadOptions | None = None,
    replacing: bool = False,
    started_from: str | None = None,
) -> Revision:
    """Add a revision on top of the newest, unless it would be the same.

    `replacing` is for a whole checkpoint, which must be sound and may be the first of its model. If it has no
    card, the model's stays. Any other commit keeps the reader options, and may leave files that are no checkpoint yet.

    `started_from` is the id of the revision whose card the sender had. A card written since then is not replaced.
    If the files hold a report of their conversion, its source is looked for among what `caller` may read.
    """
    while True:
        with zoo.data.database.read() as session:
            if not replacing:
                find_model(session, model)
            parent = find_newest(session, model)
            before, parent_id = blobs_of(parent), parent and parent.id
            old_options = read_options(parent)
            seen = before if started_from is None else _files_of(session, model, started_from)
        files = dict(edit(parent_id or None, dict(before)))
        untouched = (replacing and CARD not in files) or CARD not in changed_paths(seen, files)
        if untouched and CARD in before and CARD in changed_paths(before, files):
            files[CARD] = before[CARD]
        if CARD in changed_paths(seen, before) & changed_paths(before, files):
            raise ConflictError(
                f"Someone else has changed the card of {model} since you read it, so nothing was saved. Merge your "
                f"changes with the card of revision {parent_id}, and send it again with that as `parent`."
            )
        reading = read_options(options) if replacing else old_options
        draft = Draft(model, files, _examine(zoo, workspace, model, files, reading, strict=replacing), reading, message)
        changed = changed_paths(before, files)
        new_model = parent_id is None or bool(changed - {CARD}) or reading != old_options
        if new_model:
            draft = replace(draft, derivation=reported_derivation(zoo, workspace, model, files, caller))

        with zoo.data.database.write() as session:
            ensure_model(session, model) if replacing else find_model(session, model, lock=True)
            parent = find_newest(session, model)
            if (parent and parent.id) != parent_id:
                continue
            if parent is None or new_model:
                return describe_revision(add_revision(zoo, session, draft))
            if changed:
                return describe_revision(add_revision(zoo, session, replace(draft, same_model_as=parent)))
            retention.store(session, zoo.data, files.values())  # This replaces any damaged copy.
            retention.release(session, model, (blob.sha256 for blob in files.values()))
            record_architecture(parent, draft.architecture)
            return describe_revision(parent)


def _files_of(session: Session, model: ModelName, revision_id: str) -> dict[str, Blob]:
    """A tag may have moved since the sender read the card, so only an id or its first digits will do."""
    query = select(RevisionRow).join(RevisionRow.model).where(ModelRow.key == model.key)
    found = session.scalars(query.where(RevisionRow.id.startswith(revision_id, autoescape=True)).limit(2)).all()
    if len(found) != 1 or not (found[0].id == revision_id or SHORT_REVISION_ID.fullmatch(revision_id)):
        raise ConflictError(
            f"{model} has no revision {revision_id}, so nothing was saved. Read the card of its newest revision, and "
            "give that as `parent`."
        )
    return blobs_of(found[0])


def _examine(
    zoo: Zoo,
    workspace: Workspace,
    model: ModelName,
    files: Mapping[str, Blob],
    options: ReadOptions,
    *,
    strict: bool,
) -> Survey | str:
    zoo.limits.check("max_files", len(files))
    zoo.limits.check("max_unpacked_size", sum(blob.size for blob in files.values()))
    # The server's limits are a part of its settings, whose secrets and imports the child does not need.
    limits = Limits.model_construct(**zoo.limits.model_dump(include=set(Limits.model_fields)))
    return zoo.pool.call(partial(examine, limits, workspace, str(model), files, options, strict=strict))
