"""An output that was converted elsewhere keeps its evidence and lineage, if its report lists the uploaded hashes."""

from collections.abc import Mapping
from functools import partial
from pathlib import PurePosixPath

from sqlalchemy import select
from sqlalchemy.orm import Session

from blockport.converters.containers.folder import is_weight_file
from blockport.converters.core.report import REPORT_FILE
from blockport.converters.formats import registry
from blockport.service.access.caller import Caller
from blockport.service.storage.blobs import Blob
from blockport.service.storage.workspace import Workspace
from blockport.service.zoo.catalogue import Zoo, blobs_of
from blockport.service.zoo.examining import read_report
from blockport.service.zoo.names import CARD, ModelName
from blockport.service.zoo.publishing import Derivation
from blockport.service.zoo.tables import FileRow, ModelRow, RevisionRow

_MAX_CANDIDATES = 100
_MAX_NAME = 200
_NO_PART_OF_A_MODEL = {REPORT_FILE, CARD, ".gitattributes", "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE"}


def reported_derivation(
    zoo: Zoo, workspace: Workspace, model: ModelName, files: Mapping[str, Blob], caller: Caller | None
) -> Derivation | None:
    """Return the conversion that an upload's own report describes, unless that report is about other files.

    Without a `caller`, the source is looked for only among the models of the same owner.
    """
    if REPORT_FILE not in files:
        return None
    if (found := zoo.pool.call(partial(read_report, workspace.assemble(str(model), files)))) is None:
        return None
    packed, options = found
    report = packed.summary
    if report.checksums is None or report.failed or not _same_files(report.checksums.output, files):
        return None
    with zoo.data.database.read() as session:
        source = _find_source(session, report.checksums.source, model, caller)
    # The uploader's paths are of no use here, and one that is spelled like a revision would pass for a link to it.
    source = source or f"folder:{_last_name(report.source.path)}"
    placed: dict[str, object] = {
        "source": report.source.model_copy(update={"path": source}),
        "reference": report.reference and _last_name(report.reference),
        "adapter": report.adapter and _last_name(report.adapter),
        "fingerprint": None,
        "replaced": [],
    }
    version = _last_name(report.environment.versions.get("blockport", ""))
    return Derivation(source, None, options, None, packed.updated(**placed), version, reported_by_uploader=True)


def _same_files(listed: Mapping[str, str], files: Mapping[str, Blob]) -> bool:
    """An added file counts as a difference too, since it could change how the others are read."""
    found = {path: blob.sha256 for path, blob in files.items()}
    return bool(listed) and {path for path, _ in listed.items() ^ found.items()} <= _NO_PART_OF_A_MODEL


def _find_source(session: Session, listed: Mapping[str, str], model: ModelName, caller: Caller | None) -> str | None:
    """Find a revision with these files among those that the uploader may read, so that the answer reveals no other."""
    hashes = (sha256 for path, sha256 in listed.items() if is_weight_file(path) or path.endswith(".distcp"))
    weights = next(filter(str.isalnum, hashes), None)
    if weights is None:
        return None
    own = ModelRow.owner_key == model.owner.lower()
    holds = select(FileRow.revision_serial).filter_by(sha256=weights)
    query = select(RevisionRow).join(RevisionRow.model).where(RevisionRow.serial.in_(holds))
    query = query.where(caller.reads(ModelRow.owner_key) if caller else own).order_by(~own, RevisionRow.serial.desc())
    candidates = session.scalars(query.limit(_MAX_CANDIDATES)).all()
    return next((row.reference for row in candidates if _same_files(listed, _comparable(listed, blobs_of(row)))), None)


def _comparable(listed: Mapping[str, str], files: Mapping[str, Blob]) -> Mapping[str, Blob]:
    """The report about a run's folder lists only the iteration that was read, so the other subfolders do not count."""
    names = sorted({path.partition("/")[0] for path in listed})
    if not any(each.is_run(names) for each in registry.formats()):
        return files
    return {path: blob for path, blob in files.items() if "/" not in path or path.partition("/")[0] in names}


def _last_name(path: str) -> str:
    name = PurePosixPath(path).name[:_MAX_NAME]
    return name if name and name.isprintable() else "unknown"
