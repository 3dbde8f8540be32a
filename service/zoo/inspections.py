"""This module keeps each revision's stored architecture as the running code would report it.

A revision's files never change, but the readers and writers do: a release may add a target, or read files that an
earlier one could not. So a stored inspection names the code that made it, and other code makes it again.
"""

import hashlib
import logging
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sqlalchemy import Text, cast, exists, select

from blockport import converters, model
from blockport.converters.core.options import read_options
from blockport.converters.formats import registry
from blockport.errors import BlockportError, CheckpointError, ConfigError
from blockport.service.infra.pool import Pool
from blockport.service.storage.base import Storage
from blockport.service.storage.tensor_lists import Survey
from blockport.service.zoo.tables import InspectionRow, RevisionRow, TagRow

_logger = logging.getLogger(__name__)
_SECONDS_PER_SWEEP = 30


def _hash_code() -> str:
    """Identify the running code. A version number would not do, since many commits have the same one."""
    digest = hashlib.sha256(" ".join(registry.targets()).encode())  # A plugin may add a target.
    for folder in (*converters.__path__, *model.__path__):
        for path in sorted(Path(folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_CODE = _hash_code()


def record_architecture(row: RevisionRow, architecture: Survey | str, *, current: bool = True) -> None:
    """Store an inspection, or the reason that there is none. Unless `current`, it is made again when next read."""
    row.inspection = row.inspection or InspectionRow()
    if isinstance(architecture, str):
        row.inspection.architecture, row.inspection.tensors, row.inspection.error = None, None, architecture
        row.format, row.parameters, row.mixers = None, None, ""
        return
    document = architecture.model_dump(mode="json") | {"path": row.reference}
    row.inspection.architecture = (document | {"inspected_by": _CODE}) if current else document
    row.inspection.tensors, row.inspection.error = architecture.tensor_list, None
    row.format, row.parameters = architecture.format, architecture.parameters
    mixers = {part.type for block in architecture.blocks.values() for part in block.parts if part.kind == "mixer"}
    row.mixers = f" {' '.join(sorted(mixers))} "


def is_current(row: RevisionRow) -> bool:
    return (row.inspection.architecture or {}).get("inspected_by") == _CODE


@dataclass(frozen=True)
class Inspector:
    """The inspector reads stored revisions again, from their headers alone."""

    data: Storage
    pool: Pool
    _unreadable: set[str] = field(default_factory=set)
    """These revisions could not be read. A row without an architecture cannot record which code tried last."""

    def is_due(self, row: RevisionRow) -> bool:
        return not is_current(row) and row.id not in self._unreadable

    def refresh(self, revision_id: str) -> None:
        """Inspect a revision again. The stored inspection stays if the files or the database are unavailable."""
        try:
            self._refresh(revision_id)
        except (BlockportError, OSError) as error:
            _logger.warning("Could not inspect revision %s again: %s", revision_id, error)

    def refresh_tagged(self) -> None:
        """Spend a limited time inspecting tagged revisions again, since lists and searches show what is stored."""
        stored = cast(InspectionRow.architecture, Text)
        query = select(RevisionRow.id).join(InspectionRow).where(stored.is_(None) | ~stored.contains(_CODE))
        tagged = exists().where(TagRow.revision_serial == RevisionRow.serial)
        with self.data.database.read() as session:
            due = session.scalars(query.where(tagged).order_by(RevisionRow.serial.desc())).all()
        deadline = time.monotonic() + _SECONDS_PER_SWEEP
        for revision_id in due:
            if revision_id not in self._unreadable and time.monotonic() < deadline:
                self.refresh(revision_id)

    def _refresh(self, revision_id: str) -> None:
        query = select(RevisionRow).filter_by(id=revision_id)
        with self.data.database.read() as session:
            if (row := session.scalar(query)) is None:
                return
            label, options, was_readable = row.model.id, read_options(row), row.inspection.architecture is not None
            files = {file.path: file.blob.content for file in row.files}
        try:
            with self.data.workspace() as workspace:
                found = self.pool.call(partial(workspace.describe, workspace.assemble(label, files), options))
        except (CheckpointError, ConfigError) as error:
            if was_readable:  # A stored file is damaged, and an upload may yet repair it.
                self._unreadable.add(revision_id)
                raise
            found = str(error)
        with self.data.database.write() as session:
            if (row := session.scalar(query.with_for_update())) is not None:
                record_architecture(row, found)
        if isinstance(found, str):
            self._unreadable.add(revision_id)
