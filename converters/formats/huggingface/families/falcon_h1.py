"""In every layer of Falcon-H1, attention and Mamba-2 run side by side.

Its many constant multipliers stay settings of the model, since folding them into half-precision weights would round.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.core.settings import setting_at
from blockport.converters.formats.huggingface.templates import layouts, parts, rotary
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Keys, Place, Setting, Template, key
from blockport.converters.formats.huggingface.templates.tensors import ATTENTION, GLU, SSD, Names, under
from blockport.model.config import ModelConfig, SSDConfig

_SSM_INPUTS = ("z", "x", "b", "c", "dt")
_SSM_MULTIPLIERS = [f"{part}_layer.output_multiplier" for part in _SSM_INPUTS]
_MLP_MULTIPLIERS = ["gate_multiplier", "layer_2.output_multiplier"]
_SINGLE_MULTIPLIERS = ("attention_in", "attention_out", "key", "ssm_in", "ssm_out")


def _multiplier(name: str, *paths: str) -> Template:
    return dict.fromkeys(paths, key(f"{name}_multiplier", 1.0))


def _multipliers(name: str, paths: Sequence[str]) -> Template:
    """Describe a key that lists one number for each of these native settings."""

    def read(keys: Keys) -> list[Any]:
        if len(values := keys.typed(name, list, [1.0] * len(paths))) != len(paths) or None in values:
            raise keys.refuse(name, f"expected a list of {len(paths)} numbers, found {values!r:.80}")
        return values

    def write(place: Place) -> dict[str, Any]:
        values = (setting_at(place.section, path.split(".")) for path in paths)
        return {name: [1.0 if value is None else value for value in values]}

    def entry(index: int) -> Setting:
        return Setting(lambda keys: read(keys)[index], write)

    return {path: entry(index) for index, path in enumerate(paths)}


def _read_inner_width(keys: Keys) -> Any:
    return key("mamba_d_ssm", 1024, nullable=True).read(keys) and keys.count("mamba_d_ssm", 1024)


_EXPANDED = parts.expanded("mamba_expand", 4096)
_INNER = Setting(lambda keys: _read_inner_width(keys) or _EXPANDED.read(keys), key("mamba_d_ssm", None).write)
_NORM = parts.rms_norm("rms_norm_eps", 1e-5)
_SSD = {
    **parts.ssd(
        key("mamba_proj_bias", False),
        key("mamba_conv_bias", True),
        d_inner=_INNER,
        head_size=parts.ssd_head_size("mamba_d_head", None, "mamba_n_heads", 128, _INNER),
        head_groups=key("mamba_n_groups", 1),
        state_size=key("mamba_d_state", 256),
        chunk_size=key("mamba_chunk_size", 256),
        normalization=_NORM,
        norm_before_gate=key("mamba_norm_before_gate", True),
        convolution_layer={"kernel_size": key("mamba_d_conv", 4), "activation": parts.activation()},
    ),
    **parts.step_limits("time_step_limit"),
    "output_layer.bias.enabled": key("projectors_bias", False),
    **_multiplier("ssm_in", *(f"{part}_layer.input_multiplier" for part in _SSM_INPUTS)),
    **_multipliers("ssm_multipliers", _SSM_MULTIPLIERS),
    **_multiplier("ssm_out", "output_layer.output_multiplier"),
}
_ATTENTION = {
    **parts.attention(32, 8, key("attention_bias", False), rotary=rotary.rotary(context=8192)),
    **_multiplier("attention_in", *(f"{part}_layer.input_multiplier" for part in parts.QKV)),
    **_multiplier("key", "key_layer.output_multiplier"),
    **_multiplier("attention_out", "dense_layer.output_multiplier"),
}
_MLP = {**parts.mlp(14336, key("mlp_bias", False)), **_multipliers("mlp_multipliers", _MLP_MULTIPLIERS)}
_HAS_NORM, _SSD_NORM = "mamba_rms_norm", "mixer.mixers.ssd.normalization"


@dataclass(frozen=True, kw_only=True)
class _FalconH1(Family):
    """A key of this type says whether Mamba-2 has its norm at all."""

    def read_blocks(self, keys: Keys, native: Draft) -> None:
        super().read_blocks(keys, native)
        block = native.section("blocks.parallel")
        if keys.typed(_HAS_NORM, bool, False):
            block.credit(f"{_SSD_NORM}.type", keys.sources(_HAS_NORM))
        else:
            block.pop(_SSD_NORM)
            block.set(_SSD_NORM, None, None, keys.sources(_HAS_NORM))

    def write_blocks(self, config: ModelConfig, native: Draft, keys: Draft) -> None:
        super().write_blocks(config, native, keys)
        block = native.child("blocks").child(config.layout[0])
        keys.set(_HAS_NORM, block.get(_SSD_NORM) is not None, None, block.sources(f"{_SSD_NORM}.type"))


def _caveats(config: ModelConfig) -> Iterator[str]:
    mixers = (mixer for block in config.blocks.values() for mixer in block.all_mixers)
    if any(isinstance(mixer, SSDConfig) and (mixer.min_step_size or mixer.max_step_size) for mixer in mixers):
        yield "transformers 4.57 ignores time_step_limit in this type, so load the model with transformers 5."


FALCON_H1 = _FalconH1(
    name="falcon_h1",
    architecture="FalconH1ForCausalLM",
    model={
        **model(4096, 128000),
        **_multiplier("embedding", "embeddings.embedding_scale"),
        **_multiplier("lm_head", "head.logits_scale_factor"),
    },
    norm=_NORM,
    blocks={
        "parallel": {"mixer": {"type": "parallel", "mixers.attention": _ATTENTION, "mixers.ssd": _SSD}, "mlp": _MLP}
    },
    layout=layouts.uniform("parallel", 32),
    spellings=(
        Names(
            {"attention": under("self_attn", ATTENTION), "ssd": under("mamba", SSD), "mlp": under("feed_forward", GLU)},
            final_norm="final_layernorm",
            norms=("input_layernorm", "pre_ff_layernorm"),
        ),
    ),
    token_ids=(1, 2, 0),
    context_length=8192,
    written={
        **{f"{name}_multiplier": 1.0 for name in _SINGLE_MULTIPLIERS},
        "ssm_multipliers": [1.0] * len(_SSM_MULTIPLIERS),
        "mlp_multipliers": [1.0] * len(_MLP_MULTIPLIERS),
    },
    caveats=_caveats,
)
