"""OLMo Hybrid has norms before the parts of its gated delta net blocks, and after those of its attention blocks."""

from collections.abc import Callable, Iterator
from typing import Any

from blockport.converters.formats.huggingface.families.attention import LLAMA_NAMES, attention_needs
from blockport.converters.formats.huggingface.families.qwen import GATED_DELTA_NET, delta_rows
from blockport.converters.formats.huggingface.templates import layouts, parts, rotary
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Choice, Keys, Place, Setting, key
from blockport.converters.formats.huggingface.templates.tensors import Module, runs, same, under, under_mtp
from blockport.model.config import GatedDeltaNetConfig, ModelConfig

_HIDDEN_SIZE, _HEADS, _CONTEXT = 3840, 30, 65536
_NORM = parts.rms_norm("rms_norm_eps", 1e-6)
_MLP = parts.mlp(11008)


def _read_rotary_type(keys: Keys) -> Any:
    """A null base turns the rotary embeddings off, and an absent one does not."""
    kind = rotary.KIND.read(keys)
    return "none" if "rope_theta" in keys and keys.get("rope_theta") is None else kind


def _write_rotary_type(place: Place) -> dict[str, Any]:
    return {"rope_parameters.rope_theta": None} if place.value == "none" else {**rotary.KIND.write(place)}


def _size(name: str, usual: Callable[[Keys], int]) -> Setting:
    """transformers derives this size from others if the key is absent or null."""

    def read(keys: Keys) -> int:
        with keys.checking():
            default = usual(keys)
        return keys.count(name, default)

    return Setting(read, lambda place: {name: place.value})


def _attention_heads(keys: Keys) -> int:
    return keys.count("num_attention_heads", _HEADS)


_KEY_HEADS = _size("linear_num_key_heads", _attention_heads)
_KEY_SIZE = _size(
    "linear_key_head_dim", lambda keys: 3 * keys.count("hidden_size", _HIDDEN_SIZE) // (4 * _KEY_HEADS.read(keys))
)


def _usual_layers(_: Keys, count: int) -> list[str]:
    return ["attention" if index % 4 == min(3, count - 1) else "gdn" for index in range(count)]


def _needs_both_mixers(config: ModelConfig) -> Iterator[str]:
    if len({type(use.config.mixer) for use in config.uses()}) < 2:
        yield "all layers have one type of mixer, where olmo_hybrid needs both attention and gdn"


def _delta(mixer: GatedDeltaNetConfig, convolutions: Module) -> Module:
    inputs = {f"{part}_proj": rows for part, rows in zip("qkvgba", delta_rows(mixer), strict=True)}
    others = {"o_norm": "norm", "o_proj": "out_proj", **same("dt_bias", "A_log")}
    return under("linear_attn", {**inputs, **convolutions, **others})


def _three_convolutions(mixer: GatedDeltaNetConfig, *sizes: int) -> Module:
    return _delta(
        mixer, {f"{part}_conv1d": rows for part, rows in zip("qkv", runs("convolution", *sizes), strict=True)}
    )


def _convolution_in_thirds(mixer: GatedDeltaNetConfig) -> Module:
    """transformers joins the three tensors when it loads them, and saves thirds whatever the parts' widths are."""
    channels = 2 * mixer.keys + mixer.values
    third = -(-channels // 3)
    return _three_convolutions(mixer, third, third, channels - 2 * third)


_CONVOLUTIONS: dict[str, Callable[[Any], Module]] = {
    "parts": lambda mixer: _three_convolutions(mixer, mixer.keys, mixer.keys, mixer.values),
    "thirds": _convolution_in_thirds,
    "whole": lambda mixer: _delta(mixer, {"conv1d": "convolution"}),
}
_RENAMED = LLAMA_NAMES.but(norms=("attention_layer_norm", "feedforward_layer_norm"))
_NORM_NAMES = {
    "llama": LLAMA_NAMES,
    "renamed": _RENAMED,
    "all renamed": _RENAMED.but(post_norms=("feedforward_layer_norm", "post_feedforward_layernorm")),
}

OLMO_HYBRID = Family(
    name="olmo_hybrid",
    architecture="OlmoHybridForCausalLM",
    model=model(_HIDDEN_SIZE, 100352),
    norm=_NORM,
    blocks={
        "attention": {
            "mixer": parts.attention(
                _HEADS,
                None,
                key("attention_bias", False),
                rotary=Choice(
                    Setting(_read_rotary_type, _write_rotary_type), {"none": {}, **rotary.templates(1e4, _CONTEXT)}
                ),
                query_norm=_NORM,
                key_norm=_NORM,
                norm_across_heads=True,
            ),
            "mlp": _MLP,
            "normalization": {"type": "none"},
            "post_mixer_normalization": _NORM,
            "post_mlp_normalization": _NORM,
        },
        "gdn": {
            "mixer": {
                **GATED_DELTA_NET,
                "key_heads": _KEY_HEADS,
                "value_heads": _size("linear_num_value_heads", _attention_heads),
                "key_head_dim": _KEY_SIZE,
                "value_head_dim": _size("linear_value_head_dim", lambda keys: 2 * _KEY_SIZE.read(keys)),
                "negative_eigenvalues": key("linear_allow_neg_eigval", True),
                "normalization.epsilon": 1e-5,
            },
            "mlp": _MLP,
        },
    },
    layout=layouts.listed("layer_types", layouts.linear_or_full("gdn", "attention"), _usual_layers, 32),
    spellings=tuple(
        names.with_modules(gdn=delta).but(label=f"norms: {norms}, convolution: {cut}")
        for norms, names in _NORM_NAMES.items()
        for cut, delta in _CONVOLUTIONS.items()
    ),
    token_ids=(None, 100257, 100277),
    context_length=_CONTEXT,
    screen=attention_needs("norm_across_heads", "olmo_hybrid"),
    limits=_needs_both_mixers,
    skipped_heads=under_mtp,
)
