"""This module decides, before any work starts, what a batch has to do for each checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from blockport.converters.core.report import BatchItem
from blockport.converters.io.publish import clear_leftovers
from blockport.converters.operations.batch.discover import Found
from blockport.converters.operations.batch.recordings import Recordings
from blockport.converters.operations.batch.sources import Sources
from blockport.converters.operations.batch.task import (
    Task,
    already_done,
    describe_output,
    earlier_report,
    triage,
)
from blockport.converters.operations.options import ConvertOptions
from blockport.errors import CheckpointError, OutputError


@dataclass(frozen=True)
class Preparer:
    """These settings are the same for every checkpoint of a batch."""

    root: Path
    out: Path
    sources: Sources
    recordings: Recordings | None
    judge: str | None
    checksums: bool
    dry_run: bool
    overwrite: bool

    def prepare(self, found: Found, options: ConvertOptions) -> Task | BatchItem:
        """Return the task that converts a checkpoint, or its final row if there is nothing to do."""
        item, fingerprint = triage(found, options)
        if item.status != "ready":
            return item
        destination = self.out / found.output
        root = self.root.resolve()
        if root.is_relative_to(self.out.resolve()) and destination.resolve().is_relative_to(root):
            error = (
                f"Its output, {destination}, would lie among the sources. Name an output folder that is not above them."
            )
            return item.model_copy(update={"status": "failed", "error": error, "error_type": OutputError.code})
        try:
            reference = str(self.recordings.find(found.folder)) if self.recordings else None
        except CheckpointError as missing:
            return item.model_copy(update={"status": "failed", "error": str(missing), "error_type": missing.code})
        report = earlier_report(destination)
        overwrite = self.overwrite or report is not None
        task = Task(
            path=str(found.path),
            source=str(found.folder),
            destination=str(destination),
            options=options,
            reference=reference,
            judge=self.judge,
            checksums=self.checksums,
            warnings=item.warnings,
            size=item.size or 0,
            fingerprint=fingerprint,
            overwrite=overwrite,
            dry_run=self.dry_run,
            replaces=describe_output(destination, report) if overwrite else None,
        )
        if done := already_done(task, report):
            if not self.dry_run:
                clear_leftovers(destination, self.sources.require_none_in)
            return done
        try:
            if overwrite:
                self.sources.require_none_in(destination)
        except OutputError as refusal:
            return task.item(status="failed", error=str(refusal), error_type=refusal.code)
        return task
