"""These are the vision-language types whose encoder is Pixtral's, each with the text types that it can wrap."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from blockport.converters.formats.huggingface.families import apriel, attention
from blockport.converters.formats.huggingface.templates import parts
from blockport.converters.formats.huggingface.templates.encoder import OUTER, Encoder, Fixed
from blockport.converters.formats.huggingface.templates.family import Family
from blockport.converters.formats.huggingface.templates.keys import Keys, Setting, Template, key, named
from blockport.converters.formats.huggingface.templates.tensors import (
    ATTENTION,
    GLU,
    UNGATED,
    EncoderNames,
    Names,
    under,
)
from blockport.model.config import ModelConfig, VisionEncoderConfig
from blockport.model.config.section import known
from blockport.model.config.vision import CHANNELS, ENCODER

TOWER = f"{OUTER}.vision_config"
_EPSILON = 1e-5
_PIXTRAL_NORM = {"type": "rms_norm", "epsilon": _EPSILON}
_ATTENTION_LAYERS = (*parts.QKV, "dense")
_MLP_LAYERS = ("layer_1.bias.enabled", "layer_2.bias.enabled")
_COLOURS = Fixed(CHANNELS, CHANNELS, "only colour images can be read")


def _encoder_of(config: ModelConfig) -> VisionEncoderConfig:
    return known(config.vision_encoder)


def _from_text(name: str, default: Any) -> Setting:
    """Describe a setting of the encoder that follows one of the text model's keys."""
    return Setting(key(name, default).read, lambda _: {})


def _needs_image_token(config: ModelConfig) -> Iterator[str]:
    index = _encoder_of(config).image_token_index
    if index is None or index >= config.embeddings.vocab_size:
        yield f"{ENCODER}.image_token_index is {str(index).lower()}, where transformers needs a token of the vocabulary"


def _respell_pixtral(keys: Keys) -> None:
    keys.one_of(f"{TOWER}.rope_parameters.rope_type", {"default": None, "axial": None}, "default")
    keys.drop(f"{TOWER}.rope_parameters.rope_type", "Pixtral has one kind of rotary embedding.")
    keys.move(f"{TOWER}.rope_parameters.rope_theta", f"{TOWER}.rope_theta")
    for name in ("rope_parameters", "rope_scaling"):
        keys.require(f"{TOWER}.{name}", None, "the rotary embedding of an encoder cannot be scaled")
        keys.pop(f"{TOWER}.{name}")
    size = keys.count(f"{TOWER}.hidden_size", 1024) // keys.count(f"{TOWER}.num_attention_heads", 16)
    keys.require(f"{TOWER}.head_dim", size, "Pixtral's heads share out its width")
    keys.pop(f"{TOWER}.head_dim")


def _pixtral(*, token: int, biased: bool) -> Template:
    return {
        "hidden_size": key(f"{TOWER}.hidden_size", 1024),
        "num_blocks": key(f"{TOWER}.num_hidden_layers", 24),
        "embeddings": {
            **dict.fromkeys(("patch_height", "patch_width"), key(f"{TOWER}.patch_size", 16)),
            "normalization": _PIXTRAL_NORM,
        },
        "adapter": {
            "intermediate_size": _from_text("hidden_size", 4096),
            "gated": False,
            "activation": parts.activation(f"{OUTER}.projector_hidden_act", "gelu"),
            **dict.fromkeys(_MLP_LAYERS, key(f"{OUTER}.multimodal_projector_bias", biased)),
        },
        "image_token_index": key(f"{OUTER}.image_token_index", token),
    }


def _pixtral_keys(*, tower: str, layer: int) -> dict[str, Fixed]:
    return {
        f"{TOWER}.model_type": Fixed("pixtral", tower, "no other kind of vision encoder can be converted"),
        f"{TOWER}.num_channels": _COLOURS,
        f"{OUTER}.vision_feature_layer": Fixed(-1, layer, "only an adapter on the last block can be converted"),
    }


LLAVA = Encoder(
    name="llava",
    architecture="LlavaForConditionalGeneration",
    template=_pixtral(token=32000, biased=True),
    block={
        "mixer": {
            "type": "attention",
            "causal": False,
            **dict.fromkeys(("heads", "head_groups"), key(f"{TOWER}.num_attention_heads", 16)),
            "rotary": {"type": "default_2d", "theta": key(f"{TOWER}.rope_theta", 1e4)},
            "dropout": parts.dropout(f"{TOWER}.attention_dropout"),
            **parts.biases(_ATTENTION_LAYERS, False),
        },
        "mlp": parts.mlp(
            0,
            intermediate_size=key(f"{TOWER}.intermediate_size", 4096),
            activation=parts.activation(f"{TOWER}.hidden_act", "gelu"),
        ),
        "normalization": _PIXTRAL_NORM,
    },
    fixed={
        **_pixtral_keys(tower="clip_vision_model", layer=-2),
        f"{OUTER}.vision_feature_select_strategy": Fixed("full", "default", "every patch must reach the decoder"),
    },
    respell=_respell_pixtral,
    edge_key=f"{TOWER}.image_size",
    limits=_needs_image_token,
)
MISTRAL3 = replace(
    LLAVA,
    name="mistral3",
    architecture="Mistral3ForConditionalGeneration",
    template={
        **_pixtral(token=10, biased=False),
        "merger": {
            "size": key(f"{OUTER}.spatial_merge_size", 2),
            "normalization": {"type": "rms_norm", "epsilon": _from_text("rms_norm_eps", 1e-6)},
        },
    },
    fixed=_pixtral_keys(tower="pixtral", layer=-1),
)

_APRIEL2 = f"{OUTER}.{ENCODER}"
_BLOCK, _PATCHES = f"{_APRIEL2}.encoder.block", f"{_APRIEL2}.embeddings"


def _apriel2_norm(path: str, default: str) -> Template:
    kinds = {name: name for name in ("rms_norm", "layer_norm")}
    return {"type": named(f"{path}.type", default, kinds), "epsilon": key(f"{path}.epsilon", _EPSILON)}


def _apriel2_mlp(path: str, activation: str) -> Template:
    return {
        "type": named(f"{path}.type", "mlp", {"mlp": "mlp"}),
        "intermediate_size": key(f"{path}.intermediate_size", None),
        "gated": key(f"{path}.gated", False),
        "activation": parts.activation(f"{path}.activation", activation),
        **dict.fromkeys(_MLP_LAYERS, key(f"{path}.add_linear_biases", False)),
    }


_ADAPTER_BIAS = f"{_APRIEL2}.adapter.add_linear_biases"
_APRIEL2_BLOCK: Template = {
    "mixer": {
        "type": "attention",
        "causal": key(f"{_BLOCK}.mixer.causal", True),
        "heads": key(f"{_BLOCK}.mixer.heads", 32),
        **{name: key(f"{_BLOCK}.mixer.{name}", None) for name in ("head_groups", "head_size")},
        "rotary": {"type": "default_2d", "theta": key(f"{_BLOCK}.mixer.rotary.theta", 1e4)},
        **parts.biases(_ATTENTION_LAYERS, key(f"{_BLOCK}.mixer.add_linear_biases", False)),
    },
    "mlp": _apriel2_mlp(f"{_BLOCK}.mlp", "silu"),
    "normalization": _apriel2_norm(f"{_BLOCK}.normalization", "rms_norm"),
}
_MIRRORS = ("num_channels", "num_hidden_layers", "patch_size", "encoder.block.mixer.rotary.patch_size")


def _respell_apriel2(keys: Keys) -> None:
    keys.drop([f"{_APRIEL2}.{name}" for name in _MIRRORS], "It repeats another key.")
    keys.move(f"{_PATCHES}.normalization.eps", f"{_PATCHES}.normalization.epsilon")
    keys.require(f"{_BLOCK}.mixer.window_size", None, "a window in an encoder cannot be converted")


def _apriel2_derived(config: ModelConfig) -> Mapping[str, Any]:
    vision = _encoder_of(config)
    patch = vision.embeddings.patch_height
    values = zip(_MIRRORS, (CHANNELS, vision.num_blocks, patch, patch), strict=True)
    return {f"{_APRIEL2}.{name}": value for name, value in values}


def _apriel2_caveats(config: ModelConfig) -> Iterator[str]:
    """Fast-LLM obeys all these settings when it loads the folder, but the type's modelling code does not."""
    vision, ignored = _encoder_of(config), []
    head = getattr(config.head.normalization, "epsilon", None)
    if any(getattr(block.normalization, "epsilon", head) != head for block in vision.blocks.values()):
        ignored.append("gives the encoder's blocks the head's epsilon")
    if getattr(vision.embeddings.normalization, "epsilon", _EPSILON) != _EPSILON:
        ignored.append(f"normalises patches with an epsilon of {_EPSILON}")
    if any(getattr(block.mlp, "gated", False) and _has_bias(block.mlp) for block in vision.blocks.values()):
        ignored.append("leaves out the biases of the encoder's gated MLPs")
    if vision.embeddings.patch_height != vision.embeddings.patch_width:
        ignored.append("takes patches to be square")
    if ignored:
        yield (
            f"The modelling code of apriel2 {' and '.join(ignored)}, so with images its logits differ from those of "
            "Fast-LLM and blockport, which obey the config."
        )


def _has_bias(mlp: Any) -> bool:
    return bool(mlp.layer_1.bias.enabled)


APRIEL2 = Encoder(
    name="apriel2",
    architecture="Apriel2ForConditionalGeneration",
    template={
        "hidden_size": key(f"{_APRIEL2}.hidden_size", None),
        "num_blocks": key(f"{_APRIEL2}.encoder.num_blocks", 32),
        "embeddings": {
            **{name: key(f"{_PATCHES}.{name}", 16) for name in ("patch_height", "patch_width")},
            "normalization": _apriel2_norm(f"{_PATCHES}.normalization", "layer_norm"),
        },
        "adapter": {
            **_apriel2_mlp(f"{_APRIEL2}.adapter", "gelu"),
            # The modelling code always has these biases.
            **dict.fromkeys(_MLP_LAYERS, Setting(key(_ADAPTER_BIAS, True).read, lambda _: {_ADAPTER_BIAS: True})),
        },
        "image_token_index": key(f"{OUTER}.image_token_index", None),
    },
    block=_APRIEL2_BLOCK,
    fixed={
        f"{_APRIEL2}.encoder.type": Fixed("fixed", "fixed", "only an encoder of equal blocks can be read"),
        f"{_BLOCK}.mixer.type": Fixed("attention", "attention", "only an encoder with attention can be read"),
        f"{_BLOCK}.mixer.rotary.type": Fixed("pixtral_2d", "mistral_1d", "only that counts rows and columns"),
        f"{_BLOCK}.mixer.cross_document_attention": Fixed(False, False, "no image may attend to another"),
        f"{_APRIEL2}.adapter.gated": Fixed(False, False, "the type's code has no gated adapter"),
        f"{_PATCHES}.input_channels": _COLOURS,
    },
    respell=_respell_apriel2,
    edge_key=f"{_BLOCK}.mixer.rotary.max_image_size",
    derived=_apriel2_derived,
    limits=_needs_image_token,
)

_PIXTRAL_BLOCKS = Names(
    {"attention": under("attention", ATTENTION), "mlp": under("feed_forward", GLU)},
    norms=("attention_norm", "ffn_norm"),
)
_PROJECTOR = {
    "norm": "merger.normalization",
    "patch_merger.merging_layer": "merger.merging_layer",
    "linear_1": "adapter.layer_1",
    "linear_2": "adapter.layer_2",
}
_APRIEL2_NAMES = EncoderNames(
    patches=f"model.{ENCODER}.embeddings.patch_embeddings",
    layers=f"model.{ENCODER}.encoder.blocks",
    block=Names({"attention": under("mixer", ATTENTION), "mlp": under("mlp", GLU), "ungated": under("mlp", UNGATED)}),
    others={
        f"model.{ENCODER}.embeddings.normalization": "embeddings.normalization",
        **{f"model.{ENCODER}.adapter.linear_{n}": f"adapter.layer_{n}" for n in (1, 2)},
    },
)


def _pixtral_names(root: str) -> EncoderNames:
    projector = {f"{root}multi_modal_projector.{stored}": native for stored, native in _PROJECTOR.items()}
    return EncoderNames(
        patches=f"{root}vision_tower.patch_conv",
        layers=f"{root}vision_tower.transformer.layers",
        block=_PIXTRAL_BLOCKS,
        others={f"{root}vision_tower.ln_pre": "embeddings.normalization", **projector},
    )


def wrapped(encoder: Encoder, *texts: Family) -> tuple[Family, ...]:
    """Put each text type inside a type that names its parts as LLaVA does."""
    # Files have the first names, which Fast-LLM needs too. A model in memory has the second.
    places = (("language_model.model.", "language_model.lm_head", ""), ("model.language_model.", "lm_head", "model."))
    return tuple(
        replace(
            text,
            encoder=encoder,
            spellings=tuple(
                names.but(root=root, head=head, encoder=_pixtral_names(outer))
                for root, head, outer in places
                for names in text.spellings
            ),
        )
        for text in texts
    )


# These text types leave the image's vectors and the logits unscaled, as the wrapper does. Fast-LLM reads the first.
_PLAIN = (attention.MISTRAL, attention.LLAMA, attention.QWEN2, attention.QWEN3, attention.MINISTRAL)
WHOLE_APRIEL2 = replace(
    apriel.APRIEL2,
    encoder=APRIEL2,
    spellings=tuple(names.but(encoder=_APRIEL2_NAMES) for names in apriel.APRIEL2.spellings),
    code={
        "AutoConfig": "configuration_apriel2.Apriel2Config",
        "AutoModel": "modeling_apriel2.Apriel2Model",
        "AutoModelForCausalLM": "modeling_apriel2.Apriel2ForConditionalGeneration",
        "AutoModelForImageTextToText": "modeling_apriel2.Apriel2ForConditionalGeneration",
    },
    caveats=_apriel2_caveats,
)

STOCK = {"llava": wrapped(LLAVA, *_PLAIN), "mistral3": wrapped(MISTRAL3, *_PLAIN)}
WRITABLE = STOCK | {"apriel2": (WHOLE_APRIEL2,)}
READABLE = WRITABLE | {
    name: wrapped(replace(LLAVA, name=name), apriel.THINKER_HYBRID) for name in ("llava_hybrid_ssm", "llava_hybrid")
}
