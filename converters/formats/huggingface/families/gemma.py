"""Gemma's text models mix windowed and full attention, each with its own rotary settings, and norm every output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from blockport.converters.core.draft import UNSUPPORTED, Draft, Leaf
from blockport.converters.formats.huggingface.families.attention import LLAMA_NAMES, attention_needs, heads_divide_width
from blockport.converters.formats.huggingface.templates import layouts, parts, rotary
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Choice, Keys, Place, Setting, Template, key, named
from blockport.converters.formats.huggingface.templates.layouts import FULL_OR_SLIDING, Layout
from blockport.converters.formats.huggingface.templates.tensors import GLU, STACKED, under
from blockport.model.config import ModelConfig

_WIDTH, _CONTEXT = 2304, 131072
_FULL, _SLIDING = "rope_parameters.full_attention", "rope_parameters.sliding_attention"
_NORM = parts.rms_norm("rms_norm_eps", 1e-6)
_CENTRED_NORM = {**_NORM, "zero_centered": True}
_WEIGHTLESS = {**_NORM, "type": "fixed_rms_norm"}
_ACTIVATION = parts.activation("hidden_activation", "gelu_pytorch_tanh")
_MLP = parts.mlp(9216, activation=_ACTIVATION)
_NAMES = LLAMA_NAMES.but(norms=("input_layernorm", "pre_feedforward_layernorm"))


def _power_of_width(power: float) -> Setting:
    def read(keys: Keys) -> float:
        with keys.checking():
            return float(keys.count("hidden_size", _WIDTH) ** power)

    return Setting(read, lambda _: {})


def _model(vocab_size: int) -> Template:
    return {
        **model(_WIDTH, vocab_size, tied=True),
        "embeddings.embedding_scale": _power_of_width(0.5),
        "head.final_logit_softcap": key("final_logit_softcapping", None),
    }


def _attention(norm: Template, **others: Any) -> Template:
    shared = {"head_size": key("head_dim", 256), "query_norm": norm, "key_norm": norm}
    return parts.attention(8, 4, key("attention_bias", False), **shared | others)


def _full_every(period: int, count: int) -> list[str]:
    return ["sliding" if (index + 1) % period else "attention" for index in range(count)]


def _screen(family: str, config: ModelConfig) -> Iterator[str]:
    yield from attention_needs("query_norm", family)(config)
    for name, block in config.blocks.items():
        if block.post_mixer_normalization is None:
            yield f"blocks.{name} has no post_mixer_normalization, where {family} has it"


@dataclass(frozen=True, kw_only=True)
class _Gemma3(Family):
    def respell(self, keys: Keys) -> None:
        """The rotary keys of transformers 4 describe the full layers, and give the others only a base."""
        keys.require("use_bidirectional_attention", False, "only causal models can be converted")
        if keys.unasked().get("attn_logit_softcapping"):
            keys.log.warn("`attn_logit_softcapping` is ignored, as in transformers, but other programs may obey it.")
        for name in (f"{_SLIDING}.rope_type", f"{_SLIDING}.type"):
            keys.require(name, "default", "only the full layers may have scaled rotary embeddings")
        keys.move(f"{_SLIDING}.rope_theta", "rope_local_base_freq")
        keys.drop(_SLIDING, "Plain rotary embeddings need only a base.")
        if keys.get("rope_parameters"):
            full = keys.detach(_FULL)
            keys.require("rope_parameters", {}, "this type needs a section for each kind of layer")
            keys.put("rope_parameters", full)
        super().respell(keys)


def _gemma3_layers(keys: Keys, count: int) -> list[str]:
    return _full_every(keys.count("sliding_window_pattern", 6), count)


def _write_query_scalar(place: Place) -> dict[str, Any]:
    """transformers takes only a whole number, so the queries absorb what is left."""
    scale = place.value or place.section["head_size"] ** -place.section["softmax_scale_power"]
    return {"query_pre_attn_scalar": max(round(max(scale, 1e-4) ** -2), 1)}


def _gemma3_block(**mixer: Any) -> Template:
    scale = Setting(lambda keys: keys.positive("query_pre_attn_scalar", 256) ** -0.5, _write_query_scalar)
    return {
        "mixer": _attention(_CENTRED_NORM, softmax_scale=scale, **mixer),
        "mlp": _MLP,
        "post_mixer_normalization": _CENTRED_NORM,
        "post_mlp_normalization": _CENTRED_NORM,
    }


GEMMA3 = _Gemma3(
    name="gemma3_text",
    architecture="Gemma3ForCausalLM",
    model=_model(262208),
    norm=_CENTRED_NORM,
    blocks={
        "attention": _gemma3_block(rotary=rotary.rotary(1e6, _CONTEXT)),
        "sliding": _gemma3_block(
            rotary={"type": "default", "theta": key("rope_local_base_freq", 1e4)},
            window_size=key("sliding_window", 4096),
        ),
    },
    layout=layouts.listed("layer_types", FULL_OR_SLIDING, _gemma3_layers, 26),
    spellings=(_NAMES,),
    token_ids=(2, 1, 0),
    context_length=_CONTEXT,
    screen=lambda config: _screen("gemma3_text", config),
    limits=heads_divide_width,
    hard_limits=True,
)

_GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_GEMMA4_MIXERS = layouts.listed("layer_types", FULL_OR_SLIDING, lambda _, count: _full_every(6, count), 30)


def _gemma4_mixers(keys: Keys) -> list[str]:
    """transformers makes the last layer a full one, whatever the config says."""
    return [*_GEMMA4_MIXERS.read(keys)[:-1], "attention"]


def _read_per_layer_config(keys: Keys) -> None:
    """Later versions of transformers 5 save the sizes of the full layers as overrides, which replace the older keys."""
    full = [str(index) for index, name in enumerate(_gemma4_mixers(keys)) if name == "attention"]
    layers = keys.detach("per_layer_config")
    stated = {number.lstrip("0") or "0": layers.child(number).plain() for number in layers}
    sizes = stated.get(full[0], {})
    allowed = list(_GLOBAL_KEYS) if keys.get("attention_k_eq_v") else ["head_dim"]
    if sizes.keys() - allowed or any(stated.get(n, {}) != (sizes if n in full else {}) for n in {*stated, *full}):
        problem = f"expected it to give all full layers the same {' and '.join(allowed)}, and nothing else"
        raise keys.refuse("per_layer_config", problem, UNSUPPORTED)
    keys.drop(_GLOBAL_KEYS.values(), "per_layer_config overrides it.")
    for name, value in {"head_dim": keys.get("head_dim", 256), **sizes}.items():
        keys.put(_GLOBAL_KEYS[name], Leaf(value, layers.sources(*(f"{number}.{name}" for number in layers))))


@dataclass(frozen=True, kw_only=True)
class _Gemma4(Family):
    def respell(self, keys: Keys) -> None:
        """This type has only the rotary keys of transformers 5, which stay where they are."""
        if "hidden_size_per_layer_input" not in keys:
            keys.set("hidden_size_per_layer_input", 256)
        keys.require("hidden_size_per_layer_input", 0, "embeddings for each layer are not supported")
        keys.require("num_kv_shared_layers", 0, "layers that use another layer's keys are not supported")
        keys.require("rope_scaling", None, "this type takes its rotary settings from rope_parameters")
        if keys.get("use_bidirectional_attention") != "vision":
            keys.require("use_bidirectional_attention", None, "only causal models can be converted")
        if "per_layer_config" in keys:
            _read_per_layer_config(keys)
        if keys.get("rope_parameters") is None:
            keys.set(_FULL, {"rope_type": "proportional", "partial_rotary_factor": 0.25})
        for section in (_FULL, _SLIDING):
            keys.require(f"{section}.factor", 1, "scaled rotary embeddings are not supported in this type")

    def read_blocks(self, keys: Keys, native: Draft) -> None:
        """The blocks are named by the words of `layer_types`, without which Fast-LLM cannot export the model."""
        super().read_blocks(keys, native)
        words = {block + end: word for word, block in FULL_OR_SLIDING.items() for end in ("", "_experts")}
        native.child("blocks").rename(words)
        native.set("block_pattern", [words[name] for name in native.get("block_pattern")])


def _rotating_share(section: str, head_size: Setting) -> Setting:
    """transformers rounds the number of rotating pairs down, where the native setting rounds the channels."""
    name = f"{section}.partial_rotary_factor"

    def read(keys: Keys) -> float:
        with keys.checking():
            size = head_size.read(keys)
        if not 0 <= (share := keys.typed(name, float, 1.0)) <= 1 or type(size) is not int or not 0 < size < 2**31:
            return share  # The native config refuses one of the two by name.
        pairs = int(share * size // 2)
        return share if round(size * share) // 2 == pairs else (2 * pairs + 0.25) / size

    return Setting(read, lambda place: {name: place.value})


def _gemma4_attention(section: str, theta: float, head_size: Setting, **others: Any) -> Template:
    plain = {"theta": key(f"{section}.rope_theta", theta)}
    kinds = {"default": plain, "proportional": {**plain, "partial_rotary_factor": _rotating_share(section, head_size)}}
    return _attention(
        _NORM,
        head_size=head_size,
        rotary=Choice(named(f"{section}.rope_type", "default", {name: name for name in kinds}), kinds),
        softmax_scale_power=0.0,
        value_norm=_WEIGHTLESS,
        **others,
    )


def _read_full_groups(keys: Keys) -> int:
    with keys.checking():
        own = keys.get("attention_k_eq_v") and keys.get("num_global_key_value_heads") is not None
    return keys.count("num_global_key_value_heads" if own else "num_key_value_heads", 4)


def _write_full_groups(place: Place) -> dict[str, Any]:
    return {"num_global_key_value_heads" if place.section["shared_key_value"] else "num_key_value_heads": place.value}


_OWN_NORMS = {"pre_norm": _NORM, "post_norm": _NORM}
_GEMMA4_BLOCKS = parts.with_and_without_experts(
    {
        "attention": _gemma4_attention(
            _FULL,
            1e6,
            key("global_head_dim", 512),
            head_groups=Setting(_read_full_groups, _write_full_groups),
            shared_key_value=key("attention_k_eq_v", False),
        ),
        "sliding": _gemma4_attention(_SLIDING, 1e4, key("head_dim", 256), window_size=key("sliding_window", 512)),
    },
    _MLP,
    {
        "type": "hybrid_moe",
        "dense": {**_MLP, **_OWN_NORMS},
        "routed": {
            "type": "moe",
            "intermediate_size": key("moe_intermediate_size", 0),
            "gated": True,
            "activation": _ACTIVATION,
            "experts": key("num_experts", 0),
            "experts_per_token": key("top_k_experts", 0),
            "router_normalization": _WEIGHTLESS,
            "router_input_scale": _power_of_width(-0.5),
            "router_scale.enabled": True,
            "router_per_expert_scale.enabled": True,
            **_OWN_NORMS,
        },
    },
    post_mixer_normalization=_NORM,
    post_mlp_normalization=_NORM,
    output_scale={"enabled": True, "lr_scale": 0.0},  # transformers holds it in a buffer, which is not trained.
)
_EXPERTS_NAMES = {
    "router.proj": "router",
    "router.scale": "router_scale",
    "router.per_expert_scale": "router_per_expert_scale",
    "pre_feedforward_layernorm_2": "pre_norm",
    "post_feedforward_layernorm_2": "post_norm",
    **STACKED,
}
_DENSE_NAMES = {**under("mlp", GLU), _NAMES.norms[1]: "pre_norm", "post_feedforward_layernorm_1": "post_norm"}
GEMMA4 = _Gemma4(
    name="gemma4_text",
    architecture="Gemma4ForCausalLM",
    model=_model(262144),
    norm=_NORM,
    blocks={
        name: {**block, "pre_mlp_normalization.type": "none"} if name.endswith("_experts") else block
        for name, block in _GEMMA4_BLOCKS.items()
    },
    layout=layouts.with_experts(
        Layout(_gemma4_mixers, _GEMMA4_MIXERS.write),
        lambda keys, count: [keys.typed("enable_moe_block", bool, False)] * count,
        lambda sparse: {"enable_moe_block": sparse[0], "hidden_size_per_layer_input": 0},
    ),
    spellings=(
        _NAMES.but(in_blocks={"layer_scalar": "output_scale"}).with_modules(moe=_EXPERTS_NAMES, shared=_DENSE_NAMES),
    ),
    token_ids=(2, 1, 0),
    context_length=_CONTEXT,
    screen=lambda config: _screen("gemma4_text", config),
)
