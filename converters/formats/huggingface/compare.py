"""Where two configs differ in what they compute, however each names its blocks and spells its options."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from blockport.converters.core.settings import architecture, transform
from blockport.model.config import AttentionConfig, BlockConfig, EmbeddingsConfig, ModelConfig, MoEConfig
from blockport.model.config.base import dotted
from blockport.model.config.normalization import NO_NORM

_NORM_FIELDS = {
    "norm_1": "pre_mixer_normalization",
    "norm_2": "pre_mlp_normalization",
    "post_mixer_norm": "post_mixer_normalization",
    "post_mlp_norm": "post_mlp_normalization",
}


@dataclass(frozen=True)
class Difference:
    block: str | None
    """By its name in the first config."""
    path: tuple[str, ...]
    first: Any
    second: Any

    @property
    def setting(self) -> str:
        return dotted(self.path if self.block is None else ("blocks", self.block, *self.path))

    def against(self, other: str) -> str:
        return f"{self.setting} is {show(self.first)}, where {other} has {show(self.second)}"


def show(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("type", "one"))
    return f"{value:.6g}" if isinstance(value, float) else str(value).lower()


def _plainly(section: Any) -> Any:
    """One spelling for the options that have several."""
    match section:
        case AttentionConfig():
            section = section.replace(softmax_scale=section.score_scale, softmax_scale_power=0.5)
        case MoEConfig():
            if section.routing == "aux_loss":
                section = section.replace(routing="softmax", normalize_weights=True)
            elif section.routing == "sinkhorn" and not section.shared_experts:
                section = section.replace(routing="softmax" if section.experts_per_token > 1 else "sigmoid")
        case BlockConfig():
            norms = {_NORM_FIELDS[name]: norm for name, norm in section.norms.items()}
            section = section.replace(normalization=NO_NORM, **norms)
        case EmbeddingsConfig() if not section.position_embeddings.enabled:
            section = section.replace(num_position_embeddings=1)
    return section


def _tree(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tree(child) for key, child in value.items()}
    if value == NO_NORM:
        return None
    return {name: _tree(child) for name, child in value} if hasattr(value, "model_dump") else value


def _differing(first: Any, second: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in ["type"] if first.get("type") != second.get("type") else {**first, **second}:
            yield from _differing(first.get(key), second.get(key), (*path, key))
    elif first != second and not (type(first) is type(second) is float and math.isclose(first, second, rel_tol=1e-12)):
        yield path, first, second


def differences(first: ModelConfig, second: ModelConfig) -> list[Difference]:
    trees = [_tree(transform(architecture(config), _plainly)) for config in (first, second)]
    blocks = [tree.pop("blocks") for tree in trees]
    for tree in trees:
        del tree["block_pattern"]
        tree["prediction_heads"] = 1 + len(tree.pop("prediction_blocks"))
    found = [Difference(None, *each) for each in _differing(trees[0], trees[1], ())]
    pairs = dict.fromkeys((ours.name, theirs.name) for ours, theirs in zip(first.uses(), second.uses(), strict=False))
    for ours, theirs in pairs:
        found += [Difference(ours, *each) for each in _differing(blocks[0][ours], blocks[1][theirs], ())]
    return found
