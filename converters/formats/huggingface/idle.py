"""A key that a type knows may decide nothing in one model, as the size of a window that is switched off does not.

The writer would leave such a key out, or derive another value for it. This module gives an export the source's value.
"""

from collections.abc import Mapping
from typing import Any

from blockport.converters.core.draft import Draft, leaves
from blockport.converters.formats.huggingface.carried import Carried, tagged
from blockport.converters.formats.huggingface.templates.encoder import OUTER
from blockport.converters.formats.huggingface.templates.family import LAYER_KEYS, Family
from blockport.converters.formats.huggingface.templates.keys import Keys, parse_keys
from blockport.converters.formats.huggingface.vision.nesting import TEXT
from blockport.errors import ConfigError
from blockport.model.config import ModelConfig

_SCALING = "rope_scaling."


def with_idle_keys(carried: Carried, family: Family, keys: Keys, config: ModelConfig, native: Draft) -> Carried:
    """Add the keys that gave `native` no value, or only its order of blocks, which many sets of keys can state."""
    used = set(native.sources(*(name for name in native if name != "block_pattern")))
    # `rotated_share` is the reader's own name for a nested key.
    excluded = {*carried.settings, *carried.token_ids, family.context_key, "rotated_share"}
    idle = {}
    for path, leaf in leaves(keys.tree):
        # A list of layer numbers may name some that are absent, or that another key has already chosen.
        numbers_layers = isinstance(leaf.value, list) and all(type(each) is int for each in leaf.value)
        if path[0] in excluded or (used.intersection(leaf.sources) and not numbers_layers):
            continue
        if leaf.sources and not any("." in name for name in path):
            idle[".".join(path)] = leaf.value
            keys.log.carry(set(leaf.sources) - keys.log.keyless.keys(), "Hugging Face")
    layout = list(config.layout) if _layer_lists(idle) else None
    aliases = [alias for alias in family.aliases if {alias, f"{TEXT}.{alias}"} & keys.log.source.keys()]
    return carried.model_copy(update={"idle": tagged(idle), "layout": layout, "aliases": aliases})


def restore_idle_keys(family: Family, keys: Draft, carried: Carried) -> None:
    """Give `keys` the source's values wherever they still describe the same model, which may have changed since."""
    if carried.model_type == family.name:
        wanted = {name: value for name, value in carried.settings.items() if name in keys} | carried.idle
    else:
        scaled = "rope_scaling" in keys
        wanted = {path: value for path, value in carried.idle.items() if scaled and path.startswith(_SCALING)}
    if carried.wrapper != family.model_type:
        wanted = {path: value for path, value in wanted.items() if not path.startswith(f"{OUTER}.")}
    wanted = {path: value for path, value in wanted.items() if _would_change(keys, path, value)}
    if not wanted:
        return
    expected = _model_with(family, keys, {})
    if expected is None or list(expected.layout) != carried.layout:
        # The cache of transformers obeys such a list, which would be wrong for a model whose layers have changed.
        wanted = {path: value for path, value in wanted.items() if path not in _layer_lists(wanted)}
    # Keys such as a period and its offset may fit only together.
    for group in [wanted, *({path: value} for path, value in wanted.items())]:
        if _model_with(family, keys, group) == expected:
            _put(keys, group)
            if group is wanted:
                return


def restore_aliases(family: Family, keys: Draft, carried: Carried) -> None:
    """State a key under the source's name for it too. The usual name stays, since every version reads that one."""
    for alias in carried.aliases if carried.model_type == family.name else ():
        if (name := family.aliases.get(alias)) and name in keys:
            keys.set(alias, keys.get(name), None, {alias, f"{TEXT}.{alias}"} & keys.log.source.keys())


def _layer_lists(values: Mapping[str, Any]) -> list[str]:
    return [name for name in LAYER_KEYS if isinstance(values.get(name), list)]


def _would_change(keys: Draft, path: str, value: Any) -> bool:
    """A null never replaces a written value, since versions of transformers differ in what they make of one."""
    return path not in keys or value not in (None, keys.get(path))


def _model_with(family: Family, keys: Draft, values: Mapping[str, Any]) -> ModelConfig | None:
    trial = parse_keys(keys.plain(), family.name)
    try:
        _put(trial, values)
        return family.read(parse_keys(trial.plain(), family.name))[0]
    except ConfigError:
        return None


def _put(keys: Draft, values: Mapping[str, Any]) -> None:
    for path, value in values.items():
        spellings = {path, path.replace(_SCALING, "rope_parameters.")}
        keys.set(path, value, None, spellings & keys.log.source.keys())
        if path.startswith(_SCALING):
            keys.default("rope_scaling.rope_type", "default")
