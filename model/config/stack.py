"""The decoder and the vision encoder are both stacks: named blocks, and a pattern that gives their order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Annotated

from pydantic import Field

from blockport.model.config.base import nearest, reject
from blockport.model.config.block import BlockConfig
from blockport.model.config.mlp import MAX_EXPERTS

MAX_BLOCKS = 1024
MAX_MIXERS = 4096
"""This limit counts all blocks together, so that a small config cannot describe millions of tensors."""

NamedBlocks = Annotated[dict[str, BlockConfig], Field(min_length=1, max_length=MAX_BLOCKS)]
BlockNames = Annotated[list[str], Field(max_length=MAX_BLOCKS)]
Depth = Annotated[int, Field(ge=0, le=MAX_BLOCKS)]


@dataclass(frozen=True, slots=True)
class BlockUse:
    """A use is one place in the model where a named block runs."""

    index: int
    """The count runs from 0 through the decoder, and on through the extra heads. An encoder counts for itself."""
    name: str
    config: BlockConfig
    path: str
    """The module has this name, such as `decoder.3` or `prediction_blocks.0`."""
    owner: str
    """The tensors are stored under this path, which for a shared block is that of its first use."""
    first: str
    """This is the path of the block's first use, whether or not it is shared."""

    @property
    def borrows_body(self) -> bool:
        """Tell whether the block has its own weights here, but for those that its input block shares with `first`."""
        inner = self.config.input_block
        return inner is not None and inner.share_weights and self.owner != self.first

    def stored_name(self, name: str) -> str:
        """Give the name in a checkpoint of one of the tensors that the block's config lists."""
        borrowed = self.borrows_body and name.startswith("input_block.body.")
        return f"{self.first if borrowed else self.owner}.{name}"


def lay_out(blocks: Mapping[str, BlockConfig], pattern: list[str], depth: int | None) -> list[str]:
    """Name the block at each position of a stack."""
    pattern = pattern or list(blocks)
    return list(islice(cycle(pattern), len(pattern) if depth is None else depth))


def list_uses(blocks: Mapping[str, BlockConfig], places: Sequence[tuple[str, str]]) -> list[BlockUse]:
    """Each place is a module's path and the name of the block that runs there."""
    first = {name: path for path, name in reversed(places)}
    shared = {name: path for name, path in first.items() if blocks[name].share_weights}
    return [
        BlockUse(index, name, blocks[name], path, shared.get(name, path), first[name])
        for index, (path, name) in enumerate(places)
    ]


def check_names(blocks: Mapping[str, BlockConfig], block_pattern: list[str], **others: list[str]) -> None:
    if not block_pattern and len(blocks) > 1:
        raise reject("block_pattern", "this key is required when there are several blocks; list their order")
    for key, names in {"block_pattern": block_pattern, **others}.items():
        if unknown := [name for name in names if name not in blocks]:
            raise reject(key, f"no block is named `{unknown[0]}`; try `{nearest(unknown[0], blocks)}`")


def check_size(blocks: Mapping[str, BlockConfig], names: Iterable[str]) -> None:
    used = [blocks[name] for name in names]
    if (mixers := sum(len(block.all_mixers) for block in used)) > MAX_MIXERS:
        raise reject("num_blocks", f"expected at most {MAX_MIXERS:,} mixers in all, found {mixers:,}; use fewer")
    mlps = (leaf for block in used if block.mlp for leaf in block.mlp.leaves().values())
    if (experts := sum(getattr(mlp, "experts", 0) for mlp in mlps)) > MAX_EXPERTS:
        raise reject("num_blocks", f"expected at most {MAX_EXPERTS:,} experts in all, found {experts:,}; use fewer")
