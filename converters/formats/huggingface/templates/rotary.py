"""Rotary settings have two spellings. Both are read as that of transformers 4, which both versions obey."""

import math

from blockport.converters.formats.huggingface.templates.keys import Choice, Keys, Setting, Template, key, named

_TYPES = {name: name for name in ("default", "linear", "dynamic", "llama3", "yarn")}
_ORIGINAL = "rope_scaling.original_max_position_embeddings"
# Older exports wrote these under the plain type, where they mean nothing.
_STRAY = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# transformers warns of these and ignores them, unless the type of scaling reads them.
_IGNORED = (*_STRAY, "finetuned", "beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate")
_OBEYED_BY_VLLM = ("attn_factor", "extrapolation_factor", "apply_yarn_scaling", "alpha")
# These share out the channels among three axes of position, which in text all count alike.
_FOR_IMAGES = ("mrope_section", "mrope_interleaved")


def respell(keys: Keys) -> None:
    """A setting that the two spellings state differently is refused: the two versions would disagree."""
    for section in ("rope_parameters", "rope_scaling"):
        if keys.get(section) is None:
            keys.drop(section, "An empty section.")
            continue
        for name in keys.child(section):
            path = f"{section}.{name}"
            top = {"rope_theta": "rope_theta", "partial_rotary_factor": "rotated_share"}
            if name == "rope_theta" and keys.get(name) is None:
                keys.drop(name, "The nested key states it.")
            keys.move(path, top.get(name, f"rope_scaling.{'rope_type' if name == 'type' else name}"))
    keys.asked[:] = [path for path in keys.asked if not path.startswith("rope_scaling.")]  # Moving is not reading.


def require_all_read(keys: Keys) -> None:
    """Refuse a key that no known program reads, and warn of those on which programs disagree."""
    keys.require_known("rope_scaling", (*_IGNORED, *_FOR_IMAGES, *_OBEYED_BY_VLLM))
    for source in keys.sources(*(f"rope_scaling.{name}" for name in _OBEYED_BY_VLLM)):
        keys.log.warn(
            f"`{source}` is ignored, as in transformers, but vLLM obeys it and may compute other logits. "
            "A Hugging Face export keeps the key."
        )
    if keys.get("rope_scaling.rope_type", "default") == "default":
        keys.drop([f"rope_scaling.{name}" for name in _STRAY], "Plain rotary embeddings are not scaled.")


def _share(usual: float | None) -> Setting:
    """Only a type with a `usual` share rotates part of a head, and it reads the share from the nested key alone."""

    def read(keys: Keys) -> float | None:
        if usual is not None:
            share = keys.positive("rotated_share", usual)
            with keys.checking():
                if keys.get("partial_rotary_factor") != share:
                    keys.drop("partial_rotary_factor", "transformers ignores it in this type.")
            return share
        for name in ("partial_rotary_factor", "rotated_share"):
            keys.require(name, 1, "this type rotates whole heads")
        return None

    nested = "rope_parameters.partial_rotary_factor"
    return Setting(read, lambda place: {} if usual in (None, place.value) else {nested: place.value})


def _original_length(context: int) -> Setting:
    def read(keys: Keys) -> int:
        stated = keys.count(_ORIGINAL, 0) if _ORIGINAL in keys else keys.count("max_position_embeddings", context)
        keys.require("original_max_position_embeddings", stated, "transformers 4 and 5 would disagree")
        return stated

    return Setting(read, lambda place: {_ORIGINAL: place.value})


def _factor(keys: Keys) -> float:
    if keys.get("rope_scaling.factor") is None:
        raise keys.refuse(
            "rope_scaling",
            "expected a `factor` for this kind of scaling, found none",
            "Add the factor that the model was trained with",
        )
    return keys.positive("rope_scaling.factor", 1)


def _attention_factor(keys: Keys) -> float:
    def magnitude(scale: float) -> float:
        return 0.1 * scale * math.log(max(_factor(keys), 1)) + 1

    keys.require("rope_scaling.truncate", True, "a ramp that does not end on whole channels is not supported")
    start = len(keys.used)
    names = ("rope_scaling.mscale", "rope_scaling.mscale_all_dim")
    if all([keys.get(name) for name in names]):  # noqa: C419 - both keys must count as read
        usual = magnitude(keys.positive(names[0], 1)) / magnitude(keys.positive(names[1], 1))
    else:
        usual = magnitude(1)
    if keys.get("rope_scaling.attention_factor") is not None:
        keys.log.drop(keys.sources(*names), "attention_factor is given, and overrides it.")
        del keys.used[start:]
    return keys.typed("rope_scaling.attention_factor", float, usual)


def _unless_zero(name: str) -> Setting:
    """transformers takes a zero here for the default."""
    return Setting(lambda keys: keys.get(name) or None, key(name, None).write)


def templates(theta: float, context: int, share: float | None = None) -> dict[str, Template]:
    plain = {"theta": key("rope_theta", theta), "rotated_share": _share(share)}
    linear = {**plain, "scale_factor": Setting(_factor, lambda place: {"rope_scaling.factor": place.value})}
    stretched = {**linear, "original_context_length": _original_length(context)}
    return {
        "default": plain,
        "linear": linear,
        "dynamic": {**linear, "original_context_length": key("max_position_embeddings", context)},
        "llama3": {
            **stretched,
            "low_frequency_factor": key("rope_scaling.low_freq_factor", 1.0),
            "high_frequency_factor": key("rope_scaling.high_freq_factor", 4.0),
        },
        "yarn": {
            **stretched,
            "beta_fast": _unless_zero("rope_scaling.beta_fast"),
            "beta_slow": _unless_zero("rope_scaling.beta_slow"),
            "attention_factor": Setting(
                _attention_factor, lambda place: {"rope_scaling.attention_factor": place.value}
            ),
        },
    }


_NAMED = named("rope_scaling.rope_type", "default", _TYPES)
KIND = Setting(_NAMED.read, lambda place: {} if place.value == "default" else _NAMED.write(place))


def rotary(theta: float = 1e4, context: int = 2048, share: float | None = None) -> Choice:
    return Choice(KIND, templates(theta, context, share))
