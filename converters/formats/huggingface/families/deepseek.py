"""DeepSeek-V3 has latent attention, and experts that a sigmoid weights."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from blockport.converters.formats.huggingface.families.attention import LLAMA_NAMES
from blockport.converters.formats.huggingface.templates import layouts, parts, rotary
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Keys, Place, Setting, Template, key, named
from blockport.converters.formats.huggingface.templates.tensors import GLU, STACKED, Module, Names, under
from blockport.model.config import LatentAttentionConfig, ModelConfig, MoEConfig

_BIAS = key("attention_bias", False)
_ALL_CHANNELS = "rope_scaling.mscale_all_dim"
_FIRST_SPARSE = "first_k_dense_replace"


def _heads(default: int) -> Setting:
    def read(keys: Keys) -> int:
        keys.get("num_key_value_heads")  # Every head has keys and values of its own, whatever this key says.
        return keys.count("num_attention_heads", default)

    return Setting(read, lambda place: dict.fromkeys(("num_attention_heads", "num_key_value_heads"), place.value))


def latent_attention(heads: int, query_rank: int | None, **others: Any) -> Template:
    return {
        "type": "latent_attention",
        "heads": _heads(heads),
        "query_rank": key("q_lora_rank", query_rank, nullable=True),
        "key_value_rank": key("kv_lora_rank", 512),
        "head_size": key("qk_nope_head_dim", 128),
        "shared_key_size": key("qk_rope_head_dim", 64),
        "value_head_size": key("v_head_dim", 128),
        "dropout": parts.dropout("attention_dropout"),
        "normalization": {"type": "rms_norm", "epsilon": 1e-6},
        **parts.biases(("query_down", "key_value_down", "dense"), _BIAS),
        **others,
    }


def sigmoid_experts(size: int, shared_key: str, **routed: Any) -> Template:
    """The shared experts are one MLP, as wide as that many routed experts."""

    def read_width(keys: Keys) -> int:
        with keys.checking():
            width = keys.count("moe_intermediate_size", size)
        return width * keys.count(shared_key, 1)

    def write_width(place: Place) -> dict[str, Any]:
        return {shared_key: max(place.value // place.section["routed"]["intermediate_size"], 1)}

    return {
        "type": "hybrid_moe",
        "dense": {name: entry for name, entry in parts.mlp(0).items() if name != "intermediate_size"},
        "dense.intermediate_size": Setting(read_width, write_width),
        "routed": {
            "type": "moe",
            "intermediate_size": key("moe_intermediate_size", size),
            "gated": True,
            "activation": parts.activation(),
            **routed,
        },
    }


def blocks_of(mixers: dict[str, Template], dense: Template, sparse: Template) -> dict[str, Template]:
    without_shared = {f"{name}_routed": {"mixer": mixer, "mlp": sparse["routed"]} for name, mixer in mixers.items()}
    return parts.with_and_without_experts(mixers, dense, sparse) | without_shared


def shared_or_not(layout: layouts.Layout, shared_key: str) -> layouts.Layout:
    def read(keys: Keys) -> list[str]:
        ending = "_experts" if keys.count(shared_key, 1, least=0) else "_routed"
        return [name.replace("_experts", ending) for name in layout.read(keys)]

    def write(layers: list[str]) -> dict[str, Any]:
        unshared = {shared_key: 0} if any(name.endswith("_routed") for name in layers) else {}
        return {**layout.write([name.replace("_routed", "_experts") for name in layers]), **unshared}

    return layouts.Layout(read, write)


def only(name: str, word: str, meaning: Any) -> Setting:
    """transformers ignores this key, but the authors' code and inference servers obey it."""
    return named(name, word, {word: meaning})


def after_dense_layers(keys: Keys, count: int, default: int) -> list[bool]:
    keys.require("moe_layer_freq", 1, "transformers ignores this key, and the authors' code does not")
    first = keys.count(_FIRST_SPARSE, default, least=0)
    return [index >= first for index in range(count)]


def write_dense_layers(sparse: list[bool]) -> dict[str, Any]:
    return {_FIRST_SPARSE: [*sparse, True].index(True), "moe_layer_freq": 1}


def groups_of_two(config: ModelConfig) -> Iterator[str]:
    mlps = (leaf for block in config.blocks.values() if block.mlp for leaf in block.mlp.leaves().values())
    if any(isinstance(mlp, MoEConfig) and mlp.experts < 2 * mlp.expert_groups for mlp in mlps):
        yield "a group of experts has only one, where transformers needs two"


def _latent_names(mixer: LatentAttentionConfig) -> Module:
    return under(
        "self_attn",
        {
            "q_a_proj": "query_down",
            "q_a_layernorm": "query_norm",
            "q_b_proj" if mixer.query_rank else "q_proj": "query",
            "kv_a_proj_with_mqa": "key_value_down",
            "kv_a_layernorm": "key_value_norm",
            "kv_b_proj": "key_value",
            "o_proj": "dense",
        },
    )


def names_with_experts(prefix: str, experts: Module) -> Names:
    router = {"gate": "router", "gate.e_score_correction_bias": "router_selection_bias"}
    return LLAMA_NAMES.but(empty_shared_expert=f"{prefix}.shared_experts").with_modules(
        latent_attention=_latent_names,
        shared=under(f"{prefix}.shared_experts", GLU),
        moe=under(prefix, {**router, **experts}),
    )


def _read_rotated_size(keys: Keys) -> int:
    size = keys.count("qk_rope_head_dim", 64)
    keys.require("head_dim", size, "transformers makes its rotary table that wide", "Remove this key")
    keys.get("qk_head_dim")  # It is the sum of two other keys.
    return size


def _write_rotated_size(place: Place) -> dict[str, Any]:
    size = place.value
    return {"qk_rope_head_dim": size, "head_dim": size, "qk_head_dim": size + place.section["head_size"]}


def _read_score_scale(keys: Keys) -> float | None:
    """With scaled rotary embeddings, `mscale_all_dim` multiplies the whole of the queries and the keys."""
    with keys.checking():
        scaled = rotary.KIND.read(keys) != "default"
        growth = 0.1 * math.log(max(keys.positive("rope_scaling.factor", 1), 1))
        size = keys.count("qk_nope_head_dim", 128) + keys.count("qk_rope_head_dim", 64)
    strength = keys.typed(_ALL_CHANNELS, float, 0.0)
    return (1 + strength * growth) ** 2 / math.sqrt(size) if scaled and strength else None


def _write_score_scale(place: Place) -> dict[str, Any]:
    """`mscale` repeats what `attention_factor` says, for the inference servers that read only the former."""
    mixer, scaling = place.section, place.section["rotary"]
    growth = 0.1 * math.log(max(scaling.get("scale_factor", 1), 1))
    gain = math.sqrt(place.value * math.sqrt(mixer["head_size"] + mixer["shared_key_size"]))
    if not growth or math.isclose(gain, 1, rel_tol=1e-13):
        return {}
    gains = {_ALL_CHANNELS: gain}
    if "attention_factor" in scaling:
        gains["rope_scaling.mscale"] = gain * scaling["attention_factor"]
    return {name: float(f"{(value - 1) / growth:.13g}") for name, value in gains.items()}


def _layers_of_extra_heads(names: Collection[str]) -> tuple[str, ...]:
    """An extra prediction head is stored as one more layer, which has an `eh_proj`."""
    return tuple(name.removesuffix("eh_proj.weight") for name in names if name.endswith(".eh_proj.weight"))


DEEPSEEK_V3 = Family(
    name="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    model=model(7168, 129280),
    norm=parts.rms_norm("rms_norm_eps", 1e-6),
    blocks=blocks_of(
        {
            "attention": latent_attention(
                128,
                1536,
                shared_key_size=Setting(_read_rotated_size, _write_rotated_size),
                rotary=rotary.rotary(context=4096),
                interleaved_rotary=key("rope_interleave", True),
                softmax_scale=Setting(_read_score_scale, _write_score_scale),
            )
        },
        parts.mlp(18432),
        sigmoid_experts(
            2048,
            "n_shared_experts",
            experts=key("n_routed_experts", 256),
            experts_per_token=key("num_experts_per_tok", 8),
            routing=only("scoring_func", "sigmoid", "sigmoid"),
            router_selection_bias={"enabled": only("topk_method", "noaux_tc", True)},
            normalize_weights=key("norm_topk_prob", True),
            routed_scale=key("routed_scaling_factor", 2.5),
            expert_groups=key("n_group", 8),
            groups_per_token=key("topk_group", 4),
        ),
    ),
    layout=shared_or_not(
        layouts.with_experts(
            layouts.uniform("attention", 61),
            lambda keys, count: after_dense_layers(keys, count, 3),
            write_dense_layers,
        ),
        "n_shared_experts",
    ),
    spellings=(names_with_experts("mlp", under("experts.{e}", GLU)), names_with_experts("mlp", STACKED)),
    aliases={"num_local_experts": "n_routed_experts"},
    token_ids=(0, 1, None),
    context_length=4096,
    limits=groups_of_two,
    skipped_heads=_layers_of_extra_heads,
    written={"num_nextn_predict_layers": 0},  # transformers otherwise assumes one extra head.
)
