"""`batch --server` uploads each checkpoint, has the server convert it, and downloads the output."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from blockport.converters.core.options import Progress
from blockport.converters.core.report import REPORT_FILE, BatchItem, ConversionReport
from blockport.converters.io.publish import check_destination, staged
from blockport.converters.operations.batch.targets import fitting_names
from blockport.converters.operations.batch.task import Converter, Task, TaskProgress, evidence_of, outcome_of, own_files
from blockport.errors import BlockportError, VerificationError
from blockport.service.client.connection import Connection
from blockport.service.client.jobs import RemoteJob, start_job
from blockport.service.client.transfer import pull, push
from blockport.service.jobs.kinds.conversion.schemas import ConversionResult
from blockport.service.zoo.names import ModelName, name_from_path

# Each stage has the point at which it begins in a task's progress, and its share of that progress.
_STAGES = {"hashing": (0.0, 0.1), "uploading": (0.1, 0.35), "writing": (0.45, 0.2), "downloading": (0.65, 0.35)}
_RECORDING = "blockport-reference/logits.safetensors"


@contextmanager
def connect(url: str, token: str | None, owner: str) -> Iterator[Converter]:
    with closing(Connection(url, token)) as connection:
        # This call turns a wrong address or token into one refusal, and not into a failure of every checkpoint.
        connection.begin_uploads(ModelName(owner, "batch"), [])
        yield partial(_convert, connection, owner)


def _convert(connection: Connection, owner: str, task: Task, task_progress: TaskProgress) -> BatchItem:
    def progress(stage: str, done: int, total: int) -> None:
        task_progress.check()
        if stage in _STAGES and total:
            task_progress.advance(_STAGES[stage][0] + _STAGES[stage][1] * done / total)

    origin: dict[str, Any] = {}
    try:
        report = _round_trip(connection, owner, task, origin, progress)
    except BlockportError as error:
        evidence = evidence_of(error.report if isinstance(error, VerificationError) else None)
        return task.item(status="failed", error=str(error), error_type=error.code, **origin, **evidence)
    return task.item(status="converted", destination=task.destination, **origin | outcome_of(report))


def _round_trip(
    connection: Connection, owner: str, task: Task, origin: dict[str, Any], progress: Progress
) -> ConversionReport:
    """Upload, convert and download a checkpoint. `origin` gets the fields of its row that the server tells."""
    source, destination = Path(task.source), Path(task.destination)
    check_destination(destination, source, overwrite=task.overwrite, size=0)  # A refusal spares a long upload.
    # The tag keeps this checkpoint apart from one with the same path in another archive.
    tag = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:8]
    model, output = (ModelName(owner, name_from_path(task.path, f"-{tag}{end}")) for end in ("", "-out"))
    files = [path for path in own_files(source) if path.is_file()]
    recording = {_RECORDING: Path(task.reference)} if task.reference else {}
    pushed = push(
        connection, source, model, options=task.options, only=files, also=recording, progress=progress
    ).revision
    if pushed.architecture is not None:
        fits = fitting_names(pushed.architecture.targets, task.options)
        origin.update(format=pushed.architecture.format, era=pushed.architecture.era, fits=fits)

    places = {"source": pushed.reference, "destination": str(output), "reference": _RECORDING if recording else None}
    job: RemoteJob[ConversionResult] = start_job(connection, "conversions", **dict(task.options), **places)
    result = job.wait(progress=progress)

    # The report is stored as a local batch would store it, since the next batch of either kind reads it.
    local = {"destination": task.destination, "fingerprint": task.fingerprint, "reference": task.reference}
    report = ConversionReport.model_validate(
        dict(result.report, source=dict(result.report.source, path=task.source), **local)
    )
    check_destination(destination, source, overwrite=task.overwrite, size=sum(report.files.values()))
    with staged(destination, overwrite=task.overwrite) as folder:
        pull(connection, result.reference, folder, progress=progress)
        (folder / REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return report
