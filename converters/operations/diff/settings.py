"""This module finds the settings that differ between two models, whichever way each spells them."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.draft import jsonable
from blockport.converters.core.settings import C, SettingPath, architecture, differing_values
from blockport.converters.operations.diff.report import SettingDifference, SettingKind
from blockport.converters.parity.comparison.identity import Pairing, same_frame
from blockport.converters.parity.execution.parts import Part, is_filler
from blockport.converters.rewrites.spelling import to_canonical_spelling
from blockport.converters.tensors.compare import is_zero
from blockport.model.config import ModelConfig
from blockport.model.config.base import Config, dotted
from blockport.model.config.vision import ENCODER

_STORAGE = ("share_weights", "tied_embedding_weight", "num_blocks")
"""If one of these changes the model, that shows as tensors or sublayers that differ."""
_IN_PARTS = ("embeddings", "blocks", "block_pattern", "prediction_blocks", "head", "merger", "adapter")
_LATE_BIAS = re.compile(r"post_\w*norm[.]bias$")

Values = dict[SettingPath, tuple[Any, Any]]


def architectural(pairing: Pairing) -> Values:
    """Return the settings of two parts that differ and may bear on the logits."""
    configs = (to_canonical_spelling(architecture(part.config)) for part in (pairing.first, pairing.second) if part)
    return {path: values for path, values in _values(*configs).items() if path[-1] not in _STORAGE}


def of_parts(pairing: Pairing, folded: Collection[SettingPath], *, zero_biases: bool) -> Iterator[SettingDifference]:
    """The weights make up for the `folded` settings, and `zero_biases` says that any bias of only one side is zero."""
    first, second, place = pairing.first, pairing.second, pairing.location
    assert first is not None
    assert second is not None
    decisive = architectural(pairing)
    for path, values in (_values(*(to_canonical_spelling(part.config) for part in (first, second))) | decisive).items():
        kind: SettingKind = "training" if path not in decisive else "folded" if path in folded else "changed"
        if path[-1] in _STORAGE or (zero_biases and path[-1] == "enabled" and path[-2].endswith("bias")):
            kind = "storage"
        if place.block is None:
            path = ("embeddings" if first.kind == "patches" else first.kind, *path)
        elif path[0] == "mixer" and " " in place.sublayer:
            path = ("mixer", "mixers", place.sublayer.partition(" ")[2], *path[1:])
        yield _difference(_within(place.stack, path), values, kind, place.block)


def is_inert(pairing: Pairing) -> bool:
    """Tell whether the sublayers here add zero, and are not two versions of one sublayer."""
    present = [part for part in (pairing.first, pairing.second) if part]
    if present[0].kind not in ("mixer", "mlp") or (len(present) == 2 and not architectural(pairing)):
        return False
    # A norm that follows an output of zero still adds its own bias.
    biases = (each for part in present for name, each in part.tensors.items() if _LATE_BIAS.search(name))
    return all(map(is_filler, present)) and all(map(is_zero, biases))


def of_unmatched(pairing: Pairing, *, inert: bool) -> SettingDifference:
    """Say that only one model has this sublayer or head, or that each has another which adds zero."""
    place = pairing.location

    def describe(part: Part[Any] | None) -> object:
        return part and getattr(getattr(part.config, part.kind, None), "type", True)

    values = describe(pairing.first), describe(pairing.second)
    return _difference(_within(place.stack, (place.sublayer,)), values, "storage" if inert else "changed", place.block)


def _within(stack: str, path: SettingPath) -> SettingPath:
    return (ENCODER, *path) if stack == ENCODER else path


def _outline(config: C) -> C:
    """Return a model's or an encoder's config without the settings that belong to its parts."""
    changes: dict[str, Any] = {name: None for name in _IN_PARTS if name in type(config).model_fields}
    if vision := getattr(config, ENCODER, None):
        changes[ENCODER] = _outline(vision)
    return config.replace(**changes)


def of_models(
    first: Checkpoint, second: Checkpoint, pairings: list[Pairing], *, other_head: bool
) -> Iterator[SettingDifference]:
    """Yield what lies outside the parts, and the settings of a format that both checkpoints carry.

    `other_head` says that the two output matrices hold different values.
    """
    outlines = [_outline(each.config) for each in (first, second)]
    decisive = _values(*map(architecture, outlines))
    for path, values in _values(*outlines).items():
        kind: SettingKind = "storage" if path[-1] in _STORAGE else "changed" if path in decisive else "training"
        other_depth = any(
            path == _within(each.location.stack, ("num_blocks",))
            and not ((each.first and each.second) or is_inert(each))
            for each in pairings
        )
        other_tie = path == ("tied_embedding_weight",) and other_head
        yield _difference(path, values, "changed" if other_depth or other_tie else kind)
    if decisive.keys() <= {(key,) for key in _STORAGE} and not same_frame(first, second, pairings):
        inputs = [
            f"read the input of block {len(each.config.layout) - 1}" if each.config.prediction_blocks else None
            for each in (first, second)
        ]
        yield _difference(("prediction_blocks",), (inputs[0], inputs[1]), "changed")
    for owner in sorted(first.carried.keys() & second.carried.keys()):
        for path, values in _values(first.carried[owner], second.carried[owner]).items():
            yield _difference(("carried", owner, *path), values, "training")


def of_configs(first: ModelConfig, second: ModelConfig) -> list[SettingDifference]:
    """Compare two configs block by block. A setting that was folded into the weights counts as changed here."""

    def compare(
        mine: Config, theirs: Config, block: int | None = None, stack: str = "decoder"
    ) -> Iterator[SettingDifference]:
        decisive = _values(*(to_canonical_spelling(architecture(each)) for each in (mine, theirs)))
        for path, values in (_values(*map(to_canonical_spelling, (mine, theirs))) | decisive).items():
            kind: SettingKind = "changed" if path in decisive else "training"
            yield _difference(_within(stack, path), values, "storage" if path[-1] == "share_weights" else kind, block)

    def frame(config: ModelConfig) -> ModelConfig:
        vision = config.vision_encoder and config.vision_encoder.replace(blocks={}, block_pattern=[])
        heads = len(config.prediction_blocks)
        return config.replace(blocks={}, block_pattern=[], prediction_blocks=heads, vision_encoder=vision)

    found = list(compare(frame(first), frame(second)))
    for mine, theirs in zip(first.uses(), second.uses(), strict=False):
        found += compare(mine.config, theirs.config, mine.index)
    if first.vision_encoder and second.vision_encoder:
        for mine, theirs in zip(first.vision_encoder.uses(), second.vision_encoder.uses(), strict=False):
            found += compare(mine.config, theirs.config, mine.index, ENCODER)
    return merge_blocks(found)


def merge_blocks(settings: Iterable[SettingDifference]) -> list[SettingDifference]:
    """Make one entry of those that say the same of several blocks."""
    merged: dict[str, SettingDifference] = {}
    for each in settings:
        earlier = merged.setdefault(key := each.model_dump_json(exclude={"blocks"}), each)
        merged[key] = each.model_copy(update={"blocks": sorted({*earlier.blocks, *each.blocks})})
    return list(merged.values())


def _values(first: Any, second: Any) -> Values:
    # A default for the biases is left out, since each bias that follows it is listed.
    found = differing_values(first, second)
    return {path: (mine, theirs) for path, mine, theirs in found if path[-1:] != ("add_linear_biases",)}


def _difference(
    path: SettingPath, values: tuple[Any, Any], kind: SettingKind, block: int | None = None
) -> SettingDifference:
    if path == (ENCODER,):  # Only one model has an encoder, whose whole config would swamp the report.
        values = (values[0] and True, values[1] and True)
    first, second = (each.get("type", each) if isinstance(each, dict) else each for each in map(jsonable, values))
    blocks = [] if block is None else [block]
    return SettingDifference(setting=dotted(path), blocks=blocks, first=first, second=second, kind=kind)
