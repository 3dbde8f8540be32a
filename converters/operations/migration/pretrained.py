"""This module reads the format of a config's pretrained model, and its blocks as 0.4 names them."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.options import RevisionOptions, read_options
from blockport.converters.core.output import UnfitError
from blockport.converters.formats.fast_llm.config_writing.write_config import write_config
from blockport.converters.formats.fast_llm.metadata import METADATA_FILE, MOMENTS, parse_metadata
from blockport.converters.formats.fast_llm.versions.dialects import V0_4
from blockport.converters.formats.fast_llm.versions.sections import FIXED_BLOCK, blocks
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.documents import read_optional
from blockport.converters.io.source import Source
from blockport.errors import BlockportError, UnsupportedTargetError
from blockport.model.config.model import MAX_BLOCKS

FIXED_FORMATS = ("llama", "mistral", "qwen2", "mixtral", "mtp_llama", "dream", "diffusion_llama", "llava")
"""0.4 gives a model in one of these formats a decoder with a single `block`."""
_OUTLINED = ("apriel_hybrid_ssm", "apriel2_text", "apriel2", *FIXED_FORMATS)
FORMATS = ("fast_llm", "distributed", "auto", "gemma4", "llava_hybrid_ssm", *_OUTLINED)
RENAMED_FORMATS = {
    "apriel_ssm_thinker_hybrid": "apriel_hybrid_ssm",
    "apriel_ssm_hybrid": "apriel_hybrid_ssm",
    "state_dict": "fast_llm",
}
REMOVED_FORMATS = ("starcoder2", "llamba", "apriel_ssm")
_APRIEL_MIXERS = {"t": "attention", "m2": "mamba"}


@dataclass(frozen=True)
class Pretrained:
    """This describes a checkpoint as 0.4 loads it, or as 0.4 will load it once it has been converted."""

    format: str
    layout: list[str]
    """Each layer has the name of its block."""
    blocks: dict[str, dict[str, Any]]
    is_fixed: bool
    outer: dict[str, Any]
    """These are the settings outside the decoder."""
    is_complete: bool = True
    """Without this, the blocks give only the types of their mixers."""
    needs_conversion: bool = False
    has_optimizer: bool = False
    distributed: dict[str, Any] = field(default_factory=dict)
    world_size: int | None = None
    """A checkpoint that a trainer saved to resume from records this number of GPUs."""

    @property
    def has_mamba(self) -> bool:
        return "mamba" in map(self.mixer_type, self.blocks)

    def mixer_type(self, name: str) -> str:
        return str(Draft.of(self.blocks.get(name, {}), ConversionLog("")).get("mixer.type", "attention"))


def read_pretrained(folder: Source, options: RevisionOptions) -> Pretrained:
    if document := read_optional(folder / METADATA_FILE):
        metadata = parse_metadata(document, folder / METADATA_FILE)
        is_distributed = document.get("format", document.get("checkpoint_type")) == "distributed"
        if (metadata.version or "").startswith("0.4"):
            model = _describe("distributed" if is_distributed else "fast_llm", metadata.base_model, folder)
        else:
            model = _converted(folder, options)
        size = metadata.distributed.get("world_size") if is_distributed and not metadata.own_shards else None
        return replace(
            model,
            has_optimizer=MOMENTS[0] in metadata.shards,
            distributed=metadata.distributed,
            world_size=size if isinstance(size, int) and size > 0 else None,
        )
    config = read_optional(folder / "config.json")
    stated = str(config.get("model_type"))
    name = RENAMED_FORMATS.get(stated, stated)
    if name not in _OUTLINED:
        return _converted(folder, options)
    model = replace(_describe(name, _outline(name, config), folder), needs_conversion=name != stated)
    with suppress(BlockportError):  # A folder that holds a config alone serves a run that starts from scratch.
        whole = _converted(folder, options)
        named = {own: whole.blocks[other] for own, other in zip(model.layout, whole.layout, strict=False)}
        return replace(model, blocks=named, outer=whole.outer)
    return replace(model, is_complete=False)


def _outline(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """Return the blocks that 0.4 makes of a Hugging Face config, without their settings."""
    if name == "llava" and isinstance(text := config.get("text_config"), dict):
        config = text
    layout = config.get("hybrid_block_layout") if name == "apriel_hybrid_ssm" else None
    letters = list(map(str, layout)) if isinstance(layout, list) and layout else ["t"]
    named = {letter: {"mixer": {"type": _APRIEL_MIXERS.get(letter, letter)}} for letter in letters}
    decoder: dict[str, Any] = {"num_blocks": config.get("num_hidden_layers")}
    decoder |= {"blocks": named, "pattern": letters} if len(letters) > 1 else {"block": named[letters[0]]}
    return {
        "hidden_size": config.get("hidden_size"),
        "decoder": config.get("decoder") if name.startswith("apriel2") else decoder,
    }


def _converted(folder: Source, options: RevisionOptions) -> Pretrained:
    checkpoint = read_checkpoint(folder, read_options(options))
    try:
        base_model = write_config(checkpoint, V0_4, weights=False).base_model.plain()
    except UnfitError as error:
        raise UnsupportedTargetError(
            f"{folder}: Fast-LLM 0.4 cannot hold this model: {'; '.join(error.obstacles[:5])}. "
            "Run `blockport inspect` on it to see the formats that fit."
        ) from None
    return replace(_describe("fast_llm", base_model, folder), needs_conversion=True)


def _describe(name: str, base_model: dict[str, Any], folder: Source) -> Pretrained:
    model = Draft.of(base_model, ConversionLog(str(folder)))
    named = {key: block.plain() for key, block in blocks(model)}
    pattern = list(map(str, model.typed("decoder.pattern", list, [])))
    if missing := [key for key in pattern if key not in named]:
        raise model.refuse("decoder.pattern", f"there is no block `{missing[0]}`", "Restore the checkpoint from a copy")
    depth = model.count("decoder.num_blocks", 12, 0, MAX_BLOCKS)
    layout = repeat(pattern or [FIXED_BLOCK], depth)
    return Pretrained(name, layout, named, not pattern, {key: model.get(key) for key in model if key != "decoder"})


def repeat(pattern: list[str], depth: int) -> list[str]:
    return list(islice(cycle(pattern), depth))
