"""This module applies an edit to a checkpoint. Like a rewrite it is lazy, and it reads no weight."""

from dataclasses import dataclass

from blockport.converters.core.checkpoint import Checkpoint, Dropped, Weights
from blockport.converters.core.edit_summary import EditedBlock, EditedTensor, EditSummary
from blockport.converters.core.option_names import option
from blockport.converters.operations.editing.blueprint import Blueprint, is_untouched, make_blueprint, type_of
from blockport.converters.operations.editing.options import EditOptions
from blockport.converters.operations.editing.weights import gather_weights
from blockport.converters.rewrites.common import with_config
from blockport.converters.tensors.coverage import Coverage
from blockport.model.config import ModelConfig

_NO_OPTIMIZER = "an edited model starts without Adam's state"


@dataclass(frozen=True)
class Edited:
    checkpoint: Checkpoint
    blueprint: Blueprint
    summary: EditSummary


def apply_edit(source: Checkpoint, options: EditOptions, config_name: str) -> Edited:
    source = source.fork()
    blueprint = make_blueprint(source.config, options, config_name)
    tensors, fates = gather_weights(source, blueprint, options)
    _warn_of_blocks(source, blueprint, options)
    _warn_of_encoder(source, blueprint.config)
    checkpoint = with_config(source, blueprint.config, "The edit changed it.").replace(
        tensors=tensors,
        dropped=(*source.dropped, *_left_behind(source, tensors, fates)),
        moments={},
        optimizer_names=(),
        why_no_moments=_NO_OPTIMIZER,
        stock=False,
    )
    blocks = [
        EditedBlock(
            source=parent and parent.index,
            untouched=is_untouched(use, parent),
            mixer=type_of(use.config.mixer),
            source_mixer=parent and type_of(parent.config.mixer),
        )
        for use, parent in blueprint.pairs()
    ]
    summary = EditSummary(
        blocks=blocks,
        dropped_blocks=sorted({use.index for use in source.config.uses()} - {block.source for block in blocks}),
        source_vocab_size=source.config.embeddings.vocab_size,
        vocab_size=blueprint.config.embeddings.vocab_size,
        seed=options.seed,
        tensors=fates,
    )
    return Edited(checkpoint, blueprint, summary)


def _left_behind(source: Checkpoint, tensors: Weights, fates: list[EditedTensor]) -> list[Dropped]:
    used = {name for each in fates for name in each.sources}
    whole = {name for each in fates if each.fate == "kept" for name in each.sources}
    covered = Coverage(extent for each in fates if each.fate == "derived" for extent in tensors[each.name].extents())
    partly = [name for name in source.tensors if name in used - whole]
    reasons = {
        **{name: "The edited model has no use for it." for name in source.tensors if name not in used},
        **{
            name: "The edited model uses only some of its rows."
            for name in partly
            if not all(map(covered.holds, source.tensors[name].extents()))
        },
    }
    return [
        *(Dropped(name, reason, source.tensors[name]) for name, reason in reasons.items()),
        *(
            Dropped(name, f"{_NO_OPTIMIZER[0].upper()}{_NO_OPTIMIZER[1:]}.", source.stored[name])
            for name in source.optimizer_names
        ),
    ]


def _warn_of_blocks(source: Checkpoint, blueprint: Blueprint, options: EditOptions) -> None:
    """Warn of what the user may not have meant: blocks cut from the end, and shared weights that became copies."""
    if (depth := len(blueprint.config.layout)) < len(source.config.layout) - len(options.drop_blocks):
        source.log.warn(
            f"Blocks are matched by position, so the config's {depth} blocks are the first of the source. "
            f"To leave out others than the last, name them with {option('drop_blocks')}."
        )
    owners: dict[str, set[str]] = {}
    for use, parent in blueprint.pairs():
        if parent and parent.config.share_weights:
            owners.setdefault(parent.name, set()).add(use.owner)
    for name in (name for name, paths in owners.items() if len(paths) > 1):
        source.log.warn(f"The uses of the shared block `{name}` now differ, so they no longer all share its weights.")


def _warn_of_encoder(source: Checkpoint, config: ModelConfig) -> None:
    """Warn of changes to how the model reads images, since the check of an edit measures only text."""
    before, after = source.config.vision_encoder, config.vision_encoder
    if after is None:
        return
    if after != before:
        source.log.warn(
            "The edit changes the vision encoder, whose tensors are kept wherever their names and shapes match. "
            "The check measures how far the logits move only for text, so try the model with images."
        )
    if config.embeddings.vocab_size <= after.image_token < source.config.embeddings.vocab_size:
        source.log.warn(
            f"The image token, {after.image_token}, is no longer in the vocabulary, so no Hugging Face type can hold "
            f"the model. To keep it, choose a vocabulary of at least {after.image_token + 1:,} tokens."
        )
