"""Some settings can be stated in several ways. These rewrites go from one to another, and change no tensor."""

import math
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.draft import Draft
from blockport.converters.core.settings import C, sections, setting_at, transform
from blockport.converters.rewrites.common import with_config
from blockport.model.config import AttentionConfig, BlockConfig, EmbeddingsConfig, MoEConfig
from blockport.model.config.normalization import NO_NORM
from blockport.model.config.section import known

_NORM_FIELDS = {
    "norm_1": "pre_mixer_normalization",
    "norm_2": "pre_mlp_normalization",
    "post_mixer_norm": "post_mixer_normalization",
    "post_mlp_norm": "post_mlp_normalization",
}
_SUCCESSORS = {"softmax_scale": "softmax_scale_power", "normalize_weights": "routing"}


def to_canonical_spelling(config: C) -> C:
    """Choose one spelling for each setting, so that two configs can be compared. It undoes `to_implicit_spelling`."""
    return transform(config, _canonical)


def _canonical(section: Any) -> Any:
    match section:
        case AttentionConfig():
            section = section.replace(softmax_scale=section.score_scale, softmax_scale_power=0.5)
        case MoEConfig():
            if section.routing == "aux_loss":
                section = section.replace(routing="softmax", normalize_weights=True)
            elif section.routing == "sinkhorn" and not section.shared_experts:
                section = section.replace(routing="softmax" if section.experts_per_token > 1 else "sigmoid")
        case BlockConfig():
            norms = {_NORM_FIELDS[name]: norm for name, norm in section.norms.items()}
            section = section.replace(normalization=NO_NORM, **norms)
        case EmbeddingsConfig() if not section.position_embeddings.enabled:
            section = section.replace(num_position_embeddings=1)
    return section


def to_implicit_spelling(checkpoint: Checkpoint, target: str) -> Checkpoint:
    """State `softmax_scale` as a power of the head size, and `normalize_weights` as a kind of routing, if possible."""

    def respell(section: Any) -> Any:
        match section:
            case AttentionConfig(softmax_scale=float(scale)) if scale <= 1 < known(section.head_size):
                power = -math.log(scale) / math.log(known(section.head_size))
                return section.replace(softmax_scale=None, softmax_scale_power=abs(power))
            case MoEConfig(routing="softmax", normalize_weights=True) | MoEConfig(routing="aux_loss"):
                return section.replace(routing="aux_loss", normalize_weights=False)
            case MoEConfig(routing="softmax", shared_experts=0) if section.experts_per_token > 1:
                checkpoint.log.warn(
                    "Routing by a softmax over all experts is written as `sinkhorn`, which computes the same in "
                    "evaluation but balances the experts differently in training."
                )
                return section.replace(routing="sinkhorn")
        return section

    config = transform(checkpoint.config, respell)
    checkpoint = with_config(checkpoint, config, f"This is how {target} states the same computation.")
    trace = checkpoint.trace.copy()
    for path, section in sections(config):
        if not isinstance(section, AttentionConfig | MoEConfig) or not (tree := setting_at(trace.tree, path)):
            continue
        traced = Draft(trace.log, tree)
        for old, new in _SUCCESSORS.items():
            if (sources := traced.sources(old)) and not getattr(section, old):
                traced.pop(old)
                traced.set(new, getattr(section, new), f"{target} says it with {new}.", sources)
    return checkpoint.replace(trace=trace)
