"""With `configs`, a batch also migrates the config of each training run from which it took a checkpoint."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from blockport.converters.core.option_names import option
from blockport.converters.core.report import BatchConfig, BatchItem, ConfigStatus, MigrationReport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.overlap import require_no_inputs
from blockport.converters.io.publish import publish_file
from blockport.converters.operations.batch.discover import Found
from blockport.converters.operations.migration.options import MigrateOptions
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.operations.runs.config import LAUNCH_CONFIG, migrate_run_config
from blockport.converters.operations.runs.folder import RESUME, SAVED_CONFIG, STEP_FOLDERS, run_of
from blockport.converters.operations.runs.resumption import plan_resumption
from blockport.errors import BlockportError

_FRESH_FOLDER = "restart"
"""A run that starts anew needs a folder without checkpoint/, since the trainer would try to resume from that."""


@dataclass(frozen=True)
class Step:
    """This is a checkpoint of the batch, with its row and the options for the target that it went to."""

    found: Found
    item: BatchItem
    options: ConvertOptions


def migrate_configs(
    steps: Sequence[Step], root: Path, out: Path, *, dry_run: bool, overwrite: bool
) -> Iterator[BatchConfig]:
    """Each run's config follows its last converted checkpoint. An export counts only where there is none."""
    runs: dict[Path, list[Step]] = {}
    for step in steps:
        if step.item.destination and (run := run_of(Path(step.found.path))):
            runs.setdefault(run, []).append(step)
    for run, converted in runs.items():
        last = max(converted, key=lambda step: (_is_training_step(step), int(step.found.path.name)))
        path = str(run / SAVED_CONFIG)
        if not os.path.lexists(root / path):
            yield BatchConfig(path=path, status="missing")
            continue
        try:
            row = _migrate(path, last, root / run, out / run, dry_run, overwrite)
        except BlockportError as error:
            row = BatchConfig(path=path, status="failed", error=str(error), error_type=error.code)
        yield row


def _is_training_step(step: Step) -> bool:
    return step.found.path.parent.name in STEP_FOLDERS


def _migrate(path: str, last: Step, old: Path, new: Path, dry_run: bool, overwrite: bool) -> BatchConfig:
    file, destination, options = old / SAVED_CONFIG, new / LAUNCH_CONFIG, last.options
    # 0.4 looks for its checkpoints only under this name.
    if options.to == RESUME and last.found.output.parent.name == STEP_FOLDERS[0]:
        checkpoint = read_checkpoint(last.found.folder, options)
        resumption = plan_resumption(checkpoint, last.found.folder, file, old, new, options, gpus=None)
        report, command, named = resumption.config, resumption.command, resumption.named
    else:
        named = []
        report, command = _starting_anew(file, old, new, options, named), None

    data, warnings = report.text.encode(errors="backslashreplace"), report.warnings
    status: ConfigStatus = "ready" if dry_run else "migrated"
    if _holds(destination, data):
        status = "unchanged"
    elif os.path.lexists(destination) and not overwrite:
        status, command = "kept", None
        warnings = [f"{destination} differs, and may hold your edits. {option('overwrite')} replaces it.", *warnings]
    else:
        if os.path.lexists(destination):
            require_no_inputs(destination, [file, *named])
            replaced = "would be replaced" if dry_run else "was replaced"
            warnings = [f"{destination} differed, and {replaced} with any edits that it held.", *warnings]
        if not dry_run:
            publish_file(destination, data, overwrite=overwrite)
    return BatchConfig(
        path=path,
        status=status,
        destination=str(destination),
        target=report.target,
        command=command,
        obsolete_keys=report.obsolete_keys,
        notes=report.notes,
        warnings=warnings,
    )


def _starting_anew(file: Path, old: Path, new: Path, options: ConvertOptions, named: list[Path]) -> MigrationReport:
    to = options.to if options.to in get_args(MigrateOptions.model_fields["to"].annotation) else "fast-llm"
    report = migrate_run_config(
        file, old, new / _FRESH_FOLDER, MigrateOptions.parse(to=to, code_date=options.code_date), join=None, named=named
    )
    if to == "blockport":
        return report
    warning = (
        f"This config trains from step 0, in {new / _FRESH_FOLDER}, and does not load the converted checkpoints. "
        f"To go on where the run stopped, run `blockport migrate-run` on {old}."
    )
    return report.model_copy(update={"warnings": [warning, *report.warnings]})


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.is_file() and path.read_bytes() == data
    except OSError:
        return False
