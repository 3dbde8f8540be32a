"""This module works out the config and the command with which Fast-LLM 0.4 resumes a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.option_names import option
from blockport.converters.core.report import MigrationReport
from blockport.converters.formats.fast_llm.metadata import METADATA_FILE, Metadata, parse_metadata
from blockport.converters.formats.writing import fit_targets
from blockport.converters.io.documents import parse_document
from blockport.converters.operations.migration.options import MigrateOptions
from blockport.converters.operations.migration.training.config import draft_of
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.operations.plan import make_plan
from blockport.converters.operations.runs.config import LAUNCH_CONFIG, Join, metadata_of, migrate_run_config
from blockport.converters.operations.runs.folder import RESUME, is_finished, saved_steps
from blockport.converters.operations.runs.launch import launch_command
from blockport.errors import UnsupportedTargetError, UsageError


@dataclass(frozen=True)
class Resumption:
    step: int
    command: str
    config: MigrationReport
    named: list[Path]
    """The config names these files and folders, such as its datasets."""


def plan_resumption(
    checkpoint: Checkpoint, step: Path, file: Path, old: Path, new: Path, options: ConvertOptions, gpus: int | None
) -> Resumption:
    """`checkpoint` was read from `step` of the run in `old`, whose config is `file`. `options` convert it for `new`."""
    config_options = MigrateOptions.parse(to="fast-llm", gpus=gpus, code_date=options.code_date)
    join = Join(metadata_of(step), _converted_metadata(checkpoint, options))
    completed = join.new.free_form["completed_steps"]
    named: list[Path] = []
    migration = migrate_run_config(file, old, new, config_options, join, named)
    count = _gpus(migration, gpus)
    command = launch_command(
        new.resolve() / LAUNCH_CONFIG, join.new.model_type or "gpt", count, draft_of(join.old.distributed, str(step))
    )
    update = {
        "text": f"# To resume:\n#   {' '.join(command.splitlines())}\n{migration.text}",
        "gpus": count,
        "warnings": [*_warnings(old, step, completed, migration), *migration.warnings],
    }
    return Resumption(completed, command, migration.model_copy(update=update), named)


def _converted_metadata(checkpoint: Checkpoint, options: ConvertOptions) -> Metadata:
    """Return the metadata that the new checkpoint will have, or say what else can be done with this one."""
    try:
        text = make_plan(checkpoint, options).files.documents[METADATA_FILE].decode()
    except (UnsupportedTargetError, UsageError):
        fits = fit_targets(checkpoint)
        if fits[RESUME].fits:
            raise
        raise UnsupportedTargetError(
            f"Fast-LLM 0.4 cannot resume from {checkpoint.origin.path}: {'; '.join(fits[RESUME].obstacles[:5])}. "
            f"Its weights fit {', '.join(name for name, fit in fits.items() if fit.fits)}. "
            "Run `blockport convert` on it with one of these targets."
        ) from None
    return parse_metadata(parse_document(text, METADATA_FILE), METADATA_FILE)


def _gpus(migration: MigrationReport, asked: int | None) -> int:
    """Return the number of GPUs on which the new config has the old tokens per step."""
    if migration.gpus:
        return migration.gpus
    recorded = draft_of(migration.config, migration.source.path).count("model.distributed.world_size", asked or 1)
    if asked not in (None, recorded):
        raise UsageError(
            f"{migration.source.path}: its batch cannot be laid out anew, because it is already in 0.4's terms or "
            f"could not be read. Leave out {option('gpus')}, and the run stays on {recorded}."
        )
    return recorded


def _warnings(old: Path, step: Path, completed: int, migration: MigrationReport) -> Iterator[str]:
    for later in (each for each in saved_steps(old) if int(each.name) > int(step.name)):
        cause = "No resumable copy was made of" if is_finished(later) else "The trainer never finished saving"
        yield f"{cause} step {later.name}, so the run resumes from step {completed}."
    total = draft_of(migration.config, migration.source.path).get("training.train_iters", 0)
    if isinstance(total, int) and total <= completed:
        yield (
            f"training.train_iters is {total} and step {completed} is done, so the trainer has nothing left to do. "
            "To train on, raise it and check the learning rate's schedule."
        )
