"""This module finds where two configs compute different things, however they name blocks and spell options."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from blockport.converters.core.settings import SettingPath, architecture, differing_values
from blockport.converters.rewrites.spelling import to_canonical_spelling
from blockport.model.config import ModelConfig, VisionEncoderConfig
from blockport.model.config.base import dotted
from blockport.model.config.vision import ENCODER


@dataclass(frozen=True)
class Difference:
    block: str | None
    """The block has this name in the first config. It is None for a setting outside the blocks."""
    path: tuple[str, ...]
    first: Any
    second: Any

    @property
    def full_path(self) -> SettingPath:
        return self.path if self.block is None else ("blocks", self.block, *self.path)

    @property
    def setting(self) -> str:
        return dotted(self.full_path)

    def against(self, other: str) -> str:
        return f"{self.setting} is {show(self.first)}, where {other} has {show(self.second)}"


def show(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("type", "one"))
    return f"{value:.6g}" if isinstance(value, float) else str(value).lower()


def differences(first: ModelConfig, second: ModelConfig) -> list[Difference]:
    trees = [dict(to_canonical_spelling(architecture(config))) for config in (first, second)]
    blocks = [tree.pop("blocks") for tree in trees]
    encoders = [tree.pop(ENCODER) for tree in trees]
    for tree in trees:
        del tree["block_pattern"]
        tree["prediction_heads"] = 1 + len(tree.pop("prediction_blocks"))
    found = [Difference(None, *each) for each in differing_values(trees[0], trees[1])]
    pairs = dict.fromkeys((ours.name, theirs.name) for ours, theirs in zip(first.uses(), second.uses(), strict=False))
    for ours, theirs in pairs:
        found += [Difference(ours, *each) for each in differing_values(blocks[0][ours], blocks[1][theirs])]
    return found + [Difference(None, (ENCODER, *path), *values) for path, *values in _in_encoders(*encoders)]


def _in_encoders(
    first: VisionEncoderConfig | None, second: VisionEncoderConfig | None
) -> Iterator[tuple[SettingPath, Any, Any]]:
    """The normalisation of images does not count, since the processor applies it and not the model."""
    if first is None or second is None:
        yield from differing_values(first, second)
        return
    apart = ("blocks", "block_pattern", "normalization")
    yield from differing_values(*({key: value for key, value in each if key not in apart} for each in (first, second)))
    for ours, theirs in dict.fromkeys(zip(first.layout, second.layout, strict=False)):
        for path, found, expected in differing_values(first.blocks[ours], second.blocks[theirs]):
            yield ("blocks", ours, *path), found, expected
