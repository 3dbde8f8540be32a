"""A recurrent mixer can start from the attention that it replaces, since both read a memory of keys and values.

The queries, keys, values and output keep their roles, as in "The Mamba in the Llama" (Wang et al., 2024) and in
Fast-LLM's Apriel2 converter. Each query head stays with the key and value head that attention gave it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from blockport.converters.core.checkpoint import Weights
from blockport.converters.tensors.lazy import LazyTensor, concatenate, side_by_side
from blockport.model.config import AttentionConfig, MixerConfig
from blockport.model.config.delta import DeltaRuleConfig, GatedDeltaNetConfig, KimiDeltaAttentionConfig
from blockport.model.config.section import known
from blockport.model.config.ssm import Mamba2Config

_GATE_SCALE = 0.05
"""A gate's input starts near zero, yet every weight gets a gradient. A SiLU is then nearly shut, a sigmoid half open.

A SiLU gate cannot start open: without a bias it would vary at random, and drown what the attention's weights give.
"""
_OPEN_NORM = 0.3
"""This is the output norm's weight behind a sigmoid gate. It was chosen by the loss of SmolLM2-135M."""
_CONVOLUTION_TAP = 0.5
"""The convolution passes on the current token alone, halved so that the SiLU after it is nearer to linear."""
_DECAY_RATE = 0.1
"""With this rate and no bias, a delta rule's state keeps about 93% at each token."""


@dataclass(frozen=True)
class Made:
    """This is a tensor of the new model, with the names of the source's tensors that went into it."""

    tensor: LazyTensor
    sources: tuple[str, ...] = ()


def sized_like(attention: AttentionConfig, kind: str) -> MixerConfig | None:
    """Return a mixer of this type with the attention's heads, or None if the type cannot start from attention."""
    heads, size = attention.heads, known(attention.head_size)
    if kind == "gdn":
        return GatedDeltaNetConfig(key_heads=heads, value_heads=heads, key_head_dim=size, value_head_dim=size)
    if kind == "kda":
        return KimiDeltaAttentionConfig.parse(
            {"heads": heads, "head_dim": size, "normalization": {"activation": "sigmoid"}}
        )
    if kind == "mamba_2":
        sizes = {"d_inner": heads * size, "d_xb": attention.widths[1], "state_size": size}
        biased = {layer: {"bias": {"enabled": True}} for layer in ("dt_layer", "convolution_layer")}
        return Mamba2Config.parse({**sizes, **biased, "add_linear_biases": False})
    return None


def fits(attention: AttentionConfig, mixer: MixerConfig) -> bool:
    """Tell whether the mixer's sizes let it take the attention's weights."""
    heads, size = attention.heads, known(attention.head_size)
    match mixer:
        case Mamba2Config():
            return [mixer.d_inner, mixer.d_xb] == attention.widths[:2] and size % mixer.state_size == 0
        case GatedDeltaNetConfig():
            return (mixer.value_heads, mixer.key_head_dim, mixer.value_head_dim) == (heads, size, size)
        case KimiDeltaAttentionConfig():
            return (mixer.heads, mixer.head_dim) == (heads, size)
    return False


def derive(attention: AttentionConfig, old: Weights, mixer: MixerConfig, seeded: Weights) -> dict[str, Made]:
    """Return those tensors of a mixer that `fits` which do not start as `seeded`. All names are within the mixers."""
    layers = "query", "key", "key" if attention.shared_key_value else "value", "dense"
    projections = [Made(old[f"{layer}.weight"], (f"{layer}.weight",)) for layer in layers]
    convolutions = {
        name: Made(_passing(tensor)) if name.endswith(".weight") else _filled(tensor, 0)
        for name, tensor in seeded.items()
        if name.partition(".")[0].endswith(("conv", "convolution"))
    }
    if isinstance(mixer, Mamba2Config):
        return convolutions | _for_scan(attention, projections, mixer, seeded)
    assert isinstance(mixer, DeltaRuleConfig)
    return convolutions | _for_delta_rule(attention, projections, mixer, seeded)


def _for_scan(
    attention: AttentionConfig, projections: list[Made], mixer: Mamba2Config, seeded: Weights
) -> dict[str, Made]:
    """The scan cuts x and B into pieces of state_size, and repeats each piece where attention repeats whole heads."""
    query, key, value, output = projections
    size, groups = known(attention.head_size), known(attention.head_groups)
    repeats = attention.heads // groups
    order = [
        (group * repeats + repeat) * size + piece + row
        for group in range(groups)
        for piece in range(0, size, mixer.state_size)
        for repeat in range(repeats)
        for row in range(mixer.state_size)
    ]
    return {
        "in_proj.c.weight": Made(query.tensor.take(order), query.sources),
        "in_proj.b.weight": key,
        "in_proj.x.weight": value,
        "in_proj.z.weight": _near_zero(seeded["in_proj.z.weight"]),
        "out_proj.weight": Made(output.tensor.transpose().take(order).transpose(), output.sources),
    }


def _for_delta_rule(
    attention: AttentionConfig, projections: list[Made], mixer: DeltaRuleConfig, seeded: Weights
) -> dict[str, Made]:
    query, key, value, output = projections
    heads, size = attention.heads, known(attention.head_size)
    group_of = [head * known(attention.head_groups) // heads for head in range(heads)]

    def of_heads(part: Made, chosen: Sequence[int]) -> Made:
        return Made(concatenate([part.tensor.rows(head * size, size) for head in chosen]), part.sources)

    fixed = {"A_log": _filled(seeded["A_log"], math.log(_DECAY_RATE)), "dt_bias": _filled(seeded["dt_bias"], 0)}
    if mixer.normalization.activation == "sigmoid":
        fixed["norm.weight"] = _filled(seeded["norm.weight"], _OPEN_NORM - mixer.normalization.zero_centered)
    if isinstance(mixer, GatedDeltaNetConfig):
        # Several value heads may share a query and a key, which are then those of the first of them.
        step = heads // mixer.key_heads
        gate = _near_zero(seeded["in_proj_qkvz.weight"].rows(0, mixer.values))
        parts = of_heads(query, range(0, heads, step)), of_heads(key, group_of[::step]), of_heads(value, group_of), gate
        sources = tuple(dict.fromkeys(name for part in parts for name in part.sources))
        joined = Made(concatenate([part.tensor for part in parts]), sources)
        return fixed | {"in_proj_qkvz.weight": joined, "out_proj.weight": output}
    return fixed | {
        "q_proj.weight": query,
        "k_proj.weight": of_heads(key, group_of),
        "v_proj.weight": of_heads(value, group_of),
        "g_b_proj.weight": _near_zero(seeded["g_b_proj.weight"]),
        "o_proj.weight": output,
    }


def _near_zero(gate: LazyTensor) -> Made:
    return Made(gate.affine(_GATE_SCALE).cast(gate.dtype))


def _filled(like: LazyTensor, value: float) -> Made:
    return Made(LazyTensor.constant(like.shape, like.dtype, value))


def _passing(kernel: LazyTensor) -> LazyTensor:
    channels, _, width = kernel.shape
    earlier = [LazyTensor.constant((channels, width - 1), kernel.dtype)] if width > 1 else []
    current = LazyTensor.constant((channels, 1), kernel.dtype, _CONVOLUTION_TAP)
    return side_by_side([*earlier, current]).reshape(kernel.shape)
