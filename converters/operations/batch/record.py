"""blockport_batch.json has a row for every checkpoint that any batch into its folder has met."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath

from blockport.converters.core.report import BatchItem, BatchReport, ConversionReport
from blockport.converters.io.publish import publish_file
from blockport.converters.operations.batch.discover import natural_order
from blockport.converters.operations.batch.task import earlier_report, evidence_of

BATCH_REPORT_FILE = "blockport_batch.json"
_EARLIER = "This row is from an earlier batch"


def record(report: BatchReport, out: Path) -> None:
    """Write this run's rows, with those of earlier runs that it did not take up again."""
    path = out / BATCH_REPORT_FILE
    report = BatchReport.model_validate_json(report.model_dump_json())  # Its paths are then spelled as in the file.
    with ExitStack() as stack:
        # Batches over different parts of an archive may end together. Some network file systems have no locks.
        with suppress(OSError):
            out.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, lock := os.open(out, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
        kept, configs = list[BatchItem](), report.configs
        with suppress(OSError, ValueError):
            earlier = BatchReport.model_validate_json(path.read_bytes())
            kept, taken = list(_still_true(earlier, report)), {each.path for each in configs}
            others = [each for each in earlier.configs if each.path not in taken]
            configs = [*(each for each in others if os.path.lexists(each.destination or "")), *configs]
        items = sorted([*kept, *report.items], key=lambda item: natural_order(PurePosixPath(item.path)))
        text = report.model_copy(update={"items": items, "configs": configs}).model_dump_json(indent=2)
        publish_file(path, text.encode() + b"\n", overwrite=True)


def recall_fits(items: list[BatchItem], out: Path) -> list[BatchItem]:
    """An unchanged checkpoint is not read again, so its row takes the targets that fit from the earlier one."""
    try:
        earlier = BatchReport.model_validate_json((out / BATCH_REPORT_FILE).read_bytes())
    except (OSError, ValueError):
        return items
    fits = {item.path: item.fits for item in earlier.items}
    return [
        item.model_copy(update={"fits": item.fits or fits.get(item.path)}) if item.status == "unchanged" else item
        for item in items
    ]


def _still_true(earlier: BatchReport, report: BatchReport) -> Iterator[BatchItem]:
    """A row stays for as long as its output is there or, if it has no output, its source."""
    same_root = Path(earlier.root).resolve() == Path(report.root).resolve()
    taken = {Path(item.path) for item in report.items} | {_place(item, report) for item in report.items}
    for item in earlier.items:
        place = _place(item, earlier)
        subject = Path(report.out if item.destination else earlier.root, place)
        # A backslash may stand for a byte that is not UTF-8, and such a path cannot be looked up.
        if place in taken or not (os.path.lexists(subject) or "\\" in str(subject)):
            continue
        warnings = item.warnings
        target = item.target or earlier.target
        if (not same_root or earlier.target != report.target) and not any(_EARLIER in each for each in warnings):
            warnings = [*warnings, f"{_EARLIER}, of {earlier.root} to {target}."]
        if item.destination and item.evidence_detail is None:  # An earlier release wrote rows without evidence.
            with suppress(ValueError):
                item = item.model_copy(update=evidence_of(ConversionReport.model_validate(earlier_report(subject))))
        yield item.model_copy(update={"warnings": warnings, "destination": item.destination and str(subject)})


def _place(item: BatchItem, report: BatchReport) -> Path:
    return Path(item.destination).relative_to(report.out) if item.destination else Path(item.path)
