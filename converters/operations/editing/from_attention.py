"""A recurrent mixer can start from the attention that it replaces, since both read a memory of keys and values.

The queries, keys, values and output keep their roles, as in "The Mamba in the Llama" (Wang et al., 2024) and in
Fast-LLM's Apriel2 converter. Each query head stays with the key and value head that attention gave it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from blockport.converters.core.checkpoint import Weights
from blockport.converters.tensors.lazy import LazyTensor, concatenate, side_by_side
from blockport.model.config import AttentionConfig, MixerConfig
from blockport.model.config.delta import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from blockport.model.config.section import known
from blockport.model.config.ssm import Mamba2Config

_GATE_SCALE = 0.05
"""The output gate starts nearly shut. An untrained mixer then adds little noise, yet every weight gets a gradient."""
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
        return KimiDeltaAttentionConfig(heads=heads, head_dim=size)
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


def derive(
    attention: AttentionConfig, old: Mapping[str, LazyTensor], mixer: MixerConfig, seeded: Weights
) -> dict[str, Made]:
    """Return those tensors of a mixer that `fits` which do not start as `seeded`. All names are within the mixers."""
    names = ["query.weight", "key.weight", "key.weight" if attention.shared_key_value else "value.weight"]
    (query, key, value), output = (
        (Made(old[name], (name,)) for name in names),
        Made(old["dense.weight"], ("dense.weight",)),
    )
    heads, size, groups = attention.heads, known(attention.head_size), known(attention.head_groups)
    repeats = heads // groups

    def of_heads(part: Made, chosen: list[int]) -> Made:
        return Made(concatenate([part.tensor.rows(head * size, size) for head in chosen]), part.sources)

    def shut(gate: LazyTensor) -> LazyTensor:
        return gate.affine(_GATE_SCALE).cast(gate.dtype)

    made = {
        name: Made(_passing(each))
        for name, each in seeded.items()
        if name.endswith(("conv.weight", "convolution.weight"))
    }
    made |= {
        name: _filled(each, 0) for name, each in seeded.items() if name.endswith(("conv.bias", "convolution.bias"))
    }
    if isinstance(mixer, Mamba2Config):
        # The scan cuts x and B into pieces of state_size, and repeats each piece where attention repeats whole heads.
        order = [
            (group * repeats + repeat) * size + piece + row
            for group in range(groups)
            for piece in range(0, size, mixer.state_size)
            for repeat in range(repeats)
            for row in range(mixer.state_size)
        ]
        return made | {
            "in_proj.c.weight": Made(query.tensor.take(order), query.sources),
            "in_proj.b.weight": key,
            "in_proj.x.weight": value,
            "in_proj.z.weight": Made(shut(seeded["in_proj.z.weight"])),
            "out_proj.weight": Made(output.tensor.transpose().take(order).transpose(), output.sources),
        }

    made |= {"A_log": _filled(seeded["A_log"], math.log(_DECAY_RATE)), "dt_bias": _filled(seeded["dt_bias"], 0)}
    group_of = [head // repeats for head in range(heads)]
    if isinstance(mixer, GatedDeltaNetConfig):
        # Several value heads may share a query and a key, which are then those of the first of them.
        firsts = list(range(0, heads, heads // mixer.key_heads))
        parts = of_heads(query, firsts), of_heads(key, [group_of[head] for head in firsts]), of_heads(value, group_of)
        gate = shut(seeded["in_proj_qkvz.weight"].rows(0, mixer.values))
        joined = concatenate([*(part.tensor for part in parts), gate])
        return made | {"in_proj_qkvz.weight": Made(joined, tuple(dict.fromkeys(names))), "out_proj.weight": output}
    return made | {
        "q_proj.weight": query,
        "k_proj.weight": of_heads(key, group_of),
        "v_proj.weight": of_heads(value, group_of),
        "g_b_proj.weight": Made(shut(seeded["g_b_proj.weight"])),
        "o_proj.weight": output,
    }


def _filled(like: LazyTensor, value: float) -> Made:
    return Made(LazyTensor.constant(like.shape, like.dtype, value))


def _passing(kernel: LazyTensor) -> LazyTensor:
    channels, _, width = kernel.shape
    earlier = [LazyTensor.constant((channels, width - 1), kernel.dtype)] if width > 1 else []
    current = LazyTensor.constant((channels, 1), kernel.dtype, _CONVOLUTION_TAP)
    return side_by_side([*earlier, current]).reshape(kernel.shape)
