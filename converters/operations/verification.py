"""`verify` runs the parity checks on checkpoints that already exist."""

from datetime import date

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.option_names import option
from blockport.converters.core.options import Progress, ReadOptions, StrPath
from blockport.converters.core.report import Check, CheckName, ParityReport
from blockport.converters.formats import native
from blockport.converters.formats.reading import ConfigArgument, config_document, read_checkpoint
from blockport.converters.io.source import Source
from blockport.converters.operations.checksums import hashing
from blockport.converters.operations.environment import describe_environment
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.operations.plan import check_plan, make_plan
from blockport.converters.parity.outside.request import OutsideCode
from blockport.errors import UsageError, require_torch
from blockport.model.config.section import known


def verify(
    source: StrPath | Source,
    other: StrPath | Source | None = None,
    *,
    reference: StrPath | Source | None = None,
    judge: StrPath | None = None,
    device: object = "cpu",
    kernels: bool = False,
    full_run: bool = False,
    checksums: bool = False,
    code_date: date | str | None = None,
    config: ConfigArgument = None,
    adapter: StrPath | Source | None = None,
    text_only: bool = False,
    progress: Progress | None = None,
) -> ParityReport:
    """Compare a checkpoint with another one, with transformers, or with logits recorded in the file `reference`.

    `judge` is an interpreter in which the last checkpoint is loaded by its own code, Fast-LLM or transformers.
    With `kernels`, also compare each fast back end with the reference one. With `full_run`, also run the sublayers
    that the two checkpoints have in common bit for bit. With `checksums`, list the sha256 of each file.
    `adapter` names a PEFT LoRA adapter, which is merged into the first checkpoint.
    With `text_only`, only the language models of vision-language models count.

    A difference is a `failed` check in the report, and a comparison that could not be made is a `skipped` one.
    Either way the report is not `verified`. Only input that cannot be checked raises.
    """
    options = ReadOptions.parse(code_date=code_date, source_config=config_document(config), text_only=text_only)
    place = str(device or "cpu")
    if other is None or reference or judge or kernels or full_run or place != "cpu":
        require_torch("Verifying")
        from blockport.converters.runtime.weights import find_device

        find_device(place)
    outside = OutsideCode.of(reference, judge)
    if adapter and judge and other is None:
        raise UsageError(
            f"A judge loads the folder alone, without {option('adapter')}. Convert the two, and name that output too."
        )
    first = read_checkpoint(source, options, adapter=adapter)
    second = None if other is None else read_checkpoint(other, options)
    outside = outside.for_checkpoint(native=(second or first).origin.format == native.MODEL_TYPE)
    if second is None and not outside and not kernels and not first.stock:
        raise UsageError(
            f"There is nothing to compare with, since {source} is not of a stock transformers type. "
            f"Name another checkpoint, a {option('reference')} file, a {option('judge')}, or {option('kernels')}."
        )
    from blockport.converters.parity.bytes_first import Request, compare_checkpoints

    checks: dict[CheckName, Check] = {"tensors": _check_reading([first] if second is None else [first, second])}
    with hashing(checksums) as hasher:
        hasher.add_checkpoint("source", first)
        hasher.add_checkpoint("output", second)
        hasher.add_reference(outside.reference)
        outcome = compare_checkpoints(first, second, Request(outside, kernels, full_run, place, progress))
        if outcome.checks["logits"].status == "skipped" and not outcome.ran_model:
            require_torch("Running the parts that differ")
        hashes = hasher.result()
    checks |= outcome.checks
    one, two = known(first.folder).local, second and known(second.folder).local
    same_folder = bool(one and two and one.samefile(two))
    itself = f"{source} was compared with itself, which says nothing about a conversion. Name its source instead."
    return ParityReport(
        source=first.origin,
        adapter=first.adapter.name if first.adapter else None,
        other=second and second.origin,
        reference=None if reference is None else str(reference),
        judge=None if judge is None else str(judge),
        same_folder=same_folder,
        notes=first.log.notes,
        warnings=first.log.warnings + [itself] * same_folder,
        checks=checks,
        checksums=hashes,
        environment=describe_environment(place if outcome.ran_model else None),
    )


def _check_reading(checkpoints: list[Checkpoint]) -> Check:
    """Check that the reader skipped no byte, by planning a native output, which holds all that was read."""
    for checkpoint, side in zip(checkpoints, ("source", "other"), strict=False):
        check = check_plan(make_plan(checkpoint, ConvertOptions(to="blockport")))
        if check.status != "passed":
            detail = f"In reading {checkpoint.origin.path}: {check.detail}"
            return check.model_copy(update={"detail": detail, "side": side})
    counts = " and ".join(str(len(checkpoint.stored)) for checkpoint in checkpoints)
    return Check(status="passed", detail=f"Every byte of the {counts} stored tensors is read, or left out by name.")
