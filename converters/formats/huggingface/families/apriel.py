"""These are the types that Fast-LLM exports, or once exported, for its hybrids. Their code comes with each model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.core.log import IMPLIED
from blockport.converters.formats.huggingface.families.attention import LLAMA, LLAMA_NAMES, MISTRAL, MISTRAL_ATTENTION
from blockport.converters.formats.huggingface.templates import layouts, parts
from blockport.converters.formats.huggingface.templates.family import Family, NoSuchBlockError, model
from blockport.converters.formats.huggingface.templates.keys import (
    Keys,
    Setting,
    Template,
    key,
    named,
    read_template,
    write_template,
)
from blockport.converters.formats.huggingface.templates.parts import QKV, biases
from blockport.converters.formats.huggingface.templates.tensors import (
    ATTENTION,
    UNGATED,
    Module,
    Names,
    same,
    ssm,
    under,
)
from blockport.model.config import DiscreteMamba2Config, ModelConfig

_GROUPED = ssm("z", "x", "b", "c")
_DISCRETE = {**ssm("x", "b", "c", "z", "a"), "z_bias": "in_proj.z.bias"}
_FUSED_DT: Module = {**_GROUPED, "in_proj": (*(f"in_proj.{part}" for part in "zxbc"), "dt_in_proj")}
_NAMES = LLAMA_NAMES.with_modules(mamba_2=under("mixer", _GROUPED), discrete_mamba_2=under("mixer", _DISCRETE))
_SPELLINGS = (
    _NAMES,
    _NAMES.with_modules(mamba_2=under("self_attn", _GROUPED), discrete_mamba_2=under("self_attn", _DISCRETE)),
    _NAMES.with_modules(mamba_2=under("mixer", _FUSED_DT)),
)


def _auto_map(module: str, config: str, base: str, causal: str) -> dict[str, str]:
    return {
        "AutoConfig": f"configuration_{module}.{config}",
        "AutoModel": f"modeling_{module}.{base}",
        "AutoModelForCausalLM": f"modeling_{module}.{causal}",
    }


def _grouped(prefix: str, bias: Setting) -> Template:
    dt_bias = f"{prefix}dt_proj_bias"
    return {
        "type": "mamba_2",
        "d_xb": key(f"{prefix}d_xb", None),
        "dt_rank": parts.step_rank(f"{prefix}dt_rank"),
        "repeat_kv_before_conv": key(f"{prefix}repeat_kv_before_conv", True),
        "convolution_layer.kernel_size": key(f"{prefix}d_conv", 4),
        "convolution_layer.bias.enabled": key(f"{prefix}conv_bias", True),
        # The modelling code crashes without this bias.
        "dt_layer.bias.enabled": Setting(key(dt_bias, True).read, lambda _: {dt_bias: True}),
        **biases(("z", "x", "b", "c", "dt_input", "output"), bias),
    }


_SSM_BIAS = key("ssm_cfg.bias", False)
_SSM_SIZES = {"d_inner": key("ssm_cfg.d_inner", 4096), "state_size": key("ssm_cfg.d_state", 64)}
_DISCRETE_MIXER = {
    "type": "discrete_mamba_2",
    **_SSM_SIZES,
    "n_qk_heads": key("ssm_cfg.n_qk_heads", 32),
    "n_v_heads": key("ssm_cfg.n_v_heads", 32),
    "chunk_size": key("ssm_cfg.chunk_size", 128),
    "convolution_layer.kernel_size": key("ssm_cfg.d_conv", 4),
    "convolution_layer.activation": named(
        "ssm_cfg.activation", "identity", {"identity": "identity", **parts.ACTIVATIONS}
    ),
    "convolution_layer.bias.enabled": key("ssm_cfg.conv_bias", True),
    **biases(("x", "b", "c", "a", "output"), _SSM_BIAS),
}


def _hybrid_blocks(attention: Template, mlp: Template) -> dict[str, Template]:
    mixers = {"t": attention, "m2": {**_grouped("ssm_cfg.", _SSM_BIAS), **_SSM_SIZES}, "m2d": _DISCRETE_MIXER}
    return {name: {"mixer": mixer, "mlp": mlp} for name, mixer in mixers.items()}


def _discrete_caveat(config: ModelConfig) -> Iterator[str]:
    if any(isinstance(block.mixer, DiscreteMamba2Config) for block in config.blocks.values()):
        yield "Discrete Mamba 2 layers run only with the modelling files of Fast-LLM 0.3.0."


def _unlisted(keys: Keys, _: int) -> list[str]:
    if keys.get("hybrid_block_layout") is None:
        raise keys.refuse("hybrid_block_layout", "expected the type of each layer, found no such key", "Add it")
    return []


HYBRID = Family(
    name="apriel_hybrid_ssm",
    architecture="AprielHybridSSMForCausalLM",
    model=LLAMA.model,
    norm=LLAMA.norm,
    blocks=_hybrid_blocks(MISTRAL_ATTENTION, parts.mlp(14336)),
    layout=layouts.listed("hybrid_block_layout", {name: name for name in ("t", "m2", "m2d")}, _unlisted, 32),
    spellings=_SPELLINGS,
    context_length=MISTRAL.context_length,
    code=_auto_map("apriel_hybrid_ssm", "AprielHybridSSMConfig", "AprielHybridSSMModel", "AprielHybridSSMForCausalLM"),
    caveats=_discrete_caveat,
)
THINKER_HYBRID = replace(HYBRID, name="apriel_ssm_thinker_hybrid")

# These two are the published models. They are only read, because an export could not be tried with their own code.
APRIEL_H = replace(
    HYBRID,
    name="apriel_h",
    doubt="apriel_h is read as Fast-LLM's apriel_hybrid_ssm, whose keys it has. That was not checked against the "
    "model's own code, so compare the output with logits that this code recorded.",
)
APRIEL = replace(LLAMA, name="apriel")

_LLAMA_BLOCK = LLAMA.blocks["attention"]
SSM_HYBRID = replace(
    HYBRID,
    name="apriel_ssm_hybrid",
    blocks=_hybrid_blocks(_LLAMA_BLOCK["mixer"], _LLAMA_BLOCK["mlp"]),
    context_length=None,
)
SSM = replace(
    SSM_HYBRID, name="apriel_ssm", norm=parts.rms_norm("rms_norm_eps", 1e-5), layout=layouts.uniform("m2d", 32)
)
LLAMBA = Family(
    name="llamba",
    model={
        "hidden_size": key("d_model", 2560),
        "embeddings.vocab_size": parts.padded_vocabulary(32000, 1),
        "tied_embedding_weight": key("tie_embeddings", False),
    },
    norm=parts.rms_norm("norm_epsilon", 1e-5),
    blocks={
        "m2d": {
            "mixer": {**_DISCRETE_MIXER, "d_inner": parts.expanded("ssm_cfg.expand", 2560, "d_model", default=1)},
            "mlp": parts.mlp(
                0,
                key("mlp_cfg.bias", False),
                intermediate_size=key("mlp_cfg.intermediate_size", 14336),
                activation=parts.activation("mlp_cfg.act_fn"),
            ),
        }
    },
    layout=layouts.uniform("m2d", 32, "n_layer"),
    spellings=tuple(
        _NAMES.but(root="backbone.", embeddings="embedding", final_norm="final_layernorm", head=head)
        for head in ("backbone.lm_head", "lm_head")
    ),
    token_ids=(None, None, None),
)


def _own_bias(layer: str) -> Setting:
    name = f"{layer}.bias.enabled"
    return Setting(
        lambda keys: keys.typed(name, bool, keys.typed("add_linear_biases", bool, False)),
        lambda place: {"add_linear_biases": False, **({name: True} if place.value else {})},
    )


def _renamed(**defaults: Any) -> Template:
    return {name: key(name, default) for name, default in defaults.items()}


_KERNEL = {"convolution_layer.kernel_size": key("convolution_layer.kernel_size", 4)}
_MIXERS: dict[str, Template] = {
    "attention": {
        **_renamed(heads=32, head_groups=None, head_size=None, window_size=None),
        "rotary.type": named("rotary.type", "mistral_1d", {"mistral_1d": "default", "default": "default"}),
        "rotary.theta": key("rotary.theta", 1e4),
        **{f"{layer}_layer.bias.enabled": _own_bias(f"{layer}_layer") for layer in (*QKV, "dense")},
    },
    "mamba_2": {**_grouped("", key("add_linear_biases", False)), **_renamed(state_size=16, d_inner=None)},
    "gdn": {
        **_renamed(value_heads=32, key_heads=8, key_head_dim=64, value_head_dim=64),
        **_KERNEL,
        "normalization.epsilon": key("norm_eps", 1e-5),
    },
    "kda": {
        **_renamed(heads=32, head_dim=64),
        **_KERNEL,
        "normalization.epsilon": key("normalization.epsilon", 1e-5),
        "normalization.activation": named("normalization.activation", "silu", {"silu": "silu", "sigmoid": "sigmoid"}),
    },
    "stochastic": _renamed(main_mixer_name=None),
}
_MIXER_TYPE = named("type", "attention", {"mamba" if name == "mamba_2" else name: name for name in _MIXERS})
_MLP = {
    "type": named("type", "mlp", {"mlp": "mlp"}),
    **_renamed(intermediate_size=None, gated=False),
    "activation": parts.activation("activation"),
    **{f"{layer}.bias.enabled": _own_bias(layer) for layer in ("layer_1", "layer_2")},
}
_NORM_TYPE = {"type": named("type", "rms_norm", {name: name for name in ("rms_norm", "layer_norm")})}
_WITHOUT_EFFECT = ("dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "sampling_strategy", "sampling_weights")


def _read_mixer(keys: Keys, native: Draft) -> None:
    kind = _MIXER_TYPE.read(keys)
    read_template({**_MIXERS[kind], "type": _MIXER_TYPE}, keys, native)
    keys.require("causal", True, "only causal models can be converted")
    keys.require("convolution_layer.activation", "silu", "the kernels of this type have no other")
    if kind == "mamba_2" and keys.get("d_inner"):
        keys.drop("expand", "d_inner decides.")
    keys.require("expand", 2, "state the width as d_inner")
    if kind == "stochastic":
        mixers = keys.within("mixers")
        native.default("main_mixer_name", next(iter(mixers), None))
        for name in mixers:
            _read_mixer(mixers.within(name), native.child("mixers").child(name))
    keys.require_known(harmless=(*_WITHOUT_EFFECT, "cross_document_attention"))


def _write_mixer(config: Any, native: Draft, keys: Draft, hidden_size: int, path: str) -> None:
    if (kind := native.get("type", "none")) not in _MIXERS:
        raise NoSuchBlockError(path, kind, "apriel2_text", _MIXERS)
    write_template({**_MIXERS[kind], "type": _MIXER_TYPE}, config, native, keys, hidden_size)
    if kind == "attention" and keys.get("window_size") is None:
        keys.pop("window_size")
    for name, mixer in native.child("mixers").sections() if kind == "stochastic" else ():
        _write_mixer(config.mixers[name], mixer, keys.child("mixers").child(name), hidden_size, f"{path}.mixers.{name}")


@dataclass(frozen=True, kw_only=True)
class _Apriel2(Family):
    """This type's config has named blocks too. Its code gives every block the head's epsilon."""

    def read_blocks(self, keys: Keys, native: Draft) -> None:
        decoder = keys.within("decoder")
        fixed = decoder.one_of("type", {"fixed": True, "pattern": False}, "fixed")
        blocks = decoder if fixed else decoder.within("blocks")
        keys.log.keep(decoder.sources("type"), IMPLIED, "The blocks and their order say it.")
        for name in ["block"] if fixed else list(blocks):
            source, block = blocks.within(name), native.child("blocks").child(name)
            _read_mixer(source.within("mixer"), block.child("mixer"))
            read_template(_MLP, mlp := source.within("mlp"), block.child("mlp"))
            read_template(_NORM_TYPE, source.within("normalization"), block.child("normalization"))
            read_template({"normalization.epsilon": self.norm["epsilon"]}, keys, block)
            if source.get("normalization.epsilon") not in (None, block.get("normalization.epsilon")):
                keys.log.warn(f"Block `{name}` states its own epsilon, but this type's code uses the head's.")
            mlp.require_known()
            source.require_known(harmless=("type",))
        read_template({"num_blocks": key("num_blocks", 32)}, decoder, native)
        read_template({} if fixed else {"block_pattern": key("pattern", None)}, decoder, native)

    def kinds_of(self, config: ModelConfig) -> dict[str, str]:
        """The config spells out each block, so it has no fixed kinds to choose from."""
        return {}

    def write_blocks(self, config: ModelConfig, native: Draft, keys: Draft) -> None:
        decoder, fixed = keys.child("decoder"), len(config.blocks) == 1
        decoder.set("type", "fixed" if fixed else "pattern")
        layout = {"num_blocks": key("num_blocks", 32), **({} if fixed else {"block_pattern": key("pattern", None)})}
        write_template(layout, config, native, decoder, config.hidden_size)
        for name, block in native.child("blocks").sections():
            target = decoder.child("block") if fixed else decoder.child("blocks").child(name)
            if (kind := block.get("mlp.type", "none")) != "mlp":
                raise NoSuchBlockError(f"blocks.{name}.mlp", kind, self.name, ["mlp"])
            own, hidden_size = config.blocks[name], config.hidden_size
            _write_mixer(own.mixer, block.child("mixer"), target.child("mixer"), hidden_size, f"blocks.{name}.mixer")
            for part, template in {
                "mlp": _MLP,
                "normalization": {**_NORM_TYPE, "epsilon": key("epsilon", 1e-5)},
            }.items():
                write_template(template, getattr(own, part), block.child(part), target.child(part), hidden_size)
        keys.set("head.normalization.type", "rms_norm")


def _gated_without_biases(config: ModelConfig) -> Iterator[str]:
    for name, block in config.blocks.items():
        biased = block.mlp and any(tensor.endswith(".bias") for tensor in block.mlp.tensors(config.hidden_size))
        if biased and getattr(block.mlp, "gated", False):
            yield f"blocks.{name}.mlp is gated and has biases, which the modelling code ignores"


_GDN = same("in_proj_qkvz", "in_proj_ba", "convolution", "out_proj", "dt_bias", "A_log", "norm")
_KDA = same(
    *(f"{part}_proj" for part in ("q", "k", "v", "f_a", "f_b", "g_a", "g_b", "beta", "o")),
    *("q_conv", "k_conv", "v_conv", "dt_bias", "A_log", "norm"),
)
_MODULES = {"attention": ATTENTION, "mamba_2": _GROUPED, "gdn": _GDN, "kda": _KDA}
_APRIEL2_NAMES: Names = LLAMA_NAMES.but(layers="decoder.blocks").with_modules(
    ungated=under("mlp", UNGATED), **{kind: under("mixer", module) for kind, module in _MODULES.items()}
)
APRIEL2 = _Apriel2(
    name="apriel2_text",
    architecture="Apriel2ForCausalLM",
    model=model(4096, 32000),
    norm=parts.rms_norm("head.normalization.epsilon", 1e-5),
    blocks={},
    layout=LLAMA.layout,
    spellings=(_APRIEL2_NAMES,),
    context_key="embeddings.max_position_embeddings",
    context_length=2048,
    code=_auto_map("apriel2", "Apriel2TextConfig", "Apriel2TextModel", "Apriel2ForCausalLM"),
    limits=_gated_without_biases,
)
