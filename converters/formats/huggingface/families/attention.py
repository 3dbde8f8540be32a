"""These are the stock types that have only attention."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from blockport.converters.core.draft import DEFAULT, Draft, Leaf
from blockport.converters.formats.huggingface.templates.family import Family, model
from blockport.converters.formats.huggingface.templates.keys import Keys, Setting, Template, key
from blockport.converters.formats.huggingface.templates.layouts import FULL_OR_SLIDING, listed, uniform
from blockport.converters.formats.huggingface.templates.parts import (
    QKV,
    activation,
    attention,
    biases,
    dropout,
    experts,
    mlp,
    rms_norm,
)
from blockport.converters.formats.huggingface.templates.rotary import rotary
from blockport.converters.formats.huggingface.templates.tensors import (
    ATTENTION,
    GATE,
    GLU,
    STACKED,
    UP,
    Module,
    Names,
    under,
)
from blockport.model.config import AttentionConfig, ModelConfig
from blockport.model.config.section import known

LLAMA_NAMES = Names({"attention": under("self_attn", ATTENTION), "mlp": under("mlp", GLU)})
_RMS_NORM = rms_norm("rms_norm_eps", 1e-6)
_GPT_MLP = under("mlp", {"c_fc": "layer_1", "c_proj": "layer_2"})


def attentions(config: ModelConfig) -> list[AttentionConfig]:
    return [each for block in config.blocks.values() for each in block.all_mixers if isinstance(each, AttentionConfig)]


def attention_needs(setting: str, family: str) -> Callable[[ModelConfig], Iterator[str]]:
    """Make the screen of a family whose attention always has this setting on."""

    def screen(config: ModelConfig) -> Iterator[str]:
        for name, block in config.blocks.items():
            if isinstance(block.mixer, AttentionConfig) and not getattr(block.mixer, setting):
                yield f"blocks.{name}.mixer has no {setting}, where {family} has it"

    return screen


def heads_divide_width(config: ModelConfig) -> Iterator[str]:
    if any(config.hidden_size % mixer.heads for mixer in attentions(config)):
        yield "hidden_size is not a multiple of the number of heads"


LLAMA = Family(
    name="llama",
    architecture="LlamaForCausalLM",
    model=model(4096, 32000),
    norm=_RMS_NORM,
    blocks={
        "attention": {
            "mixer": attention(32, None, key("attention_bias", False), rotary=rotary()),
            "mlp": mlp(11008, key("mlp_bias", False)),
        }
    },
    layout=uniform("attention", 32),
    spellings=(LLAMA_NAMES,),
    context_length=2048,
    limits=heads_divide_width,
    hard_limits=True,
)

MISTRAL_ATTENTION = attention(
    32, 8, rotary=rotary(context=131072), window_size=key("sliding_window", 4096, nullable=True)
)
MISTRAL = Family(
    name="mistral",
    architecture="MistralForCausalLM",
    model=LLAMA.model,
    norm=_RMS_NORM,
    blocks={"attention": {"mixer": MISTRAL_ATTENTION, "mlp": mlp(14336)}},
    layout=LLAMA.layout,
    spellings=(LLAMA_NAMES,),
    context_length=131072,
)


def _ministral_layers(keys: Keys, count: int) -> list[str]:
    with keys.checking():
        windowed = "sliding_window" not in keys or keys.get("sliding_window") is not None
    return ["sliding" if windowed else "attention"] * count


MINISTRAL = replace(
    MISTRAL,
    name="ministral",
    architecture="MinistralForCausalLM",
    blocks={
        "attention": {"mixer": attention(32, 8, rotary=MISTRAL_ATTENTION["rotary"]), "mlp": mlp(14336)},
        "sliding": {"mixer": {**MISTRAL_ATTENTION, "window_size": key("sliding_window", 4096)}, "mlp": mlp(14336)},
    },
    layout=listed("layer_types", FULL_OR_SLIDING, _ministral_layers, 32),
)


def qwen_window(keys: Keys) -> Any:
    window = keys.get("sliding_window") if "sliding_window" in keys else 4096
    return window if keys.typed("use_sliding_window", bool, False) else None


def _qwen_layers(keys: Keys, count: int) -> list[str]:
    with keys.checking():
        window = qwen_window(keys)
        keys.log.drop(keys.sources("sliding_window"), "No layer has a window.")
        keys.log.drop(keys.sources("use_sliding_window"), DEFAULT)
    first = keys.count("max_window_layers", 28, least=0) if window else count
    return ["sliding" if index >= first else "attention" for index in range(count)]


def _qwen_stated_window(keys: Keys) -> Any:
    if (window := qwen_window(keys)) is None:
        raise keys.refuse(
            "layer_types",
            "expected `use_sliding_window` and a `sliding_window` for the sliding layers",
            "Set both keys, or make every layer full_attention",
        )
    return window


def _qwen(name: str, mixer: Template) -> Family:
    window = Setting(_qwen_stated_window, lambda place: {"sliding_window": place.value, "use_sliding_window": True})
    words = {**FULL_OR_SLIDING, "attention": "attention"}
    return Family(
        name=name,
        architecture=f"{name.title()}ForCausalLM",
        model=model(4096, 151936),
        norm=_RMS_NORM,
        blocks={
            "attention": {"mixer": mixer, "mlp": mlp(22016)},
            "sliding": {"mixer": {**mixer, "window_size": window}, "mlp": mlp(22016)},
        },
        layout=listed("layer_types", words, _qwen_layers, 32),
        spellings=(LLAMA_NAMES,),
        token_ids=(None, None, None),
        context_length=32768,
    )


# Qwen2's own config has no `head_dim`, and Fast-LLM refuses a `pretrained` one that states it.
_UNUSUAL_HEAD_SIZE = Setting(
    key("head_dim", None).read,
    lambda place: {} if place.value * place.section["heads"] == place.hidden_size else {"head_dim": place.value},
)
QWEN2 = _qwen(
    "qwen2", {**attention(32, 32, rotary=rotary(context=32768), head_size=_UNUSUAL_HEAD_SIZE), **biases(QKV, True)}
)
QWEN3 = _qwen(
    "qwen3",
    attention(
        32,
        32,
        key("attention_bias", False),
        rotary=rotary(context=32768),
        head_size=key("head_dim", 128),
        query_norm=_RMS_NORM,
        key_norm=_RMS_NORM,
    ),
)

_OPTIONAL_WINDOW = key("sliding_window", None)
MIXTRAL_EXPERTS: Module = {"gate": "router", "experts.{e}.w1": GATE, "experts.{e}.w3": UP, "experts.{e}.w2": "layer_2"}
MIXTRAL = Family(
    name="mixtral",
    architecture="MixtralForCausalLM",
    model=LLAMA.model,
    norm=rms_norm("rms_norm_eps", 1e-5),
    blocks={
        "attention": {
            "mixer": attention(32, 8, rotary=rotary(1e6, 131072), window_size=_OPTIONAL_WINDOW),
            "mlp": experts(14336, key("num_local_experts", 8), "aux_loss"),
        }
    },
    layout=LLAMA.layout,
    spellings=(
        LLAMA_NAMES.with_modules(moe=under("block_sparse_moe", MIXTRAL_EXPERTS)),
        LLAMA_NAMES.with_modules(moe=under("mlp", {"gate": "router", **STACKED})),
    ),
    aliases={"num_experts": "num_local_experts"},
    context_length=131072,
)

_USE_BIAS = key("use_bias", True)
STARCODER2 = Family(
    name="starcoder2",
    architecture="Starcoder2ForCausalLM",
    model={**model(3072, 49152, tied=True), "embeddings.dropout": dropout("embedding_dropout")},
    norm={"type": "layer_norm", "epsilon": key("norm_epsilon", 1e-5)},
    blocks={
        "attention": {
            "mixer": attention(24, 2, _USE_BIAS, rotary=rotary(context=4096), window_size=_OPTIONAL_WINDOW),
            "mlp": mlp(12288, _USE_BIAS, gated=False, activation=activation(default="gelu_pytorch_tanh")),
            "dropout": dropout("residual_dropout"),
        }
    },
    layout=uniform("attention", 30),
    spellings=(LLAMA_NAMES.with_modules(mlp=_GPT_MLP),),
    token_ids=(50256, 50256, None),
    context_length=4096,
)

_BY_DEPTH = "scale_attn_by_inverse_layer_idx"


@dataclass(frozen=True, kw_only=True)
class _GPT2(Family):
    """GPT-2's scores may be divided by the number of the layer, which makes every block a different one."""

    def read_blocks(self, keys: Keys, native: Draft) -> None:
        super().read_blocks(keys, native)
        if not keys.typed(_BY_DEPTH, bool, False):
            keys.log.drop(keys.sources(_BY_DEPTH), DEFAULT)
            return
        block = native.detach("blocks.attention")
        head_size = max(keys.count("n_embd", 768) // keys.count("n_head", 12), 1)
        scale = head_size ** -block.get("mixer.softmax_scale_power")
        names = [f"attention_{index}" for index in range(native.get("num_blocks"))]
        for number, name in enumerate(names, 1):
            block.put("mixer.softmax_scale", Leaf(scale / number, keys.sources(_BY_DEPTH)))
            native.put(f"blocks.{name}", block)
        native.set("block_pattern", names)

    def write_blocks(self, config: ModelConfig, native: Draft, keys: Draft) -> None:
        super().write_blocks(config, native, keys)
        mixers = [use.config.mixer for use in config.uses() if isinstance(use.config.mixer, AttentionConfig)]
        scales = [mixer.score_scale * number for number, mixer in enumerate(mixers, 1)]
        keys.set(_BY_DEPTH, len(scales) > 1 and all(math.isclose(scale, scales[0]) for scale in scales))
        keys.set("scale_attn_weights", not math.isclose(scales[0], 1) or known(mixers[0].head_size) == 1)
        for _, block in native.child("blocks").sections():
            keys.credit("scale_attn_weights", block.sources("mixer.softmax_scale_power"))
            scaling = _BY_DEPTH if keys.get(_BY_DEPTH) else "scale_attn_weights"
            keys.credit(scaling, block.sources("mixer.softmax_scale"))


def _unusual_scale(config: ModelConfig) -> Iterator[str]:
    if any(not math.isclose(mixer.score_scale, known(mixer.head_size) ** -0.5) for mixer in attentions(config)):
        yield 'transformers 4.57 obeys this scale of attention scores only with attn_implementation="eager".'


GPT2 = _GPT2(
    name="gpt2",
    architecture="GPT2LMHeadModel",
    model={
        **model(768, 50257, tied=True),
        "hidden_size": key("n_embd", 768),
        "embeddings.position_embeddings.enabled": True,
        "embeddings.num_position_embeddings": key("n_positions", 1024),
        "embeddings.dropout": dropout("embd_pdrop", 0.1),
    },
    norm={"type": "layer_norm", "epsilon": key("layer_norm_epsilon", 1e-5)},
    blocks={
        "attention": {
            "mixer": {
                "type": "attention",
                "heads": key("n_head", 12),
                "softmax_scale_power": Setting(
                    lambda keys: 0.5 if keys.typed("scale_attn_weights", bool, True) else 0.0, lambda _: {}
                ),
                "dropout": dropout("attn_pdrop", 0.1),
                **biases((*QKV, "dense"), True),
            },
            "mlp": mlp(
                0,
                True,
                intermediate_size=key("n_inner", None),
                gated=False,
                activation=activation("activation_function", "gelu_new"),
            ),
            "dropout": dropout("resid_pdrop", 0.1),
        }
    },
    layout=uniform("attention", 12, "n_layer"),
    spellings=(
        Names(
            {"attention": under("attn", {"c_attn": QKV, "c_proj": "dense"}), "mlp": _GPT_MLP},
            root="transformer.",
            embeddings="wte",
            layers="h",
            final_norm="ln_f",
            norms=("ln_1", "ln_2"),
            others={"wpe.weight": "embeddings.position_embeddings_weight"},
            transposed=True,
        ),
    ),
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    token_ids=(50256, 50256, None),
    context_key="n_positions",
    context_length=1024,
    caveats=_unusual_scale,
    limits=heads_divide_width,
)


@dataclass(frozen=True, kw_only=True)
class _MultiTokenLlama(Family):
    def read_blocks(self, keys: Keys, native: Draft) -> None:
        super().read_blocks(keys, native)
        extra = keys.count("prediction_heads", 1, most=1024) - 1
        native.put("prediction_blocks", Leaf(["attention"] * extra, keys.sources("prediction_heads")))


MTP_LLAMA = _MultiTokenLlama(
    **vars(replace(LLAMA, name="mtp_llama", spellings=(LLAMA_NAMES.but(final_norm="mtp_norms.{head}"),)))
)
