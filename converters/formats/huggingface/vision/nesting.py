"""A vision-language config holds its text model's keys in `text_config`, or beside its own. This module sorts them."""

from collections.abc import Iterable, Mapping
from typing import Any

from blockport.converters.core.draft import Draft
from blockport.converters.formats.huggingface.templates.encoder import OUTER, Encoder
from blockport.converters.formats.huggingface.templates.keys import Keys
from blockport.converters.formats.native import TOKEN_KEYS
from blockport.model.config.vision import ENCODER

TEXT = "text_config"
_TIE = "tie_word_embeddings"
_OF_THE_WHOLE = (*TOKEN_KEYS, "quantization_config", "transformers_weights", "auto_map")
"""Where the outer config states one of these, it holds for the text model."""
_OF_THE_TYPE = ("architectures", "auto_map")
_BESIDE_THE_TEXT = (
    *(ENCODER, "image_token_index", "vision_config", "image_token_id", "video_token_id"),
    *("vision_start_token_id", "vision_end_token_id", "vision_token_id"),
)


def is_nested(document: Mapping[str, Any]) -> bool:
    return isinstance(document.get(TEXT), dict)


def unnest(keys: Keys, about_the_files: Iterable[str]) -> Keys:
    """Bring the text model's keys to the top, and put all others under `OUTER`."""
    if isinstance(keys.node(TEXT), dict):
        text, outer = keys.detach(TEXT), Draft(keys.log, keys.tree)
        # Version 4 of transformers obeys the inner key and version 5 mostly the outer. Stored heads decide the rest.
        for name in (*_OF_THE_WHOLE, *([_TIE] if outer.get(_TIE) is True else [])):
            if outer.get(name) is not None:
                text.set(name, outer.get(name), None, outer.sources(name))
                outer.pop(name)
        outer.drop((_TIE, *TOKEN_KEYS), "The text model's key decides.")
    else:
        text, outer = Draft(keys.log, keys.tree), keys.new()
        text.rename({name: name for name in _BESIDE_THE_TEXT}, outer)
    outer.move("image_token_id", "image_token_index")
    for name in about_the_files:
        outer.drop(
            [name, f"vision_config.{name}"] if name != "model_type" else name, "It describes the source's files."
        )
    return Keys(keys.log, {**text.tree, OUTER: outer.tree})


def nest(keys: Draft, encoder: Encoder) -> Draft:
    """Undo `unnest` for the finished keys of an export."""
    text = keys.copy()
    outer = text.detach(OUTER)
    if ENCODER in outer:
        outer.merge(text)
    else:
        for name in _OF_THE_TYPE:
            text.pop(name)
        outer.put(TEXT, text)
        outer.set(_TIE, text.get(_TIE), None, text.sources(_TIE))
    outer.set("model_type", encoder.name)
    outer.set("architectures", [encoder.architecture])
    return outer
