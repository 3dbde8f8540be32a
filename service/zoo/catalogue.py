"""This module finds models and revisions. Its callers must already have checked the rights to a model's owner."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sqlalchemy import ColumnElement, Select, exists, func, select
from sqlalchemy.orm import Session, selectinload

from blockport.converters.core.options import read_options
from blockport.converters.core.report import Inspection, ParityReport
from blockport.converters.io.source import Source
from blockport.converters.operations.options import ConvertOptions
from blockport.service.access.caller import Caller
from blockport.service.http.paging import Page, PageRequest
from blockport.service.infra.database import batches
from blockport.service.infra.errors import NoFileError, NoModelError, NoRevisionError, lost_blob
from blockport.service.infra.limits import Limits
from blockport.service.infra.pool import Pool
from blockport.service.storage.base import Storage
from blockport.service.storage.blobs import Blob
from blockport.service.storage.workspace import Workspace
from blockport.service.zoo.evidence import standing
from blockport.service.zoo.inspections import Inspector
from blockport.service.zoo.names import MAIN, SHORT_REVISION_ID, ModelName, parse_reference
from blockport.service.zoo.schemas import File, Lineage, Model, Revision, RevisionSummary, Search, StoredReport
from blockport.service.zoo.tables import FileRow, InspectionRow, ModelRow, ReportRow, RevisionRow, TagRow


@dataclass(frozen=True)
class Zoo:
    data: Storage
    limits: Limits = field(default_factory=Limits)
    pool: Pool = field(default_factory=Pool)
    """Any work that grows with what a user has sent goes to this pool."""

    @cached_property
    def inspector(self) -> Inspector:
        return Inspector(self.data, self.pool)

    def models(self, caller: Caller, page: PageRequest, search: Search) -> Page[Model]:
        query = _matching(caller, search).options(selectinload(ModelRow.tags))
        with self.data.database.read() as session:
            rows, cursor = page.newest_first(session, query, ModelRow.serial)
            return Page(items=[describe_model(row) for row in rows], next_cursor=cursor)

    def count(self, caller: Caller, search: Search) -> int:
        with self.data.database.read() as session:
            return session.scalars(select(func.count()).select_from(_matching(caller, search).subquery())).one()

    def eras(self, revisions: Iterable[RevisionSummary]) -> dict[str, str | None]:
        """Return the generation of each revision's format, by the revision's id."""
        query = select(RevisionRow.id, InspectionRow.architecture["era"].as_string()).join(InspectionRow)
        with self.data.database.read() as session:
            wanted = RevisionRow.id.in_([each.revision for each in revisions])
            return dict(session.execute(query.where(wanted)).tuples().all())

    def deleted(self, references: Collection[str]) -> set[str]:
        """Return those of the references, each `owner/name@id`, whose revisions are no longer stored."""
        ids, stored = {each: each.partition("@")[2] for each in references}, set[str]()
        with self.data.database.read() as session:
            for batch in batches(ids.values()):
                stored.update(session.scalars(select(RevisionRow.id).where(RevisionRow.id.in_(batch))))
        return {reference for reference, revision in ids.items() if revision not in stored}

    def model(self, name: ModelName) -> Model:
        with self.data.database.read() as session:
            return describe_model(find_model(session, name))

    def history(self, name: ModelName, page: PageRequest) -> Page[RevisionSummary]:
        with self.data.database.read() as session:
            query = select(RevisionRow).filter_by(model=find_model(session, name))
            rows, cursor = page.newest_first(session, query, RevisionRow.serial)
            return Page(items=[_summary(row) for row in rows], next_cursor=cursor)

    def revision(self, name: ModelName, revision: str) -> Revision:
        """Describe the revision with this id or tag. Pass the result through `shown_to` before showing it."""
        with self.data.database.read() as session:
            row = find_revision(session, name, revision)
            if not self.inspector.is_due(row):
                return describe_revision(row)
            revision_id = row.id
        self.inspector.refresh(revision_id)
        with self.data.database.read() as session:
            return describe_revision(find_revision(session, name, revision_id))

    def summary(self, name: ModelName, revision: str) -> RevisionSummary:
        """Unlike `revision`, this never reads the revision's files."""
        with self.data.database.read() as session:
            return _summary(find_revision(session, name, revision))

    def report_lists(self, reference: str) -> Sequence[bytes | None]:
        with self.data.database.read() as session:
            return find_report_lists(session, reference)

    def tensor_list(self, reference: str) -> bytes:
        with self.data.database.read() as session:
            packed = find_revision(session, *parse_reference(reference)).inspection.tensors
        if packed is None:
            raise lost_blob(reference)
        return packed

    def file(self, name: ModelName, revision: str, path: str) -> Blob:
        with self.data.database.read() as session:
            return find_file(session, find_revision(session, name, revision), path).blob.content

    def blobs(self, reference: str) -> dict[str, Blob]:
        """Return the files of `owner/name@revision`, by their paths."""
        with self.data.database.read() as session:
            return blobs_of(find_revision(session, *parse_reference(reference)))

    def check_out(self, reference: str, workspace: Workspace) -> Source:
        return workspace.assemble(reference, self.blobs(reference))


def blobs_of(row: RevisionRow | None) -> dict[str, Blob]:
    return {} if row is None else {file.path: file.blob.content for file in row.files}


def shown_to(caller: Caller, revision: Revision) -> Revision:
    """Return the revision without the names and hashes of those sources that the caller may not read."""
    lineage = revision.lineage and caller.conceal(revision.lineage)
    reports = [_without_private_files(caller.conceal(stored)) for stored in revision.reports]
    return revision.model_copy(update={"lineage": lineage, "reports": reports})


def _without_private_files(stored: StoredReport) -> StoredReport:
    """A file's hash would let its reader confirm a guess at what a private revision holds."""
    report = stored.report
    hidden: dict[str, object] = {}
    if report.source.path == "private":
        hidden["source"] = {}
    if isinstance(report, ParityReport) and report.other is not None and report.other.path == "private":
        hidden["output"] = {}
    if (report.reference or "").startswith("private:"):
        hidden["reference"] = None
        report = report.model_copy(update={"reference": "private"})  # The file's path belongs to that revision too.
    report = report.model_copy(update={"checksums": report.checksums and report.checksums.model_copy(update=hidden)})
    return stored.model_copy(update={"report": report})


def _matching(caller: Caller, search: Search) -> Select[ModelRow]:
    query = select(ModelRow).where(caller.reads(ModelRow.owner_key))
    if search.search:
        query = query.where(ModelRow.key.contains(search.search.lower(), autoescape=True))
    if search.owner:
        query = query.where(ModelRow.owner_key == search.owner.lower())
    if conditions := _conditions(search):
        newest = (TagRow.model_serial == ModelRow.serial, TagRow.name == MAIN)
        query = query.where(exists().where(*newest, TagRow.revision_serial == RevisionRow.serial, *conditions))
    return query


def _conditions(search: Search) -> list[ColumnElement[bool]]:
    conditions = [RevisionRow.mixers.contains(f" {mixer} ", autoescape=True) for mixer in search.mixer]
    for column, value in (
        (RevisionRow.format, search.format),
        (RevisionRow.parity, search.parity),
        (RevisionRow.evidence, search.evidence),
        (RevisionRow.reported_by_uploader, search.reported_by_uploader),
    ):
        if value is not None:
            conditions.append(column == value)
    for amount, least, most in (
        (RevisionRow.size, search.min_size, search.max_size),
        (RevisionRow.parameters, search.min_parameters, search.max_parameters),
    ):
        if least is not None:
            conditions.append(amount >= least)
        if most is not None:
            conditions.append(amount <= most)
    return conditions


def find_model(session: Session, name: ModelName, *, lock: bool = False) -> ModelRow:
    """Find a model's row. Whoever changes its revisions or tags must pass `lock`."""
    query = select(ModelRow).filter_by(key=name.key)
    row = session.scalar(query.with_for_update() if lock else query)
    if row is None:
        raise NoModelError(f"There is no model {name}. Check the name against the list of models.")
    return row


def find_revision(session: Session, name: ModelName, revision: str, *, lock: bool = False) -> RevisionRow:
    """Find a revision by its id, by a tag, or else by the first seven or more digits of its id."""
    model = find_model(session, name, lock=lock)
    if row := session.scalar(select(RevisionRow).filter_by(model=model, id=revision)):
        return row
    if tag := session.get(TagRow, (model.serial, revision)):
        return tag.revision
    if SHORT_REVISION_ID.fullmatch(revision):
        query = select(RevisionRow).filter_by(model=model).where(RevisionRow.id.startswith(revision))
        if len(found := session.scalars(query.limit(2)).all()) > 1:
            raise NoRevisionError(f"Several revisions of {name} begin with {revision}. Give more of the id's digits.")
        if found:
            return found[0]
    raise NoRevisionError(f"{name} has no revision or tag {revision!r}. Choose one from its history.")


def find_newest(session: Session, name: ModelName) -> RevisionRow | None:
    """Return the model's newest revision, or None if the model is empty or does not exist."""
    query = select(RevisionRow).join(RevisionRow.model).where(ModelRow.key == name.key)
    return session.scalar(query.order_by(RevisionRow.serial.desc()).limit(1))


def find_file(session: Session, revision: RevisionRow, path: str) -> FileRow:
    row = session.get(FileRow, (revision.serial, path))
    if row is None:
        raise NoFileError(f"{revision.reference} has no file {path!r}. Choose one from its list of files.")
    return row


def find_report_lists(session: Session, reference: str) -> Sequence[bytes | None]:
    """Return the lists of each report of `owner/name@revision`, which a `Revision` has only in summary."""
    serial = find_revision(session, *parse_reference(reference)).serial
    return session.scalars(select(ReportRow.lists).filter_by(revision_serial=serial).order_by(ReportRow.serial)).all()


def describe_model(row: ModelRow) -> Model:
    return Model(
        id=row.id,
        created_at=row.created_at,
        tags={tag.name: tag.revision.id for tag in row.tags},
        latest=next((_summary(tag.revision) for tag in row.tags if tag.name == MAIN), None),
    )


def _summary(row: RevisionRow) -> RevisionSummary:
    return RevisionSummary(
        model=row.model.id,
        revision=row.id,
        created_at=row.created_at,
        created_by=row.created_by,
        message=row.message,
        size=row.size,
        format=row.format,
        parameters=row.parameters,
        mixers=row.mixers.split(),
        parity=row.parity,
        evidence=row.evidence,
        reported_by_uploader=row.reported_by_uploader,
    )


def describe_revision(row: RevisionRow) -> Revision:
    lineage, reports = None, [StoredReport.model_validate(report) for report in row.reports]
    if row.source is not None:
        options = ConvertOptions.model_validate(row.options)
        lineage = Lineage(
            source=row.source,
            tokenizer=row.tokenizer,
            adapter=next((each.report.adapter for each in reports if each.kind == "conversion"), None),
            options=options,
            blockport_version=row.blockport_version,
            reported_by_uploader=any(each.reported_by_uploader for each in reports),
        )
    found = row.inspection
    return Revision(
        **dict(_summary(row)),
        files=[File(path=file.path, size=file.blob.size, sha256=file.sha256) for file in row.files],
        **dict(read_options(row)),
        architecture=None if found.architecture is None else Inspection.model_validate(found.architecture),
        architecture_error=found.error,
        lineage=lineage,
        reports=reports,
        evidence_detail=standing(reports, row.converted_from).detail,
    )
