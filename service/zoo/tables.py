"""These tables hold the catalogue. A `serial` orders rows and joins them; it is no part of the API."""

import datetime

from sqlalchemy import BigInteger, ForeignKey, String, exists, or_
from sqlalchemy.orm import Mapped, mapped_column, relationship

from blockport.converters.core.evidence import Evidence
from blockport.service.infra.database import Document, Table, now
from blockport.service.storage.tables import BlobRow
from blockport.service.zoo.schemas import Parity


class ModelRow(Table):
    __tablename__ = "models"

    serial: Mapped[int] = mapped_column(primary_key=True)
    # `id` is `owner/name` as it was first written, and `key` is the same in lower case.
    id: Mapped[str]
    key: Mapped[str] = mapped_column(unique=True)
    owner_key: Mapped[str] = mapped_column(index=True)
    created_at: Mapped[datetime.datetime] = mapped_column(default=now)

    tags: Mapped[list["TagRow"]] = relationship(order_by="TagRow.name")


class RevisionRow(Table):
    __tablename__ = "revisions"

    serial: Mapped[int] = mapped_column(primary_key=True)
    model_serial: Mapped[int] = mapped_column(ForeignKey("models.serial"), index=True)
    id: Mapped[str] = mapped_column(String(40), unique=True)
    created_at: Mapped[datetime.datetime] = mapped_column(default=now)
    created_by: Mapped[str | None]
    blockport_version: Mapped[str]

    # These are copied out of the files, the architecture and the reports, so that a search reads none of those.
    size: Mapped[int] = mapped_column(BigInteger)
    format: Mapped[str | None]
    parameters: Mapped[int | None] = mapped_column(BigInteger)
    # Each type of mixer has a space on both sides, so that a search can match it whole.
    mixers: Mapped[str]
    parity: Mapped[Parity] = mapped_column(String)
    evidence: Mapped[Evidence] = mapped_column(String, default="unverified")
    reported_by_uploader: Mapped[bool] = mapped_column(default=False)

    code_date: Mapped[datetime.date | None]
    message: Mapped[str | None]

    # The source is text and not a foreign key, so that lineage outlives its source.
    source: Mapped[str | None]
    tokenizer: Mapped[str | None]
    options: Mapped[Document | None] = mapped_column(deferred=True)
    recipe: Mapped[str | None] = mapped_column(String(64), index=True)

    model: Mapped[ModelRow] = relationship()
    inspection: Mapped["InspectionRow"] = relationship()
    _files: Mapped[list["FileRow"]] = relationship()
    reports: Mapped[list["ReportRow"]] = relationship(order_by="ReportRow.serial")

    @property
    def files(self) -> list["FileRow"]:
        """The files are sorted here, since Postgres would sort by the rules of its locale."""
        return sorted(self._files, key=lambda file: file.path)

    @property
    def reference(self) -> str:
        return f"{self.model.id}@{self.id}"

    @property
    def converted_from(self) -> str | None:
        """This is the source whose logits the revision should have. An edited revision has none."""
        return None if any(stored.report.get("edit") for stored in self.reports) else self.source


class InspectionRow(Table):
    """An inspection is stored apart from its revision, to keep the rows that a search scans short."""

    __tablename__ = "inspections"

    revision_serial: Mapped[int] = mapped_column(ForeignKey("revisions.serial"), primary_key=True)
    architecture: Mapped[Document | None]
    error: Mapped[str | None]
    # This is the list of its tensors, as `storage/tensor_lists.py` packs it.
    tensors: Mapped[bytes | None] = mapped_column(deferred=True)


class TagRow(Table):
    __tablename__ = "tags"

    model_serial: Mapped[int] = mapped_column(ForeignKey("models.serial"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    revision_serial: Mapped[int] = mapped_column(ForeignKey("revisions.serial"), index=True)

    revision: Mapped[RevisionRow] = relationship(lazy="joined")


class FileRow(Table):
    __tablename__ = "files"

    revision_serial: Mapped[int] = mapped_column(ForeignKey("revisions.serial"), primary_key=True)
    path: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(ForeignKey("blobs.sha256"), index=True)

    blob: Mapped[BlobRow] = relationship(lazy="joined")


class ReportRow(Table):
    __tablename__ = "reports"

    serial: Mapped[int] = mapped_column(primary_key=True)
    revision_serial: Mapped[int] = mapped_column(ForeignKey("revisions.serial"), index=True)
    kind: Mapped[str]
    created_at: Mapped[datetime.datetime] = mapped_column(default=now)
    # This is the report's summary, and `lists` holds the rest, as `storage/reports.py` packs it.
    report: Mapped[Document]
    lists: Mapped[bytes | None] = mapped_column(deferred=True)
    # The verdict is stored, since the reports of earlier releases lack fields that today's rules read.
    verdict: Mapped[Parity] = mapped_column(String, default="unverified")
    reported_by_uploader: Mapped[bool] = mapped_column(default=False)


class HoldRow(Table):
    """A hold keeps a blob for an upload under way, whose model may not exist yet."""

    __tablename__ = "holds"

    model_key: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(ForeignKey("blobs.sha256"), primary_key=True, index=True)
    expires_at: Mapped[datetime.datetime]


class ShardRow(Table):
    """This row keeps a file that an unfinished conversion has written, so that it need not be written again."""

    __tablename__ = "job_shards"

    job_id: Mapped[str] = mapped_column(String(32), primary_key=True)
    path: Mapped[str] = mapped_column(primary_key=True)
    recipe: Mapped[str] = mapped_column(String(64))
    sha256: Mapped[str] = mapped_column(ForeignKey("blobs.sha256"), index=True)

    blob: Mapped[BlobRow] = relationship(lazy="joined")


class PinRow(Table):
    """A pin keeps a revision from being deleted while an unfinished job reads it."""

    __tablename__ = "pins"

    job_id: Mapped[str] = mapped_column(String(32), primary_key=True)
    revision_serial: Mapped[int] = mapped_column(ForeignKey("revisions.serial"), primary_key=True, index=True)


BLOB_IN_USE = or_(*(exists().where(table.sha256 == BlobRow.sha256) for table in (FileRow, HoldRow, ShardRow)))
