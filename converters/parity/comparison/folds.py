"""This module lists the factors that may have been folded into a tensor, and finds a fold that one value breaks."""

from collections.abc import Iterator
from contextlib import suppress

from blockport.converters.parity.comparison.settings import flat_settings
from blockport.converters.parity.execution.parts import C, Part
from blockport.converters.tensors.compare import compare_bits
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import UsageError
from blockport.model.config.latent_attention import AnyAttentionConfig

_FACTORS = ("residual_scale", "embedding_scale", "logits_scale_factor", "routed_scale", "router_input_scale")


def factor_ratios(first: Part[C], second: Part[C]) -> list[float]:
    """Divide each constant factor of the first part by that of the second, and return the results that are not 1."""

    def factors(part: Part[C]) -> dict[str, float]:
        settings = flat_settings(part).items()
        found = {path.rpartition(".")[2]: value for path, value in settings if path.endswith(_FACTORS)}
        mixer = getattr(part.config, "mixer", None)
        return found | ({"scores": mixer.score_scale} if isinstance(mixer, AnyAttentionConfig) else {})

    mine, theirs = factors(first), factors(second)
    pairs = [(mine.get(name, 1.0), theirs.get(name, 1.0)) for name in mine | theirs]
    return [a / b for a, b in pairs if a and b and a != b]


def one_value_breaks_a_fold(first: Part[C], second: Part[C], name: str) -> bool:
    """Tell whether this tensor is on one side the other's with a setting folded in, bit for bit, but for one value.

    A fold that rounds in another way changes the last digit of many values, and is left for a run to judge.
    """
    counts = [*_mismatches(first, second, name), *_mismatches(second, first, name)]
    return min(counts, default=0) == 1


def _mismatches(source: Part[C], result: Part[C], name: str) -> Iterator[int]:
    """Fold each single setting into the source's tensor, and count the values in which the result's is another."""
    before, after = source.tensors[name], result.tensors[name]
    ratios, vector = factor_ratios(source, result), len(before.shape) == 1
    folds = [(ratio, 0.0) for ratio in ratios]
    if vector:  # A norm's weight may be zero-centred on both sides, or on one.
        folds += [*((ratio, ratio - 1) for ratio in ratios), (1, 1), (1, -1)]
    for scale, shift in folds:
        with suppress(UsageError):  # This fold would overflow, so it was not made.
            expected = before.affine(scale, shift).cast(after.dtype)
            if vector or _changed(expected.rows(0, 1), after.rows(0, 1)) <= 1:
                yield _changed(expected, after)


def _changed(first: LazyTensor, second: LazyTensor) -> int:
    return compare_bits([(first, second)])[0].changed
