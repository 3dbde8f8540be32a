"""This module compares the settings of two parts of a model, leaving out those that matter only in training."""

from collections.abc import Iterator, Mapping
from typing import Any

from blockport.converters.core.settings import architecture, is_section, sections, transform
from blockport.converters.parity.execution.parts import C, Part
from blockport.converters.rewrites.spelling import to_canonical_spelling
from blockport.model.config import MoEConfig


def flat_settings(part: Part[C]) -> dict[str, Any]:
    def flatten(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in section.items():
            inner = vars(value) if is_section(value) else value
            if key != "share_weights":
                yield from flatten(inner, f"{prefix}{key}.") if isinstance(inner, dict) else [(prefix + key, value)]

    # `model_dump` would leave out the fields that are stored only if they are not at their defaults.
    outside = {"embedding_scale": part.embedding_scale} if part.kind == "adapter" else {}
    return dict(flatten(vars(architecture(part.config)), "")) | outside


def differing_settings(first: Part[C], second: Part[C]) -> list[str]:
    """List for people the settings that both parts have, with other values."""
    mine, theirs = flat_settings(first), flat_settings(second)
    return [f"{path}: {value} and {theirs[path]}" for path, value in mine.items() if theirs.get(path, value) != value]


def same_settings(first: Part[C], second: Part[C]) -> bool:
    """Tell whether both parts build the same module. Every field counts, unless its class says `TrainingOnly`."""
    return _essence(first) == _essence(second)


def _essence(part: Part[C]) -> tuple[object, ...]:
    def unshare(section: Any) -> Any:
        return section.replace(share_weights=False) if "share_weights" in vars(section) else section

    # Two spellings of a routing go through other code, and the writers rely on their being equal, so they are run.
    mixtures = (each for _, each in sections(part.config) if isinstance(each, MoEConfig))
    routings = [(each.routing, each.normalize_weights) for each in mixtures]
    config = transform(architecture(to_canonical_spelling(part.config)), unshare)
    return part.hidden_size, part.embedding_scale, config, routings
