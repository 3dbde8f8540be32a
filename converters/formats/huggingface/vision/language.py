"""This module finds the language model in a vision-language checkpoint, whatever its encoder is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.log import ConversionLog
from blockport.converters.formats.huggingface.templates.family import Family
from blockport.converters.formats.huggingface.templates.keys import Keys
from blockport.converters.formats.huggingface.vision.nesting import TEXT, is_nested
from blockport.converters.rewrites.encoder import why_left
from blockport.model.config import ModelConfig
from blockport.model.config.vision import ENCODER

_USUAL_TEXT = {
    **dict.fromkeys(("llava", "llava_next", "llava_next_video", "vipllava", "video_llava"), "llama"),
    **dict.fromkeys(("idefics3", "smolvlm"), "llama"),
    **dict.fromkeys(("llava_onevision", "internvl"), "qwen2"),
    **dict.fromkeys(("mistral3", "idefics2"), "mistral"),
    **{name: f"{name}_text" for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")},
    "lfm2_vl": "lfm2",
}
"""These types run their text model unchanged, and assume this type for it."""
_QWEN2_VL = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
_QWEN_VL: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN2_VL),
    "qwen3_vl": {"rope_theta": 5e5, "max_position_embeddings": 128000},
}
"""These decoders count positions along three axes, which in text all count alike. They have these other defaults."""
_ALWAYS_TEXT = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), "qwen2"),
    "qwen3_vl": "qwen3",
    "apriel2": "apriel2_text",
    # Fast-LLM states no type for this decoder, and transformers then fills in llama.
    **dict.fromkeys(("llava_hybrid_ssm", "llava_hybrid"), "apriel_ssm_thinker_hybrid"),
}
_HOLDERS = ("language_model", "text_model")
_ROOTS = ("language_model.model.", "model.language_model.", "model.text_model.")
_HEAD = "lm_head"


def text_settings(document: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the text model's config, with its type, or None if this is no config of a vision-language model."""
    outer = str(document.get("model_type"))
    if not is_nested(document) and outer not in _ALWAYS_TEXT:
        return None
    text = document[TEXT] if is_nested(document) else document
    return {**text, "model_type": _ALWAYS_TEXT.get(outer) or text.get("model_type", _USUAL_TEXT.get(outer))}


def respell_text(outer: str, keys: Keys) -> None:
    """Restate the keys of a Qwen-VL decoder as those of the text type that computes the same for text."""
    if outer not in _QWEN_VL:
        return
    for name, value in _QWEN_VL[outer].items():
        if keys.get(f"rope_parameters.{name}") is None:
            keys.default(name, value)
    for section in ("rope_scaling", "rope_parameters"):
        keys.drop((f"{section}.{name}" for name in ("mrope_section", "mrope_interleaved")), why_left())
        for path in (f"{section}.type", f"{section}.rope_type"):
            if keys.get(path) == "mrope":
                keys.set(path, "default", "For text, all three axes of position are one.")
    keys.asked.clear()  # Restating a key is not reading it.


def names_in_whole(family: Family) -> list[str]:
    """Return the names that a text model's word embeddings may have within a vision-language model."""
    usual = family.spellings[0]
    return [root + usual.words.removeprefix(usual.root) for root in _ROOTS]


def take_language(family: Family, stored: Weights) -> tuple[Family, Weights, Weights]:
    """Return the family with the names that it has in this checkpoint, its tensors, and all the others."""
    usual = family.spellings[0]
    words = usual.words.removeprefix(usual.root)
    roots = (name.removesuffix(words) for name in stored if name.endswith(f".{words}"))
    root = min((each for each in roots if any(part in each for part in _HOLDERS)), key=len, default=usual.root)
    heads = (name.removesuffix(".weight") for name in stored if name.endswith(f"{_HEAD}.weight"))
    head = min(heads, key=len, default=_HEAD)
    prefixes = (root, f"{head}.", *family.skipped_heads(stored))
    others = {
        name: tensor
        for name, tensor in stored.items()
        if not name.startswith(prefixes) or name.startswith(f"{root}{ENCODER}.")
    }
    spellings = tuple(names.but(root=root, head=head) for names in family.spellings)
    return replace(family, spellings=spellings), {name: stored[name] for name in stored if name not in others}, others


def warn_of_differences(outer: str, config: ModelConfig, log: ConversionLog) -> None:
    """Warn where the whole model may give other logits for text than its language model does alone."""
    if outer not in _USUAL_TEXT | _ALWAYS_TEXT:
        log.warn(
            f"The type {outer:.80} is unknown, so its language model was read as `{TEXT}` describes it. "
            "If its code changes that model, the logits differ: compare the two."
        )
    elif outer != "gemma4" and (config.head.logits_scale_factor != 1 or config.head.final_logit_softcap):
        log.warn(f"The language model scales or caps its logits as its config says, which a whole {outer} may not do.")
