"""These are the stock types that have state-space layers, alone or beside attention."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from blockport.converters.formats.huggingface.families.attention import LLAMA_NAMES, attentions
from blockport.converters.formats.huggingface.templates import layouts, parts, rotary, tensors
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Choice, Keys, Place, Setting, Template, key, named
from blockport.converters.formats.huggingface.templates.layouts import DEPTH, Layout
from blockport.converters.formats.huggingface.templates.parts import activation, attention, expanded, mlp, rms_norm
from blockport.converters.formats.huggingface.templates.tensors import GLU, STACKED, Names, under
from blockport.model.config import ModelConfig, SSDConfig
from blockport.model.config.section import known

BACKBONE = Names(
    {"mamba": under("mixer", tensors.MAMBA_1), "ssd": under("mixer", tensors.SSD)},
    root="backbone.",
    embeddings="embeddings",
    final_norm="norm_f",
    norms=("norm", "norm"),
)
_BACKBONE_NORM = rms_norm("layer_norm_epsilon", 1e-5)
_BIASES = key("use_bias", False), key("use_conv_bias", True)
_HYBRID_BIASES = key("mamba_proj_bias", False), key("mamba_conv_bias", True)
_FP32_RESIDUAL = {"embeddings.full_precision_residual": key("residual_in_fp32", True)}
# With any other activation, the kernels and the plain code of transformers gate Mamba 1 differently.
_ONLY_SILU = named("hidden_act", "silu", {"silu": "silu", "swish": "silu"})


def _ssds(config: ModelConfig) -> list[SSDConfig]:
    return [block.mixer for block in config.blocks.values() if isinstance(block.mixer, SSDConfig)]


def _grouped_norm(config: ModelConfig) -> Iterator[str]:
    if any(mixer.head_groups > 1 for mixer in _ssds(config)):
        yield (
            "This model has Mamba-2 layers with several groups. transformers 4.57 normalises them as one and gives "
            "other logits, so load it with transformers 5."
        )


def _hybrid_caveats(config: ModelConfig) -> Iterator[str]:
    yield from _grouped_norm(config)
    if any(mixer.min_step_size or mixer.max_step_size for mixer in _ssds(config)):
        yield "transformers 4.57 ignores time_step_limit in this type, so load the model with transformers 5."


def _heads_fill_width(config: ModelConfig) -> Iterator[str]:
    if any(mixer.heads * known(mixer.head_size) != config.hidden_size for mixer in attentions(config)):
        yield "head_size is not hidden_size / heads, which transformers 4.57 assumes in this type"


def _half_rotated(config: ModelConfig) -> Iterator[str]:
    if any(getattr(mixer.rotary, "rotated_share", 0.5) != 0.5 for mixer in attentions(config)):
        yield "rotary.rotated_share is not 0.5, which transformers 4.57 assumes in this type"


_EXPAND = expanded("expand", 768)


def _mamba_width(keys: Keys) -> int:
    with keys.checking() if keys.get("intermediate_size") is not None else nullcontext():
        usual = _EXPAND.read(keys)
        keys.log.drop(keys.sources("expand"), "intermediate_size is given, and overrides it.")
    return keys.count("intermediate_size", usual)


_MAMBA_MIXER = parts.mamba_1(
    *_BIASES,
    d_inner=Setting(
        _mamba_width,
        lambda place: {**_EXPAND.write(place), "intermediate_size": place.value},
    ),
    state_size=key("state_size", 16),
    dt_rank=parts.step_rank("time_step_rank"),
    convolution_layer={"kernel_size": key("conv_kernel", 4), "activation": _ONLY_SILU},
)
MAMBA = Family(
    name="mamba",
    architecture="MambaForCausalLM",
    model={**model(768, 50280, tied=True), **_FP32_RESIDUAL},
    norm=_BACKBONE_NORM,
    blocks={"mamba": {"mixer": _MAMBA_MIXER}},
    layout=layouts.uniform("mamba", 32),
    spellings=(BACKBONE,),
    token_ids=(0, 0, 0),
)

_WEIGHTLESS = {"type": "fixed_rms_norm", "epsilon": key("mixer_rms_eps", 1e-6)}
_INNER_NORMS = ("dt_norm", "b_norm", "c_norm")
FALCON_MAMBA = replace(
    MAMBA,
    name="falcon_mamba",
    architecture="FalconMambaForCausalLM",
    blocks={"mamba": {"mixer": {**_MAMBA_MIXER, **dict.fromkeys(_INNER_NORMS, _WEIGHTLESS)}}},
)

_MAMBA2_INNER = expanded("expand", 4096)
MAMBA2 = Family(
    name="mamba2",
    architecture="Mamba2ForCausalLM",
    model={**model(4096, 32768), **_FP32_RESIDUAL},
    norm=_BACKBONE_NORM,
    blocks={
        "mamba": {
            "mixer": parts.ssd(
                *_BIASES,
                d_inner=_MAMBA2_INNER,
                head_size=parts.ssd_head_size("head_dim", 64, "num_heads", 128, _MAMBA2_INNER),
                head_groups=key("n_groups", 8),
                state_size=key("state_size", 128),
                chunk_size=key("chunk_size", 256),
                normalization=_BACKBONE_NORM,
                convolution_layer={"kernel_size": key("conv_kernel", 4), "activation": activation()},
                **parts.step_limits("time_step_limit"),
            )
        }
    },
    layout=layouts.uniform("mamba", 64),
    spellings=(BACKBONE,),
    token_ids=(0, 2, 1),
    caveats=_grouped_norm,
)


def _read_jamba_layout(keys: Keys) -> list[str]:
    count = layouts.depth(keys, 32)
    several = keys.count("num_experts", 16) > 1
    attends = layouts.periodic(keys, "attn_layer", 8, 4, count)
    sparse = layouts.periodic(keys, "expert_layer", 2, 1, count)
    return [
        ("attention" if attends[index] else "mamba") + ("_experts" if several and sparse[index] else "")
        for index in range(count)
    ]


def _write_jamba_layout(layers: list[str]) -> dict[str, Any]:
    sparse = [name.endswith("_experts") for name in layers]
    return {
        DEPTH: len(layers),
        **layouts.period_of("attn_layer", [name.startswith("attention") for name in layers]),
        **layouts.period_of("expert_layer", sparse),
        **({} if any(sparse) else {"num_experts": 1, "num_experts_per_tok": 1}),
    }


_HYBRID_INNER = expanded("mamba_expand", 4096)
_JAMBA_NORM = rms_norm("rms_norm_eps", 1e-6)
_JAMBA_NAMES = LLAMA_NAMES.but(
    final_norm="final_layernorm", norms=("input_layernorm", "pre_ff_layernorm")
).with_modules(
    mamba=under("mamba", {**tensors.MAMBA_1, **{f"{part}_layernorm": f"{part}_norm" for part in ("dt", "b", "c")}}),
    ssd=under("mamba", tensors.SSD),
    mlp=under("feed_forward", GLU),
    moe=under("feed_forward", {"router": "router", **under("experts.{e}", GLU)}),
)
JAMBA = Family(
    name="jamba",
    architecture="JambaForCausalLM",
    model=model(4096, 65536),
    norm=_JAMBA_NORM,
    blocks=parts.with_and_without_experts(
        {
            "attention": attention(32, 8),
            "mamba": parts.mamba_1(
                *_HYBRID_BIASES,
                d_inner=_HYBRID_INNER,
                state_size=key("mamba_d_state", 16),
                dt_rank=parts.step_rank("mamba_dt_rank"),
                convolution_layer={"kernel_size": key("mamba_d_conv", 4), "activation": _ONLY_SILU},
                **dict.fromkeys(_INNER_NORMS, _JAMBA_NORM),
            ),
        },
        mlp(14336),
        parts.experts(14336, key("num_experts", 16), "softmax"),
    ),
    layout=Layout(_read_jamba_layout, _write_jamba_layout),
    spellings=(_JAMBA_NAMES, _JAMBA_NAMES.with_modules(moe=under("feed_forward", {"router": "router", **STACKED}))),
    aliases={"num_local_experts": "num_experts"},
    token_ids=(1, 2, 0),
    context_length=262144,
    written={"use_mamba_kernels": False},  # Version 4 otherwise refuses to run without CUDA.
    cache_needs_attention=True,
    limits=_heads_fill_width,
)


def _hybrid_ssd(norm: Template) -> Template:
    return parts.ssd(
        *_HYBRID_BIASES,
        d_inner=_HYBRID_INNER,
        head_size=parts.ssd_head_size("mamba_d_head", None, "mamba_n_heads", 128, _HYBRID_INNER),
        head_groups=key("mamba_n_groups", 1),
        state_size=key("mamba_d_state", 256),
        chunk_size=key("mamba_chunk_size", 256),
        normalization=norm,
        convolution_layer={"kernel_size": key("mamba_d_conv", 4), "activation": activation()},
        **parts.step_limits("time_step_limit"),
    )


_ATTENTION_BIAS = key("attention_bias", False)
_BAMBA_NORM = rms_norm("rms_norm_eps", 1e-5)
_BAMBA_MLP = mlp(14336, key("mlp_bias", False))
# Both hybrids check their Mamba sizes even if no layer has one, and one head fits any width.
_ANY_WIDTH = {"mamba_n_heads": 1}
BAMBA = Family(
    name="bamba",
    architecture="BambaForCausalLM",
    model=model(4096, 128000),
    norm=_BAMBA_NORM,
    blocks={
        "attention": {
            "mixer": attention(32, 8, _ATTENTION_BIAS, rotary=rotary.rotary(context=262144, share=0.5)),
            "mlp": _BAMBA_MLP,
        },
        "mamba": {"mixer": _hybrid_ssd(_BAMBA_NORM), "mlp": _BAMBA_MLP},
    },
    layout=layouts.indexed("attn_layer_indices", "attention", "mamba", 32),
    spellings=(_JAMBA_NAMES,),
    token_ids=(1, 2, 0),
    context_length=262144,
    written=_ANY_WIDTH,
    cache_needs_attention=True,
    limits=_half_rotated,
    caveats=_hybrid_caveats,
)

_MIXER_WORDS = {"mamba": "mamba", "attention": "attention", "linear_attention": "mamba", "full_attention": "attention"}
_GRANITE_MIXERS = layouts.listed("layer_types", _MIXER_WORDS, lambda _, count: ["mamba"] * count, 32)


def _read_granite_layout(keys: Keys) -> list[str]:
    ending = "_experts" if keys.count("num_local_experts", 8, least=0) else ""
    return [name + ending for name in _GRANITE_MIXERS.read(keys)]


def _write_granite_layout(layers: list[str]) -> dict[str, Any]:
    dense = {} if layers[0].endswith("_experts") else {"num_local_experts": 0}
    return {**_GRANITE_MIXERS.write([name.removesuffix("_experts") for name in layers]), **dense}


def _write_positions(place: Place) -> dict[str, Any]:
    if place.value == "none":
        return {"position_embedding_type": "nope"}
    return {"position_embedding_type": "rope", **rotary.KIND.write(place)}


def tidy(value: float) -> float:
    """Round away the error in the last digits that dividing or taking a power leaves."""
    return float(f"{value:.14g}")


def _write_score_scale(place: Place) -> dict[str, Any]:
    usual = place.section["head_size"] ** -place.section["softmax_scale_power"]
    return {"attention_multiplier": place.value or tidy(usual)}


_GRANITE_ROTARY = Choice(
    Setting(
        lambda keys: rotary.KIND.read(keys) if keys.get("position_embedding_type") == "rope" else "none",
        _write_positions,
    ),
    {"none": {}, **rotary.templates(1e4, 2048)},
)
_GRANITE_SCALE = Setting(key("attention_multiplier", 1.0).read, _write_score_scale)
_GRANITE_MLP = mlp(0, intermediate_size=key("shared_intermediate_size", 1024))
_GRANITE_LINEARS = {"input_linear": "layer_1", "output_linear": "layer_2"}
_GRANITE_NAMES = LLAMA_NAMES.with_modules(
    ssd=under("mamba", tensors.SSD),
    mlp=under("shared_mlp", _GRANITE_LINEARS),
    moe=under("block_sparse_moe", {"router.layer": "router", **_GRANITE_LINEARS}),
)
GRANITE = Family(
    name="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    model={
        **model(4096, 32000),
        "embeddings.embedding_scale": key("embedding_multiplier", 1.0),
        "head.logits_scale_factor": Setting(
            lambda keys: 1 / keys.positive("logits_scaling", 1.0),
            lambda place: {"logits_scaling": tidy(1 / (place.value or 1))},
        ),
    },
    norm=_JAMBA_NORM,
    blocks=parts.with_and_without_experts(
        {
            "attention": attention(32, None, _ATTENTION_BIAS, rotary=_GRANITE_ROTARY, softmax_scale=_GRANITE_SCALE),
            "mamba": _hybrid_ssd(_JAMBA_NORM),
        },
        _GRANITE_MLP,
        {
            "type": "hybrid_moe",
            "dense": _GRANITE_MLP,
            "routed": parts.experts(11008, key("num_local_experts", 8), "aux_loss"),
        },
        residual_scale=key("residual_multiplier", 1.0),
    ),
    layout=Layout(_read_granite_layout, _write_granite_layout),
    spellings=(
        _GRANITE_NAMES,
        _GRANITE_NAMES.with_modules(moe=under("block_sparse_moe", {"router": "router", **STACKED})),
    ),
    aliases={"layers_block_type": "layer_types"},
    context_length=2048,
    written=_ANY_WIDTH,
    cache_needs_attention=True,
    limits=_heads_fill_width,
    caveats=_hybrid_caveats,
)
