"""An FP8 checkpoint stores each matrix in 8 bits, with scales beside it. This module multiplies the two, lazily."""

import re
from dataclasses import dataclass
from typing import Any

from blockport.converters.core.checkpoint import Dropped, Weights
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.option_names import option
from blockport.converters.core.table import file_of
from blockport.converters.formats.huggingface.templates.keys import Keys
from blockport.converters.io.files import ONE_SAVE
from blockport.converters.tensors.dtypes import FLOAT8_TYPES, WEIGHT_TYPES
from blockport.converters.tensors.lazy import LazyTensor, concatenate
from blockport.errors import CheckpointError

MODELOPT_FILE = "hf_quant_config.json"
"""NVIDIA's ModelOpt describes the quantisation in this file, in place of `config.json` or as well."""

Block = tuple[int, int]

_SECTIONS = ("quantization_config", "compression_config")
_SCALES = ("_scale_inv", "_scale")
"""A weight's scales have its name and one of these endings. Both kinds multiply it, whatever the first suggests."""
_OTHER_SCALES = re.compile(r"[._](input|output|activation|k|v|q|kv|prob)_scale(_ub)?$")


def read_blocks(keys: Keys) -> list[Block]:
    """Take the quantisation out of a config, and return the sizes of block that it states. Only FP8 is accepted."""
    blocks = []
    for name in _SECTIONS:
        section = keys.plain().get(name)
        if (sizes := _stated_blocks(section)) is None:
            why = "quantised weights can be converted only if they are FP8 with plain scales"
            keys.require(name, None, why, "Convert the unquantised model instead")
            continue
        for size in sizes:
            if not isinstance(size, list) or len(size) != 2 or not all(type(n) is int and 0 < n < 2**31 for n in size):
                raise keys.refuse(name, f"expected a block of two positive whole numbers, found {size!r:.80}")
            blocks.append((size[0], size[1]))
        keys.drop(name, "The weights are widened, so the output is not quantised.")
    return blocks


def _stated_blocks(section: Any) -> list[Any] | None:
    """Return the section's sizes of block, unchecked, or None if it does not describe FP8."""
    match section:
        case {"quant_method": "fp8" | "fbgemm_fp8"} | {"quant_method": "modelopt", "quant_algo": "FP8"}:
            return list(filter(None, [section.get("weight_block_size")]))
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            weights = [group.get("weights") if isinstance(group, dict) else None for group in groups.values()]
            # A transform rotates the weights, and has to be undone as the model runs.
            if all(map(_is_float8, weights)) and not section.get("transform_config"):
                return [size for each in weights if (size := _block_of_group(each))]
    return None


def _is_float8(weights: Any) -> bool:
    return isinstance(weights, dict) and (weights.get("type"), weights.get("num_bits")) == ("float", 8)


def _block_of_group(weights: Any) -> Any:
    return [1, weights.get("group_size")] if weights.get("strategy") == "group" else weights.get("block_structure")


@dataclass(frozen=True)
class Widened:
    tensors: Weights
    count: int = 0
    """This many of the tensors were FP8."""
    dropped: tuple[Dropped, ...] = ()


def widen(stored: Weights, blocks: list[Block], log: ConversionLog) -> Widened:
    """Replace each FP8 tensor and its scales by their product, in float32."""
    tensors, count = dict(stored), 0
    for name, tensor in stored.items():
        found = [name + ending for ending in _SCALES if name + ending in stored]
        if tensor.dtype in FLOAT8_TYPES and found and name in tensors:
            tensors[name], count = _scaled(tensor, tensors.pop(found[0]), found[0], blocks), count + 1
    if not count:
        return Widened(stored)
    reason = "A scale for FP8 activations or caches, which a widened model does not have."
    dropped = tuple(Dropped(name, reason, tensors.pop(name)) for name in list(tensors) if _OTHER_SCALES.search(name))
    log.note(
        f"{count} tensors are stored in FP8. They are multiplied by their scales, and a conversion writes them in the "
        f"type that {option('dtype')} names. That does not undo their rounding to 8 bits. An FP8 engine may also round "
        "the activations, which the widened model does not."
    )
    return Widened(tensors, count, dropped)


def _scaled(tensor: LazyTensor, scales: LazyTensor, name: str, blocks: list[Block]) -> LazyTensor:
    """Scale a matrix, or each matrix in a stack of experts."""
    if scales.dtype.name not in WEIGHT_TYPES:
        raise CheckpointError(
            f"{file_of(scales, name)}: expected {name} in one of {', '.join(WEIGHT_TYPES)}, found {scales.dtype}. "
            "Weights that are quantised so cannot be converted. Convert the model that they were made from."
        )
    if len(tensor.shape) in (2, 3) and tensor.size:
        *stack, rows, columns = tensor.shape
        if scales.size == 1:
            return tensor.times_blocks(scales.reshape((1, 1)), (tensor.node.rows, columns))
        each, shape = scales.shape[len(stack) :], scales.shape[: len(stack)]
        for height, width in [*blocks, (rows, columns), (1, columns)] if shape == tuple(stack) else ():
            grid = (-(-rows // height), -(-columns // width))
            if each in (grid, grid[:1] if grid[1] == 1 else grid, () if grid == (1, 1) else grid):
                count = tensor.node.rows // rows
                matrices = tensor.reshape((count * rows, columns)).split([rows] * count)
                grids = scales.reshape((count * grid[0], grid[1])).split([grid[0]] * count)
                parts = [one.times_blocks(two, (height, width)) for one, two in zip(matrices, grids, strict=True)]
                return concatenate(parts).reshape(tensor.shape)
    raise CheckpointError(
        f"{file_of(scales, name)}: expected {name} to hold one scale for a matrix of shape {list(tensor.shape)}, for "
        f"each of its rows, or for each block of a size that the config states, found shape {list(scales.shape)}. "
        f"{ONE_SAVE}"
    )
