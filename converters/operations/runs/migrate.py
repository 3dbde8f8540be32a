"""`migrate_run` turns an old run's folder into one that Fast-LLM 0.4 resumes."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from blockport.converters.core.option_names import option
from blockport.converters.core.options import Progress, StrPath
from blockport.converters.core.report import REPORT_FILE, ConversionReport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.files import SourceFile
from blockport.converters.io.overlap import list_contents
from blockport.converters.io.publish import check_destination, check_inputs, staged
from blockport.converters.io.source import LocalSource, Source
from blockport.converters.operations.convert import write_checkpoint
from blockport.converters.operations.migration.migrate import require_finished
from blockport.converters.operations.migration.output import require_not_named
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.operations.plan import Plan
from blockport.converters.operations.runs.config import LAUNCH_CONFIG
from blockport.converters.operations.runs.folder import RESUME, SAVED_CONFIG, last_finished_step, saved_steps
from blockport.converters.operations.runs.report import RUN_REPORT_FILE, RunReport
from blockport.converters.operations.runs.resumption import plan_resumption
from blockport.converters.parity.outside.request import OutsideCode
from blockport.converters.tensors.stream import write_files
from blockport.errors import ConfigError, OutputError, require_torch
from blockport.model.config.section import known

_WANDB_RUN = "wandb_config.yaml"


def migrate_run(
    source: StrPath,
    destination: StrPath,
    *,
    gpus: int | None = None,
    config: StrPath | None = None,
    verify: bool = False,
    reference: StrPath | None = None,
    judge: StrPath | None = None,
    device: object = "cpu",
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    code_date: date | str | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> RunReport:
    """Write an experiment folder that Fast-LLM 0.4 resumes, from the config and last finished checkpoint of an old one.

    `gpus` is the number of GPUs that will train, by default the old run's. `config` takes the place of the config that
    the trainer saved. With `strict`, anything left in the report's `config.obsolete_keys` raises
    `UnfinishedMigrationError`, after the folder has been written. The other options are those of `convert`.
    """
    old, new = Path(source), Path(destination)
    outside = OutsideCode.of(reference, judge)
    verify = verify or bool(outside)
    options = ConvertOptions.parse(
        to=RESUME, verify=verify, device=str(device), max_shard_size=max_shard_size, code_date=code_date
    )
    if (outside and not dry_run) or options.device != "cpu":
        require_torch("Verifying")
    step = last_finished_step(old)
    file = old / SAVED_CONFIG if config is None else Path(config)
    if config is None and not file.is_file():
        raise ConfigError(f"{old} has no {SAVED_CONFIG}. Pass {option('config')} with the run's training config.")

    checkpoint = read_checkpoint(step, options)
    resumption = plan_resumption(checkpoint, step, file, old, new, options, gpus)
    if overwrite:
        require_not_named(new, resumption.named)
    migration = resumption.config
    documents = {LAUNCH_CONFIG: migration.text.encode(errors="backslashreplace")}
    notes = [*migration.notes]
    if (old / _WANDB_RUN).is_file():
        documents[_WANDB_RUN] = (old / _WANDB_RUN).read_bytes()
        notes.append(f"Weights & Biases goes on logging to the same run. For a new one, delete {new / _WANDB_RUN}.")

    def describe(conversion: ConversionReport) -> RunReport:
        return RunReport(
            source=str(old),
            destination=str(new),
            dry_run=dry_run,
            step=resumption.step,
            command=resumption.command,
            config_file=str(new / LAUNCH_CONFIG),
            config=migration,
            checkpoint=conversion,
            notes=notes,
            warnings=list(dict.fromkeys([*conversion.warnings, *migration.warnings])),
        )

    folder = _NewRun(new, resumption.step, overwrite, old, file, documents, describe)
    report = describe(
        write_checkpoint(checkpoint, folder, options, outside=outside, dry_run=dry_run, progress=progress)
    )
    if strict:
        require_finished(migration)
    return report


@dataclass(frozen=True)
class _NewRun:
    """This destination publishes a checkpoint together with the run's folder around it."""

    path: Path
    step: int
    overwrite: bool
    old: Path
    config: Path
    documents: dict[str, bytes]
    describe: Callable[[ConversionReport], RunReport]

    @property
    def label(self) -> str:
        return str(self.path / "checkpoint" / str(self.step))

    def check(self, source: Source | None, size: int, inputs: Collection[SourceFile] = ()) -> list[str]:
        check_destination(self.path, self.old, overwrite=self.overwrite, size=size)
        check_inputs(self.path, [self.config, *(file.path for file in inputs if file.path)])
        if trained := [step for step in saved_steps(self.path) if not (step / REPORT_FILE).is_file()]:
            raise OutputError(
                f"{self.path} holds {trained[-1]}, which a trainer saved, so it is not replaced. "
                "Name another destination, or delete this one yourself."
            )
        return list_contents(self.path)

    @contextmanager
    def write(self, plan: Plan, advance: Callable[[int], None]) -> Iterator[Source]:
        with staged(self.path, overwrite=self.overwrite) as run:
            (folder := run / "checkpoint" / str(self.step)).mkdir(parents=True)
            for name, data in self.documents.items():
                (run / name).write_bytes(data)
            advance(0)
            write_files({folder / name: content for name, content in plan.contents.items()}, advance)
            yield LocalSource(folder)

    def keep_report(self, report: ConversionReport, written: Source) -> None:
        folder = known(written.local)
        for path, each in {
            folder / REPORT_FILE: report,
            folder.parents[1] / RUN_REPORT_FILE: self.describe(report),
        }.items():
            path.write_text(each.model_dump_json(indent=2) + "\n", encoding="utf-8")
