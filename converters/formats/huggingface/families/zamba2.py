"""Zamba2 is a stack of Mamba-2 layers. Its hybrid layers are also fed by shared transformers, which take turns.

Each shared transformer is the input block of one native block, `hybrid_0`, `hybrid_1` and so on.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.formats.huggingface.families.zamba2_tensors import SPELLINGS, hybrids, merge_copies
from blockport.converters.formats.huggingface.templates import layouts, parts, rotary
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Choice, Keys, Place, Setting, Template, key
from blockport.model.config import ModelConfig, SSDConfig
from blockport.model.config.model import MAX_BLOCKS

_HIDDEN, _HEADS, _CONTEXT = 2560, 32, 4096
_TURNS, _PLACES, _HEAD_SIZE = "num_mem_blocks", "hybrid_layer_ids", "attention_head_dim"
_USUAL_PLACES = (6, 12, 18, 24, 30, 36, 42, 47, 51)
_LISTED = layouts.listed(
    "layers_block_type",
    {"mamba": "mamba", "hybrid": "hybrid", "linear_attention": "mamba"},
    lambda _, depth: ["hybrid" if index in _USUAL_PLACES else "mamba" for index in range(depth)],
    54,
)
_DISAGREE = "transformers 4 derives it from other keys, and 5 would obey it"


def _places(layers: list[str]) -> list[int]:
    return [index for index, name in enumerate(layers) if name == "hybrid"]


def _read_layout(keys: Keys) -> list[str]:
    layers, turn = _LISTED.read(keys), count()
    if keys.get("layers_block_type") is None:
        keys.require(layouts.DEPTH, 54, "that is the length of the default layout", "Add `layers_block_type`")
    keys.require(_PLACES, _places(layers), _DISAGREE, "Remove it")
    turns = keys.count(_TURNS, 1) if "hybrid" in layers else 1
    return [f"hybrid_{next(turn) % turns}" if name == "hybrid" else name for name in layers]


def _read_head_size(keys: Keys) -> int:
    with keys.checking():
        wide = 2 * keys.count("hidden_size", _HIDDEN)
        keys.require("attention_hidden_size", wide, _DISAGREE, "Remove it")
        usual = wide // keys.count("num_attention_heads", _HEADS)
    return keys.count(_HEAD_SIZE, usual)


def _read_score_scale(keys: Keys) -> float:
    with keys.checking():
        return float((_read_head_size(keys) / 2) ** -0.5)


def _read_rotary(keys: Keys) -> Any:
    if not keys.typed("use_mem_rope", bool, False):
        return "none"
    if (kind := rotary.KIND.read(keys)) != "default":
        keys.require("use_long_context", False, "with it, transformers replaces the length that scaled rotary needs")
    elif keys.unasked().get("use_long_context"):
        keys.log.warn(
            "With use_long_context, transformers 4 raises rope_theta and 5 does not. The model is read as in version "
            "5. If it was trained with the raised base, state that as rope_theta and remove use_long_context."
        )
    return kind


def _write_rotary(place: Place) -> dict[str, Any]:
    return {"use_mem_rope": False} if place.value == "none" else {"use_mem_rope": True, **rotary.KIND.write(place)}


_NORM = parts.rms_norm("rms_norm_eps", 1e-5)
_BIAS = key("add_bias_linear", False)
_INNER = parts.expanded("mamba_expand", _HIDDEN)
_SSD: Template = {
    "type": "ssd",
    **parts.biases(("z", "x", "b", "c", "dt", "output"), _BIAS),
    "d_inner": _INNER,
    "head_size": parts.ssd_head_size("mamba_headdim", None, "n_mamba_heads", 8, _INNER),
    "head_groups": key("mamba_ngroups", 1),
    "state_size": key("mamba_d_state", 64),
    "chunk_size": key("chunk_size", 256),
    "min_step_size": key("time_step_min", 0.001),
    "normalization": {"type": "rms_norm", "epsilon": 1e-5},
    # transformers gives the convolution a bias whatever `use_conv_bias` says.
    "convolution_layer": {"kernel_size": key("mamba_d_conv", 4), "activation": "silu", "bias.enabled": True},
}
_ADAPTS_ATTENTION = "use_shared_attention_adapter"
_TRANSFORMER: Template = {
    "share_weights": True,
    "reads_embeddings": True,
    "normalization": _NORM,
    "mixer": parts.attention(
        _HEADS,
        None,
        head_size=Setting(
            _read_head_size, lambda place: {_HEAD_SIZE: place.value, "attention_hidden_size": 2 * place.hidden_size}
        ),
        softmax_scale=Setting(_read_score_scale, lambda _: {}),
        rotary=Choice(Setting(_read_rotary, _write_rotary), {"none": {}, **rotary.templates(1e4, _CONTEXT)}),
    ),
    "mlp": parts.mlp(
        0, _BIAS, intermediate_size=key("intermediate_size", None), activation=parts.activation(default="gelu")
    ),
    "adapter_rank": key("adapter_rank", 128),
    "adapted_layers": Setting(
        lambda keys: [*parts.QKV, "layer_1"] if keys.typed(_ADAPTS_ATTENTION, bool, False) else ["layer_1"],
        lambda place: {_ADAPTS_ATTENTION: "query" in place.value},
    ),
}


@dataclass(frozen=True, kw_only=True)
class _Zamba2(Family):
    def read_blocks(self, keys: Keys, native: Draft) -> None:
        turns = {f"hybrid_{turn}": self.blocks["hybrid"] for turn in range(MAX_BLOCKS)}
        Family.read_blocks(replace(self, blocks={**self.blocks, **turns}), keys, native)

    def kinds_of(self, config: ModelConfig) -> dict[str, str]:
        return {name: "hybrid" if config.blocks[name].input_block else "mamba" for name in super().kinds_of(config)}

    def write_blocks(self, config: ModelConfig, native: Draft, keys: Draft) -> None:
        super().write_blocks(config, native, keys)
        if names := {use.name for use in hybrids(config)}:
            keys.set(_TURNS, len(names))


def _screen(config: ModelConfig) -> Iterator[str]:
    for name, block in config.blocks.items():
        if isinstance(block.mixer, SSDConfig) and not block.mixer.min_step_size:
            yield f"blocks.{name}.mixer.min_step_size is 0, where zamba2 takes its logarithm"
    # Comparing settings cannot show which layers share their weights.
    names = [use.name for use in hybrids(config)]
    if names[(turns := len(set(names))) :] != names[:-turns]:
        yield "the blocks with an input block do not take turns in a fixed order, as they do in zamba2"


def _limits(config: ModelConfig) -> Iterator[str]:
    inner = (block.input_block for block in config.blocks.values() if block.input_block)
    if any("query" in each.adapted_layers and set(each.mixer.widths) != {2 * config.hidden_size} for each in inner):
        yield "attention has adapters, for which zamba2 needs queries, keys and values of twice hidden_size"


def _caveats(config: ModelConfig) -> Iterator[str]:
    yield (
        "Without its CUDA kernels, transformers 4.57 computes this type wrongly past chunk_size tokens. "
        "Load the model with transformers 5."
    )


ZAMBA2 = _Zamba2(
    name="zamba2",
    architecture="Zamba2ForCausalLM",
    model=model(_HIDDEN, 32000, tied=True),
    norm=_NORM,
    blocks={"mamba": {"mixer": _SSD}, "hybrid": {"mixer": _SSD, "input_block": _TRANSFORMER}},
    layout=layouts.Layout(_read_layout, lambda layers: {**_LISTED.write(layers), _PLACES: _places(layers)}),
    spellings=SPELLINGS,
    merge_copies=merge_copies,
    aliases={"layer_types": "layers_block_type", "head_dim": _HEAD_SIZE},
    token_ids=(1, 2, 0),
    context_length=_CONTEXT,
    cache_needs_attention=True,
    screen=_screen,
    limits=_limits,
    caveats=_caveats,
)
