"""A task is one checkpoint of a batch. This module tells whether it needs converting, and converts it."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import blockport
from blockport.converters.containers.folder import is_weight_file
from blockport.converters.containers.foreign import possible_weights
from blockport.converters.core.display import some
from blockport.converters.core.option_names import option
from blockport.converters.core.options import Progress
from blockport.converters.core.report import REPORT_FILE, BatchItem, ConversionReport
from blockport.converters.formats.reading import is_part, read_checkpoint
from blockport.converters.io.litter import is_litter
from blockport.converters.operations.batch.discover import Found
from blockport.converters.operations.batch.targets import targets_that_fit
from blockport.converters.operations.convert import run_conversion
from blockport.converters.operations.destination import Folder
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.operations.runs.folder import warn_if_taken_for_a_step
from blockport.converters.parity.outside.request import OutsideCode
from blockport.errors import BlockportError, CheckpointError, VerificationError

_FULL_RUN = "+full-run"
"""A fingerprint ends in this if every sublayer was to be run. Such an output also serves a batch that asks for less."""


class Task(BaseModel):
    path: str
    source: str
    destination: str
    options: ConvertOptions
    size: int
    fingerprint: str
    overwrite: bool
    dry_run: bool
    replaces: str | None = None
    """This text describes what the destination holds now."""
    reference: str | None = None
    judge: str | None = None
    warnings: list[str] = []
    checksums: bool = False

    def item(self, **values: Any) -> BatchItem:
        replaced = self.replaces if values["status"] in ("converted", "ready") else None
        values["warnings"] = list(dict.fromkeys([*self.warnings, *values.get("warnings", ())]))
        return BatchItem(path=self.path, size=self.size, target=self.options.to, replaced=replaced, **values)


@dataclass(frozen=True)
class TaskProgress:
    advance: Callable[[float], None]
    """This function takes the share of the task that is done, from 0 to 1."""
    check: Callable[[], None]
    """This function raises an exception once the batch has been stopped."""


Converter = Callable[[Task, TaskProgress], BatchItem]
"""A converter does a task, on this machine or on a server. Several threads may call it at once."""


def own_files(folder: Path) -> Iterator[Path]:
    """Yield the files in a checkpoint's folder, without those of the checkpoints inside it."""
    for directory, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not is_litter(name)]
        own = directory == str(folder) or (Path(directory).parent == folder and is_part(Path(directory).name))
        if not own and any(is_weight_file(name) or name == ".metadata" for name in names):
            subfolders.clear()
            continue
        yield from (Path(directory, name) for name in names)


def survey(folder: Path, options: ConvertOptions) -> tuple[int, str]:
    """Return the size of a checkpoint's files, and a fingerprint that changes with them, the options or blockport."""
    files = []
    for path in own_files(folder):
        with suppress(OSError):  # The conversion reports a broken link.
            status = path.stat()
            files.append((str(path.relative_to(folder)), status.st_size, status.st_mtime_ns))
    settings = options.model_dump(mode="json", exclude={"verify", "full_run", "device"})
    if not options.standalone:
        del settings["standalone"]  # Outputs from before this option keep their fingerprints.
    digest = hashlib.sha256(json.dumps([blockport.__version__, settings, sorted(files)]).encode())
    return sum(size for _, size, _ in files), digest.hexdigest() + _FULL_RUN * options.full_run


def triage(found: Found, options: ConvertOptions) -> tuple[BatchItem, str]:
    """Return a checkpoint's row, which is `ready` if a conversion is worth trying, and its fingerprint."""
    path = str(found.path)
    if found.error:
        return BatchItem(path=path, status="failed", error=found.error, error_type=CheckpointError.code), ""
    if found.skipped_link:
        return BatchItem(path=path, status="unreadable", error=found.unreadable), ""
    size, fingerprint = survey(found.folder, options)
    if found.unreadable:
        return BatchItem(path=path, status="unreadable", size=size, error=found.unreadable), fingerprint
    if found.unfinished:
        error = f"The trainer never finished it: {found.lacks}. {option('include_unfinished')} takes it if whole."
        return BatchItem(path=path, status="unfinished", size=size, error=found.damage or error), fingerprint
    return BatchItem(
        path=path, status="ready", size=size, target=options.to, warnings=list(found.warnings)
    ), fingerprint


def earlier_report(destination: Path) -> dict[str, Any] | None:
    """Return the output's report if a batch wrote the output, since a later batch may then replace it."""
    with suppress(OSError, ValueError):
        report = json.loads((destination / REPORT_FILE).read_bytes())
        if isinstance(report, dict) and report.get("fingerprint"):
            return report
    return None


def _is_verified(report: dict[str, Any]) -> bool:
    """Judge a stored report by its checks. Its own `verified` may be true though the logits were never compared."""
    with suppress(ValueError):
        return ConversionReport.model_validate(report).verified
    return False


def describe_output(destination: Path, report: dict[str, Any] | None) -> str | None:
    """Say what would be lost if this folder were replaced. `report` is its `earlier_report`."""
    if destination.is_file():
        return "a file that no batch wrote"
    names = sorted(
        str(Path(folder, name).relative_to(destination)) for folder, _, files in os.walk(destination) for name in files
    )
    if report is not None:
        with suppress(LookupError, TypeError):
            output = f"the {'verified ' * _is_verified(report)}{report['target']} output of {report['source']['path']}"
            added = [name for name in names if name not in report["files"] and name != REPORT_FILE]
            return f"{output}, and what was added to it: {some(added)}" if added else output
    return f"files that no batch wrote: {some(names)}" if names else None


def evidence_of(report: ConversionReport | None) -> dict[str, Any]:
    """Return the fields in which a batch's row says who agreed. A conversion that was refused has no report."""
    return report.model_dump(include={"verified", "evidence", "evidence_detail"}) if report else {}


def outcome_of(report: ConversionReport) -> dict[str, Any]:
    """Return the fields that a batch's row takes from the report of its conversion."""
    # The source may be deleted next, so the row warns of weight files beside it that the output lacks.
    recording = re.split("[:/]", report.reference or "")[-1]
    left = possible_weights([item.name for item in report.dropped if "/" not in item.name and item.name != recording])
    lacking = [f"The output lacks {some(left)}, which the checkpoint does not refer to."] if left else []
    return {
        "format": report.source.format,
        "era": report.source.era,
        **evidence_of(report),
        "warnings": report.warnings + lacking + warn_if_taken_for_a_step(report),
    }


def already_done(task: Task, stored: dict[str, Any] | None) -> BatchItem | None:
    """Return the task's row if its output is whole and up to date. `stored` is the output's `earlier_report`."""
    if stored is None or stored["fingerprint"] not in (task.fingerprint, task.fingerprint + _FULL_RUN):
        return None
    with suppress(OSError, ValueError):
        report = ConversionReport.model_validate(stored)
        whole = all(Path(task.destination, name).stat().st_size == size for name, size in report.files.items())
        hashed = report.checksums is not None or not task.checksums
        if whole and hashed and (report.verified or not task.options.verify) and _met_outside_code(task, report):
            return task.item(status="unchanged", destination=task.destination, **outcome_of(report))
    return None


def _met_outside_code(task: Task, report: ConversionReport) -> bool:
    """Tell whether an output was checked by the task's judge, and against its recording as that is now."""
    if task.judge not in (None, report.judge) or task.reference not in (None, report.reference):
        return False
    checked = Path(task.destination, REPORT_FILE).stat().st_mtime_ns
    return task.reference is None or Path(task.reference).stat().st_ctime_ns <= checked


def perform(task: Task, progress: Progress) -> BatchItem:
    destination = Folder(Path(task.destination), task.overwrite, task.fingerprint)
    described: dict[str, Any] = {}
    try:
        checkpoint = read_checkpoint(Path(task.source), task.options)
        described = {"format": checkpoint.origin.format, "era": checkpoint.origin.era}
        with suppress(BlockportError):  # What keeps another target from being tried need not stop this one.
            described["fits"] = targets_that_fit(checkpoint, task.options)
        outside = OutsideCode.of(task.reference, task.judge)
        report = run_conversion(
            checkpoint,
            destination,
            task.options,
            outside=outside,
            checksums=task.checksums,
            dry_run=task.dry_run,
            progress=progress,
        )
    except BlockportError as error:
        evidence = evidence_of(error.report if isinstance(error, VerificationError) else None)
        return task.item(status="failed", error=str(error), error_type=error.code, **evidence, **described)
    outcome = described | outcome_of(report)
    return task.item(status="ready" if task.dry_run else "converted", destination=task.destination, **outcome)
