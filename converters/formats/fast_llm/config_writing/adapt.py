"""This module chooses the rewrites that a model needs before a version of Fast-LLM can state it."""

from collections.abc import Callable, Sequence
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.settings import SettingPath, sections, transform
from blockport.converters.formats.fast_llm.config_reading.from_0_4 import FUSED_LAYERS
from blockport.converters.formats.fast_llm.versions.dialects import SPLIT, V0_4, Dialect
from blockport.converters.rewrites.biases import add_zero_biases
from blockport.converters.rewrites.blocks import add_fillers, drop_unused_blocks
from blockport.converters.rewrites.common import with_config
from blockport.converters.rewrites.scales import fold_embedding_scale, fold_logit_scale, fold_residual_scales
from blockport.converters.rewrites.sharing import unshare
from blockport.converters.rewrites.spelling import to_implicit_spelling
from blockport.model.config import AttentionConfig, DiscreteMamba2Config, Mamba2Config, MambaConfig, MLPConfig
from blockport.model.config.base import Config


def adapt(checkpoint: Checkpoint, dialect: Dialect, *, weights: bool) -> Checkpoint:
    """Rewrite the model for this version. The logit and embedding scales are folded only if there are `weights`."""
    checkpoint = add_fillers(drop_unused_blocks(unshare(checkpoint)), "Fast-LLM")
    checkpoint = to_implicit_spelling(fold_residual_scales(checkpoint), "Fast-LLM")
    why = "Fast-LLM's Mamba 1 takes its output bias from this setting. Its other biases are written out."
    checkpoint = with_config(checkpoint, transform(checkpoint.config, _inherit_output_bias), why)
    why = "Fast-LLM has one bias for all parts of a fused layer"
    checkpoint = add_zero_biases(checkpoint, _biases(checkpoint, _fused_biases), why)
    if dialect is SPLIT:
        why = "Fast-LLM 0.2 cannot leave it out by itself"
        checkpoint = add_zero_biases(checkpoint, _biases(checkpoint, _biases_tied_in_0_2), why)
    config = transform(checkpoint.config, lambda section: _share_training_options(section, checkpoint))
    checkpoint = with_config(checkpoint, config, "Fast-LLM trains all parts of a fused layer alike.")
    if not weights:
        return checkpoint
    return fold_logit_scale(checkpoint) if dialect is V0_4 else fold_embedding_scale(checkpoint)


def _inherit_output_bias(section: Any) -> Any:
    """Fast-LLM 0.3.0 refuses a Mamba 1 whose output bias is switched on by name, but accepts an inherited one."""
    if isinstance(section, MambaConfig):
        return section.replace(add_linear_biases=section.output_layer.bias.enabled)
    return section


def _biases(checkpoint: Checkpoint, layers_of: Callable[[Config], Sequence[str]]) -> list[SettingPath]:
    return [(*path, layer, "bias") for path, section in sections(checkpoint.config) for layer in layers_of(section)]


def _all_if_any_biased(section: Config, layers: Sequence[str]) -> Sequence[str]:
    return layers if any(getattr(section, layer).bias.enabled for layer in layers) else ()


def _fused_biases(section: Config) -> Sequence[str]:
    if isinstance(section, DiscreteMamba2Config):
        # The gate always has a bias: the fused one, or `z_bias`.
        return ["z_layer", *_all_if_any_biased(section, FUSED_LAYERS[section.type][1:])]
    if isinstance(section, AttentionConfig) and section.shared_key_value:
        return ()
    return _all_if_any_biased(section, FUSED_LAYERS.get(getattr(section, "type", ""), ()))


def _biases_tied_in_0_2(section: Config) -> Sequence[str]:
    if isinstance(section, AttentionConfig):
        return _all_if_any_biased(section, ("query_layer", "key_layer", "value_layer"))
    if isinstance(section, MLPConfig):
        return _all_if_any_biased(section, ("layer_1", "layer_2"))
    return ["dt_layer"] if isinstance(section, Mamba2Config) else ()


def _share_training_options(section: Any, checkpoint: Checkpoint) -> Any:
    """Give the parts of a fused layer the training options of its first part, which is the one that Fast-LLM obeys."""
    if not (fields := FUSED_LAYERS.get(getattr(section, "type", ""))):
        return section
    lead = getattr(section, fields[0])
    changes = {}
    for field in fields[1:]:
        layer = getattr(section, field)
        bias = lead.bias.replace(enabled=layer.bias.enabled)
        changes[field] = layer.replace(lr_scale=lead.lr_scale, weight=lead.weight, bias=bias)
        if changes[field] != layer:
            checkpoint.log.warn(
                f"Fast-LLM trains {field} as part of {fields[0]}, so its own initialisation, learning-rate scale and "
                "weight decay were dropped."
            )
    return section.replace(**changes)
