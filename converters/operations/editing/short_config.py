"""This module shortens a resolved config to the keys that it cannot do without, for a person to edit."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from blockport.model.config import BlockConfig, ModelConfig
from blockport.model.config.base import InvalidConfigError
from blockport.model.config.section import Defaults
from blockport.model.config.vision import ENCODER

_ALWAYS = re.compile(
    r"type|blocks|block_pattern|num_blocks|((key|value)_)?(heads|head_(groups|size|dim))|d_inner|intermediate_size"
)
"""These stay even where they have their default, since they are what people come to read and change."""


def shorten(config: ModelConfig) -> dict[str, Any]:
    """Return plain data that resolves to this very config. Each block is shortened alone, which keeps that quick."""
    _, defaults = config.inherit(Defaults(config.hidden_size))
    data = config.model_dump()

    def shorten_block(block: dict[str, Any], whole: BlockConfig, inherited: Defaults) -> None:
        _prune(block, lambda: BlockConfig.parse(block).resolve(inherited) == whole)

    for name, block in data["blocks"].items():
        shorten_block(block, config.blocks[name], defaults)
    if vision := config.vision_encoder:
        _, within = vision.inherit(replace(defaults, hidden_size=vision.hidden_size))
        for name, block in data[ENCODER]["blocks"].items():
            shorten_block(block, vision.blocks[name], within)
    _prune(data, lambda: ModelConfig.parse(data).resolve() == config)
    return data


def _prune(section: dict[str, Any], means_the_same: Callable[[], bool]) -> None:
    """Remove each key that makes no difference, and keep the order of the others. A `type` comes first."""
    for key in sorted(section, key=lambda key: key != "type"):
        value = section.pop(key)
        try:
            needed = bool(_ALWAYS.fullmatch(key)) or not means_the_same()
        except InvalidConfigError:
            needed = True
        if needed:
            section[key] = value
            if isinstance(value, dict) and not _ALWAYS.fullmatch(key):
                _prune(value, means_the_same)
