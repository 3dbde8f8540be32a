"""These are the ways in which configs say which of a family's blocks each layer is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from blockport.converters.formats.huggingface.templates.keys import Keys
from blockport.model.config.model import MAX_BLOCKS

DEPTH = "num_hidden_layers"
FULL_OR_SLIDING = {"full_attention": "attention", "sliding_attention": "sliding"}
"""These are the words of `layer_types` in a type whose blocks differ in their windows."""


@dataclass(frozen=True)
class Layout:
    read: Callable[[Keys], list[str]]
    write: Callable[[list[str]], Mapping[str, Any]]


def depth(keys: Keys, default: int, name: str = DEPTH) -> int:
    return keys.count(name, default, most=MAX_BLOCKS)


def uniform(block: str, default: int, name: str = DEPTH) -> Layout:
    return Layout(lambda keys: [block] * depth(keys, default, name), lambda layers: {name: len(layers)})


def spelled(keys: Keys, name: str, words: list[Any], meanings: Mapping[str, str]) -> list[str]:
    if unknown := [word for word in words if not isinstance(word, str) or word not in meanings]:
        raise keys.refuse(
            name,
            f"expected each layer to be one of {', '.join(meanings)}, found {unknown[0]!r:.80}",
            "Use only these words",
        )
    return [meanings[word] for word in words]


def listed(name: str, meanings: Mapping[str, str], otherwise: Callable[[Keys, int], list[str]], default: int) -> Layout:
    """Describe a key that lists a word for each layer. Of words that mean the same, the first is written."""
    words = {block: word for word, block in reversed(list(meanings.items()))}

    def read(keys: Keys) -> list[str]:
        count = depth(keys, default)
        implied = otherwise(keys, count)
        if keys.get(name) is None:
            return implied
        if len(layers := spelled(keys, name, keys.typed(name, list, []), meanings)) != count:
            raise keys.refuse(
                name,
                f"expected an entry for each of the {count} layers, found {len(layers)}",
                "Make the list and the number of layers agree",
            )
        return layers

    return Layout(read, lambda layers: {DEPTH: len(layers), name: [words[block] for block in layers]})


def linear_or_full(linear: str, full: str) -> dict[str, str]:
    """Give the words of `layer_types`, the present ones and the older ones, to a hybrid's two kinds of block."""
    return {"linear_attention": linear, "full_attention": full, "mamba": linear, "attention": full}


def with_experts(
    mixers: Layout, read: Callable[[Keys, int], list[bool]], write: Callable[[list[bool]], Mapping[str, Any]]
) -> Layout:
    """Add to a layout of mixers the keys that say which layers have experts."""

    def read_both(keys: Keys) -> list[str]:
        layers = mixers.read(keys)
        return [name + "_experts" * sparse for name, sparse in zip(layers, read(keys, len(layers)), strict=True)]

    def write_both(layers: list[str]) -> dict[str, Any]:
        sparse = [name.endswith("_experts") for name in layers]
        return {**mixers.write([name.removesuffix("_experts") for name in layers]), **write(sparse)}

    return Layout(read_both, write_both)


def places(keys: Keys, name: str) -> list[int]:
    numbers = keys.typed(name, list, [])
    if any(type(number) is not int for number in numbers):
        raise keys.refuse(name, f"expected a list of layer numbers, found {numbers!r:.80}", "Write whole numbers")
    return numbers


def indexed(name: str, chosen: str, others: str, default: int, depth_key: str = DEPTH) -> Layout:
    """Describe a key that lists the numbers of the `chosen` layers, among `others`."""

    def read(keys: Keys) -> list[str]:
        numbers = places(keys, name)
        return [chosen if index in numbers else others for index in range(depth(keys, default, depth_key))]

    def write(layers: list[str]) -> dict[str, Any]:
        return {depth_key: len(layers), name: [index for index, block in enumerate(layers) if block == chosen]}

    return Layout(read, write)


def periodic(keys: Keys, prefix: str, period: int, offset: int, count: int) -> list[bool]:
    period = keys.count(f"{prefix}_period", period)
    offset = keys.count(f"{prefix}_offset", offset, least=0, most=period - 1)
    return [index % period == offset for index in range(count)]


def period_of(prefix: str, marked: list[bool]) -> dict[str, int]:
    """Find the period and offset that give these layers, if any do."""
    indices = [index for index, mark in enumerate(marked) if mark] or [len(marked)]
    period = max(indices[1] - indices[0] if len(indices) > 1 else len(marked), indices[0] + 1)
    return {f"{prefix}_period": period, f"{prefix}_offset": indices[0]}
