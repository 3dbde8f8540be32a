"""This module translates Megatron's rotary settings. Its model builders pass on only some of them."""

import math

from blockport.converters.core.draft import Leaf, Tree
from blockport.converters.formats.megatron.settings import Settings

_KIND = "position_embedding_type"


def of_attention(settings: Settings, *, hybrid: bool) -> Tree:
    kind = settings.get(_KIND, "learned_absolute")
    if kind not in ("rope", "yarn"):
        return {"type": settings.leaf("none", _KIND)}
    if hybrid and settings.flag("rotary_interleaved"):
        raise settings.refuse("rotary_interleaved", "a hybrid interleaves its channels but not their frequencies")
    if kind == "yarn":  # This kind ignores rotary_percent and the interpolation factor.
        settings.require("rotary_interleaved", False, lacks="YaRN on neighbouring channels")
        settings.require("yarn_correction_range_round_to_int", True, lacks="YaRN with an unrounded range")
        return _yarn(settings, "yarn_", "yarn_rotary_scaling_factor")
    if settings.provider:
        settings.require("yarn_rotary_scaling_factor", 1, lacks="YaRN amplitude on plain rotary embeddings")
    tree: Tree = {
        "type": settings.leaf("default", _KIND),
        "theta": settings.take("rotary_base", 10000.0),
        "rotated_share": settings.leaf(min(settings.get("rotary_percent", 1.0), 1.0), "rotary_percent"),
    }
    llama3, linear = {} if hybrid else _llama3(settings), _interpolation(settings)
    if llama3 and linear:
        raise settings.refuse("seq_len_interpolation_factor", "blockport's model cannot join it to Llama 3's scaling")
    return tree | llama3 | linear


def of_latent_attention(settings: Settings) -> tuple[Tree, float]:
    """Return the rotary section, and the factor by which both queries and keys are sharpened."""
    settings.require("rotary_interleaved", False, lacks="such pairing in latent attention")
    factor = settings.get("rotary_scaling_factor", 1.0)
    if factor != 1 and "rope_type" not in settings:
        raise settings.refuse("rotary_scaling_factor", "each version before 0.14 applied it in another way")
    sharpening = _amplitude(factor, settings.get("mscale_all_dim", 0.0))
    settings.require("rope_type", "rope", "yarn", lacks="such rotary embeddings")
    if settings.get("rope_type", "yarn") == "rope":
        settings.require("rotary_percent", 1, lacks="partly rotated latent attention")
    elif factor != 1:
        return _yarn(settings, "", "rotary_scaling_factor"), sharpening
    return {"type": settings.leaf("default", "rope_type"), "theta": settings.take("rotary_base", 10000.0)}, sharpening


def _amplitude(factor: float, weight: float) -> float:
    return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1.0


def _yarn(settings: Settings, prefix: str, factor_name: str) -> Tree:
    factor, weights = settings.get(factor_name, 1.0), (f"{prefix}mscale", f"{prefix}mscale_all_dim")
    above, below = (settings.optional(name, float) for name in weights)
    if above is None or below is None:
        above, below = 1.0, 0.0
    if below < 0:
        raise settings.refuse(weights[1], "it is negative")
    return {
        "type": settings.leaf("yarn", _KIND),
        "theta": settings.take("rotary_base", 10000.0),
        "scale_factor": settings.leaf(factor, factor_name),
        "original_context_length": settings.size(f"{prefix}original_max_position_embeddings", 4096),
        "beta_fast": settings.take(f"{prefix}beta_fast", 32.0),
        "beta_slow": settings.take(f"{prefix}beta_slow", 1.0),
        "attention_factor": settings.leaf(_amplitude(factor, above) / _amplitude(factor, below), *weights),
    }


def _llama3(settings: Settings) -> Tree:
    if (settings.provider or "").startswith(("Llama31", "Llama32")):  # These classes rescale the finished model.
        settings.require("rope_scaling", False, lacks="way to apply Llama 3's scaling twice")
        return {
            "type": Leaf("llama3"),
            "scale_factor": settings.take("scale_factor", 8.0),
            "low_frequency_factor": settings.take("low_freq_factor", 1.0),
            "high_frequency_factor": settings.take("high_freq_factor", 4.0),
            "original_context_length": settings.size("old_context_len", 8192),
        }
    if not settings.flag("rope_scaling"):
        return {}
    factor = settings.take("rope_scaling_factor", 8.0)
    if not settings.provider and factor.value != 8:
        reason = "Megatron-LM's trainer never passes rope_scaling_factor to the model, which therefore uses 8."
        settings.log.warn(reason)
        factor = Leaf(8.0, factor.sources, reason)
    return {"type": settings.leaf("llama3", "rope_scaling"), "scale_factor": factor}


def _interpolation(settings: Settings) -> Tree:
    name = "seq_len_interpolation_factor" if settings.provider else "rotary_seq_len_interpolation_factor"
    if settings.get(name, 1.0) == 1:
        return {}
    if settings.provider:
        return {"type": Leaf("linear"), "scale_factor": settings.take(name, 1.0)}
    if "yarn_beta_fast" in settings:  # That argument came with 0.19, and so did a second builder.
        raise settings.refuse(name, "one of this version's two model builders applies it, and the other ignores it")
    settings.log.warn(f"{name} was left out, since this version of Megatron-LM never passed it to the model.")
    return {}
