"""The exact rewrites that bring a model within Fast-LLM's reach."""

import math
from collections.abc import Sequence
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.settings import transform
from blockport.converters.formats.fast_llm.config_reading.from_0_4 import FUSED_LAYERS
from blockport.converters.formats.fast_llm.versions.sections import walk
from blockport.converters.rewrites import exact as rewrite
from blockport.model.config import (
    AttentionConfig,
    BlockConfig,
    DiscreteMamba2Config,
    Mamba2Config,
    MambaConfig,
    MLPConfig,
    MoEConfig,
)
from blockport.model.config.base import Config
from blockport.model.config.section import known

_FILLER_SIZE = 16


def adapt(checkpoint: Checkpoint, *, split: bool) -> Checkpoint:
    checkpoint = _complete_blocks(rewrite.drop_unused_blocks(rewrite.unshare(checkpoint)))
    checkpoint = rewrite.fold_residual_scales(checkpoint)
    checkpoint = checkpoint.replace(config=transform(checkpoint.config, lambda section: _respell(section, checkpoint)))
    checkpoint = _trace_respelling(checkpoint)
    why = "Fast-LLM has one bias for all parts of a fused layer"
    checkpoint = rewrite.add_zero_biases(checkpoint, _fused_biases, why)
    if split:
        why = "Fast-LLM 0.2 cannot leave it out by itself"
        checkpoint = rewrite.add_zero_biases(checkpoint, _biases_tied_in_0_2, why)
    return checkpoint.replace(config=transform(checkpoint.config, lambda section: _follow_lead(section, checkpoint)))


def _complete_blocks(checkpoint: Checkpoint) -> Checkpoint:
    """Fast-LLM's blocks have both parts, so a missing one becomes a small, frozen one that adds zero."""
    config = checkpoint.config
    mixers = [block.mixer for block in config.blocks.values() if isinstance(block.mixer, AttentionConfig)]
    window = mixers[0].window_size if mixers else None  # 0.3.0 has one window for all blocks.
    idle = {"lr_scale": 0.0, "add_linear_biases": False}
    mixer = AttentionConfig.parse({"heads": 1, "head_size": _FILLER_SIZE, "window_size": window, **idle})
    mlp = MLPConfig.parse({"intermediate_size": _FILLER_SIZE, **idle})

    def complete(name: str, block: BlockConfig) -> BlockConfig:
        if block.mixer and block.mlp:
            return block
        part = "MLP" if block.mixer else "mixer"
        checkpoint.ledger.note(
            f"Block `{name}` has no {part}, which every Fast-LLM block needs, so it got a tiny frozen one of zeros."
        )
        idle_norm = "post_mlp_normalization" if block.mixer else "post_mixer_normalization"
        return block.fill(mixer=mixer, mlp=mlp).replace(**{idle_norm: None})

    blocks = {name: complete(name, block) for name, block in config.blocks.items()}
    return checkpoint if blocks == config.blocks else rewrite.reconfigure(checkpoint, config.replace(blocks=blocks))


def _respell(section: Any, checkpoint: Checkpoint) -> Any:
    """Say the same thing in the only words that Fast-LLM has for it."""
    match section:
        case AttentionConfig(softmax_scale=float(scale)) if scale <= 1 < known(section.head_size):
            power = -math.log(scale) / math.log(known(section.head_size))
            return section.replace(softmax_scale=None, softmax_scale_power=abs(power))
        case MoEConfig(routing="softmax", normalize_weights=True) | MoEConfig(routing="aux_loss"):
            return section.replace(routing="aux_loss", normalize_weights=False)
        case MoEConfig(routing="softmax", shared_experts=0) if section.experts_per_token > 1:
            checkpoint.ledger.warn(
                "Routing by a softmax over all experts is written as `sinkhorn`, which computes the same in evaluation "
                "but balances the experts differently in training."
            )
            return section.replace(routing="sinkhorn")
        case MambaConfig():
            # 0.3.0 refuses an output bias that is switched on by name, but accepts an inherited one.
            return section.replace(add_linear_biases=section.output_layer.bias.enabled)
    return section


def _trace_respelling(checkpoint: Checkpoint) -> Checkpoint:
    """Hand the origins of a setting that `_respell` emptied to the one that now says the same."""
    trace = checkpoint.trace.copy()
    for path, section in list(walk(trace)):
        for old, new in {"softmax_scale": "softmax_scale_power", "normalize_weights": "routing"}.items():
            if not (sources := section.sources(old)):
                continue
            now = checkpoint.config.model_dump()
            for step in path:
                now = now.get(step) or {}
            if new in now and not now[old]:
                section.pop(old)
                section.set(new, now[new], f"Fast-LLM says it with {new}.", sources)
    return checkpoint.replace(trace=trace)


def _fused_biases(section: Config) -> Sequence[str]:
    if isinstance(section, DiscreteMamba2Config):
        # The gate always has a bias: the fused one, or `z_bias`.
        return ["z_layer", *rewrite.all_if_any_biased(section, FUSED_LAYERS[section.type][1:])]
    if isinstance(section, AttentionConfig) and section.shared_key_value:
        return ()
    return rewrite.all_if_any_biased(section, FUSED_LAYERS.get(getattr(section, "type", ""), ()))


def _biases_tied_in_0_2(section: Config) -> Sequence[str]:
    if isinstance(section, AttentionConfig):
        return rewrite.all_if_any_biased(section, ("query_layer", "key_layer", "value_layer"))
    if isinstance(section, MLPConfig):
        return rewrite.all_if_any_biased(section, ("layer_1", "layer_2"))
    return ["dt_layer"] if isinstance(section, Mamba2Config) else ()


def _follow_lead(section: Any, checkpoint: Checkpoint) -> Any:
    """The parts of a fused layer take the training options of the one that Fast-LLM obeys."""
    if not (fields := FUSED_LAYERS.get(getattr(section, "type", ""))):
        return section
    lead = getattr(section, fields[0])
    changes = {}
    for field in fields[1:]:
        layer = getattr(section, field)
        changes[field] = lead.replace(bias=lead.bias.replace(enabled=layer.bias.enabled))
        if changes[field] != layer:
            checkpoint.ledger.warn(
                f"Fast-LLM trains {field} as part of {fields[0]}, so its own initialisation, learning-rate scale and "
                "weight decay were dropped."
            )
    return section.replace(**changes)
