"""This module translates a Fast-LLM config of any era, one version at a time, to the native one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.core.log import TENSORS, ConversionLog
from blockport.converters.formats.fast_llm.config_reading import (
    from_0_2,
    from_0_3,
    from_0_4,
    from_2024,
    layer_ranges,
    vision,
)
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.formats.fast_llm.versions.shared_tables import (
    share_among_blocks,
    share_within_stochastic_mixers,
)
from blockport.errors import ConfigError
from blockport.model.config import ModelConfig, MoEConfig
from blockport.model.config.base import InvalidConfigError

_MODEL_TYPES = (None, "gpt", "hybrid_ssm", vision.MULTIMODAL)


@dataclass(frozen=True)
class Reading:
    config: ModelConfig
    trace: Draft
    """This holds all settings, including the extras, at their native paths."""
    extras: Draft
    provenance: Provenance


def read_config(base_model: Mapping[str, Any], provenance: Provenance, log: ConversionLog, prefix: str = "") -> Reading:
    """`prefix` is the path of `base_model` in its file, where messages should show it."""
    if provenance.model_type not in _MODEL_TYPES:
        raise ConfigError(
            f"{provenance.name}: expected a model of type gpt, hybrid_ssm or multimodal, "
            f"found {provenance.model_type!r:.80}. Name the checkpoint or config of such a model."
        )
    model = Draft.read(base_model, log, prefix)
    old_version = provenance.version is not None and not provenance.version.startswith(("0.3", "0.4"))

    if has_encoder := vision.has_encoder(model, provenance):
        vision.date_by_keys(model, provenance)
    if flat := from_2024.is_flat(model):
        from_2024.nest(model)
    if flat or old_version or from_0_2.is_0_2(model):
        layer_ranges.hoist_default(model)
        provenance.era = "2024 (flat)" if flat else "0.1" if from_2024.has_old_names(model) else "0.2"
        if provenance.written_by_fast_llm and (flat or (provenance.version or "").startswith("0.1")):
            provenance.era = provenance.era if flat else "0.1"
            provenance.until(eras.FROZEN_GROUPS)
        provenance.until(eras.SPLIT_CONFIG + eras.DAY)
        from_2024.rename(model)
        model = from_0_2.to_0_3(model, provenance)
        from_0_3.rename_sections(model)
    elif from_0_3.is_early(model) or _dated_early(model, provenance):
        provenance.era = "0.3 (early)"
        provenance.since(eras.SPLIT_CONFIG)
        provenance.until(eras.SECTIONS_RENAMED)
        share_among_blocks(model, provenance)
        from_0_3.rename_sections(model)
    else:
        from_0_3.date_by_keys(model, provenance)
        from_0_3.flatten_head(model, provenance)
        from_0_3.settle_mamba(model, provenance)
        from_0_3.settle_changed_defaults(model, provenance)
        if provenance.written_by_fast_llm:  # A training config stays as it is meant, and its target warns of the fault.
            share_within_stochastic_mixers(model, provenance)
    if has_encoder:
        if provenance.latest < eras.FIRST_VISION:
            raise ConfigError(
                f"{provenance.name}: expected a multimodal model in the keys of late 0.3 or 0.4, found those of "
                f"{provenance.era}. Export it with the Fast-LLM that wrote it, and convert the export."
            )
        vision.settle_encoder(model, provenance)
    extras = from_0_4.to_native(model, provenance)

    try:
        config = ModelConfig.parse(model.plain(), partial=provenance.partial).resolve(partial=provenance.partial)
    except InvalidConfigError as error:
        raise model.restate(error) from None
    _warn_of_shared_experts(config, provenance, log)
    _trace_extras(extras)
    model.merge(extras)
    return Reading(config, model, extras, provenance)


def _trace_extras(extras: Draft) -> None:
    log = extras.log
    log.carry(extras.sources(*(key for key in extras if key != "peft")), "Fast-LLM")
    log.carry(["distributed.training_dtype", "distributed.compute_dtype"], "Fast-LLM")
    if extras.get("peft.type") == "lora":
        sources = extras.sources("peft.type", "peft.rank", "peft.alpha")
        log.keep(sources, TENSORS, "The adapters are merged into the weights.")


def _dated_early(model: Draft, provenance: Provenance) -> bool:
    """A config that only has a decoder has no key that tells early 0.3 from later versions."""
    if any(key in model for key in ("embeddings", "head", "hidden_size", "tied_embedding_weight")):
        return False
    return provenance.code_date is not None and provenance.code_date < eras.SECTIONS_RENAMED


def _warn_of_shared_experts(config: ModelConfig, provenance: Provenance, log: ConversionLog) -> None:
    mlps = [leaf for block in config.blocks.values() if block.mlp for leaf in block.mlp.leaves().values()]
    for mlp in mlps:
        if not isinstance(mlp, MoEConfig) or not mlp.shared_experts:
            continue
        if mlp.routing == "sinkhorn":
            log.warn("Under sinkhorn routing Fast-LLM never runs the shared experts. They are kept, and stay unused.")
        elif provenance.era != "0.4":
            log.warn(
                "Shared experts never ran as written in this version of Fast-LLM: its code swaps two arguments. They "
                "are read as intended, each added with weight 1, which may not be what the model computed in training."
            )
