"""The check of an edit shows that the untouched blocks are the source's, and measures how far the logits moved."""

from collections.abc import Mapping
from dataclasses import replace

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.report import Check
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.source import Source
from blockport.converters.operations.editing.blueprint import is_untouched
from blockport.converters.operations.editing.edited import Edited
from blockport.converters.parity.bytes_first import Outcome, Request, check_conversion, torch_is_missing


def check_edit(
    source: Checkpoint, edited: Edited, output: Source, planned: Mapping[str, Weights], request: Request
) -> Outcome:
    """Compare the edited model with the source, and then the files in `output` with the edited model."""
    if fault := _find_disturbed(source, edited):
        return Outcome({"edit": fault})
    outcome = check_conversion(edited.checkpoint, output, planned, request)
    written = outcome.checks["logits"]
    if fault := next((each for each in outcome.checks.values() if each.status == "failed"), None):
        # A check also fails if the source holds NaN, and then nothing differs.
        detail = "The output is not the edited model. " * bool(fault.tensors or fault.settings) + fault.detail
        return replace(outcome, checks={"edit": fault.model_copy(update={"detail": detail})})
    if written.status == "skipped":
        return replace(outcome, checks={"edit": written})

    blocks = edited.summary.blocks
    decoder = (each for each in written.blocks if each.stack == "decoder")
    results = [each for each in decoder if each.block < len(blocks) and blocks[each.block].untouched]
    untouched, identical = sum(block.untouched for block in blocks), sum(each.identical for each in results)
    detail = f"{untouched} of {len(blocks)} blocks are untouched"
    if identical < untouched:
        detail += (
            f". {identical} of them are identical to the source's, and the others compute the same "
            "but for the rounding of a cast or of a setting that the target folds into the weights."
        )
    else:
        detail += ", and identical to the source's in settings and values." if untouched else "."
    check = Check(status="passed", detail=detail, blocks=results)

    if missing := torch_is_missing("Measuring how far the logits moved"):
        return replace(outcome, checks={"edit": check.model_copy(update={"not_exercised": [missing]})})
    from blockport.converters.operations.editing.movement import with_movement

    check = with_movement(check, source, read_checkpoint(output), request)
    return replace(outcome, checks={"edit": check}, ran_model=True)


def _find_disturbed(source: Checkpoint, edited: Edited) -> Check | None:
    """Return a failed check if an untouched block reads other bytes than it does in the source."""
    for use, parent in edited.blueprint.pairs():
        if parent is None or not is_untouched(use, parent):
            continue
        names = [
            use.stored_name(name)
            for name in use.config.tensors(source.config.hidden_size)
            if edited.checkpoint.tensors[use.stored_name(name)] != source.tensors[parent.stored_name(name)]
        ]
        if names:
            detail = f"Block {use.index} should be block {parent.index} of the source, but {names[0]} differs."
            return Check(status="failed", detail=detail, first_block=use.index, tensors=names)
    return None
