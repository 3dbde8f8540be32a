"""`batch --server`: each checkpoint is uploaded, converted there and downloaded."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from blockport.converters.core.options import Progress
from blockport.converters.core.report import REPORT_FILE, BatchItem, ConversionReport
from blockport.converters.io.publish import check_destination, staged
from blockport.converters.operations.batch.run import Runner
from blockport.converters.operations.batch.task import Task, left_behind, own_files
from blockport.errors import BlockportError
from blockport.service.client.connection import Client, RemoteError, TransferError
from blockport.service.client.transfer import pull, push
from blockport.service.jobs.kinds.conversion.schemas import ConversionRequest, ConversionResult
from blockport.service.zoo.names import ModelName, name_from_path

# Where each stage begins in a task's progress, and its share.
_STAGES = {"hashing": (0.0, 0.1), "uploading": (0.1, 0.35), "writing": (0.45, 0.2), "downloading": (0.65, 0.35)}


@contextmanager
def connect(url: str, token: str | None, owner: str) -> Iterator[Callable[[], Runner]]:
    with Client(url, token) as client:
        # A wrong address or token is one refusal, not a failure of every checkpoint.
        client.begin_uploads(ModelName(owner, "batch"), [])
        yield partial(_RemoteRunner, client, owner)


class _RemoteRunner:
    def __init__(self, client: Client, owner: str) -> None:
        self._client = client
        self._owner = owner
        self._closed = False

    def run(self, task: Task, advance: Callable[[float], None]) -> BatchItem:
        def progress(stage: str, done: int, total: int) -> None:
            if self._closed:
                raise BlockportError("The batch was stopped. Run it again to go on.")
            if stage in _STAGES and total:
                advance(_STAGES[stage][0] + _STAGES[stage][1] * done / total)

        origin: dict[str, str | None] = {}
        try:
            report = self._convert(task, origin, progress)
        except BlockportError as error:
            return task.item(status="failed", error=str(error), **origin)
        return task.item(
            status="converted",
            destination=task.destination,
            format=report.source.format,
            era=report.source.era,
            verified=report.verified,
            warnings=report.warnings + left_behind(item.name for item in report.dropped),
        )

    def close(self) -> None:
        self._closed = True

    def _convert(self, task: Task, origin: dict[str, str | None], progress: Progress) -> ConversionReport:
        source, destination, client = Path(task.source), Path(task.destination), self._client
        check_destination(destination, source, overwrite=task.overwrite, size=0)  # Before a long upload.
        # The same path in another archive is another model.
        tag = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:8]
        model, output = (ModelName(self._owner, name_from_path(task.path, f"-{tag}{end}")) for end in ("", "-out"))
        files = [path for path in own_files(source) if path.is_file()]
        pushed = push(client, source, model, code_date=task.options.code_date, only=files, progress=progress).revision
        if pushed.architecture is not None:
            origin.update(format=pushed.architecture.format, era=pushed.architecture.era)

        request = ConversionRequest(**dict(task.options), source=pushed.reference, destination=str(output))
        job = client.wait(client.convert(request), progress)
        if not isinstance(result := job.result, ConversionResult):
            cancelled = f"Job {job.id} was cancelled on the server. Run the batch again to go on."
            raise RemoteError(job.error) if job.error else TransferError(cancelled)

        # As a local batch writes it, since a rerun of either kind goes by this file.
        local = {"destination": task.destination, "fingerprint": task.fingerprint}
        report = ConversionReport.model_validate(
            dict(result.report, source=dict(result.report.source, path=task.source), **local)
        )
        check_destination(destination, source, overwrite=task.overwrite, size=sum(report.files.values()))
        with staged(destination, overwrite=task.overwrite) as folder:
            pull(client, result.reference, folder, progress=progress)
            (folder / REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
        return report
