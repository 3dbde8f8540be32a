"""`batch` converts every checkpoint under one folder, and mirrors the tree under another."""

import os
import threading
import time
from collections.abc import Collection, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from pathlib import Path

from blockport.converters.core.options import Progress, ReadOptions, StrPath
from blockport.converters.core.report import BatchItem, BatchReport
from blockport.converters.operations.batch.discover import Found, discover, matches, select
from blockport.converters.operations.batch.record import record
from blockport.converters.operations.batch.recordings import Recordings
from blockport.converters.operations.batch.sources import Sources
from blockport.converters.operations.batch.task import (
    Converter,
    Task,
    TaskProgress,
    already_done,
    describe_output,
    earlier_report,
    triage,
)
from blockport.converters.operations.batch.worker import local_converter
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.parity.outside.request import find_interpreter
from blockport.errors import CheckpointError, OutputError, UsageError, require_torch

CodeDates = date | str | Mapping[str, date | str] | None


def batch(
    root: StrPath,
    out: StrPath,
    *,
    to: str,
    jobs: int | None = None,
    verify: bool = False,
    full_run: bool = False,
    reference: str | None = None,
    judge: StrPath | None = None,
    checksums: bool = False,
    include: Collection[str] = (),
    exclude: Collection[str] = (),
    latest: bool = False,
    dry_run: bool = False,
    dtype: object = None,
    max_shard_size: int | str | None = None,
    keep_optimizer: bool = False,
    overwrite: bool = False,
    code_date: CodeDates = None,
    progress: Progress | None = None,
) -> BatchReport:
    """Convert every checkpoint under `root`. One that fails is an item of the report, and does not stop the rest.

    The report has this run's rows. blockport_batch.json in `out` keeps those of earlier runs too.
    `code_date` is one date, or a mapping from path patterns to dates in which the longest matching pattern wins.
    `reference` is the file name of each checkpoint's recording, in its folder or next to it, and `{name}` in it stands
    for the folder's name. It implies `verify`. `full_run`, `judge` and `checksums` are as in `convert`.
    """
    verify = verify or full_run or reference is not None or judge is not None
    options = ConvertOptions.parse(
        to=to,
        verify=verify,
        full_run=full_run,
        dtype=dtype,
        max_shard_size=max_shard_size,
        keep_optimizer=keep_optimizer,
    )
    if (full_run or reference or judge) and not dry_run:
        require_torch("Verifying")
    return run_batch(
        Path(root),
        Path(out),
        options,
        Selection.of(include, exclude, latest, code_date),
        reference=reference,
        judge=judge,
        checksums=checksums,
        jobs=jobs,
        dry_run=dry_run,
        overwrite=overwrite,
        progress=progress,
    )


@dataclass(frozen=True)
class Selection:
    """A selection says which checkpoints of a tree to take, and gives the code date of each."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    latest: bool = False
    dates: Mapping[str, date | None] = field(default_factory=dict)

    @classmethod
    def of(cls, include: Collection[str], exclude: Collection[str], latest: bool, code_date: CodeDates) -> "Selection":
        stated = code_date if isinstance(code_date, Mapping) else {"*": code_date}
        dates = {pattern: ReadOptions.parse(code_date=day).code_date for pattern, day in stated.items()}
        patterns = [(each,) if isinstance(each, str) else tuple(each) for each in (include, exclude)]
        return cls(patterns[0], patterns[1], latest, dates)

    def choose(self, found: list[Found], where: str) -> list[Found]:
        for pattern in self.dates.keys() - {"*"}:
            if not any(matches(each.path, pattern) for each in found):
                raise UsageError(
                    f"The code date for {pattern!r} matches no checkpoint {where}. "
                    "Correct the pattern, or leave it out."
                )
        return select(found, self.include, self.exclude, latest=self.latest)

    def options_for(self, found: Found, options: ConvertOptions) -> ConvertOptions:
        patterns = [pattern for pattern in self.dates if pattern == "*" or matches(found.path, pattern)]
        best = max(patterns, key=lambda pattern: (pattern != "*", len(pattern)), default=None)
        return options if best is None else options.model_copy(update={"code_date": self.dates[best]})


def run_batch(
    root: Path,
    out: Path,
    options: ConvertOptions,
    selection: Selection,
    *,
    reference: str | None = None,
    judge: StrPath | None = None,
    checksums: bool = False,
    jobs: int | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    converter: Converter | None = None,
) -> BatchReport:
    """Convert `jobs` checkpoints at a time with `converter`, or by default in processes on this machine."""
    started, cores = time.monotonic(), os.cpu_count() or 1
    jobs = min(cores, 4) if jobs is None else jobs
    if type(jobs) is not int or not 1 <= jobs <= 256:
        raise UsageError(f"jobs cannot be {jobs!r}. Give a number from 1 to 256.")
    if root.resolve() == out.resolve():
        raise OutputError(
            f"{out} is the folder that is being converted, and sources are never changed. Name another for the output."
        )
    if os.path.lexists(out) and not out.is_dir():
        raise OutputError(f"{out} exists, and is not a folder. Name another place for the output.")

    recordings = None if reference is None else Recordings(os.fspath(reference))
    python = None if judge is None else find_interpreter(judge)
    found = discover(root, [] if root.resolve().is_relative_to(out.resolve()) else [out], recordings=recordings)
    sources = Sources(found)
    prepared = [
        _prepare(
            each,
            sources,
            root,
            out,
            selection.options_for(each, options),
            recordings,
            python,
            checksums,
            dry_run,
            overwrite,
        )
        for each in selection.choose(found, f"under {root}")
    ]
    tasks = [each for each in prepared if isinstance(each, Task)]
    with nullcontext(converter) if converter else local_converter(jobs, max(cores // jobs, 1)) as convert:
        results = _run_all(tasks, jobs, convert, progress or (lambda *_: None))
    report = BatchReport(
        root=str(root),
        out=str(out),
        target=options.to,
        dry_run=dry_run,
        items=[results[each.path] if isinstance(each, Task) else each for each in prepared],
        seconds=round(time.monotonic() - started, 3),
    )
    if not dry_run:
        record(report, out)
    return report


def _prepare(
    found: Found,
    sources: Sources,
    root: Path,
    out: Path,
    options: ConvertOptions,
    recordings: Recordings | None,
    judge: str | None,
    checksums: bool,
    dry_run: bool,
    overwrite: bool,
) -> Task | BatchItem:
    """Return the task that converts a checkpoint, or its final row if there is nothing to do."""
    item, fingerprint = triage(found, options)
    if item.status != "ready":
        return item
    destination = out / found.output
    if root.resolve().is_relative_to(out.resolve()) and destination.resolve().is_relative_to(root.resolve()):
        error = f"Its output, {destination}, would lie among the sources. Name an output folder that is not above them."
        return item.model_copy(update={"status": "failed", "error": error})
    try:
        reference = str(recordings.find(found.folder)) if recordings else None
    except CheckpointError as missing:
        return item.model_copy(update={"status": "failed", "error": str(missing)})
    report = earlier_report(destination)
    overwrite = overwrite or report is not None
    task = Task(
        path=str(found.path),
        source=str(found.folder),
        destination=str(destination),
        options=options,
        reference=reference,
        judge=judge,
        checksums=checksums,
        size=item.size or 0,
        fingerprint=fingerprint,
        overwrite=overwrite,
        dry_run=dry_run,
        replaces=describe_output(destination, report) if overwrite else None,
    )
    if done := already_done(task, report):
        return done
    try:
        if overwrite:
            sources.require_none_in(destination)
    except OutputError as refusal:
        return task.item(status="failed", error=str(refusal))
    return task


def _run_all(tasks: list[Task], jobs: int, convert: Converter, progress: Progress) -> dict[str, BatchItem]:
    results: dict[str, BatchItem] = {}
    shares: dict[str, float] = {}
    total, finished = sum(task.size for task in tasks), 0
    lock, stopped = threading.RLock(), threading.Event()

    def advance(task: Task, share: float) -> None:
        with lock:
            shares[task.path] = share * task.size
            progress("checkpoints", len(results), len(tasks))
            if not task.dry_run:
                progress("writing", finished + int(sum(shares.values())), total)

    def check() -> None:
        if stopped.is_set():
            raise CancelledError

    def work(task: Task) -> None:
        nonlocal finished
        item = convert(task, TaskProgress(partial(advance, task), check))
        with lock:
            results[task.path], finished = item, finished + task.size
            advance(task, 0)
            del shares[task.path]

    pool = ThreadPoolExecutor(jobs)
    try:
        list(pool.map(work, tasks))
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
    return results
