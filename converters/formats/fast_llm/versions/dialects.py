"""This module lists the fields that each target version has. A native field that is not listed here is one that the
version lacks.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from blockport.model import config as native
from blockport.model.config import initialization as init
from blockport.model.config import normalization as norm
from blockport.model.config import rotary, vision
from blockport.model.config.base import Config

OLD_LOSS_KEYS = (
    "cross_entropy_implementation",
    "logit_z_loss",
    "language_model_loss_factor",
    "distillation_model",
    "distillation_loss_factor",
    "distillation_loss_implementation",
    "teacher_softmax_temperature",
    "enable_dpo",
    "dpo_beta",
    "dpo_reference_model",
)

EXTRA_KEYS = frozenset(
    {
        *OLD_LOSS_KEYS,
        *("losses", "loss_implementation", "loss_logits_scale", "cross_entropy_splits", "distillation_loss_weight"),
        *("activation_distillation_factor", "use_megatron_initialization", "sequence_first", "peft", "apply_peft"),
        *("vocab_parallel", "cross_document_attention", "cross_document_position_embeddings", "use_flash_attention"),
        *("implementation", "recompute_level", "dropless", "dropless_dynamic_shape"),
        *("sampling_strategy", "predefined_layouts", "predefined_layout_probabilities", "seed_shift"),
    }
)
"""The native model has no use for these Fast-LLM settings, so they are carried beside it."""


@dataclass(frozen=True)
class Dialect:
    name: str
    fields: Mapping[type[Config], str]

    def fields_of(self, section: Config) -> set[str] | None:
        return set(self.fields[type(section)].split()) if type(section) in self.fields else None


def _extend(fields: Mapping[type[Config], str], more: Mapping[type[Config], str]) -> dict[type[Config], str]:
    return {kind: f"{fields.get(kind, '')} {more.get(kind, '')}" for kind in {*fields, *more}}


_WEIGHTED_NORM = "type lr_scale epsilon zero_centered weight implementation"
_STRETCHED = "type theta scale_factor original_context_length"
_MLP = "type lr_scale intermediate_size gated activation add_linear_biases layer_1 layer_2 recompute_level"
_SSM = "type lr_scale d_inner state_size add_linear_biases convolution_layer z_layer x_layer output_layer d_weight"
_DELTA = "type lr_scale normalization convolution_layer dt_bias_weight a_log_weight"

_COMMON: dict[type[Config], str] = {
    native.ModelConfig: "hidden_size embeddings blocks block_pattern num_blocks prediction_blocks head "
    "tied_embedding_weight peft use_megatron_initialization",
    native.EmbeddingsConfig: "lr_scale vocab_size word_embeddings position_embeddings num_position_embeddings dropout "
    "full_precision_residual vocab_parallel",
    native.HeadConfig: "lr_scale normalization output_weight logits_scale_factor prediction_loss_coefficient "
    "cross_entropy_splits",
    native.BlockConfig: "lr_scale mixer mlp normalization dropout",
    native.AttentionConfig: "type lr_scale heads head_groups head_size add_linear_biases rotary window_size dropout "
    "softmax_scale_power query_layer key_layer value_layer dense_layer use_flash_attention",
    native.Mamba2Config: f"{_SSM} d_xb dt_rank repeat_kv_before_conv b_layer c_layer dt_input_layer dt_layer "
    "a_log_weight",
    native.MLPConfig: _MLP,
    native.MoEConfig: f"{_MLP} experts shared_experts experts_per_token routing router auxiliary_loss_coefficient "
    "z_loss_coefficient jitter_eps dropless_dynamic_shape",
    native.ParameterConfig: "initialization lr_scale",
    native.OptionalParameterConfig: "initialization lr_scale enabled",
    native.LinearConfig: "lr_scale weight apply_peft",
    native.AffineLinearConfig: "lr_scale weight bias apply_peft",
    native.CausalConv1dConfig: "lr_scale weight bias kernel_size activation",
    norm.NoNormalizationConfig: "type lr_scale",
    norm.RMSNormConfig: _WEIGHTED_NORM,
    norm.LayerNormConfig: f"{_WEIGHTED_NORM} bias",
    rotary.NoRotaryConfig: "type",
    rotary.DefaultRotaryConfig: "type theta",
    rotary.Llama3RotaryConfig: f"{_STRETCHED} low_frequency_factor high_frequency_factor",
    rotary.YarnRotaryConfig: f"{_STRETCHED} beta_fast beta_slow attention_factor",
    init.FillInitialization: "type value",
    init.NormalInitialization: "type std mean min max",
    init.UniformInitialization: "type scale mean",
    init.MambaDtBiasInitialization: "type min_step_size max_step_size floor",
}

V0_3 = Dialect(
    "Fast-LLM 0.3.0",
    _extend(
        _COMMON,
        {
            native.ModelConfig: "sequence_first",
            native.HeadConfig: " ".join(OLD_LOSS_KEYS),
            native.MoEConfig: "dropless",
            native.MambaConfig: f"{_SSM} dt_rank dt_layer a_log_weight x_projection_layer",
            native.DiscreteMamba2Config: f"{_SSM} n_qk_heads n_v_heads chunk_size b_layer c_layer",
        },
    ),
)

SPLIT = Dialect("Fast-LLM 0.2", V0_3.fields)

V0_4 = Dialect(
    "Fast-LLM 0.4",
    _extend(
        _COMMON,
        {
            native.ModelConfig: "lr_scale vision_encoder",
            native.VisionEncoderConfig: "lr_scale hidden_size embeddings blocks block_pattern num_blocks adapter "
            "image_token_index normalization",
            vision.PatchEmbeddingsConfig: "lr_scale patch_height patch_width patch_embeddings normalization "
            "full_precision_residual",
            vision.ImageNormalizationConfig: "scale mean std",
            rotary.Rotary2DConfig: "type theta",
            native.EmbeddingsConfig: "embedding_scale",
            native.HeadConfig: "final_logit_softcap losses loss_implementation loss_logits_scale",
            native.BlockConfig: "pre_mixer_normalization pre_mlp_normalization post_mixer_normalization "
            "post_mlp_normalization output_scale distillation_model distillation_loss_weight",
            native.AttentionConfig: "query_norm key_norm value_norm shared_key_value implementation causal",
            native.Mamba2Config: "cross_document_attention",
            native.GatedDeltaNetConfig: f"{_DELTA} key_heads value_heads key_head_dim value_head_dim "
            "qkv_projection_layer ba_projection_layer output_layer",
            native.KimiDeltaAttentionConfig: f"{_DELTA} heads head_dim "
            + " ".join(
                f"{part}_projection_layer" for part in ["q", "k", "v", "f_a", "f_b", "g_a", "g_b", "beta", "output"]
            ),
            native.StochasticMixerConfig: "type lr_scale mixers main_mixer_name sampling_weights sampling_strategy "
            "predefined_layouts predefined_layout_probabilities seed_shift",
            native.MLPConfig: "pre_norm post_norm",
            native.MoEConfig: "pre_norm post_norm implementation router_normalization router_input_scale router_scale "
            "router_per_expert_scale",
            native.HybridMoEConfig: "type lr_scale dense routed pre_norm post_norm",
            native.ParameterConfig: "weight_decay",
            native.OptionalParameterConfig: "weight_decay",
            norm.FixedRMSNormConfig: "type lr_scale epsilon",
            norm.GatedRMSNormConfig: f"{_WEIGHTED_NORM} activation",
            rotary.ProportionalRotaryConfig: "type theta partial_rotary_factor",
        },
    ),
)
