"""One checkpoint of a batch: whether it is already done, and doing it."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import blockport
from blockport.converters.containers.folder import is_weight_file, some
from blockport.converters.containers.foreign import possible_weights
from blockport.converters.core.options import ConvertOptions, Progress
from blockport.converters.core.report import REPORT_FILE, BatchItem, ConversionReport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.operations.convert import write_checkpoint
from blockport.converters.operations.destination import Folder
from blockport.converters.operations.plan import make_plan
from blockport.errors import BlockportError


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
    """What the destination holds now."""

    def item(self, **values: Any) -> BatchItem:
        replaced = self.replaces if values["status"] in ("converted", "ready") else None
        return BatchItem(path=self.path, size=self.size, replaced=replaced, **values)


def own_files(folder: Path) -> Iterator[Path]:
    """Without those of the checkpoints inside it."""
    for directory, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if name not in (".git", ".cache")]
        if directory != str(folder) and any(map(is_weight_file, names)):
            subfolders.clear()
            continue
        yield from (Path(directory, name) for name in names)


def survey(folder: Path, options: ConvertOptions) -> tuple[int, str]:
    """The size of a checkpoint's own files, and a fingerprint that changes with them, the options or blockport."""
    files = []
    for path in own_files(folder):
        with suppress(OSError):  # A link to nothing. The conversion names it.
            status = path.stat()
            files.append((str(path.relative_to(folder)), status.st_size, status.st_mtime_ns))
    settings = options.model_dump(mode="json", exclude={"verify", "device"})
    digest = hashlib.sha256(json.dumps([blockport.__version__, settings, sorted(files)]).encode())
    return sum(size for _, size, _ in files), digest.hexdigest()


def earlier_report(destination: Path) -> dict[str, Any] | None:
    """The report of an output that a batch wrote, which a later batch may therefore replace."""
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


def left_behind(dropped: Iterable[str]) -> list[str]:
    """Warn of weight files beside a checkpoint that its output lacks, since the source may be deleted next."""
    names = possible_weights([name for name in dropped if "/" not in name])
    return [f"The output lacks {some(names)}, which the checkpoint does not refer to."] if names else []


def already_done(task: Task, report: dict[str, Any] | None) -> BatchItem | None:
    if report is None or report["fingerprint"] != task.fingerprint:
        return None
    with suppress(OSError, LookupError, TypeError, AttributeError, ValueError):
        whole = all(Path(task.destination, name).stat().st_size == size for name, size in report["files"].items())
        if whole and (_is_verified(report) or not task.options.verify):
            return task.item(
                status="unchanged",
                destination=task.destination,
                format=report["source"]["format"],
                era=report["source"]["era"],
                verified=_is_verified(report),
                warnings=report["warnings"] + left_behind(item["name"] for item in report["dropped"]),
            )
    return None


def perform(task: Task, progress: Progress) -> BatchItem:
    origin: dict[str, str] = {}
    try:
        checkpoint = read_checkpoint(Path(task.source), task.options)
        origin = {"format": checkpoint.origin.format, "era": checkpoint.origin.era}
        left = left_behind(item.name for item in checkpoint.dropped)
        if task.dry_run:
            warnings = make_plan(checkpoint, task.options).output.checkpoint.ledger.warnings
            return task.item(status="ready", destination=task.destination, warnings=warnings + left, **origin)
        destination = Folder(Path(task.destination), task.overwrite, task.fingerprint)
        report = write_checkpoint(checkpoint, destination, task.options, progress=progress)
    except BlockportError as error:
        return task.item(status="failed", error=str(error), **origin)
    return task.item(
        status="converted",
        destination=task.destination,
        verified=report.verified,
        warnings=report.warnings + left,
        **origin,
    )
