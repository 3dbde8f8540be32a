"""These tables map the keys of 0.2 to their places in 0.3. Writing uses them in reverse."""

from blockport.converters.core.draft import Draft
from blockport.converters.formats.fast_llm.versions.dialects import OLD_LOSS_KEYS
from blockport.model.config.base import nearest

MODEL = {
    "vocab_size": "embeddings_layer.vocab_size",
    "max_position_embeddings": "embeddings_layer.num_position_embeddings",
    "use_position_embeddings": "embeddings_layer.position_embeddings.enabled",
    "parallel_embeddings": "embeddings_layer.vocab_parallel",
    "embeddings_lr_scale": "embeddings_layer.lr_scale",
    "tie_word_embeddings": "output_layer.tied_weight",
    "output_lr_scale": "output_layer.output_weight.lr_scale",
    "cross_entropy_impl": "output_layer.cross_entropy_implementation",
    **{
        key: f"output_layer.{key}"
        for key in (
            "prediction_heads",
            "prediction_loss_coefficient",
            "logits_scale_factor",
            "cross_entropy_splits",
            *(key for key in OLD_LOSS_KEYS if key != "cross_entropy_implementation"),
        )
    },
    "sequence_first": "sequence_first",
    "use_megatron_initialization": "use_megatron_initialization",
}

ATTENTION = {
    "num_attention_heads": "heads",
    "head_groups": "head_groups",
    "kv_channels": "head_size",
    "rotary": "rotary",
    "window_size": "window_size",
    "attention_softmax_scale_power": "softmax_scale_power",
    "attention_dropout": "dropout",
    "use_flash_attention": "use_flash_attention",
    "attention_lr_scale": "lr_scale",
}

MLP = {
    "ffn_hidden_size": "intermediate_size",
    "gated": "gated",
    "activation_type": "activation",
    "mlp_recompute_level": "recompute_level",
}

EXPERTS = {
    "num_experts": "experts",
    "num_shared_experts": "shared_experts",
    "num_experts_per_token": "experts_per_token",
    "expert_routing_type": "routing",
    "expert_auxiliary_loss_coefficient": "auxiliary_loss_coefficient",
    "expert_z_loss_coefficient": "z_loss_coefficient",
    "moe_jitter_eps": "jitter_eps",
    "dropless_moe": "dropless",
    "dropless_dynamic_shape": "dropless_dynamic_shape",
    "router_lr_scale": "router.lr_scale",
}

DT_BIAS = {"dt_min": "min_step_size", "dt_max": "max_step_size", "dt_init_floor": "floor"}

MIXER_TYPES = {"t": "attention", "m": "mamba", "m2": "mamba_2", "m2d": "discrete_mamba_2"}

INIT_SUFFIXES = {
    "_qkv": "mixer.query_layer",
    "_attn_proj": "mixer.dense_layer",
    "_mlp_1": "mlp.layer_1",
    "_mlp_2": "mlp.layer_2",
}
"""This names the layer that `init_method_std`, `_min` and `_max` reach with each suffix."""

DEPTH_SCALED = ("_attn_proj", "_mlp_2")
"""These default to `init_method_std` over the root of twice the depth."""


def refuse_unknown(section: Draft, known: set[str]) -> None:
    for key in section:
        if key not in known:
            raise section.refuse(
                key, f"unknown key; the nearest valid one is `{nearest(key, known)}`", "Rename or remove it"
            )
