"""These functions read an upload's files in a child process, so they import no web framework and no database."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from pydantic import ValidationError

from blockport.converters.core.options import ReadOptions
from blockport.converters.core.report import REPORT_FILE, ConversionReport
from blockport.converters.io.documents import read_document
from blockport.converters.io.source import Source
from blockport.converters.operations.options import ConvertOptions
from blockport.errors import CheckpointError, ConfigError
from blockport.service.infra.errors import UploadError
from blockport.service.infra.limits import Limits
from blockport.service.storage.blobs import Blob
from blockport.service.storage.reports import Packed, pack
from blockport.service.storage.tensor_lists import Survey
from blockport.service.storage.workspace import Workspace


def examine(
    limits: Limits, workspace: Workspace, label: str, files: Mapping[str, Blob], options: ReadOptions, *, strict: bool
) -> Survey | str:
    """Return the files' architecture, or why they have none. If `strict`, an unsound checkpoint is refused."""
    for path in files:
        limits.check("max_nesting", path.count("/"), path)
        for parent in map(str, PurePosixPath(path).parents):
            if parent in files:
                raise UploadError(f"The upload has {parent!r} both as a file and as a folder. Rename one of them.")
    folder = workspace.assemble(label, files)
    limits.check_documents(folder)
    try:
        return workspace.describe(folder, options)
    except (CheckpointError, ConfigError) as error:
        if strict:
            raise
        return str(error)


def read_report(folder: Source) -> tuple[Packed[ConversionReport], ConvertOptions] | None:
    """Return the report that came with the files and the options that it states, unless it is malformed."""
    try:
        report = ConversionReport.model_validate(read_document(folder / REPORT_FILE))
        report = ConversionReport.model_validate_json(report.model_dump_json())  # It must survive being stored.
        stated = {name: value for name, value in (report.options or {}).items() if name in ConvertOptions.model_fields}
        return pack(report), ConvertOptions.model_validate({**stated, "to": report.target})
    except (CheckpointError, ConfigError, ValidationError):
        return None
