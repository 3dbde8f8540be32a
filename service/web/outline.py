"""A child process reads what the form that edits a model shows of it, since a large model takes seconds to read."""

from dataclasses import dataclass
from typing import Any

from blockport.converters.core.options import ReadOptions
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.io.source import Source
from blockport.converters.operations.editing.blueprint import type_of
from blockport.converters.operations.editing.short_config import shorten
from blockport.model.config import StochasticMixerConfig


@dataclass(frozen=True)
class Outline:
    config: dict[str, Any]
    """This is the native config without its defaults."""
    blocks: dict[tuple[str, str | None], list[int]]
    """These are the numbers of the blocks that have each name and type of mixer."""
    choices: list[str]
    """These are the names of the mixers within stochastic blocks."""


def read_outline(folder: Source, options: ReadOptions) -> Outline:
    config = read_checkpoint(folder, options).config
    blocks: dict[tuple[str, str | None], list[int]] = {}
    for use in config.uses():
        blocks.setdefault((use.name, type_of(use.config.mixer)), []).append(use.index)
    stochastic = (each.mixer for each in config.blocks.values() if isinstance(each.mixer, StochasticMixerConfig))
    return Outline(shorten(config), blocks, list(dict.fromkeys(name for each in stochastic for name in each.mixers)))
