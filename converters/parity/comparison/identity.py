"""This module finds the parts that two checkpoints have in common, without torch.

A part with the same settings and the same bits is the same function for every input, so it need not be run.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import Progress
from blockport.converters.core.report import Check
from blockport.converters.core.settings import architecture
from blockport.converters.parity.comparison.findings import Findings, Location
from blockport.converters.parity.comparison.folds import one_value_breaks_a_fold
from blockport.converters.parity.comparison.logit_scale import scaled_norm
from blockport.converters.parity.comparison.settings import differing_settings, same_settings
from blockport.converters.parity.execution import parts
from blockport.converters.parity.execution.parts import Part, Sublayer
from blockport.converters.tensors.compare import Comparison, Pair, compare_bits, read_strips
from blockport.converters.tensors.dtypes import common_type
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import UsageError
from blockport.model.config import ModelConfig
from blockport.model.config.section import known

_IN_PARTS = {
    "embeddings",
    "blocks",
    "block_pattern",
    "num_blocks",
    "prediction_blocks",
    "head",
    "tied_embedding_weight",
    "vision_encoder",
}
"""Cutting a model into parts accounts for these fields of its config. Any other field may affect every part."""
_FEWEST_UNSCALED = 4
"""A folded scale changes every value but zero, so a tensor that keeps this many others has had none folded in."""


@dataclass(frozen=True)
class Pairing:
    """A pairing holds the parts that stand at the same place in two models. One model may have nothing there."""

    location: Location
    first: Part[Any] | None
    second: Part[Any] | None

    @cached_property
    def same_settings(self) -> bool:
        return bool(self.first and self.second and same_settings(self.first, self.second))

    @cached_property
    def tensors(self) -> dict[tuple[str, str], Pair]:
        """These are the tensors that both parts have in the same shape, by their names in the two checkpoints."""
        first, second = self.first, self.second
        if not (first and second):
            return {}
        return {
            (first.names[name], second.names[name]): (mine, second.tensors[name])
            for name, mine in first.tensors.items()
            if name in second.tensors and second.tensors[name].shape == mine.shape
        }

    @cached_property
    def rescaled(self) -> list[tuple[str, str]]:
        """These tensors of a head have absorbed its logit scale exactly, which is all that its settings differ in."""
        first, second = self.first, self.second
        if not (first and second and first.kind == "head") or self.same_settings:
            return []
        return [(first.names[name], second.names[name]) for name in scaled_norm(first, second)]

    @property
    def unchanged(self) -> dict[tuple[str, str], Pair]:
        """If these tensors have kept their values, the two parts are the same function."""
        return {key: pair for key, pair in self.tensors.items() if key not in self.rescaled}

    @property
    def sublayers(self) -> list[Sublayer]:
        return [part for part in (self.first, self.second) if part and part.block is not None]

    @property
    def may_be_identical(self) -> bool:
        """This can be told before the weights are read. A wider type holds the very same numbers."""
        complete = all(part and len(part.tensors) == len(self.tensors) for part in (self.first, self.second))
        lossless = all(common_type({a.dtype, b.dtype}) == b.dtype for a, b in self.tensors.values())
        return complete and lossless and (self.same_settings or bool(self.rescaled))


def all_blocks(config: ModelConfig) -> str:
    """Count a model's blocks, for a sentence about all of them."""
    vision = config.vision_encoder
    return f"all {len(config.uses())} blocks" + (
        f", the vision encoder with its {len(vision.layout)}," if vision else ""
    )


def pair_parts(first: Checkpoint, second: Checkpoint) -> list[Pairing]:
    """Pair the vision encoder's parts, the embeddings, every sublayer and the heads, in the order in which they run."""
    pairings = [each for pair in parts.align_encoders(first, second) for each in _with_inactive_mixers(*pair)]
    pairings.append(Pairing(Location("embeddings"), parts.embeddings(first), parts.embeddings(second)))
    for branches in zip_longest(parts.branches(first), parts.branches(second)):
        for mine, theirs in parts.align(branches[0] or [], branches[1] or []):
            pairings += _with_inactive_mixers(mine, theirs)
    heads = enumerate(zip_longest(parts.heads(first), parts.heads(second)))
    return pairings + [Pairing(Location.of_head(index), *pair) for index, pair in heads]


def _with_inactive_mixers(first: Sublayer | None, second: Sublayer | None) -> Iterator[Pairing]:
    present = first or second
    assert present
    yield Pairing(location := Location.of(present), first, second)
    mine, theirs = (side.inactive_mixers if side else {} for side in (first, second))
    for name in mine | theirs:
        yield Pairing(replace(location, sublayer=f"mixer {name}"), mine.get(name), theirs.get(name))


def same_frame(first: Checkpoint, second: Checkpoint, pairings: list[Pairing]) -> bool:
    """Tell whether all that lies outside the parts is the same, so that equal parts make equal models."""

    def frame(checkpoint: Checkpoint, own: list[Part[Any] | None]) -> tuple[object, ...]:
        config = checkpoint.config
        outline = architecture(config.replace(blocks={}))
        settings = {name: value for name, value in vars(outline).items() if name not in _IN_PARTS}
        # The extra heads read the input of the last decoder block, so it matters where that block begins.
        last = len(config.layout) - 1 if config.prediction_blocks else -1
        fork = next(
            (index for index, part in enumerate(own) if part and (part.stack, part.block) == ("decoder", last)), None
        )
        return (
            settings,
            config.vision_encoder and config.vision_encoder.image_token,
            fork,
            checkpoint.tensors.keys() - {name for part in own if part for name in part.names.values()},
        )

    mine, theirs = frame(first, [each.first for each in pairings]), frame(second, [each.second for each in pairings])
    return mine == theirs and not mine[-1]


@dataclass(frozen=True)
class Identity:
    """This is what the bytes of two checkpoints show."""

    pairings: list[Pairing]
    comparisons: Mapping[tuple[str, str], Comparison]
    """The first tensor of each pair was compared in the type of the second."""
    may_skip: bool
    """This is false if every part must be run, identical or not."""

    @cached_property
    def _paired(self) -> dict[Location, Pairing]:
        return {each.location: each for each in self.pairings if each.first and each.second}

    @cached_property
    def to_run(self) -> list[Pairing]:
        return [each for each in self.pairings if not (self.may_skip and self._is_identical(each))]

    def _is_identical(self, pairing: Pairing) -> bool:
        return pairing.may_be_identical and not any(self.comparisons[key].changed for key in pairing.unchanged)

    def skips(self, location: Location) -> bool:
        """Tell whether the parts that both models have at this place are identical, and are not to be run."""
        return self.may_skip and self._is_identical(self._paired[location])

    def record(self, findings: Findings, location: Location) -> None:
        """Add what the bytes show about the parts that both models have at this place."""
        pairing = self._paired[location]
        if self.skips(location):
            finite = all(self.comparisons[key].finite for key in pairing.tensors)
            findings.add_identical(location, finite)
        elif damaged := self._damaged(pairing):
            settings = differing_settings(known(pairing.first), known(pairing.second))
            problem = f"a single value of {damaged[0]} has changed, which no cast or folded setting explains"
            findings.fail(location, problem, lambda: (damaged, settings))

    def record_all(self, findings: Findings) -> None:
        for location in self._paired:
            self.record(findings, location)

    def conclude(self, findings: Findings, blocks: str) -> Check:
        """Build the `logits` check of two models that have nothing to run."""
        self.record_all(findings)
        if findings.failed:
            return findings.conclude("")
        inputs = "nothing, since the stored values settle every input"
        if any(each.rescaled for each in self.pairings):
            return findings.conclude(
                f"The embeddings, {blocks} and the output matrix are identical, and the final norm has "
                "absorbed the logit scale, exactly as float32 rounds it. So nothing had to be run. "
                "No value is NaN or infinite.",
                inputs=inputs,
            )
        widened = any(a.dtype != b.dtype for each in self.pairings for a, b in each.tensors.values())
        values = "the same values, some in a wider type" if widened else "the same tensors, bit for bit"
        detail = (
            f"The two are identical: the embeddings, {blocks} and the head have the same settings and "
            f"{values}. They compute the same logits for every input, so nothing was run. No value is NaN or infinite."
        )
        return findings.conclude(
            detail, identical=True, inputs=inputs, max_error=0, tolerance=0, kl_divergence=0, top1_agreement=1
        )

    def _damaged(self, pairing: Pairing) -> list[str]:
        """Name the tensors in which exactly one value has changed. Its effect may well be below the rounding noise."""
        changed = {key: self.comparisons[key].changed for key in pairing.tensors if key in self.comparisons}
        if pairing.same_settings and max(changed.values(), default=0) > 1:
            return []  # The other changes may make up for this one, which only a run can tell.
        single = (key for key, count in changed.items() if count == 1)
        damaged = [key[0] for key in single if _is_unexplained(*pairing.tensors[key], pairing.same_settings)]
        first, second = known(pairing.first), known(pairing.second)
        for local, name in first.names.items():
            key = name, second.names.get(local, "")
            folded = changed.get(key, 0) > _FEWEST_UNSCALED and not _is_computed(*pairing.tensors[key])
            damaged += [name] * (folded and one_value_breaks_a_fold(first, second, local))
        return damaged

    def matched(self) -> set[str]:
        """Name the second checkpoint's tensors that hold exactly the first's values, or the roundings of those."""
        return {name for (_, name), comparison in self.comparisons.items() if not comparison.changed}


def _is_computed(first: LazyTensor, second: LazyTensor) -> bool:
    """Tell whether a reader computed the values of either tensor, and so may have rounded them."""
    return first.absorbs_a_setting or second.absorbs_a_setting


def _is_unexplained(first: LazyTensor, second: LazyTensor, settings_agree: bool) -> bool:
    if _is_computed(first, second):
        return False
    if first.dtype != second.dtype and second.dtype.size >= first.dtype.size:
        undone = _compare({("", ""): (second, first)}, lambda _: None)
        if not all(each.changed for each in undone.values()):
            return False  # The first is the one that was rounded.
    return settings_agree or sum(map(np.count_nonzero, read_strips(first))) > _FEWEST_UNSCALED


def find_identical(first: Checkpoint, second: Checkpoint, progress: Progress, *, full_run: bool = False) -> Identity:
    """Read both checkpoints once, and compare every tensor that they have in common."""
    pairings = pair_parts(first, second)
    pairs = {key: pair for each in pairings for key, pair in each.tensors.items()}
    done, total = 0, sum(tensor.nbytes for _, tensor in pairs.values())

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress("verifying", done, total)

    return Identity(pairings, _compare(pairs, advance), not full_run and same_frame(first, second, pairings))


def _compare(
    pairs: Mapping[tuple[str, str], Pair], advance: Callable[[int], None]
) -> dict[tuple[str, str], Comparison]:
    try:
        found = compare_bits([(first.cast(second.dtype), second) for first, second in pairs.values()], advance)
    except UsageError:  # A value overflows the narrower type. Such parts are run anyway, and the run will place it.
        pairs = {key: (a, b) for key, (a, b) in pairs.items() if common_type({a.dtype, b.dtype}) == b.dtype}
        found = compare_bits([(first.cast(second.dtype), second) for first, second in pairs.values()], advance)
    return dict(zip(pairs, found, strict=True))
