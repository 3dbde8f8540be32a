"""LFM2 mixes gated short convolutions with attention. Its sparse variant has experts after the first few layers."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from blockport.converters.formats.huggingface.templates import layouts, parts, rotary
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Keys, Place, Setting, Template, key
from blockport.converters.formats.huggingface.templates.layouts import Layout
from blockport.converters.formats.huggingface.templates.tensors import GATE, STACKED, UP, Module, Names, under
from blockport.model.config import AttentionConfig, ModelConfig

_THETA, _CONTEXT, _DEPTH = 1e6, 128000, 32
_NORM = parts.rms_norm("norm_eps", 1e-5)
_BIAS = key("conv_bias", False)
_MIXERS: dict[str, Template] = {
    "attention": parts.attention(
        32, 8, rotary=rotary.rotary(_THETA, _CONTEXT), query_norm=_NORM, key_norm=_NORM, dropout=0.0
    ),
    "convolution": {
        "type": "gated_convolution",
        **parts.biases(("b", "c", "x", "output"), _BIAS),
        "convolution_layer": {"kernel_size": key("conv_L_cache", 3), "activation": "identity", "bias.enabled": _BIAS},
    },
}
_WORDS = {"full_attention": "attention", "conv": "convolution"}
_LISTED = layouts.listed("layer_types", _WORDS, lambda _, count: ["attention"] * count, _DEPTH)
_INDEXED = layouts.indexed("full_attn_idxs", "attention", "convolution", _DEPTH)


def _read_layout(keys: Keys) -> list[str]:
    with keys.checking():
        keys.require("theta", keys.get("rope_theta", _THETA), "transformers 4 would obey it, and 5 would not")
    by_index = keys.get("layer_types") is None and keys.get("full_attn_idxs") is not None
    return (_INDEXED if by_index else _LISTED).read(keys)


def _read_width(keys: Keys) -> int:
    """Compute the MLP's width. By default the config states one and a half times that, before rounding."""
    width = keys.count("block_ff_dim" if keys.get("block_ff_dim") is not None else "intermediate_size", 12288)
    if not key("block_auto_adjust_ff_dim", True).read(keys):
        return width
    width = 2 * width // 3
    if key("block_ffn_dim_multiplier", 1.0, nullable=True).read(keys) is None:
        return width
    width = int(keys.positive("block_ffn_dim_multiplier", 1.0) * width)
    return parts.round_up(width, keys.count("block_multiple_of", 256))


def _write_width(place: Place) -> dict[str, Any]:
    return {"intermediate_size": place.value, "block_ff_dim": place.value, "block_auto_adjust_ff_dim": False}


def _has_query_norms(config: ModelConfig) -> Iterator[str]:
    for name, block in config.blocks.items():
        if isinstance(block.mixer, AttentionConfig) and block.mixer.query_norm is None:
            yield f"blocks.{name}.mixer.query_norm is none, where this type has rms_norm"


_GLU: Module = {"w1": GATE, "w3": UP, "w2": "layer_2"}
_ROUTER: Module = {"gate": "router", "expert_bias": "router_selection_bias"}
_ATTENTION: Module = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "dense",
    "q_layernorm": "query_norm",
    "k_layernorm": "key_norm",
}
_CONVOLUTION: Module = {
    "in_proj": ("in_proj.b", "in_proj.c", "in_proj.x"),
    "conv": "convolution",
    "out_proj": "out_proj",
}
_NAMES = Names(
    {
        "attention": under("self_attn", _ATTENTION),
        "gated_convolution": under("conv", _CONVOLUTION),
        "mlp": under("feed_forward", _GLU),
        "moe": under("feed_forward", {**_ROUTER, **under("experts.{e}", _GLU)}),
    },
    final_norm="embedding_norm",
    norms=("operator_norm", "ffn_norm"),
)
_MLP = parts.mlp(0, activation="silu", intermediate_size=Setting(_read_width, _write_width))

LFM2 = Family(
    name="lfm2",
    architecture="Lfm2ForCausalLM",
    model=model(2560, 65536, tied=True),
    norm=_NORM,
    blocks={name: {"mixer": mixer, "mlp": _MLP} for name, mixer in _MIXERS.items()},
    layout=Layout(_read_layout, _LISTED.write),
    spellings=(_NAMES,),
    aliases={"tie_embedding": "tie_word_embeddings"},
    token_ids=(1, 2, 0),
    context_length=_CONTEXT,
    written={"block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    cache_needs_attention=True,
    screen=_has_query_norms,
)

_SPARSE = "_experts"


def _read_sparse_layout(keys: Keys) -> list[str]:
    if keys.get("layer_types") is None:
        raise keys.refuse("layer_types", "this key is required", "Add it, with conv or full_attention for each layer")
    dense = keys.count("num_dense_layers", 2, least=0)
    return [name + _SPARSE * (index >= dense) for index, name in enumerate(_LISTED.read(keys))]


def _write_sparse_layout(layers: list[str]) -> dict[str, Any]:
    dense = list(takewhile(lambda name: not name.endswith(_SPARSE), layers))
    return {**_LISTED.write([name.removesuffix(_SPARSE) for name in layers]), "num_dense_layers": len(dense)}


_NORMALIZED = key("norm_topk_prob", True)
_MLPS: dict[str, Template] = {
    "": parts.mlp(7168, activation="silu"),
    _SPARSE: {
        "type": "moe",
        "intermediate_size": key("moe_intermediate_size", 1792),
        "gated": True,
        "activation": "silu",
        "experts": key("num_experts", 32),
        "experts_per_token": key("num_experts_per_tok", 4),
        "routing": "sigmoid",
        "normalize_weights": _NORMALIZED,
        "weight_sum_epsilon": Setting(lambda keys: 1e-6 if _NORMALIZED.read(keys) else None, lambda _: {}),
        "routed_scale": key("routed_scaling_factor", 1.0),
        "router_selection_bias.enabled": key("use_expert_bias", True),
    },
}
LFM2_MOE = replace(
    LFM2,
    name="lfm2_moe",
    architecture="Lfm2MoeForCausalLM",
    model=model(2048, 65536, tied=True),
    blocks={name + end: {"mixer": mixer, "mlp": mlp} for name, mixer in _MIXERS.items() for end, mlp in _MLPS.items()},
    layout=Layout(_read_sparse_layout, _write_sparse_layout),
    spellings=(_NAMES, _NAMES.with_modules(moe=under("feed_forward", {**_ROUTER, **STACKED}))),
    written={},
)
