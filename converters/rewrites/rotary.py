"""This rewrite brings queries and keys into the native rotary layout, which pairs the two halves of a head."""

from collections.abc import Callable

from blockport.converters.core.checkpoint import Weights
from blockport.model.config import AttentionConfig, ModelConfig, VisionEncoderConfig
from blockport.model.config.section import known


def deinterleave_rotary(
    tensors: Weights, config: ModelConfig | VisionEncoderConfig, interleaved: Callable[[str, str], bool]
) -> Weights:
    """Reorder the rotated rows of each query and key head from neighbouring pairs to the evens and then the odds.

    `interleaved` chooses the mixers, by the name of their block and the prefix of their tensors within its mixer.
    """
    tensors = dict(tensors)
    for use in config.uses():
        for prefix, mixer in use.config.mixer.leaves().items() if use.config.mixer else ():
            if not isinstance(mixer, AttentionConfig) or not interleaved(use.name, prefix):
                continue
            size, groups = known(mixer.head_size), known(mixer.head_groups)
            rotated = 2 * len(mixer.rotary.frequencies(size))
            order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, size)]
            layers = {"query": mixer.heads, "key": groups, "convolution": mixer.heads + groups}
            norms = {f"{name}_norm": layers[name] if mixer.norm_across_heads else 1 for name in ("query", "key")}
            for layer, heads in (layers | norms).items():
                rows = [head * size + row for head in range(heads) for row in order]
                for name in {
                    f"{use.path}.mixer.{prefix}{layer}.{leaf}" for leaf in ("weight", "bias")
                } & tensors.keys():
                    # The convolution's last rows belong to the values, which are not rotated.
                    tensors[name] = tensors[name].take([*rows, *range(len(rows), tensors[name].shape[0])])
    return tensors
