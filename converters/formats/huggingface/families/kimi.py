"""Kimi Linear has the layers of DeepSeek-V3, without rotary embeddings, among Kimi delta attention."""

from dataclasses import dataclass
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.formats.huggingface.families.attention import MIXTRAL_EXPERTS
from blockport.converters.formats.huggingface.families.deepseek import (
    after_dense_layers,
    blocks_of,
    groups_of_two,
    latent_attention,
    names_with_experts,
    only,
    shared_or_not,
    sigmoid_experts,
    write_dense_layers,
)
from blockport.converters.formats.huggingface.templates import layouts, parts
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Keys, Setting, key
from blockport.converters.formats.huggingface.templates.tensors import GLU, STACKED, Module, Rows, same, under
from blockport.model.config import KimiDeltaAttentionConfig

_NESTED = "linear_attn_config"
_NUMBERED = {"attention": f"{_NESTED}.full_attn_layers", "kda": f"{_NESTED}.kda_layers"}
_KIMI_NORM = parts.rms_norm("rms_norm_eps", 1e-5)


def _kda_size(flat: str, nested: str, default: int) -> Setting:
    """The published key, which is nested, overrides the one that transformers saves. Both are written."""
    nested = f"{_NESTED}.{nested}"
    return Setting(
        lambda keys: keys.count(nested, keys.count(flat, default)),
        lambda place: {flat: place.value, nested: place.value},
    )


def _numbered_mixers(keys: Keys, count: int) -> list[str]:
    """The published config lists the layers of each kind, and counts them from 1."""
    numbers = {kind: layouts.places(keys, name) for kind, name in _NUMBERED.items()}
    if keys.get("layer_types") is not None or any(name not in keys for name in _NUMBERED.values()):
        return ["attention" if index and index % 4 == 0 else "kda" for index in range(count)]
    if sorted(numbers["attention"] + numbers["kda"]) != list(range(1, count + 1)):
        raise keys.refuse(_NUMBERED["kda"], f"expected each layer from 1 to {count} either here or in full_attn_layers")
    return ["kda" if index + 1 in numbers["kda"] else "attention" for index in range(count)]


_KIMI_MIXERS = layouts.listed("layer_types", layouts.linear_or_full("kda", "attention"), _numbered_mixers, 27)
_KIMI_MLPS = layouts.listed(
    "mlp_layer_types",
    {"dense": "dense", "sparse": "sparse"},
    lambda keys, count: ["sparse" if each else "dense" for each in after_dense_layers(keys, count, 1)],
    27,
)


def _write_kimi_mixers(layers: list[str]) -> dict[str, Any]:
    numbers = {name: [at for at, each in enumerate(layers, 1) if each == kind] for kind, name in _NUMBERED.items()}
    return {**_KIMI_MIXERS.write(layers), **numbers}


def _write_kimi_mlps(sparse: list[bool]) -> dict[str, Any]:
    published = write_dense_layers(sparse) if sparse == sorted(sparse) else {}
    return {**_KIMI_MLPS.write(["sparse" if each else "dense" for each in sparse]), **published}


def _read_no_rotary(keys: Keys) -> str:
    keys.require("mla_use_nope", True, "transformers never rotates in this type")
    return "none"


def _kda(mixer: KimiDeltaAttentionConfig, convolutions: Module, decay_prefix: str = "") -> Module:
    decay = {**same("f_a_proj", "f_b_proj", "dt_bias"), "A_log": Rows("A_log", 0, mixer.heads, (1, 1, mixer.heads, 1))}
    return under(
        "self_attn",
        {
            **same("q_proj", "k_proj", "v_proj", "g_a_proj", "g_b_proj", "o_proj"),
            **convolutions,
            **{decay_prefix + name: part for name, part in decay.items()},
            "b_proj": "beta_proj",
            "o_norm": "norm",
        },
    )


_KIMI_NAMES = names_with_experts("block_sparse_moe", MIXTRAL_EXPERTS).with_modules(
    kda=lambda mixer: _kda(mixer, {f"{part}_conv1d": f"{part}_conv" for part in "qkv"})
)


@dataclass(frozen=True, kw_only=True)
class _KimiLinear(Family):
    def read_blocks(self, keys: Keys, native: Draft) -> None:
        super().read_blocks(keys, native)
        keys.require_known(_NESTED, ("num_heads", "head_dim", "short_conv_kernel_size"))


KIMI_LINEAR = _KimiLinear(
    name="kimi_linear",
    architecture="KimiLinearForCausalLM",
    model=model(2304, 163840),
    norm=_KIMI_NORM,
    blocks=blocks_of(
        {
            "attention": latent_attention(
                32, None, rotary={"type": Setting(_read_no_rotary, lambda _: {"mla_use_nope": True})}
            ),
            "kda": {
                "type": "kda",
                "heads": _kda_size("linear_num_heads", "num_heads", 32),
                "head_dim": _kda_size("linear_head_dim", "head_dim", 128),
                "convolution_layer.kernel_size": _kda_size("linear_conv_kernel_dim", "short_conv_kernel_size", 4),
                "convolution_layer.activation": parts.activation(),
                "normalization": {"epsilon": _KIMI_NORM["epsilon"], "activation": "sigmoid"},
            },
        },
        parts.mlp(9216),
        sigmoid_experts(
            1024,
            "num_shared_experts",
            experts=key("num_experts", 256),
            experts_per_token=key("num_experts_per_token", 8),
            routing=only("moe_router_activation_func", "sigmoid", "sigmoid"),
            router_selection_bias={"enabled": True},
            normalize_weights=key("moe_renormalize", True),
            routed_scale=key("routed_scaling_factor", 2.446),
            expert_groups=key("num_expert_group", 1),
            groups_per_token=key("topk_group", 1),
        ),
    ),
    layout=shared_or_not(
        layouts.with_experts(
            layouts.Layout(_KIMI_MIXERS.read, _write_kimi_mixers),
            lambda keys, _: [each == "sparse" for each in _KIMI_MLPS.read(keys)],
            _write_kimi_mlps,
        ),
        "num_shared_experts",
    ),
    spellings=(
        _KIMI_NAMES,
        _KIMI_NAMES.with_modules(mlp=under("block_sparse_moe", GLU)).but(label="saved"),
        names_with_experts("mlp", STACKED).with_modules(
            kda=lambda mixer: _kda(mixer, {"conv1d": ("q_conv", "k_conv", "v_conv")}, "forget_gate.")
        ),
    ),
    aliases={
        "max_position_embeddings": "model_max_length",
        "norm_topk_prob": "moe_renormalize",
        "n_group": "num_expert_group",
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "num_experts_per_token",
        "n_shared_experts": "num_shared_experts",
    },
    token_ids=(163584, 163586, 163839),
    context_key="model_max_length",
    context_length=1048576,
    ties=False,
    cache_needs_attention=True,
    limits=groups_of_two,
)
