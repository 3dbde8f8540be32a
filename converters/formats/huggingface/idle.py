"""A key that a type knows may decide nothing in one model, as the size of a window that is switched off does not.

The writer would leave such a key out, or derive another value for it. This module gives an export the source's value.
"""

from collections.abc import Mapping
from typing import Any

from blockport.converters.core.draft import Draft, leaves
from blockport.converters.formats.huggingface.carried import Carried, tagged
from blockport.converters.formats.huggingface.templates.encoder import OUTER
from blockport.converters.formats.huggingface.templates.family import Family
from blockport.converters.formats.huggingface.templates.keys import Keys, parse_keys
from blockport.errors import ConfigError
from blockport.model.config import ModelConfig

_SCALING = "rope_scaling."


def with_idle_keys(carried: Carried, family: Family, keys: Keys, native: Draft) -> Carried:
    """Add the keys that gave `native` no value, or only its order of blocks, which many sets of keys can state."""
    used = set(native.sources(*(name for name in native if name != "block_pattern")))
    # `rotated_share` is the reader's own name for a nested key.
    excluded = {*carried.settings, *carried.token_ids, family.context_key, "rotated_share"}
    idle = {}
    for path, leaf in leaves(keys.tree):
        if path[0] in excluded or used.intersection(leaf.sources):
            continue
        if leaf.sources and not any("." in name for name in path):
            idle[".".join(path)] = leaf.value
            keys.log.carry(set(leaf.sources) - keys.log.keyless.keys(), "Hugging Face")
    return carried.model_copy(update={"idle": tagged(idle)})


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
    # Keys such as a period and its offset may fit only together.
    for group in [wanted, *({path: value} for path, value in wanted.items())]:
        if _model_with(family, keys, group) == expected:
            _put(keys, group)
            if group is wanted:
                return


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
