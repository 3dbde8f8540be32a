"""transformers 5 computes some models rightly in one pass, but not with its cache. No logits check sees this."""

from blockport.converters.core.draft import Draft
from blockport.converters.core.option_names import option
from blockport.converters.formats.huggingface.families.attention import attentions
from blockport.converters.formats.huggingface.templates.family import Family
from blockport.model.config import ModelConfig, SSDConfig
from blockport.model.config.latent_attention import AnyAttentionConfig


def guard_cache(family: Family, config: ModelConfig, keys: Draft) -> None:
    if family.code:
        return
    if cause := _failure(family, config):
        keys.set(
            "use_cache",
            False,
            f"transformers cannot cache this type {cause}.",
            {"use_cache"} & keys.log.source.keys(),
        )
        keys.log.warn(
            f"The cache of transformers 5 fails for a {family.name} {cause}, so the config turns it off, which makes "
            f"generation slow. If a generation config turns it on, pass use_cache=False. {_native()}"
        )
    elif setting := _ignored(family, config):
        keys.log.warn(
            f"transformers 5 ignores {setting} when it generates with its cache, so pass use_cache=False. {_native()}"
        )


def _failure(family: Family, config: ModelConfig) -> str | None:
    mixers = (mixer for block in config.blocks.values() for mixer in block.all_mixers)
    if family.cache_needs_attention and not any(isinstance(mixer, AnyAttentionConfig) for mixer in mixers):
        return "without attention"
    return "whose first layer is an MLP" if config.uses()[0].config.mixer is None else None


def _ignored(family: Family, config: ModelConfig) -> str | None:
    mixers = [mixer for block in config.blocks.values() for mixer in block.all_mixers]
    if any(isinstance(mixer, SSDConfig) and (mixer.min_step_size or mixer.max_step_size) for mixer in mixers):
        return "time_step_min" if family.name == "zamba2" else "time_step_limit"
    return "a window of one token" if any(mixer.window_size == 1 for mixer in attentions(config)) else None


def _native() -> str:
    return f"The native format ({option('to')} blockport) has a cache that works."
