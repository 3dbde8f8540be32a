"""A conversion reads a checkpoint, plans the output, streams it, checks it and publishes it."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import JsonValue

from blockport.converters.containers.registry import read_container
from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.edit_summary import EditSummary
from blockport.converters.core.option_names import option
from blockport.converters.core.options import Progress, StrPath
from blockport.converters.core.report import Check, CheckName, Checksums, ConversionReport, DroppedItem
from blockport.converters.formats import native
from blockport.converters.formats.reading import ConfigArgument, config_document, read_checkpoint
from blockport.converters.io.files import SourceFile
from blockport.converters.io.hub import is_hub_source
from blockport.converters.io.source import Source, as_source
from blockport.converters.operations.checksums import hashing
from blockport.converters.operations.destination import Destination, Folder
from blockport.converters.operations.environment import describe_environment
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.operations.plan import Plan, check_plan, check_written, make_plan
from blockport.converters.parity.outside.request import NO_OUTSIDE_CODE, OutsideCode
from blockport.errors import OutputError, UsageError, VerificationError, require_torch

if TYPE_CHECKING:
    from blockport.converters.parity.bytes_first import Outcome, Request

_AFTER_A_FAILURE = "Keep the source, and see the report for what each check found."


@dataclass(frozen=True)
class Edit:
    """An edited checkpoint is written like any other. Its `check` takes the place of the comparison of logits."""

    summary: EditSummary
    options: dict[str, JsonValue]
    check: Callable[[Source, Mapping[str, Weights], "Request"], "Outcome"]


def convert(
    source: StrPath,
    destination: StrPath,
    *,
    to: str,
    verify: bool = False,
    full_run: bool = False,
    reference: StrPath | None = None,
    judge: StrPath | None = None,
    checksums: bool = False,
    device: object = "cpu",
    dtype: object = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    code_date: date | str | None = None,
    config: ConfigArgument = None,
    keep_optimizer: bool = False,
    standalone: bool = False,
    text_only: bool = False,
    tokenizer: StrPath | None = None,
    context_length: int | None = None,
    modeling_files: StrPath | None = None,
    adapter: StrPath | None = None,
    progress: Progress | None = None,
) -> ConversionReport:
    """Convert a folder or `hf://owner/name[@revision]`, and return the report that is also stored with the output.

    `verify` runs only what is not identical. `full_run` implies it, and runs everything.

    `reference` is a file of the source's logits, as `record` makes it. `judge` is an interpreter in which the target's
    own code loads and runs the output. Either implies `verify`, and the output appears only if they agree.

    With `checksums`, the report lists the sha256 of each file, so the output keeps its evidence when it is pushed.

    `adapter` is the folder or Hub name of a PEFT LoRA adapter, which is merged into the weights.

    `config` is a Hugging Face or native config, or its file, for weights that store no architecture.

    `text_only` takes the language model out of a vision-language model.

    `standalone` adds the model's code to a native output, so that transformers loads it without blockport.

    A refusal raises a `BlockportError` and a failed check a `VerificationError`. Neither leaves anything behind.
    """
    options = ConvertOptions.parse(
        to=to,
        verify=verify,
        full_run=full_run,
        device=None if device is None else str(device),
        dtype=dtype,
        max_shard_size=max_shard_size,
        code_date=code_date,
        source_config=config_document(config),
        keep_optimizer=keep_optimizer,
        standalone=standalone,
        text_only=text_only,
        context_length=context_length,
    )
    folder = Folder(Path(destination), overwrite)
    if isinstance(config, str | os.PathLike):
        folder.check(as_source(config), 0)  # The output must not replace the config's file.
    return run_conversion(
        source,
        folder,
        options,
        dry_run=dry_run,
        progress=progress,
        tokenizer=tokenizer,
        modeling_files=modeling_files,
        adapter=adapter,
        outside=OutsideCode.of(reference, judge),
        checksums=checksums,
    )


def run_conversion(
    source: StrPath | Source | Checkpoint,
    destination: Destination,
    options: ConvertOptions,
    *,
    tokenizer: StrPath | Source | None = None,
    modeling_files: StrPath | None = None,
    adapter: StrPath | Source | None = None,
    outside: OutsideCode = NO_OUTSIDE_CODE,
    checksums: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> ConversionReport:
    """Convert with parsed options. Paths are not among those, since a server takes the options from its clients.

    A conversion that cannot be verified for lack of torch is refused before it is written.
    """
    options = options.model_copy(update={"verify": options.verify or options.full_run or bool(outside)})
    if (options.full_run or outside) and not dry_run:
        require_torch("Verifying")
    started = time.monotonic()
    checkpoint = read_source(source, destination, options, adapter)
    if tokenizer or modeling_files or options.context_length:
        from blockport.converters.operations.supplements import supplement

        checkpoint = supplement(checkpoint, tokenizer, options.context_length, modeling_files)
    return write_checkpoint(
        checkpoint,
        destination,
        options,
        outside=outside,
        checksums=checksums,
        dry_run=dry_run,
        progress=progress,
        started=started,
    )


def read_source(
    source: StrPath | Source | Checkpoint,
    destination: Destination,
    options: ConvertOptions,
    adapter: StrPath | Source | None = None,
) -> Checkpoint:
    """Read the source, unless the caller has, and refuse options that cannot work."""
    if options.device != "cpu":
        require_torch("Using a device")
        from blockport.converters.runtime.weights import find_device

        find_device(options.device)
    if isinstance(source, Checkpoint):
        return source
    if is_hub_source(source):
        destination.check(None, 0)  # This refuses a bad destination before a long download.
    return read_checkpoint(source, options, adapter=adapter)


def write_checkpoint(
    checkpoint: Checkpoint,
    destination: Destination,
    options: ConvertOptions,
    *,
    edit: Edit | None = None,
    outside: OutsideCode = NO_OUTSIDE_CODE,
    checksums: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    started: float | None = None,
) -> ConversionReport:
    if checkpoint.widened and not options.dtype:
        raise UsageError(
            f"{checkpoint.origin.path} is quantised to FP8, which no target stores, so its weights must be widened. "
            f"Choose their type with {option('dtype')}, such as bfloat16."
        )
    started = started or time.monotonic()
    progress = progress or (lambda *_: None)
    plan = make_plan(checkpoint, options)
    outside = outside.for_checkpoint(native=native.SHIM_FILE in plan.files.documents)
    inputs = {*plan.source_files(), *_check_reference(outside, checkpoint, dry_run)}
    # A missing interpreter is reported by the judge's check, which keeps a server's paths out of the message.
    if outside.judge and (interpreter := as_source(outside.judge.python)).is_file():
        inputs.add(interpreter.file())
    replaced = _check_destination(destination, plan, inputs, dry_run)
    _warn_of_tiny_shards(plan, options.max_shard_size)
    why = "This was a dry run." if dry_run else f"Not asked for; {option('verify')} runs it."
    checks: dict[CheckName, Check] = {
        "tensors": check_plan(plan, edited=edit is not None),
        "logits": Check(status="skipped", detail=why),
        "independent": Check(status="skipped", detail=why),
    }
    if edit:
        skipped = Check(status="skipped", detail=why if dry_run else "It was turned off.")
        checks = {"tensors": checks["tensors"], "edit": skipped}
    elif options.verify and dry_run:
        from blockport.converters.operations.forecast import forecast

        checks["logits"] = Check(status="skipped", detail=f"{why} {forecast(checkpoint, plan, options, bool(outside))}")
    elif options.verify:
        from blockport.converters.operations.forecast import require_torch_if_needed

        require_torch_if_needed(checkpoint, plan, options)

    def conclude(ran_model: bool, hashes: Checksums | None) -> ConversionReport:
        report = _report(plan, destination.label, options, checks, dry_run, ran_model, time.monotonic() - started)
        report = report.model_copy(update={**outside.labels(), "checksums": hashes})
        if edit:
            report = report.model_copy(update={"edit": edit.summary, "options": edit.options})
        if report.failed:
            name, check = next((name, check) for name, check in checks.items() if check.status == "failed")
            raise VerificationError(
                f"The {name} check failed, so nothing was written. {check.detail} {_AFTER_A_FAILURE}", report
            )
        if report.unfinished:
            name = report.unfinished[0]
            raise VerificationError(
                f"The {name} check could not be made, so nothing was written. {checks[name].detail}", report
            )
        return ConversionReport.model_validate(dict(report, replaced=replaced)) if replaced else report

    if dry_run or checks["tensors"].status == "failed":
        return conclude(ran_model=False, hashes=None)
    with hashing(checksums) as hasher, destination.write(plan, _counter(plan, progress)) as folder:
        hasher.add_folder("output", folder)
        hasher.add_checkpoint("source", checkpoint)
        hasher.add_reference(outside.reference)
        checks["tensors"] = check_written(plan, folder, checks["tensors"])
        ran_model = False
        if options.verify and checks["tensors"].status == "passed":
            from blockport.converters.parity.bytes_first import Request, check_conversion

            request = Request(outside, full_run=options.full_run, device=options.device, progress=progress)
            planned = {name: shard.tensors for name, shard in plan.files.shards.items()}
            outcome = (edit.check if edit else partial(check_conversion, checkpoint))(folder, planned, request)
            checks.update(outcome.checks)
            ran_model = outcome.ran_model
        hashes = hasher.result()
        for file in plan.source_files():
            file.require_unchanged()
        report = conclude(ran_model, hashes)
        destination.keep_report(report, folder)
    return report


def _check_destination(destination: Destination, plan: Plan, inputs: set[SourceFile], dry_run: bool) -> list[str]:
    """Return the files that the output will replace. A dry run only warns if the disk is too small."""
    checkpoint, size = plan.output.checkpoint, sum(plan.sizes.values())
    if not dry_run:
        return destination.check(checkpoint.folder, size, inputs)
    replaced = destination.check(checkpoint.folder, 0, inputs)
    try:
        destination.check(None, size)
    except OutputError as error:
        checkpoint.log.warn(f"This conversion would be refused: {error}")
    return replaced


def _check_reference(outside: OutsideCode, checkpoint: Checkpoint, dry_run: bool) -> list[SourceFile]:
    """Refuse a recording that does not suit the source before the output is written, and return its file."""
    if outside.reference is None:
        return []
    if dry_run:  # A dry run does without torch.
        read_container(outside.reference)
    else:
        from blockport.converters.parity.against_recording import read_recording

        read_recording(outside.reference, checkpoint)
    return [outside.reference.file()]


def _warn_of_tiny_shards(plan: Plan, limit: int) -> None:
    """Warn of a size that probably lacks its unit. A bare `5` is five bytes, not five gigabytes."""
    if sum(tensor.nbytes > limit for tensor in plan.tensors.values()) > len(plan.tensors) / 2:
        plan.output.checkpoint.log.warn(
            f"Most tensors are larger than the largest shard size, {limit:,} bytes, so the output has "
            f"{len(plan.files.shards):,} weight files. For fewer, give a size with its unit, such as 5GB."
        )


def _counter(plan: Plan, progress: Progress) -> Callable[[int], None]:
    done, total = 0, sum(plan.sizes.values())

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress("writing", done, total)

    return advance


def _report(
    plan: Plan,
    destination: str,
    options: ConvertOptions,
    checks: dict[CheckName, Check],
    dry_run: bool,
    ran_model: bool,
    seconds: float,
) -> ConversionReport:
    checkpoint = plan.output.checkpoint
    return ConversionReport(
        source=checkpoint.origin,
        adapter=checkpoint.adapter.name if checkpoint.adapter else None,
        destination=destination,
        target=options.to,
        runs_in=plan.runs_in,
        dry_run=dry_run,
        options=options.model_dump(mode="json"),
        config_changes=plan.output.settings.changes(),
        tensor_moves=plan.moves(),
        dropped=[DroppedItem(name=item.name, reason=item.reason) for item in checkpoint.dropped],
        side_files=list(plan.side_files),
        files=plan.sizes,
        notes=checkpoint.log.notes,
        warnings=checkpoint.log.warnings,
        checks=checks,
        environment=describe_environment(options.device if ran_model else None),
        seconds=round(seconds, 3),
    )
