"""`inspect` describes a checkpoint from its headers."""

from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import ReadOptions, StrPath
from blockport.converters.core.report import BlockSummary, EncoderSummary, Inspection
from blockport.converters.formats.reading import ConfigArgument, config_document, read_checkpoint
from blockport.converters.formats.writing import fit_targets
from blockport.converters.io.hub import is_hub_source
from blockport.converters.io.source import Source
from blockport.converters.operations.block_parts import parts_of
from blockport.converters.operations.editing.short_config import shorten
from blockport.model.config import ModelConfig, VisionEncoderConfig

T = TypeVar("T")


def inspect(
    source: StrPath | Source,
    *,
    code_date: date | str | None = None,
    config: ConfigArgument = None,
    text_only: bool = False,
) -> Inspection:
    """Describe a folder or a Hub model: its format and era, its blocks and sizes, and the targets that fit it."""
    return _from_headers(source, code_date, config, text_only, describe)


def short_config(
    source: StrPath | Source,
    *,
    code_date: date | str | None = None,
    config: ConfigArgument = None,
    text_only: bool = False,
) -> dict[str, Any]:
    """Return a model's native config without its defaults, for a person to edit."""
    return shorten(_from_headers(source, code_date, config, text_only, lambda checkpoint: checkpoint.config))


def _from_headers(
    source: StrPath | Source,
    code_date: date | str | None,
    config: ConfigArgument,
    text_only: bool,
    use: Callable[[Checkpoint], T],
) -> T:
    options = ReadOptions.parse(code_date=code_date, source_config=config_document(config), text_only=text_only)
    if not is_hub_source(source):
        return use(read_checkpoint(source, options))
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="blockport-") as scratch:
        return use(read_checkpoint(source, options, Path(scratch)))


def _summarize_blocks(config: ModelConfig | VisionEncoderConfig) -> dict[str, BlockSummary]:
    return {
        name: BlockSummary(
            mixer=getattr(block.mixer, "type", None),
            mlp=getattr(block.mlp, "type", None),
            shared=block.share_weights or bool(block.input_block and block.input_block.share_weights),
            input_block=block.input_block is not None,
            parameters=sum(spec.size for spec in block.tensors(config.hidden_size).values()),
            parts=parts_of(block),
        )
        for name, block in config.blocks.items()
    }


def _summarize_encoder(config: ModelConfig) -> EncoderSummary | None:
    if (vision := config.vision_encoder) is None:
        return None
    return EncoderSummary(
        hidden_size=vision.hidden_size,
        patch_size=(vision.embeddings.patch_height, vision.embeddings.patch_width),
        parameters=sum(spec.size for spec in vision.tensors(config.hidden_size).values()),
        blocks=_summarize_blocks(vision),
        layout=vision.layout,
    )


def describe(checkpoint: Checkpoint) -> Inspection:
    config, tensors = checkpoint.config, checkpoint.tensors.values()
    as_stored = checkpoint.stored.values() if checkpoint.widened else tensors
    return Inspection(
        **checkpoint.origin.model_dump(),
        hidden_size=config.hidden_size,
        vocab_size=config.embeddings.vocab_size,
        parameters=sum(tensor.size for tensor in tensors),
        tensors=len(checkpoint.stored),
        size=sum(tensor.nbytes for tensor in as_stored),
        dtypes=sorted({tensor.dtype.name for tensor in as_stored}),
        blocks=_summarize_blocks(config),
        layout=config.layout,
        prediction_blocks=config.prediction_blocks,
        vision_encoder=_summarize_encoder(config),
        has_optimizer=bool(checkpoint.moments),
        side_files=list(checkpoint.side_files),
        targets=fit_targets(checkpoint),
        notes=checkpoint.log.notes,
        warnings=checkpoint.log.warnings,
    )
