"""These are Qwen3 with experts, and the Qwen hybrids, which mix gated delta net with gated attention."""

from dataclasses import replace
from typing import Any

from blockport.converters.formats.huggingface.families.attention import LLAMA_NAMES, attention_needs, qwen_window
from blockport.converters.formats.huggingface.templates import layouts, parts
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Choice, Keys, Place, Setting, Template, key
from blockport.converters.formats.huggingface.templates.layouts import Layout
from blockport.converters.formats.huggingface.templates.rotary import KIND, rotary, templates
from blockport.converters.formats.huggingface.templates.tensors import (
    ATTENTION,
    GLU,
    STACKED,
    Module,
    Names,
    Rows,
    by_head,
    runs,
    same,
    under,
    under_mtp,
)
from blockport.model.config import AttentionConfig, GatedDeltaNetConfig

_CONTEXT = 32768
_NORM = parts.rms_norm("rms_norm_eps", 1e-6)
_CENTRED_NORM = {**_NORM, "zero_centered": True}
_BIAS = key("attention_bias", False)


def _experts(size: int, count: int, per_token: int, normalize: Setting | bool) -> Template:
    return {
        **parts.experts(size, key("num_experts", count), "softmax"),
        "intermediate_size": key("moe_intermediate_size", size),
        "experts_per_token": key("num_experts_per_tok", per_token),
        "normalize_weights": normalize,
    }


def _normalized(default: bool) -> Setting:
    """`aux_loss` routing is a softmax whose chosen weights are normalised."""
    return Setting(
        key("norm_topk_prob", default).read,
        lambda place: {"norm_topk_prob": place.value or place.section["routing"] == "aux_loss"},
    )


def _some_sparse(mixers: Layout, usual_experts: int) -> Layout:
    """Every `decoder_sparse_step`-th layer has experts, unless it is among `mlp_only_layers`."""

    def sparse(keys: Keys, count: int) -> list[bool]:
        dense, step = layouts.places(keys, "mlp_only_layers"), keys.count("decoder_sparse_step", 1)
        has_experts = keys.count("num_experts", usual_experts, least=0) > 0
        return [has_experts and index not in dense and (index + 1) % step == 0 for index in range(count)]

    def write(marks: list[bool]) -> dict[str, Any]:
        step = marks.index(True) + 1 if any(marks) else 1
        if any(mark != ((index + 1) % step == 0) for index, mark in enumerate(marks)):
            step = 1
        dense = [index for index, mark in enumerate(marks) if not mark and (index + 1) % step == 0]
        return {"decoder_sparse_step": step, "mlp_only_layers": dense}

    return layouts.with_experts(mixers, sparse, write)


def _both_expert_spellings(names: Names) -> tuple[Names, ...]:
    forms = (under("experts.{e}", GLU), STACKED)
    return tuple(names.with_modules(moe=under("mlp", {"gate": "router", **form})) for form in forms)


def _write_window(place: Place) -> dict[str, Any]:
    return {"use_sliding_window": True, "sliding_window": place.value} if place.value else {}


QWEN3_MOE = Family(
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    model=model(2048, 151936),
    norm=_NORM,
    blocks=parts.with_and_without_experts(
        {
            "attention": parts.attention(
                32,
                4,
                _BIAS,
                rotary=rotary(context=_CONTEXT),
                window_size=Setting(qwen_window, _write_window),
                query_norm=_NORM,
                key_norm=_NORM,
            )
        },
        parts.mlp(6144),
        _experts(768, 128, 8, _normalized(False)),
    ),
    layout=_some_sparse(layouts.uniform("attention", 24), 128),
    spellings=_both_expert_spellings(LLAMA_NAMES),
    aliases={"num_local_experts": "num_experts"},
    token_ids=(None, None, None),
    context_length=_CONTEXT,
    screen=attention_needs("query_norm", "qwen3_moe"),
)

GATED_DELTA_NET: Template = {
    "type": "gdn",
    "key_heads": key("linear_num_key_heads", 16),
    "value_heads": key("linear_num_value_heads", 32),
    "key_head_dim": key("linear_key_head_dim", 128),
    "value_head_dim": key("linear_value_head_dim", 128),
    "convolution_layer": {"kernel_size": key("linear_conv_kernel_dim", 4), "activation": parts.activation()},
    "normalization.epsilon": _NORM["epsilon"],
}


def _read_rotated_share(keys: Keys) -> float:
    """The key of transformers 5, which `respell` calls `rotated_share`, comes before that of version 4."""
    if "rotated_share" in keys:
        keys.drop("partial_rotary_factor", "The nested key states it.")
        return keys.positive("rotated_share", 1)
    return keys.positive("partial_rotary_factor", 1) if "partial_rotary_factor" in keys else 0.25


def _hybrid_mixers(head_groups: int) -> dict[str, Template]:
    share = Setting(_read_rotated_share, lambda place: {"partial_rotary_factor": place.value})
    rotaries = {kind: {**each, "rotated_share": share} for kind, each in templates(1e4, _CONTEXT).items()}
    attention = parts.attention(
        16,
        head_groups,
        _BIAS,
        head_size=key("head_dim", 256),
        rotary=Choice(KIND, rotaries),
        query_norm=_CENTRED_NORM,
        key_norm=_CENTRED_NORM,
        **parts.biases(["output_gate"], _BIAS),
    )
    return {"attention": attention, "gdn": GATED_DELTA_NET}


def _hybrid_layout(depth: int) -> Layout:
    def every_few(keys: Keys, count: int) -> list[str]:
        interval = keys.count("full_attention_interval", 4)
        return ["gdn" if (index + 1) % interval else "attention" for index in range(count)]

    return layouts.listed("layer_types", layouts.linear_or_full("gdn", "attention"), every_few, depth)


def _with_shared_expert(routed: Template) -> Template:
    shared = parts.mlp(0, intermediate_size=key("shared_expert_intermediate_size", 512))
    return {"type": "hybrid_moe", "dense": {**shared, **parts.biases(["output_gate"], False)}, "routed": routed}


def _gated_attention(mixer: AttentionConfig) -> Module:
    """`q_proj` holds the queries of each head, and then its gate."""
    rows = [Rows(name, 0, mixer.widths[0]) for name in ("query", "output_gate")]
    return under("self_attn", {**ATTENTION, "q_proj": by_head(mixer.heads, rows)})


def delta_rows(mixer: GatedDeltaNetConfig) -> list[Rows]:
    """List the rows of the queries, the keys, the values, the gate z, beta and the decay."""
    inputs = runs("in_proj_qkvz", mixer.keys, mixer.keys, mixer.values, mixer.values)
    return [*inputs, *runs("in_proj_ba", mixer.value_heads, mixer.value_heads)]


_DELTA: Module = {"conv1d": "convolution", **same("dt_bias", "A_log", "norm", "out_proj")}


def _delta_by_key_head(mixer: GatedDeltaNetConfig) -> Module:
    *qkvz, b, a = delta_rows(mixer)
    fused = {"in_proj_qkvz": by_head(mixer.key_heads, qkvz), "in_proj_ba": by_head(mixer.key_heads, [b, a])}
    return under("linear_attn", {**fused, **_DELTA})


def _delta_by_part(mixer: GatedDeltaNetConfig) -> Module:
    q, k, v, z, b, a = delta_rows(mixer)
    return under("linear_attn", {"in_proj_qkv": (q, k, v), "in_proj_z": z, "in_proj_b": b, "in_proj_a": a, **_DELTA})


_HYBRID_NAMES = LLAMA_NAMES.with_modules(
    attention=_gated_attention,
    shared=under("mlp", {**under("shared_expert", GLU), "shared_expert_gate": "output_gate"}),
)

QWEN3_NEXT = Family(
    name="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    model=model(2048, 151936),
    norm=_CENTRED_NORM,
    blocks=parts.with_and_without_experts(
        _hybrid_mixers(2), parts.mlp(5632), _with_shared_expert(_experts(512, 512, 10, _normalized(True)))
    ),
    layout=_some_sparse(_hybrid_layout(48), 512),
    spellings=_both_expert_spellings(_HYBRID_NAMES.with_modules(gdn=_delta_by_key_head)),
    token_ids=(None, None, None),
    context_length=_CONTEXT,
    cache_needs_attention=True,
    screen=attention_needs("output_gate_layer", "this type"),
    skipped_heads=under_mtp,
)

_TEXT_NAMES = _HYBRID_NAMES.with_modules(gdn=_delta_by_part)
# transformers keeps the names of the vision-language model when it saves a text model that it loaded from one.
_QWEN3_5_NAMES = (_TEXT_NAMES, _TEXT_NAMES.but(root="model.language_model.", label="language_model"))

QWEN3_5 = replace(
    QWEN3_NEXT,
    name="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    model=model(4096, 248320),
    blocks={name: {"mixer": mixer, "mlp": parts.mlp(12288)} for name, mixer in _hybrid_mixers(4).items()},
    layout=_hybrid_layout(32),
    spellings=_QWEN3_5_NAMES,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    name="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    model=model(2048, 248320),
    blocks={
        name: {"mixer": mixer, "mlp": _with_shared_expert(_experts(512, 256, 8, normalize=True))}
        for name, mixer in _hybrid_mixers(2).items()
    },
    layout=_hybrid_layout(40),
    spellings=tuple(spelling for names in _QWEN3_5_NAMES for spelling in _both_expert_spellings(names)),
)
