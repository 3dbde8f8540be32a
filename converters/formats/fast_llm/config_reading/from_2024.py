"""This module translates the spellings of 2024 to that of 0.2."""

import math

from blockport.converters.core.draft import UNSUPPORTED, Draft

_TOP_LEVEL = {
    "vocab_size",
    "max_position_embeddings",
    "use_position_embeddings",
    "tie_word_embeddings",
    "init_method_std_embed",
    "cross_entropy_impl",
    "cross_entropy_splits",
    "parallel_embeddings",
    "sequence_first",
    "logit_z_loss",
    "logits_scale_factor",
    "use_megatron_initialization",
    "match_megatron",
}
_NORM_KEYS = {
    "normalization_type": "type",
    "layer_norm_eps": "epsilon",
    "zero_centered_normalization": "zero_centered",
    "normalization_implementation": "implementation",
    "layer_norm_impl": "implementation",
    "layer_norm_init_range": "initialization_range",
}
_ROTARY_KEYS = ("use_rotary_embeddings", "rotary_embedding_scale", "triton_rotary")


def is_flat(model: Draft) -> bool:
    return any(key in model for key in ("num_layers", "ffn_hidden_size", "num_attention_heads", *_NORM_KEYS))


def nest(model: Draft) -> None:
    """The first configs were one flat mapping."""
    model.rename({key: f"transformer.{key}" for key in model if key not in {*_TOP_LEVEL, "transformer"}})


def has_old_names(model: Draft) -> bool:
    return any(f"transformer.{key}" in model for key in _ROTARY_KEYS)


def rename(model: Draft) -> None:
    model.move("match_megatron", "use_megatron_initialization")
    for section in (model, model.section("transformer")):
        section.drop("fused_mlp", "It only chose a kernel.")
    transformer = model.section("transformer")
    for old, new in _NORM_KEYS.items():
        transformer.rename({old: f"normalization.{new}", f"normalization.{old}": f"normalization.{new}"})
    if not transformer.typed("transposed_mlp_weight", bool, True):
        raise transformer.refuse(
            "transposed_mlp_weight", "expected true; no released Fast-LLM reads the other layout", UNSUPPORTED
        )
    transformer.drop("transposed_mlp_weight", "It is always so.")

    if "use_rotary_embeddings" in transformer:
        kind = "default" if transformer.typed("use_rotary_embeddings", bool, False) else "none"
        transformer.set("rotary.type", kind, None, transformer.sources("use_rotary_embeddings"))
    if transformer.get("rotary_embedding_scale") is not None:
        scale = transformer.typed("rotary_embedding_scale", float, 0.0)
        if not -700 < scale < 700:
            raise transformer.refuse(
                "rotary_embedding_scale",
                f"expected minus the logarithm of a base, found {scale}",
                "Write -ln(theta), such as -9.21 for a base of 10000",
            )
        theta = math.exp(-scale)
        theta = float(round(theta)) if math.isclose(theta, round(theta), rel_tol=1e-13) else theta
        transformer.set("rotary.theta", theta, "theta = exp(-scale).", transformer.sources("rotary_embedding_scale"))
    transformer.move("triton_rotary", "rotary.triton")
    transformer.drop(_ROTARY_KEYS, "The model has no rotary embeddings.")
