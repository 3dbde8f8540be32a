"""`batch` converts every checkpoint under one folder, and mirrors the tree under another."""

import os
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from blockport.converters.core.options import Progress, StrPath
from blockport.converters.core.report import BatchItem, BatchReport
from blockport.converters.formats.reading import ConfigArgument, config_document
from blockport.converters.operations.batch.configs import Step, migrate_configs
from blockport.converters.operations.batch.discover import Found, discover
from blockport.converters.operations.batch.prepare import Preparer
from blockport.converters.operations.batch.record import BATCH_REPORT_FILE, recall_fits, record
from blockport.converters.operations.batch.recordings import Recordings
from blockport.converters.operations.batch.selection import CodeDates, Selection
from blockport.converters.operations.batch.sources import Sources
from blockport.converters.operations.batch.targets import first_that_fits, parse_targets
from blockport.converters.operations.batch.task import (
    Converter,
    Task,
    TaskProgress,
)
from blockport.converters.operations.batch.worker import local_converter
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.parity.outside.request import find_interpreter
from blockport.errors import OutputError, UsageError, require_torch


def batch(
    root: StrPath,
    out: StrPath,
    *,
    to: str | Sequence[str],
    jobs: int | None = None,
    verify: bool = False,
    full_run: bool = False,
    reference: str | None = None,
    judge: StrPath | None = None,
    checksums: bool = False,
    include: Collection[str] = (),
    exclude: Collection[str] = (),
    latest: bool = False,
    include_unfinished: bool = False,
    configs: bool = False,
    dry_run: bool = False,
    dtype: object = None,
    max_shard_size: int | str | None = None,
    keep_optimizer: bool = False,
    standalone: bool = False,
    text_only: bool = False,
    overwrite: bool = False,
    code_date: CodeDates = None,
    config: ConfigArgument = None,
    progress: Progress | None = None,
) -> BatchReport:
    """Convert every checkpoint under `root`. One that fails is an item of the report, and does not stop the rest.

    `to` may name several targets, in a list or separated by commas. Each checkpoint goes to the first that fits.
    `include_unfinished` also takes whole steps that lack an `ok` file, and `configs` migrates each run's config too.
    The report has this run's rows. blockport_batch.json in `out` keeps those of earlier runs too.
    `code_date` is one date, or a mapping from path patterns to dates in which the longest matching pattern wins.
    `config` describes all the weights that store no architecture. Other checkpoints keep their own.
    `reference` is the file name of each checkpoint's recording, in its folder or next to it, and `{name}` in it stands
    for the folder's name. It implies `verify`. `full_run`, `judge` and `checksums` are as in `convert`.
    """
    verify = verify or full_run or reference is not None or judge is not None
    targets = parse_targets(to)
    options = ConvertOptions.parse(
        to=targets[0],
        verify=verify,
        full_run=full_run,
        dtype=dtype,
        max_shard_size=max_shard_size,
        keep_optimizer=keep_optimizer,
        standalone=standalone,
        text_only=text_only,
        source_config=config_document(config),
    )
    if (full_run or reference or judge) and not dry_run:
        require_torch("Verifying")
    return run_batch(
        Path(root),
        Path(out),
        options,
        targets,
        Selection.of(include, exclude, latest, code_date, include_unfinished),
        configs=configs,
        config_file=Path(config) if isinstance(config, str | os.PathLike) else None,
        reference=reference,
        judge=judge,
        checksums=checksums,
        jobs=jobs,
        dry_run=dry_run,
        overwrite=overwrite,
        progress=progress,
    )


def run_batch(
    root: Path,
    out: Path,
    options: ConvertOptions,
    targets: Sequence[str],
    selection: Selection,
    *,
    configs: bool = False,
    config_file: Path | None = None,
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
    skip = [] if root.resolve().is_relative_to(out.resolve()) else [out]
    found = discover(root, skip, recordings=recordings, with_config=options.source_config is not None)
    sources = Sources(found, recordings, config_file)
    if (out / BATCH_REPORT_FILE).is_symlink():  # The rows are written through it.
        sources.require_none_in(out / BATCH_REPORT_FILE)
    preparer = Preparer(root, out, sources, recordings, python, checksums, dry_run, overwrite)
    chosen = selection.choose(found, f"under {root}")

    def options_for(found: Found, target: str) -> ConvertOptions:
        return selection.options_for(found, options).model_copy(update={"to": target})

    attempts = [[preparer.prepare(each, options_for(each, target)) for target in targets] for each in chosen]
    with nullcontext(converter) if converter else local_converter(jobs, max(cores // jobs, 1)) as convert:
        items = recall_fits(_run_all(attempts, jobs, convert, progress or (lambda *_: None)), out)
    steps = [
        Step(each, item, options_for(each, item.target))
        for each, item in zip(chosen, items, strict=True)
        if configs and item.target
    ]
    report = BatchReport(
        root=str(root),
        out=str(out),
        target=",".join(targets),
        dry_run=dry_run,
        items=items,
        configs=list(migrate_configs(steps, root, out, dry_run=dry_run, overwrite=overwrite)),
        seconds=round(time.monotonic() - started, 3),
    )
    if not dry_run:
        record(report, out)
    return report


def _run_all(
    attempts: list[list[Task | BatchItem]], jobs: int, convert: Converter, progress: Progress
) -> list[BatchItem]:
    """Return each checkpoint's row. A checkpoint has a task or a final row for each target, in their order."""
    tasks = [first for first, *_ in attempts if isinstance(first, Task)]
    choices = {each[0].path: each for each in attempts}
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
        watcher = TaskProgress(partial(advance, task), check)
        item = first_that_fits(
            choices[task.path], lambda each: convert(each, watcher) if isinstance(each, Task) else each
        )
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
    return [results[first.path] if isinstance(first, Task) else first for first, *_ in attempts]
